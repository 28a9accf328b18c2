"""Files that say what they are, data frames, and columns beyond the ends."""

import logging
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from edge_model import KIND, all_edges
from support import shardwell

import shardwell as sw

HASH = {"ids": "hash"}
MARKET = "%%MatrixMarket matrix coordinate"


@pytest.fixture(scope="module")
def local():
    with sw.local_cluster(2) as local:
        yield local


def write(folder, files):
    for name, text in files.items() if isinstance(files, dict) else [("edges", files)]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def named(*edges):
    return sorted((*sw.hash_ids(list(it)).tolist(), 1) for it in edges)


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        (
            {"p-0": "1,2\n", "p-1": "", "_temporary/0/p-0": "1,2\n", "_committed_1": "{}"},
            {},
            [(1, 2, 1)],
        ),
        (f"{MARKET} real general\n% note\n9 9 1\n1 2 0.5\n", {}, [(1, 2, 0.5)]),
        (
            f"{MARKET[1:]} pattern symmetric\n9 9 2\n2 1\n3 3\n",
            {},
            [(1, 2, 1), (2, 1, 1), (3, 3, 1)],
        ),
        (f"{MARKET} pattern symmetric\n9 9 1\n2 1\n", {"undirected": True}, [(1, 2, 1), (2, 1, 1)]),
        ("5.000000000000000000e+00 6.0\n1e+05 7\n", {}, [(5, 6, 1), (100_000, 7, 1)]),
        (
            "1::1193::5::978300760\n",
            {"columns": {"src": 0, "dst": 1, "weight": 2, "time": 3}},
            [(1, 1193, 5, 978300760, 0)],
        ),
        ("1 2 {'weight': 0.5, 'note': 'a, b'}\n3 4 {}\n", {}, [(1, 2, 0.5), (3, 4, 1)]),
        ("Source,Target,Type,Weight\n1,2,Undirected,3\n", {}, [(1, 2, 3), (2, 1, 3)]),
        ("# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n", {}, [(1, 2, 1)]),
        (
            "src,dst,t\n1,2,1970-01-01 01:00:01.5+01\n",
            {"columns": {"time": "t"}},
            [(1, 2, 1, 1_500_000_000, 0)],
        ),
        ("src,dst,edge_weight\n1,2,0.25\n", {}, [(1, 2, 0.25)]),
        ("u,i,t,label,features\n0,4,7.0,0,-0.1,0.2\n", {"columns": ("u", "i")}, [(0, 4, 1)]),
        ('src,dst,note\n1,2,"two\n3,4,lines"\n', {}, [(1, 2, 1)]),
        ("src,dst\n#ann,bo\n%cy,bo\n", HASH, named(("#ann", "bo"), ("%cy", "bo"))),
        ("ann\tlikes\tbo\n", HASH | {"columns": (0, 2)}, named(("ann", "bo"))),
    ],
)
def test_what_says_what_it_is_loads(graph, tmp_path, files, options, expected):
    assert graph.load_edges(write(tmp_path, files), **options) == len(expected)
    assert all_edges(graph) == expected


@pytest.mark.parametrize(
    ("files", "options", "why"),
    [
        ({"xaa": ",src,dst\n0,5,6\n", "xab": "1,7,8\n"}, {}, "xaa"),
        ("0 1 2 3 4\n1 2 3 4 5\n", {}, "5 fields and no header"),
        ("0,1,2\n5,6,0.5\n7,8,1.0\n", {}, "the header that pandas writes"),
        ("src;dst\n1.000;2.000\n", {}, "could mark thousands"),
        ("ann\tlikes\t7\n", HASH, "could be a relation"),
        ("id_1,id_2\n0,7\n", HASH, "stands above numbers"),
        ("follower,followee\nann,bo\n", HASH, "could be a header"),
        ({"p-0": "1,2\n", "_delta_log/0.json": "{}"}, {}, "has _delta_log"),
        ("src,dst,id\n1,2,7\n3,4,7\n", {"columns": {"edge_id": "id"}}, "id 7 is given twice"),
        ("src,dst,t\n1,2,31/12/2024\n", {"columns": {"time": "t"}}, "neither an int64 nor a date"),
    ],
)
def test_what_is_open_is_refused(graph, tmp_path, files, options, why):
    with pytest.raises(sw.InvalidInputError, match=why):
        graph.load_edges(write(tmp_path, files), **options)
    assert graph.num_nodes() == 0


