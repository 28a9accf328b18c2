"""TLS and tokens."""

import multiprocessing
import pickle
import ssl

import numpy as np
import psutil
import pytest
from fleet import count_to_100, settled
from proxy import Proxy
from support import SHARDWELL, certificates, counter, fetch, run, service, shardwell

import shardwell as sw


@pytest.fixture
def files(tmp_path):
    return certificates(tmp_path)


def flags(ca, cert, key):
    return ["--tls-ca", ca, "--tls-cert", cert, "--tls-key", key]


def test_a_replicated_cluster_works_over_tls(serve, files, tmp_path):
    common = [*flags(*files), "--tls-client-ca", files[0], "--storage", tmp_path]
    first = serve(*common, "--servers", 3, "--replicas", 2, "--http", "127.0.0.1:0")
    second, _ = (serve(*common, "--join", first.address) for _ in range(2))
    identity = {"tls_cert": files[1], "tls_key": files[2]}
    with sw.connect(first.address, tls_ca=files[0], **identity) as cluster:
        table = count_to_100(cluster, second.kill)
        settled(cluster, 2)
        values = np.random.default_rng(0).random(10_000_000, "f")
        assert (cluster.dense_table("large", values).pull() == values).all()
        assert cluster.save(tmp_path / "saved").rows == 5000
        assert pickle.loads(pickle.dumps(table)).pull([1]) == -100
        child = multiprocessing.get_context("fork").Process(target=table.push, args=([1], [[1]]))
        child.start()
        child.join()
        assert table.pull([1]) == -101
    trust = ssl.create_default_context(cafile=files[0])
    assert fetch(f"{first.page}/readyz", trust) == (200, "ready\n")
    with pytest.raises(sw.UnauthorizedError, match="needs a client certificate"):
        sw.connect(first.address, tls_ca=files[0])
    env = dict(
        zip(
            ("SHARDWELL_TLS_CA", "SHARDWELL_TLS_CERT", "SHARDWELL_TLS_KEY"),
            map(str, files),
            strict=True,
        )
    )
    assert shardwell("status", "--address", first.address, env=env).stdout.startswith("ready")


