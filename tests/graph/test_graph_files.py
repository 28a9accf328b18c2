"""Edge and node files, as people have them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from support import edges_of, shardwell, shared

import shardwell as sw

CLEAN = "1\t2\t0.5\n18446744073709551615\t3\t200\n1\t2\t0\n"
EDGES = [(-1, 3, 200), (1, 2, 0), (1, 2, 0.5)]
LINES = [line.split("\t") for line in CLEAN.splitlines()]


@pytest.fixture(scope="module")
def local():
    with sw.local_cluster(2) as local:
        yield local


def zipped(text):
    # With the time in it, two pytest workers could name the same test differently.
    return gzip.compress(text.encode(), mtime=0)


def written(header, form):
    return header + "".join(form.format(*it) + "\n" for it in LINES)


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.replace("\t", separator) for separator in ("\t", ",", ";", " ", "   ", " , ", "|")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\t\n", " \n")),
        *(
            CLEAN.replace("\n", "\r\n").encode(it)
            for it in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
        ),
        CLEAN.rstrip(),
        zipped(CLEAN[:9]) + zipped(CLEAN[9:]),
        b"# caf\xe9\n% more\n\n" + CLEAN.encode() + b"#end",
        CLEAN.replace("200", "2E+2").replace("0.5", "5e-1").replace("18446744073709551615", "-1"),
        written("", '"{0}","{1}","{2}",'),
        written("Weight;note;TO;From\n", '{2};"a; ""b""";{1};{0}'),
        written(",Source,Target,weight\n", "7,{0},{1},{2}"),
    ],
)
def test_every_form_gives_the_same_graph(graph, tmp_path, content):
    (path := tmp_path / "edges").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    assert (graph.load_edges(path), edges_of(graph)) == (3, EDGES)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("My graph\nsrc,dst\n1,2\n", ":1: this line is above the header"),
        ("Edges\n1,2\n", ':1: "Edges" is not two ids'),
        ("user,item\n1,2\n", ":1: .*name its columns"),
        ("1;2;0,5\n", ":1: .*decimals with a point"),
        ("1,2,0,5\n", ":1: .*decimal comma"),
        ("src,dst,weight\n1,2,0,5\n", ":2: it has 4 fields"),
        (CLEAN + "1.5\t2\t1\n", ':4: the id "1.5" is not a 64-bit integer'),
        (CLEAN + f"{2**64}\t2\t1\n", ":4: .*not a 64-bit integer"),
        (CLEAN + "1\t2\t-1\n", ":4: the weight -1.0 is negative"),
        (CLEAN + "1\t2\tNaN\n", ":4: the weight NaN"),
        (CLEAN + "1\t2\t\n", ":4: the weight is empty"),
        ("1,2,\n3,4,5\n", ":2: .*an empty weight"),
        (CLEAN + "1\n", ":4: it has 1 fields"),
        (CLEAN + '"1\t2\t1\n', ":4: a quote is not closed"),
        ("%%MatrixMarket matrix array real general\n2 1\n1\n2\n", ":2: of Matrix Market's"),
        ("%%MatrixMarket matrix coordinate real general\n9 9 2\n1 2 3\n", " announces 2 entries"),
        ("1 2 0.5 2024-01-01 x\n", ":1: it has 5 fields and no header"),
        ("# SRC DST UNIXTS\n1 2 1082040961\n", ':1: is "UNIXTS" the weight'),
        ("1 2 1082040961\n", ":1: 1082040961 may be a time"),
        ("src,dst,rating\n1,2,5\n", ':1: is "rating" the weight'),
        ("src,dst,weight\n1,2,1\n#N/A,3,1\n", ':3: the id "#N/A"'),
        ("src,dst,weight\n1,2,1\nsrc,dst,weight\n", ":3: it repeats the header"),
        ("#1,2,3\n4,5,6\n", ":1: this could be a comment or a row"),
        ("1.23457E+11,2,1\n", ":1: .*may have lost digits"),
        (",src,dst,weight\n0,5,6,1\n", ":1: here .* but in .*/a"),
        (zipped(CLEAN)[:-5], ":1: the file is cut"),
        (CLEAN.encode("utf-16")[:-1], r":\d: .*not valid UTF-16"),
        (b"PAR1 and no more", ": it is not valid Parquet"),
    ],
)
def test_what_is_wrong_is_refused_with_its_line_and_adds_nothing(
    cluster, graph, tmp_path, content, why
):
    (tmp_path / "a").write_text(CLEAN)
    (tmp_path / "b").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(sw.InvalidInputError, match=f"/b{why}"):
        graph.load_edges(tmp_path)
    assert (graph.num_nodes(), [it["staged_steps"] for it in cluster.status()["servers"]]) == (
        0,
        [0, 0],
    )