def test_the_log_says_how_the_columns_were_read(graph, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "shardwell"):
        graph.load_edges(write(tmp_path, "To,From,note\n1,2,x\n"))
    assert 'the source is "From", the target is "To"; left out: "note"' in caplog.text


def test_edges_are_numbered_in_the_order_of_files_and_lines(local, cluster, tmp_path):
    ids = np.arange(900_000)
    for name, part in zip("abc", np.split(ids, 3), strict=True):
        pd.DataFrame({"src": part % 999, "dst": part, "t": -part}).to_csv(
            tmp_path / name, index=False
        )
    done = shardwell("graph", "load", "g", tmp_path, "--time", "t", env=local.env)
    assert done.returncode == 0, done.stderr
    [edges] = cluster.graph("g").edges()
    assert (
        len(edges.dst),
        (edges.edge_ids == edges.dst).all(),
        (edges.times == -edges.dst).all(),
    ) == (900_000, True, True)


FRAME = pd.DataFrame(
    {
        "user": [1, 2],
        "film": [8.0, 9.0],
        "when": pd.to_datetime(["1970-01-01 00:00:01", "1970-01-02 00:00:00"]),
        "key": [Decimal("70.00"), Decimal("2e18")],
        "x": [[0.5, 1], [2, 3]],
        "note": pd.Categorical(["a\nb", None]),
    }
)


def as_file(method, **options):
    def save(folder):
        getattr(FRAME.assign(key=[70, 2 * 10**18]) if method == "to_csv" else FRAME, method)(
            folder / "f", **options
        )
        return folder

    return save


@pytest.mark.parametrize(
    "source",
    [
        lambda _: FRAME,
        lambda _: FRAME.set_index("user"),
        lambda _: pl.from_pandas(FRAME),
        lambda _: pa.Table.from_pandas(FRAME).to_reader(1),
        lambda _: duckdb.from_arrow(pa.Table.from_pandas(FRAME)),
        as_file("to_csv"),
        as_file("to_parquet"),
        as_file("to_parquet", partition_cols=["user"], use_deprecated_int96_timestamps=True),
    ],
    ids=["pandas", "index", "polars", "arrow", "duckdb", "csv", "parquet", "partitions"],
)
def test_every_source_gives_times_ids_and_features(graph, tmp_path, source):
    columns = {"src": "user", "dst": "film", "time": "when", "edge_id": "key", "text": "note"}
    graph.load_edges(
        source(tmp_path), columns=columns, features={"x": ("float32", 2), "text": "string"}
    )
    assert all_edges(graph) == [(1, 8, 1, 10**9, 70), (2, 9, 1, 86_400 * 10**9, 2 * 10**18)]
    found = graph.features(["x", "text"], [70, 2 * 10**18], edge_type=KIND, default={"text": "?"})
    assert (found["x"].tolist(), found["text"]) == ([[0.5, 1], [2, 3]], ["a\nb", "?"])


def test_a_stream_that_fails_adds_nothing(graph):
    def batches():
        yield pa.record_batch({"src": [1], "dst": [2]})
        raise OSError("the disk is gone")

    schema = pa.schema({"src": pa.int64(), "dst": pa.int64()})
    with pytest.raises(Exception, match="the disk is gone"):
        graph.load_edges(pa.RecordBatchReader.from_batches(schema, batches()))
    with pytest.raises(sw.InvalidInputError, match="row 2: an id is empty"):
        graph.load_edges(pd.DataFrame({"src": [1, None], "dst": [2, 3]}))
    assert graph.num_nodes() == 0


