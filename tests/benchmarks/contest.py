"""What the benchmarks share: sizes, contenders that take turns, and the figures that must hold."""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

from tests.benchmarks.measure import WORK, machine, measure, median

OURS, FLOOR = "shard-etl", "floor"


def sized(description, parser=None, **sizes):
    """Parsed options. Each of `sizes` is a flag, with its defaults at the quick and at the full size."""
    parser = parser or argparse.ArgumentParser()
    parser.description, sizes = description, {"rounds": (1, 3)} | sizes
    parser.add_argument("--quick", action="store_true", help="small inputs, for which no figure is required")
    for name in sizes:
        parser.add_argument(f"--{name}", type=int)
    options = parser.parse_args()
    for name, (quick, full) in sizes.items():
        setattr(options, name, getattr(options, name) or (quick if options.quick else full))
    print(machine(), flush=True)
    return options


def build_command(spec, *flags, python=sys.executable):
    """For a spec given as a dict."""
    path = Path(f"{WORK / Path(spec['output']).name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(spec))
    return [python, "-m", "etl", "build", path, "--memory", "2GiB", *flags]


def timed(command, output, **options):
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    # So that nobody waits for the disk on account of the run before.
    os.sync()
    return measure(command, **options)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def alternate(contenders, output, rounds, check, floor, once=(), **options):
    """Median runs by name. Ours comes first. `check(name)` looks at what each wrote in the first round.

    `floor` is the kind and the place of the input, for a run that only decodes it and writes as much as we did.
    That and the contenders named in `once`, which decide no figure, run only in the first round.
    """
    runs, contenders = {}, dict(contenders)
    for turn in range(rounds):
        for name in [*(name for name in contenders if name != FLOOR), FLOOR]:
            if turn and name in (*once, FLOOR):
                continue
            runs.setdefault(name, []).append(timed(contenders[name], output, **options))
            print(f"round {turn + 1}  {name:28}{runs[name][-1]}", flush=True)
            if FLOOR not in contenders:
                script = Path(__file__).with_name("floor.py")
                contenders[FLOOR] = [sys.executable, script, *floor, output, str(folder_bytes(output))]
            if turn == 0 and name != FLOOR:
                check(name)
    shutil.rmtree(output)
    medians = {name: median(own) for name, own in runs.items()}
    ours = next(iter(medians.values()))
    for name, run in medians.items():
        print(f"median   {name:28}{run}  {run.seconds / ours.seconds:.2f} times our time")
    return medians


def reading(output, key, batch_size):
    """The values of one key that the loader gives a second, in a second epoch."""
    from etl.torch import Loader

    for _ in range(2):
        began = time.perf_counter()
        values = sum(batch[key].numel() for batch in Loader(output, batch_size=batch_size))
    return values / (time.perf_counter() - began)
