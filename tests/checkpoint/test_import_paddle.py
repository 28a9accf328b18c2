"""`shardwell checkpoint import-paddle`."""

import gzip
import shutil

import numpy as np
import pytest
from support import shardwell, shared


def import_paddle(folder, url, rule, dim=8, *more, table="t"):
    flags = ["--table", table, "--dim", dim, "--rule", rule, *more]
    return shardwell("checkpoint", "import-paddle", folder, url, *flags)


def real(name):
    return shared(f"data/paddle-checkpoints/{name}")


def parts(folder, *texts):
    folder.mkdir()
    for shard, text in enumerate(texts):
        (folder / f"part-000-{shard:05}").write_text(text)
    return folder


@pytest.mark.parametrize("name", ["sgd", "adagrad", "std_adagrad", "adam", "short_rows"])
def test_what_paddle_saved_reads_as_it_did_there(cluster, tmp_path, name):
    done = import_paddle(
        real(name) / "checkpoint/000", tmp_path, name.replace("short_rows", "adagrad")
    )
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in (real(name) / "expected.tsv").read_text().splitlines()]
    ids, rows = [int(it[0]) for it in lines], np.array([it[1:] for it in lines], np.float32)
    cluster.restore(tmp_path)
    table = cluster.sparse_table("t")
    assert len(table) == len(ids)
    np.testing.assert_allclose(table.pull(ids, missing="error"), rows, rtol=1e-5)
    table.push(ids, np.ones_like(rows))
    assert np.abs(table.pull(ids) - rows).max() < 0.06
    assert table.pull(ids).mean() < rows.mean()


def adam_step(m, v, steps):
    """How far Paddle's Adam moves a weight for a gradient of 2."""
    m, v = 0.9 * m + 0.2, 0.999 * v + 0.004
    return 0.001 * np.sqrt(1 - 0.999 ** (steps + 1)) / (1 - 0.9 ** (steps + 1)) * m / np.sqrt(v)


POWERS = f"{0.9**4:.6} {0.999**4:.6}"


@pytest.mark.parametrize(
    ("rule", "numbers", "steps"),
    [
        ("sgd", "1 1 1", [0.1] * 3),
        ("adagrad", "1 8 1 1 2", [0.1 * np.sqrt(3 / (3 + 4 + 4))] * 3),
        ("std_adagrad", "1 8 1 1 2 5", 0.1 * np.sqrt(3 / (3 + np.array([8, 2, 5]) + 4))),
        (
            "adam",
            f"1 .1 .2 {POWERS} 1 1 .3 .4 .5 .6 {POWERS}",
            adam_step(np.array([0.1, 0.3, 0.4]), np.array([0.2, 0.5, 0.6]), 3),
        ),
        (
            "shared_adam",
            f"1 .1 .2 {POWERS} 1 1 .3 .5 {POWERS}",
            adam_step(np.array([0.1, 0.3, 0.3]), np.array([0.2, 0.5, 0.5]), 3),
        ),
    ],
)
def test_training_goes_on_from_the_state_and_the_scores(single, tmp_path, rule, numbers, steps):
    folder = parts(tmp_path / "000", "", f"{2**64 - 1} 0 0 1.6 1.2e1 2 {numbers}\r\n\n")
    assert import_paddle(folder, tmp_path / "out", rule, 3).returncode == 0
    single.restore(tmp_path / "out")
    table = single.sparse_table("t")
    table.push([-1], [[2, 2, 2]])
    np.testing.assert_allclose(1 - table.pull([-1])[0], steps, rtol=1e-3)
    assert (table.shrink(min_score=3.09), table.shrink(min_score=3.11)) == (0, 1)


def test_several_tables_make_one_checkpoint(single, tmp_path):
    many = "".join(f"{id} 0 0 0 1 0 {' '.join([str(id)] * 200)}\n" for id in range(50_000))
    assert import_paddle(parts(tmp_path / "0", many), tmp_path / "out", "sgd", 200).returncode == 0
    import_paddle(
        parts(tmp_path / "1", "5 0 0 0 1 0 1\n"), tmp_path / "out", "sgd", 1, "--lr", 2, table="u"
    )
    assert single.restore(tmp_path / "out").tables == ["t", "u"]
    assert (single.sparse_table("t").pull(range(50_000)) == np.arange(50_000)[:, None]).all()
    single.sparse_table("u").push([5], [[1]])
    assert single.sparse_table("u").pull([5]).item() == -1


@pytest.mark.parametrize(
    ("name", "rule", "dim"),
    [
        ("adam", "adam", 9),
        ("sgd", "adagrad", 8),
        ("sgd", "adagrad", 6),
        ("std_adagrad", "adam", 4),
        ("short_rows", "sgd", 10),
    ],
)
def test_a_wrong_dim_or_rule_names_the_file_and_line(tmp_path, name, rule, dim):
    done = import_paddle(real(name) / "checkpoint/000", tmp_path, rule, dim)
    assert done.returncode == 1
    assert "/part-000-00000.gz:" in done.stderr
    assert "--dim and --rule" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("damage", ["cut", "emptied", "cut before gzip", "missing", "twice"])
def test_a_damaged_table_is_refused(tmp_path, damage):
    folder = shutil.copytree(
        real("sgd") / "checkpoint/000", tmp_path / "000", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    path = folder / "part-000-00001.gz"
    whole, why = path.read_bytes(), "part-000-00001.gz:"
    match damage:
        case "cut" | "emptied":
            path.write_bytes(whole[: -3 if damage == "cut" else 0])
        case "cut before gzip":
            path.write_bytes(gzip.compress(gzip.decompress(whole)[:-2]))
        case "missing":
            path.unlink()
            why = "00001 is missing"
        case "twice":
            path.with_suffix("").write_bytes(gzip.decompress(whole))
            why = "is also at"
    done = import_paddle(folder, tmp_path / "out", "sgd")
    assert (done.returncode, why in done.stderr) == (1, True), done.stderr
    assert list(tmp_path.glob("out/*")) == []


@pytest.mark.parametrize(
    ("line", "flags", "why"),
    [
        ("-1 0 0 0 1 0 1\n", [], ':1: the id "-1"'),
        ("1 0 0 0 1 0 nan\n", [], ':1: "nan" is not a finite number'),
        ("1 0 0 0 1 0 1\n", ["--betas", 0.9, 0.99], "only for Adam"),
        ("1 0 0 0 1 0 1\n", ["--lr=-1"], "lr must not be negative"),
        (None, [], "give one table's folder"),
    ],
)
def test_other_mistakes(tmp_path, line, flags, why):
    folder = parts(tmp_path / "000", *([line] if line else []))
    assert why in import_paddle(folder, tmp_path / "out", "sgd", 1, *flags).stderr
    assert not list(tmp_path.glob("out/*"))


def test_a_state_that_overflows_in_the_conversion_is_refused(tmp_path):
    folder = parts(tmp_path / "000", "1 0 0 0 1 0 1 3e38\n")
    done = import_paddle(folder, tmp_path / "out", "adagrad", 1, "--initial-g2sum", 3e38)
    assert ":1: its optimizer's state is beyond float32" in done.stderr
