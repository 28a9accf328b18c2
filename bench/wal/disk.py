"""What this disk does by itself, in the temporary folder."""

import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

BLOCK_BYTES = 8 << 20


def write_rate(size: int = 1 << 30) -> float:
    """Bytes a second, until they are synced. The pages are shed on the way, as the log's are."""
    block = os.urandom(BLOCK_BYTES)
    with tempfile.TemporaryFile(buffering=0) as file:
        start = time.perf_counter()
        for _ in range(size // BLOCK_BYTES):
            file.write(block)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.fsync(file.fileno())
        return size / (time.perf_counter() - start)


def evict(paths: Iterable[Path]) -> None:
    """Takes the files out of the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(paths: Iterable[Path]) -> float:
    block, start = bytearray(BLOCK_BYTES), time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass
    return time.perf_counter() - start


def log_end(folder: Path) -> int:
    """The bytes that were ever written to a server's log. Its files are named by position."""
    last = max(folder.glob("**/*.log"))
    return int(last.stem) + last.stat().st_size