@pytest.mark.parametrize("content", ["", "# nothing\nsrc,dst\n"])
def test_a_load_without_any_edge_is_refused(graph, tmp_path, content):
    (tmp_path / "a").write_text(content)
    with pytest.raises(sw.InvalidInputError, match="no edges"):
        graph.load_edges(tmp_path)


def test_lines_are_counted_across_blocks(graph, tmp_path):
    (path := tmp_path / "big").write_bytes(b"1234\t56789\r\n" * 700_000)
    assert graph.load_edges(path) == graph.degree([1234]) == 700_000
    path.write_bytes(path.read_bytes() + b"x\t1\r\n")
    with pytest.raises(sw.InvalidInputError, match="big:700001: "):
        graph.load_edges(path)
    assert graph.num_edges() == 700_000


def test_files_globs_folders_and_lists(graph, tmp_path):
    for name in ("a.tsv", "b.tsv", ".hidden", "_SUCCESS"):
        (tmp_path / name).write_text(CLEAN if name.endswith("tsv") else "")
    paths = [tmp_path, f"{tmp_path}/*.tsv", [tmp_path / "a.tsv", f"{tmp_path}/b*"]]
    assert [graph.load_edges(it) for it in paths] == [6] * 3
    for missing in (tmp_path / "c.tsv", tmp_path / "*.csv"):
        with pytest.raises(sw.NotFoundError, match=r"[ct]sv"):
            graph.load_edges([tmp_path, missing])
    assert graph.num_edges() == 18


def test_links_in_a_folder(graph, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a").write_text(CLEAN)
    (tmp_path / "b").symlink_to("deep/a")
    (tmp_path / ".#b").symlink_to("nowhere")
    assert graph.load_edges(tmp_path) == 6
    (tmp_path / "deep/up").symlink_to("..")
    with pytest.raises(sw.InvalidInputError, match="deep/up: it is a link back"):
        graph.load_edges(tmp_path)


def test_options(local, cluster, graph, tmp_path):
    (path := tmp_path / "e").write_text('rating,user,item\n2,ann lee,"x,y"\n3,bo,bo\n')
    ann, xy, bo = sw.hash_ids(["ann lee", "x,y", "bo"]).tolist()
    graph.load_edges(path, columns=["User", "item", "rating"], ids="hash", reverse=True)
    assert edges_of(graph) == sorted([(xy, ann, 2), (bo, bo, 3)])
    path.write_text("1\t2\n3\t3\t4\n")
    done = shardwell(
        "graph", "load", "other", path, "--undirected", "--edge-type", "a,b,a", env=local.env
    )
    assert done.stdout == 'added 3 edges to graph "other"\n'
    assert edges_of(cluster.graph("other"), ("a", "b", "a")) == [(1, 2, 1), (2, 1, 1), (3, 3, 4)]
    done = shardwell("graph", "load", "other", path, "--columns", "0,5", env=local.env)
    assert (done.returncode, "/e:1: " in done.stderr) == (1, True)


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "lz4", "brotli", None])
def test_parquet(graph, tmp_path, compression):
    frame = pd.DataFrame(
        {"Weight": [0.5, 200, 0], "dst": np.int32([2, 3, 2]), "src": np.uint64([1, 2**64 - 1, 1])}
    )
    frame.to_parquet(path := tmp_path / "edges", compression=compression)
    assert (graph.load_edges(path), edges_of(graph)) == (3, EDGES)
    frame.assign(Weight=[1, None, 1]).to_parquet(path)
    with pytest.raises(sw.InvalidInputError, match="edges, row 2: the weight is empty"):
        graph.load_edges(path)


