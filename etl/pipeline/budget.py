"""Work out the memory that one task may use, from `--memory` and `--workers`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from etl.errors import BudgetError
from etl.options import format_size, parse_size

# What a process takes before it holds any rows: the interpreter and its libraries, and in a worker the chunk being
# decoded and the compiler of a first run.
DRIVER_BYTES = 192 << 20
WORKER_BYTES = 256 << 20
SMALLEST_TASK_BYTES = 64 << 20
# A worker that would get less than this is not started by default.
_USEFUL_TASK_BYTES = 160 << 20
UNKNOWN_TASK_BYTES = 512 << 20


@dataclass(frozen=True)
class Budget:
    workers: int
    task_bytes: int


def local_budget(workers: int | None, memory: int | str | None) -> Budget:
    total = available_memory() // 2 if memory is None else parse_size(memory)
    if workers is None:
        workers = max(1, min(available_cores(), (total - DRIVER_BYTES) // (WORKER_BYTES + _USEFUL_TASK_BYTES)))
    task_bytes = (total - DRIVER_BYTES) // workers - WORKER_BYTES
    if task_bytes < SMALLEST_TASK_BYTES:
        needed = DRIVER_BYTES + workers * (WORKER_BYTES + SMALLEST_TASK_BYTES)
        who, other = ("One worker needs", "") if workers == 1 else (f"{workers} workers need", ", or lower --workers")
        raise BudgetError(
            f"{who} {format_size(needed)}, and the budget is {format_size(total)}. Raise --memory{other}."
        )
    return Budget(workers, task_bytes)


def shared_budget(workers: list[tuple[int, int]], memory: int | str | None) -> Budget:
    """The budget on an external cluster, from each worker's threads and memory limit (0 for none).

    `memory`, if given, is for all its workers together.
    """
    all_threads = sum(threads for threads, _ in workers)
    if memory is not None:
        workers = [(threads, parse_size(memory) * threads // all_threads) for threads, _ in workers]
    # Dask restarts a worker at 95% of its limit, and by default pauses it at 80%.
    share = 0.8 if memory is None else 1
    task_bytes = min(
        (int(limit * share) - WORKER_BYTES) // threads if limit else UNKNOWN_TASK_BYTES for threads, limit in workers
    )
    if task_bytes < SMALLEST_TASK_BYTES:
        raise BudgetError(
            f"A worker needs {format_size(WORKER_BYTES)}, and {format_size(SMALLEST_TASK_BYTES)} for each of its "
            "threads. Give the cluster's workers more memory or fewer threads."
        )
    return Budget(all_threads, task_bytes)


def available_cores() -> int:
    """CPU affinity, lowered by a cgroup's quota or by Slurm."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = [text.split() for text in _cgroup_values("cpu.max")]
    quotas += zip(_cgroup_values("cpu.cfs_quota_us"), _cgroup_values("cpu.cfs_period_us"), strict=False)  # type: ignore[arg-type]
    limits += [-(-int(quota) // int(period)) for quota, period in quotas if quota.isdigit()]
    return min([*limits, _slurm("SLURM_CPUS_ON_NODE") or limits[0]])


def available_memory() -> int:
    """The least of what the machine, its cgroups and Slurm allow."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limits += [int(text) for text in _cgroup_values(name) if text.isdigit()]
    slurm_mib = _slurm("SLURM_MEM_PER_NODE") or _slurm("SLURM_MEM_PER_CPU") * max(1, _slurm("SLURM_CPUS_ON_NODE"))
    return min([*limits, slurm_mib << 20 or limits[0]])


def _slurm(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else 0


def _cgroup_values(name: str, root: Path = Path("/")) -> list[str]:
    """A setting in this process's cgroups and in all above them, since any of those may hold the limit."""
    values = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError):
                    values.append((root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name).read_text())
    return [value.strip() for value in values]
