"""Timing whole commands, with the peak memory of all their processes together."""

import os
import resource
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import tests.loopback  # noqa: F401
from tests.environments import ROOT

WORK = ROOT / "out" / "bench"
_SAMPLE_S = 0.05


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The sum over the process tree, without file-backed pages."""
    peak_resident_bytes: int
    """With them, so that a library is counted again for each process."""
    output: str = ""
    rounds: tuple[float, ...] = ()
    """In a median: the seconds of each run."""

    @property
    def stages(self):
        """The times that `etl build` printed."""
        return self.output.partition("Time: ")[2].partition("\n")[0]

    def __str__(self):
        return f"{self.seconds:6.1f} s  {self.cpu_seconds:6.1f} CPU s  {self.peak_bytes / 2**30:5.2f} GiB"


def measure(command, **options):
    """Run a command to its end. `options` go to Popen."""
    peaks, over = [0, 0], threading.Event()

    def watch(root):
        members, listed_at = [root], 0.0
        while not over.wait(_SAMPLE_S):
            if time.monotonic() - listed_at > 0.25:
                with suppress(psutil.Error):
                    members, listed_at = [root, *root.children(recursive=True)], time.monotonic()
            sizes = [_memory(member) for member in members]
            peaks[:] = [max(peak, sum(size[i] for size in sizes)) for i, peak in enumerate(peaks)]

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        cpu_before, started = _children_cpu_s(), time.perf_counter()
        process = subprocess.Popen([os.fspath(part) for part in command], stdout=output, stderr=errors, **options)
        watcher = threading.Thread(target=watch, args=[psutil.Process(process.pid)])
        watcher.start()
        try:
            status = process.wait()
            seconds = time.perf_counter() - started
        finally:
            over.set()
            watcher.join()
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{command} ended with status {status}:\n{errors.read()[-4000:]}")
        return Measured(seconds, _children_cpu_s() - cpu_before, *peaks, output.read())


def median(runs):
    """The median times and the highest peaks."""
    return Measured(
        statistics.median(run.seconds for run in runs),
        statistics.median(run.cpu_seconds for run in runs),
        max(run.peak_bytes for run in runs),
        max(run.peak_resident_bytes for run in runs),
        rounds=tuple(run.seconds for run in runs),
    )


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown CPU")
    return f"{os.cpu_count()} cores of {model}, {psutil.virtual_memory().total / 2**30:.0f} GiB"


def _memory(process):
    try:
        info = process.memory_info()
    except psutil.Error:
        return 0, 0
    return info.rss - getattr(info, "shared", 0), info.rss


def _children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
