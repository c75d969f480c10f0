"""`make bench`: every job beside its peers, at the quick size or with `--full`. Names choose other benchmarks."""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.chart import table
from tests.benchmarks.results import RESULTS, recorded

SUITE = [
    *("clicks", "delimited", "tiny_files", "tenfold", "first_run", "incremental", "reader_speed"),
    *("events", "web", "chat", "speech", "images", "graph_walks"),
]


def benchmarks():
    """The modules here that have a `main`, with the first line of each one's docstring."""
    trees = {path.stem: ast.parse(path.read_text()) for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
    return {
        name: ast.get_docstring(tree).splitlines()[0]
        for name, tree in trees.items()
        if any(getattr(node, "name", "") == "main" for node in tree.body)
    }


known, parser = benchmarks(), argparse.ArgumentParser(prog="make bench", description=__doc__)
parser.add_argument("names", nargs="*", help="benchmarks to run, at their full size")
parser.add_argument("--full", action="store_true")
parser.add_argument("--list", action="store_true")
options = parser.parse_args()
if options.list or not set(options.names) <= set(known):
    print("\n".join(f"{name:18}{summary}" for name, summary in known.items()))
    sys.exit(not options.list)
quick, failed = not (options.names or options.full), []
if not options.names:
    RESULTS.unlink(missing_ok=True)
for name in options.names or SUITE:
    print(f"\n=== {name}: {known[name]}", flush=True)
    if subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}", *["--quick"] * quick]).returncode:
        failed.append(name)
if not options.names:
    print("\nAt the quick size, a fifth or so of the sizes named, where start-up weighs more:" if quick else "")
    print(table(recorded()))
sys.exit(f"Failed, or short of a required figure: {', '.join(failed)}" if failed else 0)
