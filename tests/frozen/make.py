"""`python -m tests.frozen.make` freezes what this release writes, in a folder named for it.

Until the release is out, `--replace` does it again. Never change an older one.
Each kind gets its source, spec, dataset and saved fitted state, and `expected.json` with a loader state and what
reading them gave. All is built in a filesystem in memory, so that no file names a folder of the machine.
"""

import argparse
import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

import etl
import tests.loopback  # noqa: F401
from tests.frozen.kinds import KINDS
from tests.frozen.later_kinds import LATER_KINDS
from tests.frozen.reading import FOLDER, STAMP_NS, plain, read_all, transformed
from tests.inline import build_inline

SMALL = {"shard_size": "4KiB", "block_size": "1KiB"}


class Stamped(MemoryFileSystem):
    """Its files have the stamp that a local file has once its time is set to STAMP_NS."""

    protocol = "frozen"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("frozen://"))

    def find(self, path, **options):
        found = super().find(path, **options)
        if not options.get("detail"):
            return found
        return {name: info | {"generation": STAMP_NS} for name, info in found.items()}


def moved_to(place, block):
    """A block of a spec, with its paths under `place`. A database stays where it is."""
    if isinstance(block, dict):
        return {
            key: str(Path(own).resolve()) if key == "connection" else moved_to(place, own) for key, own in block.items()
        }
    return f"{place}/{block}" if isinstance(block, str) and block.partition("/")[0] in ("raw", "dataset") else block


def freeze(kind, target, *, stratified=False, **sizes):
    """It is built twice, a day's file each time, and so has two versions."""
    memory, place = Stamped(), f"frozen://{target.name}"
    target.mkdir(parents=True)
    os.chdir(target)
    for day in (1, 2):
        keys, stratum, rows = kind(target, day)
        split = {"fractions": {"train": 0.75, "test": 0.25}} | ({"stratify": stratum} if stratified else {})
        source = {} if "sources" in keys else {"source": "raw"}
        spec = {**source, "output": "dataset", "seed": 7, **sizes, "split": split, **keys}
        moved = moved_to(place, spec)
        for path in (path for path in (target / "raw").rglob("*") if path.is_file()):
            if not memory.exists(uri := f"{place}/{path.relative_to(target)}"):
                memory.pipe_file(uri, path.read_bytes())
        # The copy of a query is named after the spec's folder.
        with chdir("/" if target.name == "sql" else target):
            build_inline(moved)
    if target.name == "compacted":
        etl.compact(moved["output"])
    (target / "spec.json").write_text(json.dumps(spec, indent=1) + "\n")
    memory.get(f"{place}/dataset", str(target / "dataset"), recursive=True)

    data = etl.Dataset(moved["output"])
    data.save_fitted(target / "fitted")
    loader = data.batches("train", batch_size=2, seed=3)
    loader.set_epoch(1)
    steps = iter(loader)
    next(steps)
    state = loader.state_dict()
    expected = read_all(data) | {
        "state": state,
        "resumed": [plain(batch) for batch in steps],
        "new_rows": rows,
        "transformed": rows and transformed(data, rows, target),
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in expected.items()]
    (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="Freeze a release again that is not out yet.")
    target = FOLDER / etl.__version__
    if not parser.parse_args().replace and target.exists():
        raise SystemExit(f"Release {etl.__version__} is frozen already.")
    fsspec.register_implementation("frozen", Stamped)
    with tempfile.TemporaryDirectory() as scratch:
        freeze(KINDS["table"], Path(scratch) / "table-stratified", stratified=True)
        for name, kind in (KINDS | LATER_KINDS).items():
            freeze(kind, Path(scratch) / name, **(SMALL if name == "table" else {}))
        if named := [
            path for path in Path(scratch).rglob("*") if path.is_file() and scratch.encode() in path.read_bytes()
        ]:
            raise SystemExit(f"{named[0]} names the folder in which it was made.")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(scratch, target)


if __name__ == "__main__":
    main()
