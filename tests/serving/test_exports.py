"""Exports, against the live table, FBGEMM's operators and the safetensors package."""

import json
import multiprocessing
import os
import pickle
import shutil
import struct
import sys

import fbgemm_gpu  # noqa: F401
import numpy as np
import psutil
import pytest
import safetensors
import safetensors.numpy
import torch
from support import ROOT, fill, own_disk, run, script, shardwell

import shardwell as sw

GOLDEN = ROOT / "tests/golden"
DTYPES = ["float32", "float16", "int8", "int4"]
EDGES = [0, 1, -1, 2**63 - 1, -(2**63)]
fbgemm = torch.ops.fbgemm


@pytest.fixture
def cluster():
    with sw.connect() as cluster:
        yield cluster


@pytest.fixture
def out(tmp_path):
    return tmp_path / "t.safetensors"


def random_ids(count, seed=0):
    return np.append(EDGES, np.random.default_rng(seed).integers(-(2**63), 2**63, count))[:count]


def stored(rows, dtype):
    """What the oracles store for these rows, and what they read that as."""
    rows = torch.tensor(rows)
    if dtype == "int8":
        packed = fbgemm.FloatToFused8BitRowwiseQuantized(rows)
        return packed.numpy(), fbgemm.Fused8BitRowwiseQuantizedToFloat(packed).numpy()
    if dtype == "int4":
        packed = fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 4)
        return packed.numpy(), fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, 4).numpy()
    packed = rows.to(getattr(torch, dtype))
    return packed.numpy(), packed.float().numpy()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [8, 64, 200])
def test_the_bytes_are_the_oracles(make, out, dim, dtype):
    table, ids, generator = make(dim), random_ids(2000), np.random.default_rng(dim)
    scales, shifts = 10 ** generator.uniform(-9, 3.5, (2, len(ids), 1))
    rows = generator.standard_normal((len(ids), dim)) * scales + shifts * (ids % 2)[:, None]
    rows[:3] = [[0], [0.1], [-7]]
    table.assign(ids, rows)
    assert table.export(out, dtype) == len(ids)

    tensors = safetensors.numpy.load_file(out)
    assert sorted(tensors["ids"]) == sorted(ids)
    packed, unpacked = stored(table.pull(tensors["ids"]), dtype)
    np.testing.assert_array_equal(tensors["weights"], packed, strict=True)
    np.testing.assert_array_equal(sw.open_export(out).pull(tensors["ids"]), unpacked, strict=True)


@pytest.mark.parametrize("count", [0, 1, 8, 9, 20_000])
@pytest.mark.parametrize(("dtype", "error"), zip(DTYPES, [0, 1e-3, 5e-3, 0.07], strict=True))
def test_it_reads_as_the_table_does(make, out, count, dtype, error):
    table, ids = make(3, init=sw.Normal(seed=4)), random_ids(count)
    table.assign(ids, np.random.default_rng(0).uniform(-1, 1, (count, 3)))
    table.export(out, dtype=dtype)
    export = sw.open_export(out)
    export.verify()
    assert (export.name, export.dim, export.dtype, len(export)) == (table.name, 3, dtype, count)
    assert export.settings == table.settings

    asked = np.concatenate([ids, random_ids(500, seed=1), ids]).reshape(-1, 2)
    assert (export.contains(asked) == table.contains(asked)).all()
    for missing in ("init", "zeros"):
        rows = export.pull(asked, missing=missing)
        np.testing.assert_allclose(rows, table.pull(asked, missing=missing), atol=error, rtol=0)
    with pytest.raises(sw.NotFoundError, match=r"no row for id 77$"):
        export.pull([*ids[:3], 77], missing="error")
    batches = list(export.items(7000))
    assert sorted(id for some, _ in batches for id in some) == sorted(ids)
    assert all((export.pull(some) == rows).all() and len(some) <= 7000 for some, rows in batches)


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "bfloat16"}, {"init": sw.Uniform(1, 2, seed=2**63 - 1)}, {"admit_after": 2}],
    ids=str,
)
def test_unseen_ids_have_the_tables_bits(make, out, settings):
    table = make(5, **{"init": sw.Normal(), **settings})
    table.push([7], np.ones((1, 5)))
    table.export(out, "int4")
    assert (sw.open_export(out).pull(EDGES) == table.pull(EDGES)).all()
    assert len(sw.open_export(out)) == len(table)


