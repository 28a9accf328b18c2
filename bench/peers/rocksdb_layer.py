"""The embedding layer on RocksDB with direct reads, and the budget as its cache and write buffers:
one batched read and one batched write a step, with the pooling and Adagrad in NumPy."""

import tempfile
from pathlib import Path

import numpy as np
import rocksdict

from ..cold.workload import BUDGET, DIM, STEPS, TABLES, draw
from ..table.shapes import ROWS, Layer
from ..table.workload import EPS, LR, WARMUP, Ids, Rows, report

# It is slow enough for fewer steps to do. These many fill its cache, and these are timed.
BEFORE, TIMED = {"Zipf": 15, "uniform": 0}, {"Zipf": 8, "uniform": 3}


def keys_of(ids: Ids) -> list[bytes]:
    return ids.astype(">u8").view("V8").tolist()


def open_loaded(folder: Path) -> rocksdict.Rdict:
    """All rows begin in sorted files of the last level, which is the best that it can have."""
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_block_cache(rocksdict.Cache(BUDGET * 3 // 4))
    blocks.set_bloom_filter(10, False)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(blocks)
    # Trained rows do not compress, and these start as zeros.
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(BUDGET // 8)
    options.set_use_direct_reads(True)
    options.set_use_direct_io_for_flush_and_compaction(True)
    store, row = rocksdict.Rdict(str(folder / "db"), options), bytes(8 * DIM)
    moving = rocksdict.IngestExternalFileOptions()
    moving.set_move_files(True)
    for table in range(TABLES):
        writer = rocksdict.SstFileWriter(options)
        writer.open(path := str(folder / f"{table}.sst"))
        for key in keys_of(np.arange(ROWS) + (table << 32)):
            writer[key] = row
        writer.finish()
        store.ingest_external_file([path], moving)
    return store


def train(store: rocksdict.Rdict) -> dict[str, object]:
    def read(ids: Ids) -> tuple[list[bytes], Rows]:
        found = bytearray().join(store[keys := keys_of(ids)])
        return keys, np.frombuffer(found, np.float32).reshape(len(ids), 2, DIM)

    def step(batch: Ids) -> None:
        spread = batch[:, :, 0].T + (np.arange(TABLES) << 32)
        ids, places = np.unique(spread.ravel(), return_inverse=True)
        keys, rows = read(ids)
        rows[:, 0][places]
        order = np.argsort(places, kind="stable")
        summed = np.add.reduceat(
            gradient[order], np.searchsorted(places[order], np.arange(len(ids)))
        )
        rows[:, 1] += summed**2
        rows[:, 0] -= LR * summed / (np.sqrt(rows[:, 1]) + EPS)
        writes = rocksdict.WriteBatch(raw_mode=True)
        for key, row in zip(
            keys, rows.reshape(len(ids), -1).view(f"V{8 * DIM}").ravel().tolist(), strict=True
        ):
            writes.put(key, row)
        store.write(writes)

    figures, done = {}, []
    for kind in STEPS:
        before, timed = draw(kind)
        work = Layer(kind, DIM, timed[: WARMUP + TIMED[kind]])
        gradient = work.gradient.reshape(-1, DIM)
        for batch in before[: BEFORE[kind]]:
            step(batch)
        figures[kind] = work.time(step, work.batches)
        done += before[: BEFORE[kind]], work.batches
    whole = Layer("", DIM, np.concatenate(done))
    return {"runs": figures, "error": whole.error(lambda at, ids: read(ids + (at << 32))[1][:, 0])}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_loaded(Path(folder)) as store:
        report(**train(store))
