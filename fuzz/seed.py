"""Writes each target's first inputs to corpus/. A target's file says what its input means."""

import gzip
import hashlib
import io
import json
import struct
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
GOLDEN = sorted(
    it for it in (HERE.parent / "tests/golden").iterdir() if any(it.glob("checkpoint-*.json"))
)


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(fields: dict) -> bytes:
    """Protobuf, by field number. A list is a repeated field, and a float is any 64 fixed bits."""
    out = b""
    for number, values in fields.items():
        for it in values if isinstance(values, list) else [values]:
            if isinstance(it, int):
                out += varint(number << 3) + varint(it)
            elif isinstance(it, float):
                out += varint(number << 3 | 1) + struct.pack("<d", it)
            else:
                body = message(it) if isinstance(it, dict) else it.encode()
                out += varint(number << 3 | 2) + varint(len(body)) + body
    return out


def framed(fields: dict, payload: bytes = b"") -> bytes:
    header = message(fields)
    head = b"SHWL" + struct.pack("<II", len(header), len(payload)) + header
    return head + bytes(-len(head) % 64) + payload


def words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def frame() -> Iterator[bytes]:
    yield framed({2: {1: 1, 2: 1, 3: "n" * 16}}) + framed({3: {1: "m" * 32}})
    yield framed({3: {1: 1, 2: "n" * 16, 3: 1}}) + framed({4: {1: "m" * 32, 2: 1.0}})
    for optimizer in range(10, 16):
        settings = {1: 8, 2 + optimizer % 3: {1: 0.5}, optimizer: {1: 0.1}, 20: 1, 21: 2, 23: 9.0}
        yield framed({12: {1: "t", 2: settings, 3: {1: [300, 100]}}}) * 2
    edges = {1: {1: "u", 2: "to", 3: "u"}, 2: 1}
    schema = {1: 1, 2: ["u", "i"], 3: edges, 4: {1: "u", 2: "x", 3: "float32", 4: [2, 3]}}
    graph = framed({12: {1: "g", 6: schema}})
    records = [words(0, 1, 2), *[words(0, 5, 1, 1, 6, 2, 2, 7, 3)] * 2]
    for kind, payload in enumerate([*records, words(0, 1, 1, 0, 2, 2) + b"abc"]):
        key = {1: kind, 2: "u", 3: "x" if kind == 3 else "to", 4: "u"}
        write = {1: "\x01", 5: {1: key, 3: 3, 4: 1}}
        yield graph + framed({31: write}, payload)
        yield framed({32: {3: {5: {5: write}}}}, payload)
    for op in [{4: {1: 2}}, {5: {3: 1}}, {6: 2}]:
        read = framed({30: {2: "g", **op}}, words(0, 0, 2, 1))
        counted = struct.pack("<II", 1, 0)
        yield read + framed({13: {1: 1, 2: 1}}, counted + words(7)) * 2
        yield read + framed({13: {1: 1, 3: 1}}, counted + words(7) + bytes(4)) * 2
        yield read + framed({13: {1: 2}}, counted + b"x")
    tensors = [{1: "w", 2: [3, 90], 3: "float32"}, {1: "n", 3: "int8", 4: 1}]
    for kind in range(8):
        settings = {1: "f", 2: tensors, 3: 1, 4: 1, 5: 1, 7: 1.0, 9: kind % 3, 10: 2.0}
        strategy = {1: kind, 2: 0.5, 5: 0.1, 8: 1}
        yield framed({44: {2: {1: {**settings, 8: strategy}}}}, bytes(8) + b"<" * 1080)
    yield framed({45: {3: {5: 1, 6: {1: "loss", 2: 0.5}}}})
    for metric, count in [(0, 1), (1, 2), (2, 5)]:
        search = {1: {2: 2, 3: count}, 2: 3, 3: metric, 4: 1}
        yield framed({70: search}, words(1) + struct.pack("<ff", 0.5, -2) * count)
    servers, slots = [{1: 1.0, 2: "a"}, {1: 2.0}], [{1: 1.0, 2: {1: 2.0}}, {1: 2.0}]
    yield framed({5: {5: servers, 6: {2: slots}, 7: {1: "g", 8: schema}}})


def rounds() -> Iterator[bytes]:
    def sized(fields: dict) -> bytes:
        return varint(len(message(fields))) + message(fields)

    tensors = [{1: "w", 2: [3, 90], 3: "float32"}, {1: "d", 2: 3, 3: "float64"}]
    tensors += [
        {1: "n", 3: "int8", 4: 1},
        {1: "var", 3: "float32", 4: 1},
        {1: "f", 3: "bool", 5: 1},
    ]
    privacy = {1: 1.0, 2: 1.0, 3: 1e-5, 5: 0.5, 6: 0.2}
    kinds = [{8: {1: kind, 2: 0.5, 5: 0.1, 8: 2}, 9: kind % 3, 10: 2.0} for kind in range(9)]
    for more in [*kinds, {15: 2}, {15: 3, 16: privacy}, {16: privacy, 4: 2}]:
        settings = sized({1: "f", 2: tensors, 3: 9, 4: 4, 5: 1, 7: 9.0, **more})
        for drive in [{5: 1}, {4: {1: 1}}, {4: {1: 1, 5: {1: "loss", 2: {2: 1.0}}}}]:
            begun = settings + (b"\x10" + sized(drive) + bytes(range(4))) * 2
            yield begun + bytes(range(4)) * 8
            for call in [
                {3: {2: 1, 5: 1}},
                {4: {3: {1: "k" * 32, 2: "k" * 32}}},
                {4: {6: {1: {2: "s"}}}},
            ]:
                yield begun + b"\x0c" + sized(call) + bytes(range(4)) * 8
            yield (
                begun + bytes(range(4)) + b"\x08" + sized({1: {1: 3, 3: {1: 1, 2: {1: "k" * 32}}}})
            )


