"""What a checkpoint holds, and how checkpoints follow one another."""

import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, contents, counter, fill, usage

import shardwell as sw

OPTIMIZERS = [
    sw.SGD(0.1, momentum=0.9, dampening=0.1),
    sw.Adagrad(0.1, lr_decay=0.1),
    sw.RowwiseAdagrad(0.1),
    sw.Adam(0.1, amsgrad=True),
    sw.AdamW(0.1),
    sw.Ftrl(0.1, l1=0.01),
]


def test_the_optimizers_state_survives_a_restart(tmp_path):
    with sw.local_cluster() as local, local.connect() as cluster:
        table = cluster.sparse_table("t", 1, optimizer=sw.Adagrad(lr=0.1), init=sw.Constant(1))
        table.push([7], [[3]])
        saved = cluster.save(tmp_path, extra=b"epoch 1")
    with sw.local_cluster() as local, local.connect() as cluster:
        restored = cluster.restore(tmp_path)
        table = cluster.sparse_table("t")
        table.push([7], [[4]])
        assert table.pull([7, 8]).ravel().tolist() == pytest.approx([0.82, 1])
    assert [restored] == [saved] == sw.checkpoints(tmp_path)
    assert (saved.number, saved.rows, saved.exact, saved.tables) == (1, 1, False, ["t"])
    assert saved.bytes == sum(it.stat().st_size for it in tmp_path.glob("*/*"))
    assert saved.extra == restored.extra == sw.checkpoints(tmp_path)[0].extra == b"epoch 1"


def train(tables, seed):
    random = np.random.default_rng(seed)
    for _ in range(5):
        for table in tables:
            ids = random.integers(-1500, 1500, 1000)
            table.push(ids, random.standard_normal((1000, 5)), clicks=random.integers(0, 2, 1000))
    return [(table.shrink(decay=0.9, min_score=0.3), contents(table)) for table in tables]


def test_another_number_of_servers_has_the_same_bits_and_trains_the_same(tmp_path):
    with sw.local_cluster(2) as local, local.connect() as cluster:
        tables = [
            cluster.sparse_table(
                f"{number}/../é",
                5,
                optimizer=optimizer,
                dtype=dtype,
                admit_after=2,
                track_scores=True,
            )
            for number, (optimizer, dtype) in enumerate(
                zip(OPTIMIZERS, ["float32", "float16", "bfloat16"] * 2, strict=True)
            )
        ]
        before = [rows for _, rows in train(tables, 0)]
        cluster.save(tmp_path)
        after = train(tables, 1)
    for servers in (1, 3):
        with sw.local_cluster(servers) as local, local.connect() as cluster:
            cluster.restore(tmp_path)
            tables = [cluster.sparse_table(name) for name in cluster.tables()]
            assert [contents(table) for table in tables] == before
            assert train(tables, 1) == after


def test_restore_replaces_its_own_tables_and_handles_go_on(local, cluster, tmp_path):
    first, second, other = (counter(cluster, name) for name in "abc")
    with local.connect() as another:
        handles = [first, another.sparse_table("a"), pickle.loads(pickle.dumps(first))]
        for table in (first, second, other):
            table.push([1], [[1]])
        assert cluster.save(tmp_path, tables=[first, "b"]).tables == ["a", "b"]
        for table in (first, second, other):
            table.push([1, 2], [[1], [1]])
        cluster.restore(tmp_path, tables=["a"])
        assert [len(table) for table in (first, second, other)] == [1, 2, 2]
        for table in handles:
            table.push(range(20), np.ones((20, 1)))
        assert first.pull([1, 2, 19]).ravel().tolist() == [-4, -3, -3]
    cluster.drop("b")
    cluster.restore(tmp_path)
    cluster.push({second: ([1], [[1]]), other: ([1], [[1]])}, wait=False)
    assert [table.pull([1]).item() for table in (first, second, other)] == [-1, -2, -3]


def test_a_save_beside_training_holds_whole_rows_from_while_it_ran(cluster, tmp_path):
    table, ids, ones = counter(cluster, dim=64), np.arange(20_000), np.ones((20_000, 64))
    table.push(ids, ones)
    pushes, done = [1], threading.Event()

    def work():
        while not done.is_set():
            table.push(ids, ones)
            pushes[0] += 1

    (worker := threading.Thread(target=work)).start()
    try:
        bounds = [
            (pushes[0], cluster.save(tmp_path, incremental=True), pushes[0] + 1) for _ in "123"
        ]
    finally:
        done.set()
        worker.join()
    bounds.append((pushes[0], cluster.save(tmp_path, incremental=True), pushes[0]))
    for least, checkpoint, most in bounds:
        cluster.restore(tmp_path, number=checkpoint.number)
        rows = -table.pull(ids, missing="error")
        assert (rows == rows[:, :1]).all()
        assert least <= rows.min() <= rows.max() <= most


