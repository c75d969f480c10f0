"""The environment of a local worker. Allocators and libraries read it once, so it is set before the process starts."""

import os
import sys

WORKER_ENVIRONMENT = {
    # One allocator for Arrow and NumPy, so that each reuses what the other freed. It keeps freed memory rather
    # than fault it in again, which Dask's own setting would make a large share of the work.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Polars has an allocator of its own, which would hand its pages back between one chunk and the next.
    "_RJEM_MALLOC_CONF": "narenas:1,dirty_decay_ms:10000,thp:always",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Numba would colour thousands of errors that it catches itself, for a twentieth of its time.
    "NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING": "1",
    # Dask's own value. A user's function then goes through a set of strings in the same order in every build.
    "PYTHONHASHSEED": "6640",
}
_ADDED = "_ETL_ADDED_VARIABLES"


def worker_environment() -> dict[str, str]:
    """A variable that the user has set keeps its value."""
    return WORKER_ENVIRONMENT | dict(os.environ)


def restart_in_worker_environment() -> list[str]:
    """Run this command again from its start, unless that has been done. Returns the variables that were added."""
    if _ADDED not in os.environ:
        added = " ".join(WORKER_ENVIRONMENT.keys() - os.environ.keys())
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], worker_environment() | {_ADDED: added})
    return os.environ.pop(_ADDED).split()