def manifests(folder: Path) -> list[dict]:
    return [json.loads(it.read_text())["checkpoint"] for it in sorted(folder.glob("*.json"))]


def manifest() -> Iterator[bytes]:
    for folder in GOLDEN:
        yield b"\n".join(it.read_bytes() for it in sorted(folder.glob("*.json")))
        lines = [json.dumps(it, separators=(",", ":")).encode() for it in manifests(folder)]
        yield from (lines[0], b"\n".join(lines))


def checkpoint() -> Iterator[bytes]:
    forms = {"plain": [0, 1], "rich": [15, 2], "weights": [32, 2], "shop": [16, 0]}
    pieces = {name: bytes(form) * 2 for name, form in forms.items()}
    for folder, it in ((at, found) for at in GOLDEN for found in manifests(at)):
        number, id = it["stamp"]["number"], it["stamp"]["id"]
        for name, file in ((t["name"], f) for t in it["tables"] for f in t["data"]["files"]):
            data = (folder / f"checkpoint-{number:08}-{id}/{file['id']}.rows").read_bytes()
            footer = len(data) - 24 * file["blocks"]
            blocks = list(struct.iter_unpack("<QQIHH", data[footer:]))
            ends = [block[0] for block in blocks[1:]] + [footer]
            for (start, _, count, _, kind), end in zip(blocks, ends, strict=True):
                block = data[start : start + count if kind == 3 else end]
                if name in pieces:
                    pieces[name] += struct.pack("<BH", kind | (number - 1) << 2, len(block)) + block
    for it in pieces.values():
        yield from (it, it[:2] + bytes([it[2] | 0xC0]) + it[3:], it + b"\x80\x18\0" + bytes(24))


def parquets(columns: dict) -> Iterator[bytes]:
    for compression in ["none", "snappy", "zstd"]:
        for dictionary, version in [(True, "1.0"), (False, "2.0")]:
            options = {"use_dictionary": dictionary, "data_page_version": version}
            bare = {"store_schema": False, "write_statistics": False}
            out = io.BytesIO()
            pq.write_table(pa.table(columns), out, compression=compression, **options, **bare)
            yield out.getvalue()


def files(options: int, text: str) -> Iterator[bytes]:
    forms = [text.encode(it) for it in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")]
    for file in [*forms, gzip.compress(text.encode(), mtime=0)]:
        yield bytes([options, 0]) + file
    yield from (bytes([options]) + wrapping + text.encode() for wrapping in (b"z", b"b"))


def edges() -> Iterator[bytes]:
    yield from files(0, "1\t2\t0.5\n18446744073709551615\t3\t2E+2\n-1\t2\n")
    yield from files(0, "# note\r\n\r\n% more\r\n1 2\r\n3  4")
    yield from files(0, 'Weight;note;TO;From\n2;"a; ""b""";1;0\n')
    yield from files(2, "1,2,3\n4,5,6\n")
    yield from files(13, 'rating,user,item\n2,ann é,"x,y"\n')
    numbers = {"src": pa.array([1, 2], pa.uint32()), "dst": [2, 2], "weight": [0.5, 2]}
    yield from (b"\0\0" + it for it in parquets(numbers))
    yield from (b"\x08\0" + it for it in parquets({"src": ["a", "b"], "dst": ["c", None]}))


def export() -> Iterator[bytes]:
    for path in sorted(HERE.parent.glob("tests/golden/export-*/*.safetensors")):
        yield from (mends + path.read_bytes() for mends in (b"\0", b"\1"))


def nodes() -> Iterator[bytes]:
    paddle = "u\t1\tx 1 2\ts a b\tn 7\ti -1\ni\t9\tx 1\nu\t2\tn 8 9\td 1e3\tl 1 2 3 4\n"
    yield from files(63, paddle)
    yield from files(7, 'x,ID,s,n\n1 2,1,"a b",7\n3 4.5,2,,8 9\n')
    yield from files(0, "1\n2\n")
    yield from files(128, "ann é\nbo\n")
    columns = {"id": [1, 2], "x": [[1, 2], [3, 4.5]], "s": ["a b", None], "n": [[7], [8, 9]]}
    yield from (b"\x07\0" + it for it in parquets(columns))


def paddle() -> Iterator[bytes]:
    powers = "0.6561 0.996006"
    halves = [
        ("1", "1 1"),
        ("1 8", "1 1 2"),
        ("1 8", "1 1 2 5"),
        (f"1 .1 .2 {powers}", f"1 1 .3 .4 .5 .6 {powers}"),
        (f"1 .1 .2 {powers}", "1 1 .3 .5 0.81 0.998001"),
    ]
    for rule, (w, x) in enumerate(halves):
        long, short = f"{2**64 - 1} 0 0 1.6 1.2e1 2 {w} {x}\r\n\n", f"7 0 0 0 1 0 {w}\n"
        yield from (bytes([rule, 3, zipped]) + f"{long}\f{short}".encode() for zipped in (0, 1))
        yield bytes([rule, 3, 2]) + gzip.compress(long.encode(), mtime=0)


def resp() -> Iterator[bytes]:
    yield b"\0*2\r\n$4\r\nAUTH\r\n$61\r\nshardwell-ro-" + b"1f" * 24 + b"\r\n"
    yield b"\3*3\r\n$4\r\nMGET\r\n$6\r\na:b:-7\r\n$22\r\nt:18446744073709551615\r\n*0\r\n"
    yield b"\7get  t:1\r\n\r\nPING\n"


for target in (checkpoint, edges, export, frame, manifest, nodes, paddle, resp, rounds):
    corpus = HERE / "corpus" / target.__name__
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
