"""Short measurements of how fast the RAM and a disk are read."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from strata_placement.sizes import MIB
from strata_vllm.errors import StrataError

RAM_BYTES, MOST_THREADS, REPEATS = 512 * MIB, 32, 3  # more bytes than a CPU's caches hold
DISK_READS, READ_BYTES, READS_AT_ONCE = 32, 2 * MIB, 8  # about an expert each


def ram_gbps(num_threads: int) -> float:
    num_threads = min(num_threads, MOST_THREADS)
    with ThreadPoolExecutor(num_threads) as pool:  # numpy lets go of the GIL
        parts = list(pool.map(np.ones, [RAM_BYTES // 8 // num_threads] * num_threads, [np.int64] * num_threads))
        times = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return RAM_BYTES / min(times) / 1e9


def disk_gbps(folder: Path) -> float:
    try:
        with tempfile.TemporaryFile(dir=folder) as file, ThreadPoolExecutor(READS_AT_ONCE) as pool:
            file.write(np.random.default_rng().bytes(DISK_READS * READ_BYTES))  # which no file system can compress
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            total = sum(pool.map(lambda i: len(os.pread(file.fileno(), READ_BYTES, i * READ_BYTES)), range(DISK_READS)))
            return min(total / (time.perf_counter() - start) / 1e9, 1000)
    except OSError as error:
        raise StrataError(
            f"The disk cannot be timed in {folder}: {error.strerror}. Give `strata rig --disk` a folder with "
            f"{DISK_READS * READ_BYTES // MIB} MiB of room."
        ) from error
