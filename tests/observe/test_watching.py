"""Metrics, probes, the status page, profiles and logs."""

import base64
import contextlib
import html
import itertools
import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from browser import chromium
from federating import clients, sending
from prometheus_client.parser import text_string_to_metric_families
from support import (
    PATIENCE,
    ROOT,
    SHARDWELL,
    background,
    counter,
    dial,
    fetch,
    fill,
    run,
    script,
    service,
    shardwell,
    wait_for,
)

import shardwell as sw

HTTP = ["--http", "127.0.0.1:0"]
SCRIPT = "<script>alert(1)</script>"
NAMES = [SCRIPT, '../"a\\b",x="y"} 1']


def metrics(page):
    """A function that sums the series with a name and some labels."""
    status, text = fetch(f"{page}/metrics")
    samples = [it for family in text_string_to_metric_families(text) for it in family.samples]
    assert status == 200

    def total(name, **labels):
        named = (it for it in samples if it.name == f"shardwell_{name}")
        found = [it.value for it in named if labels.items() <= it.labels.items()]
        return sum(found) if found else None

    return total


@pytest.fixture
def busy(serve, tmp_path):
    """Two servers on which a little of everything has happened, and a connection."""
    flags = [*HTTP, "--storage", tmp_path / "saved", "--log-format", "json"]
    first = serve(*flags, "--replicas", 2)
    second = serve(*flags, "--join", first.address)
    with sw.connect(first.address) as cluster, cluster.job(SCRIPT) as job:
        for name in NAMES:
            table = cluster.sparse_table(name, 2, optimizer=sw.SGD(lr=1), max_rows=600)
            fill(table, 1000)
        table.pull(range(300))
        with pytest.raises(sw.InvalidInputError):
            cluster.sparse_table("plain", 1).push([1], [[1]])
        with job.step() as step:
            step.push(table, [1], [[1, 1]])
        cluster.save(tmp_path / "saved")
        federation = cluster.federation(SCRIPT, {"w": [0.0]}, rounds=5, clients_per_round=1)
        with clients(first.address, federation, {SCRIPT: sending([1], loss=0.25)}):
            next(federation.rounds())
            yield first, second, cluster


def test_scraping_every_server_counts_everything_once(busy):
    scraped = [metrics(it.page) for it in busy[:2]]

    def total(name, **labels):
        return sum(it(name, **labels) or 0 for it in scraped)

    assert [total("table_rows", table=name) for name in NAMES] == [600, 600]
    assert total("table_evicted_rows_total", table=SCRIPT) == 400
    assert total("request_ids_total", kind="pull") == 300
    assert total("request_duration_seconds_bucket", kind="pull", le="+Inf") == 2
    assert total("refused_requests_total", kind="push", reason="invalid_input") == 1
    assert total("worker_steps", job_name=SCRIPT, rank="0") == 1
    assert [total(f"federation_{it}", federation=SCRIPT) for it in ("rounds_total", "loss")] == [
        1,
        0.25,
    ]
    assert total("step_wait_seconds_total") > 0
    assert [it("missing_copies") for it in scraped] == [0, None]
    assert 0 < total("checkpoint_age_seconds") < PATIENCE
    busy[1].kill()
    wait_for(lambda: metrics(busy[0].page)("missing_copies") == 1024)