def test_an_incremental_save_holds_what_changed(cluster, make, tmp_path):
    table, untouched = make(8), make(8)
    fill(table, 5000)
    fill(untouched, 100)
    assert cluster.save(tmp_path, incremental=True).parent is None
    fill(table, 50, start=4990)
    table.remove(range(30))
    second = cluster.save(tmp_path, incremental=True)
    assert (second.rows, second.parent) == (50, 1)
    expected = contents(table)
    cluster.restore(tmp_path)
    assert (contents(table), len(untouched)) == (expected, 100)
    assert cluster.save(tmp_path, incremental=True).rows == 0

    # The latest checkpoint is no longer what the tables come from.
    cluster.restore(tmp_path, number=1)
    assert cluster.save(tmp_path, incremental=True).rows == 5100
    assert cluster.save(tmp_path / "elsewhere", incremental=True).rows == 5100
    assert cluster.save(tmp_path, incremental=True).rows == 0


IDS = st.lists(st.integers(-20, 20), min_size=1, max_size=30)
OPERATIONS = st.one_of(
    st.tuples(st.sampled_from(["push", "push", "assign", "remove"]), IDS),
    st.tuples(st.sampled_from(["save", "save", "shrink", "clear", "restore"]), st.none()),
)


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(OPERATIONS, min_size=5, max_size=25),
    st.sampled_from([{}, {"max_rows": 15}, {"admit_after": 3}]),
)
def test_a_chain_restores_the_same_as_one_full_save(
    cluster, make, tmp_path_factory, operations, limits
):
    folder, table = tmp_path_factory.mktemp("chain"), make(2, track_scores=True, **limits)
    cluster.save(folder / "chain")
    for operation, ids in operations:
        match operation:
            case "push" | "assign":
                getattr(table, operation)(ids, np.outer(ids, [1, len(ids)]))
            case "remove":
                table.remove(ids)
            case "shrink":
                table.shrink(decay=0.8, min_score=0.1)
            case "clear":
                table.clear()
            case "restore":
                cluster.restore(folder / "chain")
            case "save":
                cluster.save(folder / "chain", incremental=True, keep=1)
    cluster.save(folder / "chain", incremental=True)
    cluster.save(folder / "full")
    seen = []
    for place in ("chain", "full"):
        cluster.restore(folder / place)
        cluster.sparse_table(table.name, max_rows=1000)
        now = contents(table), usage(cluster, table)["waiting"]
        table.push(range(-20, 21), np.ones((41, 2)))
        seen.append((now, contents(table), table.shrink(min_score=0.25)))
    cluster.drop(table.name)
    assert seen[0] == seen[1]


def test_keep_spares_what_is_needed_and_what_is_not_ours(cluster, make, tmp_path):
    table = make()

    def save(**options):
        fill(table, 10, start=len(table))
        cluster.save(tmp_path, **options)
        return [it.number for it in sw.checkpoints(tmp_path)]

    save()
    first = next(it for it in tmp_path.iterdir() if it.is_dir())
    theirs = [tmp_path / "notes.txt", first / "notes.txt", tmp_path / "checkpoint-1.json"]
    for path in theirs:
        path.write_text("mine")
    assert save(incremental=True, keep=1) == [1, 2]
    assert save(keep=2) == [1, 2, 3]
    assert save(incremental=True, keep=2) == [3, 4]
    assert save(keep=1) == [5]
    assert [it.name for it in first.iterdir()] == ["notes.txt"]
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert len(list(tmp_path.iterdir())) == 5
    assert cluster.restore(tmp_path).rows == len(table) == 50


def test_tables_of_all_sizes_share_files(tmp_path):
    """Some are read in pieces, and the rest in more spans than a reader holds at once."""
    with sw.connect() as cluster:
        tables = [counter(cluster, f"t{number:02}", 256) for number in range(60)]
        for number, table in enumerate(tables):
            fill(table, [100, 100, 100, 100, 0, 3, 1500][number % 7], start=number)
        saved = [table.pull(range(1600)) for table in tables]
        cluster.save(tmp_path)
        assert len(list(tmp_path.glob("*/*"))) < 15
        cluster.restore(tmp_path)
        for table, rows in zip(tables, saved, strict=True):
            assert (table.pull(range(1600)) == rows).all()