def test_it_has_the_settings_of_now_and_unrounded_rows(out):
    with sw.local_cluster() as local, local.connect(wire_dtype="bfloat16") as cluster:
        old = cluster.sparse_table("t", 1)
        cluster.sparse_table("t", 1, init=sw.Constant(3), replace=True).assign([1], [[1.001]])
        old.export(out)
    assert sw.open_export(out).pull([1, 2]).tolist() == [[np.float32(1.001)], [3]]


def test_a_large_table_gives_one_file_from_any_source(tmp_path):
    """Its slots do not fit the writer's memory."""
    with sw.local_cluster(3, replicas=2) as local, local.connect() as cluster:
        table = cluster.sparse_table("t", 1024, optimizer=sw.SGD(lr=1))
        fill(table, 12_000)
        cluster.save(tmp_path / "run")
        table.remove(range(100))
        fill(table, 300, start=11_900)
        cluster.save(tmp_path / "run", incremental=True)
        live, saved = tmp_path / "live.safetensors", tmp_path / "saved.safetensors"
        table.export(live)
        shardwell("checkpoint", "export", tmp_path / "run", "--table", "t", "--out", saved)
        assert live.read_bytes() == saved.read_bytes()
        assert (sw.open_export(live).pull(range(13_000)) == table.pull(range(13_000))).all()


def test_other_programs_can_use_the_index(make, out):
    table, ids = make(), random_ids(1000)
    table.assign(ids, np.arange(1000)[:, None])
    table.export(out)
    tensors = safetensors.numpy.load_file(out)
    bits = ids.view(np.uint64)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    for number, hash in enumerate((bits ^ bits >> 31).tolist()):
        bucket = hash * (len(tensors["index"]) - 1) >> 64
        start, end = tensors["index"][bucket : bucket + 2]
        assert tensors["weights"][start:end][tensors["ids"][start:end] == ids[number]] == number
    with safetensors.safe_open(out, "numpy") as file:
        assert (file.metadata()["version"], file.metadata()["dtype"]) == ("2", "float32")


NAMES = [
    "plain",
    "model/a.weight",
    "../up",
    ".hidden",
    "a%2Fb",
    "a/b",
    "名前",
    "/" * 255,
    "/" * 254,
]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_every_table_of_a_checkpoint(cluster, tmp_path, dtype):
    for number, name in enumerate(NAMES):
        cluster.sparse_table(name, 2).assign([number], [[number, number]])
    cluster.dense_table("dense/w", np.arange(20_000).reshape(2, -1) % 999)
    cluster.graph("g").add_edges([1], [2])
    cluster.save(tmp_path / "run")
    folder = tmp_path / "new/exports"
    done = shardwell("checkpoint", "export", tmp_path / "run", "--out", folder, "--dtype", dtype)
    assert (done.returncode, done.stdout.count("wrote")) == (0, len(NAMES) + 1), done.stderr
    assert len(list(folder.glob("[!.]*.safetensors"))) == len(os.listdir(folder)) == len(NAMES) + 1
    for number, name in enumerate(NAMES):
        export = sw.open_export(folder, name)
        assert (export.name, export.dtype, export.pull(number)[1]) == (name, dtype, number)
    dense = safetensors.numpy.load_file(folder / "dense%2Fw.safetensors")["weights"]
    assert (dense == cluster.dense_table("dense/w").pull()).all()
    assert (dense.dtype == np.float32) == ("in float32" in done.stdout) == (dtype == "int8")
    with pytest.raises(sw.InvalidInputError, match="say which table"):
        sw.open_export(folder)
    with pytest.raises(sw.InvalidInputError, match="dense table with the safetensors package"):
        sw.open_export(folder, "dense/w")


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("--out all --dtype float16", "1e5 in the row of id 7, which is too large for float16"),
        ("--out t.safetensors --table z --dtype int4", "too large for int4"),
        ("--out t.safetensors --table w --dtype int8", "as float32 or float16"),
        ("--out t.parquet --table z --dtype int8", "Parquet gets float32"),
        ("--out t.safetensors", "name it, or export all into a folder"),
        ("--out all --dtype int2", '"int8" or "int4", not "int2"'),
    ],
)
def test_wrong_commands_write_nothing(cluster, tmp_path, arguments, why):
    cluster.dense_table("w", np.ones(3))
    cluster.sparse_table("z", 1).assign([7], [[1e5]])
    cluster.save(tmp_path / "run")
    (work := tmp_path / "work").mkdir()
    done = shardwell("checkpoint", "export", tmp_path / "run", *arguments.split(), cwd=work)
    assert (done.returncode, done.stdout) == (2, "")
    assert why in done.stderr
    assert [it for it in work.rglob("*") if it.is_file()] == []