def test_promtool_accepts_the_metrics_and_the_dashboards_queries(busy, tmp_path):
    text = fetch(f"{busy[0].page}/metrics")[1]
    done = run(service("promtool"), "check", "metrics", input=text)
    assert (done.returncode, done.stderr.strip()) == (0, "")

    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = [it["expr"].replace("$__rate_interval", "1m") for p in panels for it in p["targets"]]
    assert set(re.findall(r"shardwell_\w+", " ".join(queries))) <= set(re.findall(r"\w+", text))
    rules = [{"record": f"r{at}", "expr": it} for at, it in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    assert run(service("promtool"), "check", "rules", tmp_path / "rules").returncode == 0


def test_the_page_shows_the_whole_cluster_and_names_as_text(busy):
    page = chromium(busy[1].page, "--dump-dom", "--virtual-time-budget=3000")
    cells = [html.unescape(it) for it in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    assert {*NAMES, busy[0].address, busy[1].address, "coordinator", "running"} <= set(cells)
    assert f"Federation {html.escape(SCRIPT)}</h2><p>idle · 1 of 5 rounds" in page
    assert (cells.count(SCRIPT), page.count("<script"), ">ready<" in page) == (2, 1, True)
    assert (
        re.findall(
            r"https?:|//\w", "".join(fetch(f"{busy[0].page}/{it}")[1] for it in ("", "page.css"))
        )
        == []
    )


def test_names_are_harmless_in_logs_and_checkpoint_paths(busy, tmp_path):
    assert not [it for it in tmp_path.rglob("*") if re.search(r'[<>"\\]', it.name)]
    assert {it.name for it in tmp_path.iterdir()} == {"saved", "server-0.log", "server-1.log"}
    with (
        pytest.raises(sw.WorkerLostError),
        busy[2].job('a"b', rank=0, size=2, stall_timeout=0.2) as job,
    ):
        job.barrier()
    lines = [json.loads(it) for it in busy[0].log.read_text().splitlines()]
    assert [it for it in lines if it["level"] == "WARN" and 'job "a\\"b"' in it["message"]]


def test_a_straggler_waits_least(serve):
    server = serve()
    with sw.connect(server.address) as cluster, cluster.job(rank=1, size=2) as slow:
        code = "import shardwell as sw; sw.connect().job().barrier()"
        env = {"SHARDWELL_ADDRESS": server.address, "RANK": "0", "WORLD_SIZE": "2"}
        with background(sys.executable, "-c", code, env=env):
            wait_for(lambda: cluster.status()["jobs"][0]["workers"][0]["waited_seconds"] > 0.5)
            slow.barrier()
        assert cluster.status()["jobs"][0]["workers"][1]["waited_seconds"] == 0


def test_the_probes(serve):
    first = serve(*HTTP, "--servers", 2)
    assert [fetch(f"{first.page}/{it}")[0] for it in ("healthz", "readyz", "x")] == [200, 503, 404]
    serve("--join", first.address)
    assert fetch(f"{first.page}/readyz") == (200, "ready\n")
    assert fetch(first.page, method="POST")[0] == 405


def test_silent_connections_keep_no_probe_out(serve):
    page = serve(*HTTP).page
    with contextlib.ExitStack() as exits:
        silent = [exits.enter_context(dial(page.removeprefix("http://"))) for _ in range(500)]
        assert fetch(f"{page}/healthz")[0] == 200
        assert silent[0].recv(1) == b""


def test_off_loopback_the_page_needs_the_token(serve):
    for command in (["serve", "--listen", "127.0.0.1:0"], ["run"]):
        done = shardwell(*command, "--http", "0.0.0.0:0", *["true"] * (command == ["run"]))
        assert (done.returncode, "without a token" in done.stderr) == (2, True)
    page = serve("--http", "0.0.0.0:0", env={"SHARDWELL_TOKEN": "s3cret"}).page
    page = page.replace("0.0.0.0", "127.0.0.1")
    basic = "Basic " + base64.b64encode(b"anyone:s3cret").decode()
    for path in ("", "metrics", "page.json"):
        for given, status in [
            ("", 401),
            ("Bearer s3cre", 401),
            ("Bearer s3cret", 200),
            (basic, 200),
        ]:
            answer = fetch(f"{page}/{path}", Authorization=given)
            assert (answer[0], "s3cret" in answer[1]) == (status, False)
    assert fetch(f"{page}/healthz")[0] == 200
    with_login = page.replace("//", "//anyone:s3cret@")
    assert ">ready<" in chromium(with_login, "--dump-dom", "--virtual-time-budget=2000")


def test_on_loopback_another_sites_name_is_refused(serve):
    assert fetch(serve(*HTTP).page, Host="example.com")[0] == 401


def test_run_speaks_for_all_its_servers(tmp_path):
    code = """
        import sys, shardwell as sw
        sw.connect().sparse_table("t", 1).assign(range(50), [[1]] * 50)
        print("assigned")
        sys.stdin.read()
    """
    command = [SHARDWELL, "run", "--servers", 3, *HTTP, script(tmp_path, code)]
    with background(*command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        page = process.stderr.readline().split()[-1]
        assert "assigned" in process.stdout.readline()
        assert [metrics(page)(it) for it in ("server_up", "table_rows", "servers")] == [3, 50, 3]


def slices(path):
    return [it for it in json.loads(path.read_text())["traceEvents"] if it["ph"] == "X"]


def test_a_profile_has_each_request_with_its_laps(cluster, local, tmp_path):
    table = counter(cluster, dim=16)
    fill(table, 10)
    with cluster.profile(tmp_path / "trace.json"):
        table.push(range(50_000), np.ones((50_000, 16)), wait=False)
        table.pull(range(100))
    found = slices(tmp_path / "trace.json")
    for name, ids, working in [("push", 50_000, "update"), ("pull", 100, "lookup")]:
        starts = [at for at, it in enumerate(found) if it["name"] == name]
        assert sum(found[at]["args"]["ids"] for at in starts) == ids
        assert {found[at]["pid"] for at in starts} == set(range(1, len(local.pids) + 1))
        for at in starts:
            laps = list(itertools.takewhile(lambda it: "args" not in it, found[at + 1 :]))
            assert {"queueing", "network", working} <= {it["name"] for it in laps}
            assert sum(it["dur"] for it in laps) == pytest.approx(found[at]["dur"], abs=0.01)


def test_a_profile_fails_early_and_gives_way_to_a_newer_one(single, tmp_path):
    with pytest.raises(sw.InvalidInputError, match="absent"), single.profile(tmp_path / "absent/x"):
        pytest.fail("it began")
    with (
        pytest.raises(sw.UnavailableError, match="another profile"),
        single.profile(tmp_path / "old"),
        single.profile(tmp_path / "new"),
    ):
        counter(single).pull([1])
    assert slices(tmp_path / "new")[0]["name"] == "pull"


def test_the_profile_command_ends_at_ctrl_c(cluster, local, tmp_path):
    command = [SHARDWELL, "profile", "--seconds", 999, "--out", tmp_path / "trace"]
    with background(*command, env=local.env, stderr=subprocess.PIPE) as process:
        assert "recording" in process.stderr.readline()
        counter(cluster).pull([1])
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE), process.stdout.read()[:6]) == (0, "wrote ")
    assert [it["name"] for it in slices(tmp_path / "trace")].count("pull") == 1


def test_completions_help_and_the_version():
    complete = """source <("$0" completions bash); COMP_WORDS=(shardwell serve --tls-c)
        COMP_CWORD=2; _shardwell shardwell --tls-c serve; echo "${COMPREPLY[@]}" """
    assert "--tls-cert" in run("bash", "-c", complete, SHARDWELL).stdout.split()
    assert all("drain" in shardwell("completions", it).stdout for it in ("zsh", "fish"))
    text = shardwell("--help").stdout
    commands = set(re.findall(r"^  (\w+)  ", text, re.M)) - {"help"}
    assert len(commands) >= 9
    assert [it for it in commands if "Example" not in shardwell(it, "--help").stdout] == []
    assert shardwell("--version").stdout.split() == ["shardwell", sw.__version__]