def test_a_relative_folder_is_the_callers(cluster, make, tmp_path, monkeypatch):
    fill(make(), 10)
    monkeypatch.chdir(tmp_path)
    cluster.save("runs/one", extra=b"x")
    [listed] = sw.checkpoints("runs/one")
    monkeypatch.chdir("runs")
    assert cluster.restore("one") == listed
    assert listed.extra == b"x"


def test_a_large_extra_arrives_whole(cluster, tmp_path):
    extra = np.random.default_rng(0).bytes(70 << 20)
    cluster.save(tmp_path, extra=extra)
    assert cluster.restore(tmp_path).extra == extra


def test_missing_ok(cluster, tmp_path):
    assert cluster.restore(tmp_path / "nothing", missing_ok=True) is None
    assert cluster.restore(tmp_path, missing_ok=True) is None
    assert sw.checkpoints(tmp_path) == []
    cluster.save(tmp_path)
    assert cluster.restore(tmp_path, number=2, missing_ok=True) is None
    with pytest.raises(sw.NotFoundError, match='no table "t"'):
        cluster.restore(tmp_path, tables=["t"], missing_ok=True)


@pytest.mark.parametrize(
    ("url", "options", "error", "why"),
    [
        ("", {}, sw.InvalidInputError, "1 to 4096 bytes"),
        (7, {}, sw.InvalidInputError, "url must be text"),
        ("ftp://host/x", {}, sw.InvalidInputError, "s3://, gs:// or az://"),
        ("s3://", {}, sw.InvalidInputError, "a bucket's name"),
        (Path("s3://bucket/x"), {}, sw.InvalidInputError, "not a Path"),
        ("a\0b", {}, sw.InvalidInputError, "NUL"),
        ("file/below", {}, sw.InvalidInputError, "Not a directory"),
        ("x", {"keep": 0}, sw.InvalidInputError, "keep"),
        ("x", {"extra": "text"}, sw.InvalidInputError, "extra must be bytes"),
        ("x", {"tables": "t"}, sw.InvalidInputError, "a list"),
        ("x", {"tables": ["t"]}, sw.NotFoundError, 'no table "t"'),
    ],
)
def test_a_wrong_save_makes_nothing(cluster, tmp_path, monkeypatch, url, options, error, why):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(error, match=why):
        cluster.save(url, **options)
    assert [it.name for it in tmp_path.iterdir()] == ["file"]


def test_the_golden_checkpoint_of_format_1(cluster, tmp_path):
    """Users' checkpoints look like this one, so it is never made again. See its README."""
    shutil.copytree(ROOT / "tests/golden/checkpoint-1", tmp_path / "copy")
    restored = cluster.restore(tmp_path / "copy")
    assert (restored.number, restored.parent, restored.extra) == (2, 1, b"golden")
    plain, rich = cluster.sparse_table("plain"), cluster.sparse_table("rich")
    assert sorted(contents(plain)) == [-(2**63), -1, 7]
    plain.push([7], [[4, 4]])
    assert plain.pull([7, -1]).ravel().tolist() == pytest.approx([0.82, 0.82, 5, 6])
    assert (rich.pull([1, 2]).tolist(), len(rich)) == ([[0.5] * 3, [0] * 3], 1)
    rich.push([1, 2], np.ones((2, 3)))
    assert rich.pull([1, 2]).tolist() == [[0] * 3, [0.5] * 3]
    assert (rich.shrink(min_score=1.19), rich.shrink(min_score=1.21)) == (1, 1)


def test_the_golden_checkpoint_of_format_3(cluster, tmp_path):
    shutil.copytree(ROOT / "tests/golden/checkpoint-3", tmp_path / "copy")
    assert cluster.restore(tmp_path / "copy").tables == ["a", "b"]
    assert cluster.sparse_table("a").pull(range(10)).ravel().tolist() == [0] + [1] * 9
    assert cluster.sparse_table("b").pull(range(10)).ravel().tolist() == [2] * 9 + [3]
    cluster.save(tmp_path / "copy", keep=1)
    assert [it.number for it in sw.checkpoints(tmp_path / "copy")] == [3]


def test_format_1_is_built_on_and_then_pruned(cluster, tmp_path):
    shutil.copytree(ROOT / "tests/golden/checkpoint-1", folder := tmp_path / "copy")
    cluster.restore(folder)
    tables = [cluster.sparse_table(name) for name in ("plain", "rich")]
    tables[0].push([9], [[1, 1]])
    saved = cluster.save(folder, incremental=True, keep=1)
    assert (saved.parent, saved.rows) == (2, 1)
    expected = [contents(table) for table in tables]
    cluster.restore(folder)
    assert [contents(table) for table in tables] == expected
    cluster.save(folder, keep=1)
    assert [it.number for it in sw.checkpoints(folder)] == [4]