def test_a_parquet_node_file_with_binary_or_float_ids(graph, tmp_path):
    path = tmp_path / "nodes"
    pd.DataFrame({"id": [b"ann"], "s": [b"hi"], "unused": [b"\xff"]}).to_parquet(path)
    assert graph.load_nodes(path, features={"s": "string"}, ids="hash") == 1
    assert graph.features(["s"], sw.hash_ids(["ann"]))["s"] == ["hi"]
    for ids, why in [([b"\xff"], "row 1: .* not UTF-8"), ([2.0**60], "floating-point")]:
        pd.DataFrame({"id": ids}).to_parquet(path)
        with pytest.raises(sw.InvalidInputError, match=why):
            graph.load_nodes(path, ids="hash")


def test_a_node_file_whose_first_row_has_no_field(graph, tmp_path):
    (tmp_path / "nodes").write_text("\f\n")
    with pytest.raises(sw.InvalidInputError, match="a node file is"):
        graph.load_nodes(tmp_path / "nodes")


@pytest.mark.parametrize("form", ["paddle", "csv", "parquet"])
def test_node_files(graph, tmp_path, form):
    path = tmp_path / "nodes"
    if form == "parquet":
        pd.DataFrame(
            {"id": [1, 2], "x": [[1, 2], [3, 4.5]], "s": ["a b", None], "n": [[7], [8, 9]]}
        ).to_parquet(path)
    else:
        paddle = "u\t1\tx 1 2\ts a b\tn 7\ni\t9\tx 1\nu\t2\tn 8 9\tx 3 4.5\tz 0\n"
        path.write_text(paddle if form == "paddle" else "x,ID,s,n\n1 2,1,a b,7\n3 4.5,2,,8 9\n")
    features = {"x": ("float32", 2), "s": "string", "n": np.uint64}
    with pytest.raises(
        sw.InvalidInputError, match=r'nodes(:\d|, row 1): feature "x" has 2 numbers'
    ):
        graph.load_nodes(path, node_type="u", features={"x": ("float32", 3)})
    assert [graph.load_nodes(path, node_type="u", features=features) for _ in "12"] == [2, 0]
    got = graph.features(list(features), [1, 2], node_type="u", default={"s": ""})
    assert (got["x"].tolist(), got["s"], got["n"][1].tolist()) == (
        [[1, 2], [3, 4.5]],
        ["a b", ""],
        [8, 9],
    )


def test_public_files(cluster):
    folder, (cora, routes, shop) = shared("data/graphs"), map(cluster.graph, "abc")
    assert (cora.load_edges(folder / "cora.cites"), cora.num_nodes()) == (5429, 2708)
    assert (cora.degree(cora.nodes()) == 0).sum() == 1143
    assert (
        routes.load_edges(folder / "as20graph.txt"),
        routes.num_nodes(),
        routes.degree(701),
    ) == (26_467, 6474, 1459)
    nodes = folder / "node_types_with_features.txt"
    assert [shop.load_nodes(nodes, node_type=it, features={"s": "string"}) for it in "ui"] == [
        144,
        155,
    ]
    assert shop.features("s", [1127], node_type="u") == ["1:583,2:697"]
    with pytest.raises(sw.NotFoundError, match='no node of type "node"'):
        shop.load_nodes(nodes)
    for name, count, zeros in [("buy", 790, 2), ("click", 888, 4)]:
        assert (
            shop.load_edges(folder / f"u2{name}2i_with_weight.txt", edge_type=("u", name, "i"))
            == count
        )
        assert sum(weight == 0 for *_, weight in edges_of(shop, ("u", name, "i"))) == zeros
    assert len({it[:2] for it in edges_of(shop, ("u", "buy", "i"))}) == 790 - 12


def test_a_great_many_blank_lines_may_come_first(graph, tmp_path):
    (tmp_path / "edges").write_text("\n" * 6_000_000 + "1 2\n")
    assert graph.load_edges(tmp_path / "edges") == 1