def test_each_mismatch_is_named(serve, files, tmp_path):
    (tmp_path / "other").mkdir()
    other = certificates(tmp_path / "other", "DNS:elsewhere")
    secure, plain, misnamed = serve(*flags(*files)), serve(), serve(*flags(*other))
    for server, ca, named in [
        (secure, None, "it uses TLS; set SHARDWELL_TLS_CA"),
        (plain, files[0], "does not use TLS"),
        (secure, other[0], "invalid peer certificate"),
        (misnamed, other[0], "not valid for name"),
    ]:
        with pytest.raises(sw.UnauthorizedError, match=named):
            sw.connect(server.address, tls_ca=ca)
    for more, named in [([], "it uses TLS"), (flags(*other), "invalid peer certificate")]:
        done = shardwell("serve", "--listen", "127.0.0.1:0", "--join", secure.address, *more)
        assert (done.returncode, named in done.stderr) == (1, True)
    for cert, key, named in [
        (files[1], other[2], "is not the key of"),
        (files[2], files[2], "holds no PEM certificate"),
        (files[1], files[1], "holds no PEM key"),
        (files[1], tmp_path / "absent", "absent"),
    ]:
        done = shardwell("serve", "--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key)
        assert (done.returncode, named in done.stderr) == (2, True)
    for options in ({"tls_ca": tmp_path / "absent"}, {"tls_cert": files[1]}, {"tls_ca": 3}):
        with pytest.raises(sw.InvalidInputError, match=r"absent|tls_"):
            sw.connect(secure.address, **options)


def test_one_self_signed_certificate_for_the_clusters_name_will_do(serve, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    new = ["req", "-x509", "-nodes", "-newkey", "rsa:2048", "-keyout", key, "-out", cert]
    run(service("openssl"), *new, "-subj", "/CN=x", "-addext", "subjectAltName=DNS:localhost")
    first = serve("--tls-cert", cert, "--tls-key", key, "--replicas", 2)
    serve("--tls-cert", cert, "--tls-key", key, "--join", first.address)
    with sw.connect(first.address.replace("127.0.0.1", "localhost"), tls_ca=cert) as cluster:
        count_to_100(cluster, lambda: None)
    with pytest.raises(sw.UnauthorizedError, match="not valid for name"):
        sw.connect(first.address, tls_ca=cert)


def test_servers_with_an_old_and_a_renewed_certificate_work_together(serve, tmp_path):
    (tmp_path / "new").mkdir()
    old, new = (certificates(it, "DNS:localhost") for it in (tmp_path, tmp_path / "new"))
    (both := tmp_path / "both").write_text(old[0].read_text() + new[0].read_text())
    first = serve(*flags(both, *old[1:]), "--replicas", 2)
    serve(*flags(both, *new[1:]), "--join", first.address)
    with sw.connect(first.address.replace("127.0.0.1", "localhost"), tls_ca=both) as cluster:
        count_to_100(cluster, lambda: None)


@pytest.mark.parametrize("is_secure", [True, False])
def test_what_is_on_the_wire(serve, files, is_secure):
    server = serve(*flags(*files) * is_secure, env={"SHARDWELL_TOKEN": "s3cret"})
    with Proxy(server.address) as proxy:
        ca = files[0] if is_secure else None
        with sw.connect(proxy.address, token="s3cret", tls_ca=ca) as cluster:
            counter(cluster, "confidential").push([1], [[1]])
    assert (b"confidential" in proxy.sent, b"s3cret" in proxy.sent) == (not is_secure, False)


def test_local_and_launched_clusters_ignore_another_clusters_settings(files, monkeypatch):
    for name, value in zip(("TLS_CA", "TLS_CERT", "TLS_KEY"), files, strict=True):
        monkeypatch.setenv(f"SHARDWELL_{name}", str(value))
    with sw.local_cluster() as local, local.connect() as cluster:
        assert cluster.tables() == []
        assert shardwell("status", env=local.env).returncode == 0
    assert shardwell("run", SHARDWELL, "status").returncode == 0


@pytest.mark.parametrize("text", ["s3cret", "s3cret\n", "\ufeffs3cret \r\n"])
def test_a_token_can_come_from_a_file(serve, tmp_path, monkeypatch, text):
    (file := tmp_path / "token").touch(0o644)
    file.write_text(text)
    server = serve("--token-file", file)
    assert sw.connect(server.address, token="s3cret").tables() == []
    assert shardwell("status", "--address", server.address, "--token-file", file).returncode == 0
    monkeypatch.setenv("SHARDWELL_TOKEN_FILE", str(file))
    assert sw.connect(server.address).tables() == []


@pytest.mark.parametrize("content", [None, b"", b"\n", b"a\nb", b"x" * 5000, "t".encode("utf-16")])
def test_a_file_without_a_token_is_refused(tmp_path, content):
    file = tmp_path / "token"
    content is None or file.write_bytes(content)
    done = shardwell("serve", "--listen", "127.0.0.1:0", "--token-file", file)
    assert (done.returncode, str(file) in done.stderr) == (2, True)


def test_the_token_shows_nowhere(serve):
    env = {"SHARDWELL_TOKEN": "s3cret", "SHARDWELL_LOG": "trace"}
    server = serve("--http", "127.0.0.1:0", env=env)
    with pytest.raises(sw.UnauthorizedError) as refused:
        sw.connect(server.address, token="s3cret!")
    with sw.connect(server.address, token="s3cret") as cluster, cluster.job() as job:
        shown = [
            refused.value,
            cluster,
            counter(cluster),
            cluster.graph("g"),
            job,
            cluster.status(),
        ]
        shown += [fetch(f"{server.page}/{it}") for it in ("metrics", "page.json")]
    shown += [shardwell("serve", "--help", env=env), server.log.read_text()]
    assert "s3cret" not in repr(shown)
    with sw.local_cluster() as local:
        shown = [local, psutil.Process(local.pids[0]).cmdline()]
        assert local.env["SHARDWELL_TOKEN"] not in repr(shown)


def test_a_certificate_without_its_key_is_refused():
    done = shardwell("status", "--address", "127.0.0.1:1", env={"SHARDWELL_TLS_CERT": "me.pem"})
    assert (done.returncode, "SHARDWELL_TLS_KEY" in done.stderr) == (2, True)