def test_a_refused_export_leaves_the_old_file(make, out, tmp_path):
    table = make(2)
    table.assign([1], [[-3e38, 3e38]])
    table.export(out)
    for arguments, error, why in [
        ((out, "int8"), sw.InvalidInputError, "too large for int8"),
        ((out, "int16"), sw.InvalidInputError, "dtype must be one of"),
        ((tmp_path / "t.bin",), sw.InvalidInputError, "must end in .safetensors"),
        ((tmp_path / "no/t.safetensors",), sw.UnavailableError, "cannot write .*no/t"),
    ]:
        with pytest.raises(error, match=why):
            table.export(*arguments)
    assert list(tmp_path.iterdir()) == [out]
    assert (sw.open_export(out).pull([1]) == table.pull([1])).all()


def test_a_full_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    code = f"""
        import os, numpy as np, shardwell as sw
        table = sw.connect().sparse_table("t", 64)
        table.assign(range(9000), np.ones((9000, 64)))
        try:
            table.export("{disk}/t.safetensors")
        except sw.UnavailableError as error:
            print(error, os.listdir("{disk}"))
    """
    done = run(*own_disk(disk, "1m"), sys.executable, script(tmp_path, code))
    assert done.stdout.endswith("No space left on device (os error 28) []\n"), done.stderr


def test_opening_reads_no_rows_and_pages_are_shared(make, out):
    table = make(256)
    fill(table, 30_000)
    table.export(out)

    def mapping():
        return next(it for it in psutil.Process().memory_maps() if it.path == str(out))

    export = sw.open_export(out)
    assert mapping().rss < out.stat().st_size / 4
    export.verify()
    assert (mapping().rss >= out.stat().st_size, mapping().anonymous) == (True, 0)


def row_seven(export):
    return export.pull(7).tolist()


def test_other_processes_get_it_by_its_path(make, tmp_path, monkeypatch):
    table = make(2)
    table.assign([7], [[1, 2]])
    monkeypatch.chdir(tmp_path)
    table.export("t.safetensors")
    export = sw.open_export("t.safetensors")
    monkeypatch.chdir("/")
    assert row_seven(pickle.loads(pickle.dumps(export))) == [1, 2]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(row_seven, [export]) == [1, 2]


def test_a_file_that_is_replaced_or_overwritten_while_open(make, out, tmp_path):
    table = make(2)
    table.assign([7], [[1, 2]])
    table.export(out)
    old = sw.open_export(out)
    shutil.copy(out, tmp_path / "copy")
    table.assign([7], [[3, 4]])
    table.export(out)
    new = sw.open_export(out)
    assert (row_seven(old), row_seven(new)) == ([1, 2], [3, 4])
    for overwrite in (lambda: shutil.copy(tmp_path / "copy", out), lambda: out.write_bytes(b"")):
        overwrite()
        with pytest.raises(sw.CorruptCheckpointError, match="overwritten while open"):
            row_seven(new)


