"""Training on tables of ten times the server's budget, beside memory, the disk and RocksDB."""

import json
import subprocess
import tempfile

from ..driver import table
from ..wal.training import checked
from .workload import BUDGET, TABLE_BYTES


def fio_reads_per_s() -> float:
    """Random direct reads of 4 KiB from one thread at a depth of 256, in a file of our size."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--name=reads --directory={folder} --size={TABLE_BYTES} --rw=randread --bs=4k"
        flags += " --direct=1 --ioengine=libaio --iodepth=256 --iodepth_batch_submit=32"
        flags += " --iodepth_batch_complete_min=32 --time_based --runtime=5 --output-format=json"
        done = subprocess.run(["fio", *flags.split()], capture_output=True, check=True, timeout=600)
    return json.loads(done.stdout)["jobs"][0]["read"]["iops"]


def main() -> None:
    fio = fio_reads_per_s()
    cold, memory = (checked(None, "cold.layer", it) for it in ("cold", "memory"))
    rocksdb = checked("rocksdb", "peers.rocksdb_layer")
    rows = []
    for name, run in cold["runs"].items():
        rate, plain = run["ids_per_s"], memory["runs"][name]["ids_per_s"]
        theirs = rocksdb["runs"][name.split(",")[0]]["ids_per_s"]
        rows.append(
            [
                name,
                f"{run['hits']:.0%}",
                f"{rate / 1e6:.3f}",
                f"{plain / 1e6:.2f} ({rate / plain:.1%})",
                f"{run['reads_per_s'] / 1e3:.0f} ({run['reads_per_s'] / fio:.0%})",
                f"{theirs / 1e6:.3f} ({rate / theirs:.1f}x)",
            ]
        )
    header = ["ids", "hits", "Shardwell", "in memory", "k reads/s (of fio's)", "RocksDB"]
    table(f"26 tables of {TABLE_BYTES / 1e9:.1f} GB in all, M ids/s:", header, rows)
    print(f"\nfio makes {fio / 1e3:.0f}k reads a second.")
    print(f"The rows were made at {cold['loaded_per_s'] / 1e6:.2f}M a second.")
    print(f"The server's peak was {cold['peak'] / BUDGET:.0%} of its {BUDGET / 1e6:.0f} MB.")
    print(f"The folder took {cold['disk'] / TABLE_BYTES:.2f} times the rows' bytes.")
