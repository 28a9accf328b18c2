"""Checkpoints in a MinIO server on loopback."""

import contextlib
import http.server
import json
import re
import subprocess
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
from s3_proxy import S3Proxy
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
@pytest.mark.in_memory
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


@pytest.fixture
def proxy(minio, url, monkeypatch):
    with S3Proxy(minio.address) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


def assert_comes_back(cluster, url, table):
    saved = contents(table)
    table.clear()
    cluster.restore(url)
    assert contents(table) == saved


@pytest.mark.parametrize("fault", ["reset", "lost reply", "cut reply", "silence", 400, 409, 503])
def test_any_request_may_fail_once(url, proxy, monkeypatch, fault):
    if fault == "silence":
        monkeypatch.setenv("AWS_TIMEOUT", "1s")
    requests = [
        "GET .*list-type",
        r"POST .*\?uploads",
        "PUT .*partNumber=2",
        "POST .*uploadId",
        "PUT .*/extra",
        r"PUT .*\.json",
        r"GET .*\.json",
        r"GET .*\.rows",
    ]
    proxy.faults = [(re.compile(request), fault) for request in requests]
    with sw.connect() as cluster:
        # A little more than one part.
        fill(table := counter(cluster, dim=1024), 1532)
        assert cluster.save(url, extra=b"extra").number == 1
        assert_comes_back(cluster, url, table)
    assert proxy.faults == []


def test_a_slow_link_is_no_stall(url, proxy, monkeypatch):
    """Each way, the file takes longer than either timeout."""
    monkeypatch.setenv("AWS_TIMEOUT", "2s")
    proxy.rate = 4_000_000 // 8
    with sw.connect() as cluster:
        fill(table := counter(cluster, dim=1024), 400)
        cluster.save(url)
        saved = contents(table)
    with sw.connect(timeout=2) as cluster:
        cluster.restore(url)
        assert contents(cluster.sparse_table("counter")) == saved
    assert sum(bool(re.match(r"PUT .*\.rows", it)) for it in proxy.requests) == 1


def test_requests_do_not_grow_with_the_number_of_tables(url, proxy):
    with sw.local_cluster(2) as local, local.connect() as cluster:
        tables, requests = [], []
        for count in (2, 200):
            tables += [counter(cluster, f"t{number}") for number in range(len(tables), count)]
            proxy.requests.clear()
            for start in (0, 20):
                for number, table in enumerate(tables):
                    fill(table, 20, start=start + number)
                cluster.save(f"{url}/{count}", incremental=True)
            saved = [contents(table) for table in tables]
            cluster.restore(f"{url}/{count}")
            assert [contents(table) for table in tables] == saved
            requests.append(len(proxy.requests))
    assert requests[1] == requests[0]


def test_silent_rot_is_found_before_older_data_goes(url, proxy):
    def rot(request, reply):
        is_rotten = re.match(r"GET .*-00000002-.*\.rows", request)
        return reply[:-1] + bytes([reply[-1] ^ 1]) if is_rotten else reply

    with sw.connect() as cluster:
        fill(table := counter(cluster), 100)
        for incremental in (False, False, True):
            cluster.save(url, incremental=incremental, keep=3)
        assert not any(re.match(r"GET .*\.rows", it) for it in proxy.requests)
        proxy.rewrite = rot
        assert cluster.save(url, incremental=True, keep=1).parent is None
        assert_comes_back(cluster, url, table)


def test_leftovers_go_before_a_save_once_they_are_old(minio, url, proxy):
    def is_deleted_first():
        minio.put(f"{url.split('/', 3)[3]}/checkpoint-00000009-{1:016x}/{2:016x}.rows", b"rows")
        proxy.requests.clear()
        cluster.save(url)
        first_write = next(it for it in proxy.requests if not it.startswith(("GET", "HEAD")))
        return "delete" in first_write.lower()

    with sw.connect() as cluster:
        assert not is_deleted_first()
        assert any("00000009" in key for key in minio.keys(url))
        proxy.rewrite = lambda _, reply: re.sub(rb"(<LastModified>)\d{4}", rb"\g<1>2001", reply)
        assert is_deleted_first()
        assert not any("00000009" in key for key in minio.keys(url))


@pytest.fixture
def home(url, proxy, tmp_path, monkeypatch):
    """A home folder, and no keys in the environment. The proxy plays the metadata service."""
    names = "ENDPOINT_URL ACCESS_KEY_ID SECRET_ACCESS_KEY CONFIG_FILE SHARED_CREDENTIALS_FILE"
    for name in names.split():
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"{proxy.endpoint}/metadata")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path


def test_profiles(url, proxy, home, monkeypatch):
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (home / "keys.json").write_text(
        json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    )
    profiles = {
        "default": "",
        "profile in-config": f"{keys}s3 =\n  max_concurrent_requests = 4\n",
        "profile process": f"credential_process = cat {home}/keys.json\n",
        "profile wrong": "",
        "profile commented": keys.replace(KEY, f"{KEY}  # mine"),
        "profile accented": f"{keys}aws_session_token = \u00e9\n",
        "profile capitals": keys.upper(),
        "profile broken": "credential_process = false\n",
    }
    (home / ".aws/config").write_text(
        "".join(
            f"[{name}]\nregion = eu-west-1\nendpoint_url = {proxy.endpoint}\n{more}"
            for name, more in profiles.items()
        )
    )
    (home / ".aws/credentials").write_text(f"[default]\n{keys}[wrong]\n{keys.replace(SECRET, 'x')}")
    with sw.connect() as cluster:
        assert cluster.save(url).number == 1
    for profile, error in [
        ("in-config", ""),
        ("process", ""),
        ("wrong", "403"),
        ("commented", "access key id must be plain ASCII"),
        ("accented", "session token must be plain ASCII"),
        ("capitals", "must name its keys in lower case"),
        ("broken", 'profile "broken" gives no credentials'),
        ("absent", 'profile "absent" is missing'),
    ]:
        env = {"AWS_PROFILE": profile}
        if profile == "absent":
            env["AWS_ENDPOINT_URL"] = proxy.endpoint
        listed = shardwell("checkpoint", "list", url, env=env)
        assert (listed.returncode != 0, error in listed.stderr) == (bool(error), True), (
            listed.stderr
        )
    env = {"AWS_PROFILE": "wrong", "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    assert shardwell("checkpoint", "list", url, env=env).returncode == 0
    assert not any("/metadata" in request for request in proxy.requests)


def test_the_metadata_service_is_asked_last_unless_it_is_turned_off(url, proxy, home, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    with sw.connect() as cluster, pytest.raises(sw.UnauthorizedError, match="no credentials"):
        cluster.save(url)
    assert proxy.requests == []
    shardwell("checkpoint", "list", url, env={"AWS_EC2_METADATA_DISABLED": ""})
    assert proxy.requests[0] == "PUT /metadata/latest/api/token"