def test_no_damage_goes_unseen(make, out, tmp_path):
    table, ids = make(4), random_ids(700)
    table.assign(ids, np.random.default_rng(0).standard_normal((700, 4)))
    table.export(out, "int8")
    whole, generator = out.read_bytes(), np.random.default_rng(0)
    places = [*range(600), *generator.integers(0, len(whole), 300), *range(-20, 0)]
    flips = ((at % len(whole), 1 << generator.integers(8)) for at in places)
    files = [whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at, bit in flips]
    files += [whole[:end] for end in (0, 7, 8, 100, 5000, -1)] + [whole + b"\0"]
    for number, damaged in enumerate(files):
        (path := tmp_path / f"{number}.safetensors").write_bytes(damaged)
        with pytest.raises(sw.CorruptCheckpointError, match=path.name):
            sw.open_export(path).pull(ids)
        with pytest.raises(sw.CorruptCheckpointError, match=path.name):
            sw.open_export(path).verify()
        path.unlink()


def with_metadata(path, **changes):
    whole = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", whole)[0]
    header = json.loads(whole[8:end])
    header["__metadata__"] |= changes
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + whole[end:]


def old_export(ids, weights):
    tensors = {"ids": np.array(ids), "weights": np.array(weights, np.float32)}
    return safetensors.numpy.save(tensors, {"table": "t"})


@pytest.mark.parametrize(
    ("contents", "why"),
    [
        (lambda path: with_metadata(path, version="3"), "version 3, which needs a newer Shardwell"),
        (lambda path: with_metadata(path, settings="{}"), "settings are damaged"),
        (lambda path: with_metadata(path, dtype="int4"), "not those of an export"),
        (lambda path: path.read_bytes()[:-9], r"cut short, at \d+ of \d+ bytes"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (lambda _: b"PAR1" + bytes(50), "it is Parquet"),
        (lambda _: safetensors.numpy.save({"a": np.ones(2)}), "not an export of Shardwell's"),
        (lambda _: old_export([1, 1], [[1], [2]]), "id 1 is there twice"),
        (lambda _: old_export([1], [[np.nan]]), "not finite"),
    ],
)
def test_errors_name_the_cause(out, contents, why):
    out.write_bytes(contents(GOLDEN / "export-2/int8.safetensors"))
    with pytest.raises(sw.CorruptCheckpointError, match=why):
        sw.open_export(out).pull([1])


def test_what_is_no_file(out):
    with pytest.raises(sw.NotFoundError, match=out.name):
        sw.open_export(out)
    os.mkfifo(out)
    with pytest.raises(sw.InvalidInputError, match="not a file"):
        sw.open_export(out)


def test_the_golden_exports_of_version_1():
    export = sw.open_export(GOLDEN / "export-1/plain.safetensors")
    assert (export.name, export.dtype, len(export), export.settings) == (
        "plain",
        "float32",
        3,
        None,
    )
    np.testing.assert_allclose(export.pull([7, -1, -(2**63)]), [[0.9, 0.9], [5, 6], [0.9, 0.9]])
    assert export.pull([8], missing="zeros").tolist() == [[0, 0]]
    with pytest.raises(sw.NotFoundError, match=r'id 8, .* missing="zeros"'):
        export.pull([8])
    with pytest.raises(sw.InvalidInputError, match="no checksums"):
        export.verify()
    dense = safetensors.numpy.load_file(GOLDEN / "export-1/weights.safetensors")
    assert dense["weights"].tolist() == [[-1, 0, 1], [2, 3, 4], [5, 6, 7]]


def make_golden(cluster):
    table = cluster.sparse_table("golden", 3, init=sw.Uniform(-1, 1, seed=5))
    table.assign(range(-50, 50), np.arange(-50, 50)[:, None] + [0, 255, 17])
    return table


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_golden_exports_of_version_2(cluster, dtype):
    export, table = sw.open_export(GOLDEN / f"export-2/{dtype}.safetensors"), make_golden(cluster)
    export.verify()
    assert (export.dtype, len(export), export.settings) == (dtype, 100, table.settings)
    assert (export.pull(range(-60, 60)) == table.pull(range(-60, 60))).all()
