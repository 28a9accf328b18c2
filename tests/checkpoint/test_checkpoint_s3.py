"""Checkpoints in a MinIO server on loopback."""

import contextlib
import http.server
import json
import subprocess
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
from support import contents, counter, fill, free_address, kill, service, shardwell, wait_for

import shardwell as sw

KEY, SECRET = "test-key", "test-secret"


class Minio:
    def __init__(self, folder):
        self.folder, self.address = folder, free_address()
        self.endpoint = f"http://{self.address}"
        self.start()
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        self.client = boto3.client(
            "s3", endpoint_url=self.endpoint, region_name="us-east-1", **keys
        )
        self.client.create_bucket(Bucket="models")

    def start(self):
        command = [service("minio"), "server", self.folder / "data", "--address", self.address]
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder)}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        self.process = subprocess.Popen([*command, "--quiet"], env=env, stderr=subprocess.DEVNULL)
        wait_for(self.is_ready)

    def is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{self.endpoint}/minio/health/cluster"):
            return True

    def stop(self):
        self.process.kill()
        self.process.wait()

    def keys(self, url):
        listed = self.client.list_objects_v2(Bucket="models", Prefix=url.split("/", 3)[3])
        return [it["Key"] for it in listed.get("Contents", [])]

    def uploads(self):
        return set((self.folder / "data/.minio.sys/multipart").glob("*/*"))

    def put(self, key, body):
        self.client.put_object(Bucket="models", Key=key, Body=body)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.stop()


@pytest.fixture
def url(minio, monkeypatch):
    """Servers that start after this know the endpoint and the keys."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return f"s3://models/{uuid.uuid4().hex}/run 7"


def test_a_chain_comes_back_on_any_number_of_servers(minio, url, tmp_path):
    minio.put(f"{url.split('/', 3)[3]}/notes.txt", b"mine")
    with sw.local_cluster(2) as local, local.connect() as cluster:
        assert cluster.restore(url, missing_ok=True) is None
        table = cluster.sparse_table("t", 64, optimizer=sw.Adagrad(lr=0.1), init=sw.Constant(1))
        cluster.save(url)
        fill(table, 40_000)
        cluster.save(url, keep=1)
        table.push([-7], np.full((1, 64), 3))
        table.remove(range(100))
        assert cluster.save(url, incremental=True, keep=1, extra=b"x").rows == 1
        saved = contents(table)
        cluster.save(tmp_path)
    assert [(it.number, it.extra) for it in sw.checkpoints(url)] == [(2, b""), (3, b"x")]
    assert sum("notes.txt" in key or "-00000001" in key for key in minio.keys(url)) == 1
    assert shardwell("checkpoint", "verify", url).stdout.count("is whole") == 2
    for servers, place in [(1, url), (3, url), (1, tmp_path)]:
        with sw.local_cluster(servers) as local, local.connect() as cluster:
            cluster.restore(place)
            table = cluster.sparse_table("t")
            assert contents(table) == saved
            table.push([-7], np.full((1, 64), 4))
            assert table.pull([-7]) == pytest.approx(0.82)


def test_damage_is_named(minio, url):
    with sw.local_cluster(2) as local, local.connect() as cluster:
        fill(table := counter(cluster), 100)
        cluster.save(url, extra=b"extra")
        fill(table, 200)
        live = contents(table)
        for key in minio.keys(url):
            whole = minio.client.get_object(Bucket="models", Key=key)["Body"].read()
            newer = [json.dumps({"format": 2}).encode()] if key.endswith(".json") else [None]
            for damaged in [whole[:-1], whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:], *newer]:
                if damaged is None:
                    minio.client.delete_object(Bucket="models", Key=key)
                else:
                    minio.put(key, damaged)
                with pytest.raises(sw.CorruptCheckpointError, match=key):
                    cluster.restore(url)
            minio.put(key, whole)
        with pytest.raises(sw.NotFoundError, match="elsewhere has no checkpoint"):
            cluster.restore(f"{url}/elsewhere")
        for call in (cluster.save, cluster.restore):
            with pytest.raises(sw.NotFoundError, match="s3://no-such-bucket"):
                call("s3://no-such-bucket/x")
        assert contents(table) == live


def test_a_wrong_key_and_a_prefix_outside_the_storage(url, serve):
    wrong = serve("--storage", url, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    with sw.connect(wrong.address) as cluster:
        with pytest.raises(sw.UnauthorizedError, match="403"):
            cluster.save(f"{url}/a")
        with pytest.raises(sw.UnauthorizedError, match="not under its --storage"):
            cluster.save(f"{url}0")


def test_a_stray_404_does_not_mean_that_there_is_no_checkpoint(url, monkeypatch):
    class Stray(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Stray) as stray:
        threading.Thread(target=stray.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{stray.server_port}")
        with sw.connect() as cluster, pytest.raises(sw.UnavailableError, match="404"):
            cluster.restore(url, missing_ok=True)
        stray.shutdown()


@pytest.mark.parametrize("fault", ["short outage", "long outage", "dead server"])
def test_trouble_in_mid_save(minio, url, fault):
    with sw.local_cluster(2) as local, local.connect() as cluster, ThreadPoolExecutor() as pool:
        fill(table := counter(cluster, dim=256), 100)
        cluster.save(url)
        states = {1: contents(table)}
        fill(table, 150_000)
        states[2] = contents(table)
        old = minio.uploads()
        saving = pool.submit(cluster.save, url, keep=1)
        wait_for(lambda: minio.uploads() - old, 0)
        if fault == "dead server":
            kill(local.pids[0])
        else:
            minio.stop()
            if fault == "long outage":
                saving.exception()
            minio.start()
        if fault == "short outage":
            assert saving.result().number == 2
        else:
            with pytest.raises(sw.UnavailableError, match=r"server \d at"):
                saving.result()
    number = 2 if fault == "short outage" else 1
    assert [it.number for it in sw.checkpoints(url)] == [number]
    with sw.connect() as cluster:
        cluster.restore(url)
        assert contents(cluster.sparse_table("counter")) == states[number]