@pytest.mark.parametrize(
    ("text", "options", "kind", "expected"),
    [
        ("v,id\nUp,1\n#Alive,2\n", {}, "string", ["Up", "#Alive"]),
        ("node\tv\n1\tann\n2\tbo\n", {}, "string", ["ann", "bo"]),
        ("id,c1_1,c11\n1,5,7\n2,6,8\n", {"columns": {"v": "c11"}}, ("int64",), [7, 8]),
        ('id,v\n1,"[0.5, 0.25]"\n2,"[1, 2]"\n', {}, ("float32", 2), [[0.5, 0.25], [1, 2]]),
        ("movieId,v\n1,true\n2,False\n", {"columns": {"id": "movieId"}}, ("bool",), [True, False]),
        (
            "1::Up, and away\n2::Heat\n",
            {"columns": {"id": 0, "v": 1}},
            "string",
            ["Up, and away", "Heat"],
        ),
    ],
)
def test_node_files(graph, tmp_path, text, options, kind, expected):
    assert graph.load_nodes(write(tmp_path, text), features={"v": kind}, **options) == 2
    assert np.asarray(graph.features("v", [1, 2])).tolist() == expected


def test_a_table_loads_vectors(cluster, tmp_path):
    table, vectors = cluster.sparse_table("t", 2), [[0.5, 1], [2, 3]]
    for source, options in [
        (pl.DataFrame({"id": [1, 2], "v": vectors}), {}),
        (pd.DataFrame(vectors).rename_axis("id").rename(columns=str, index=lambda it: it + 1), {}),
        (
            {"k": [1, 2], "e": vectors, "other": ["a", "b"]},
            {"columns": {"id": "k", "vector": "e"}},
        ),
        ({"id": torch.tensor([1, 2]), "v": torch.tensor(vectors)}, {}),
        (write(tmp_path / "a", "0.5 1 1\n2 3 2\n"), {"columns": {"id": 2}}),
        (write(tmp_path / "b", ",id,x,y\n0,1,0.5,1\n1,2,2,3\n"), {}),
        (write(tmp_path / "c", "1,0.5,1\n2,2,3\n"), {}),
        (write(tmp_path / "d", 'id,v\n1,"(0.5, 1)"\n2,"(2, 3)"\n'), {}),
    ]:
        table.clear()
        assert (table.load(source, **options), table.pull([1, 2]).tolist()) == (2, vectors)
    for bad, why in [([7.0], "1 numbers"), ([np.nan, 1], "id 4 is missing, or not finite")]:
        with pytest.raises(sw.InvalidInputError, match=why):
            table.load({"id": [3, 4], "v": [[1.0, 1], bad]})
    with pytest.raises(sw.InvalidInputError, match=r'"\(1.25\)", which is no float32'):
        table.load(write(tmp_path / "negative", "id,x,y\n3,(1.25),1\n"))
    assert len(table) == 2


@pytest.mark.parametrize("counts", ["", "3 2\n"], ids=["GloVe", "word2vec"])
def test_a_table_loads_word_vectors(cluster, tmp_path, counts):
    table = cluster.sparse_table("t", 2)
    assert table.load(write(tmp_path, counts + 'the 0.5 1 \n" 2 3 \n# 4 5 \n'), ids="hash") == 3
    assert table.pull(sw.hash_ids(["the", '"', "#"])).tolist() == [[0.5, 1], [2, 3], [4, 5]]


def test_a_file_that_is_named_twice_is_read_once(graph, tmp_path):
    assert graph.load_edges([write(tmp_path, "1,2\n"), tmp_path / "edges"]) == 1


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_a_damaged_parquet_file_is_refused_or_read(graph, tmp_path, compression):
    """Each byte in turn starts a number of some thousand millions."""
    table = pa.table({"id": range(50), "s": ["ab"] * 50})
    pq.write_table(
        table,
        path := tmp_path / "f",
        compression=compression,
        store_schema=False,
        write_statistics=False,
    )
    sound, errors = path.read_bytes(), []
    for at in range(4, len(sound) - 8):
        path.write_bytes(sound[:at] + b"\xfe\xff\xff\xff\x0f" + sound[at + 1 :])
        try:
            graph.load_nodes(path, features={"s": "bytes"})
        except sw.InvalidInputError as error:
            errors.append(str(error))
    assert sum("cannot be right" in it for it in errors) >= 4
