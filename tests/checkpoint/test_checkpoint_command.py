"""`shardwell checkpoint list`, `verify` and `export`, and progress on a terminal."""

import json
import os
import pty
import signal
import sys

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from support import background, contents, fill, script, shardwell

import shardwell as sw


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with sw.local_cluster(2) as local, local.connect() as cluster:
        tables = [
            cluster.sparse_table("wide", 100, optimizer=sw.Adam()),
            cluster.sparse_table('na"rrow', 3, optimizer=sw.Adagrad(), dtype="bfloat16"),
            cluster.sparse_table("empty", 2),
        ]
        for count, start in [(25_000, 0), (500, 24_800)]:
            for table in tables[:2]:
                fill(table, count, start)
                table.remove(range(start // 1000))
            cluster.save(folder, incremental=True)
        return folder, {table.name: contents(table) for table in tables}


def test_list(saved):
    lines = [it.split() for it in shardwell("checkpoint", "list", saved[0]).stdout.splitlines()]
    assert lines[0] == ["NUMBER", "SAVED", "KIND", "EXACT", "ROWS", "SIZE", "TABLES"]
    assert (lines[1][0], *lines[1][2:5]) == ("1", "full", "no", "50000")
    assert (lines[2][0], *lines[2][2:6]) == ("2", "on", "1", "no", "1000")


@pytest.mark.parametrize("name", ["wide", 'na"rrow', "empty"])
@pytest.mark.parametrize("kind", ["safetensors", "parquet"])
def test_exports_load_elsewhere(saved, tmp_path, name, kind):
    out = tmp_path / f"table.{kind}"
    done = shardwell("checkpoint", "export", saved[0], "--table", name, "--out", out)
    assert done.returncode == 0, done.stderr
    if kind == "parquet":
        read = pyarrow.parquet.read_table(out)
        ids, weights = read["id"].to_numpy(), read["weights"].to_numpy()
    else:
        read = safetensors.numpy.load_file(out)
        ids, weights = read["ids"], read["weights"]
    assert (ids.dtype, len(ids)) == (np.int64, len(saved[1][name]))
    assert {id: row.tobytes() for id, row in zip(ids, weights, strict=True)} == saved[1][name]


def test_damage_fails_verify_and_leaves_no_export(saved, tmp_path):
    folder = saved[0]
    assert shardwell("checkpoint", "verify", folder).stdout.count("is whole") == 2
    tables = json.loads((folder / "checkpoint-00000001.json").read_text())["checkpoint"]["tables"]
    segment = next(it for it in tables if it["name"] == "wide")["data"]["files"][0]
    [path] = folder.glob(f"*/{segment['id']}.rows")
    whole, at = path.read_bytes(), segment["offset"] + segment["bytes"] // 2
    path.write_bytes(whole[:at] + b"x" * 4 + whole[at + 4 :])
    try:
        verified = shardwell("checkpoint", "verify", folder, "--number", 2)
        out = tmp_path / "t.parquet"
        exported = shardwell("checkpoint", "export", folder, "--table", "wide", "--out", out)
    finally:
        path.write_bytes(whole)
    assert verified.stdout.count("cannot be restored") == 2
    for done in (verified, exported):
        assert (done.returncode, done.stderr.count(path.name)) == (1, 1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "status", "why"),
    [
        ("list {}/nowhere", 1, "nowhere does not exist"),
        ("verify .", 1, "has no checkpoint"),
        ("export {} --table t --out t.parquet", 1, 'no table "t", only ["empty"'),
        ("export {} --table wide --out t.csv", 2, ".safetensors or .parquet"),
        ("export {} --table wide --out no/t.parquet", 1, "no/t.parquet"),
        ("export {} --table wide --out t.parquet --number 9", 1, "no checkpoint 9"),
    ],
)
def test_wrong_calls(saved, tmp_path, arguments, status, why):
    done = shardwell("checkpoint", *arguments.format(saved[0]).split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert why in done.stderr


def test_a_long_save_shows_progress_on_a_terminal(tmp_path):
    code = """
        import os, signal, sys, shardwell as sw
        with sw.local_cluster() as local, local.connect() as cluster:
            os.kill(local.pids[0], signal.SIGSTOP)
            print(local.pids[0], flush=True)
            print(cluster.save(sys.argv[1]).number)
    """
    terminal, end = pty.openpty()
    command = (sys.executable, script(tmp_path, code), tmp_path / "saves")
    with background(*command, stderr=end, env={"TERM": "xterm"}) as saver:
        server, shown = int(saver.stdout.readline()), b""
        os.close(end)
        while b"saving" not in shown:
            shown += os.read(terminal, 1000)
        os.kill(server, signal.SIGCONT)
        assert saver.stdout.read() == "1\n"
    os.close(terminal)
