"""`python -m tests.frozen.make` freezes what this release writes, in a folder named for it. Never change an older one.

Each kind, with a random and with a stratified split, gets its source, spec, dataset and saved fitted state, and
`expected.json` with a loader state and what reading them gave.
All is built in a filesystem in memory, so that no file names a folder of the machine.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

import etl
import tests.loopback  # noqa: F401
from tests.frozen.kinds import KINDS
from tests.frozen.reading import FOLDER, STAMP_NS, plain, read_all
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


def freeze(kind, target, *, stratified):
    """It is built twice, a day's file each time, and so has two versions and two segments."""
    memory, place = Stamped(), f"frozen://{target.name}"
    target.mkdir(parents=True)
    os.chdir(target)
    for day in (1, 2):
        keys, stratum, rows = kind(target, day)
        split = {"fractions": {"train": 0.75, "test": 0.25}} | ({"stratify": stratum} if stratified else {})
        spec = {"source": "raw", "output": "dataset", "seed": 7, **SMALL, "split": split, **keys}
        source = spec["source"] if isinstance(spec["source"], dict) else {"path": spec["source"]}
        moved = spec | {"source": source | {"path": f"{place}/{source['path']}"}, "output": f"{place}/dataset"}
        for path in (path for path in (target / "raw").rglob("*") if path.is_file()):
            if not memory.exists(uri := f"{place}/{path.relative_to(target)}"):
                memory.pipe_file(uri, path.read_bytes())
        build_inline(moved)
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
        "transformed": rows and plain(data.transform(rows)),
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in expected.items()]
    (target / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    target = FOLDER / etl.__version__
    if target.exists():
        raise SystemExit(f"Release {etl.__version__} is frozen already.")
    fsspec.register_implementation("frozen", Stamped)
    with tempfile.TemporaryDirectory() as scratch:
        for name, kind in KINDS.items():
            freeze(kind, Path(scratch) / name, stratified=False)
            if name != "graph":
                freeze(kind, Path(scratch) / f"{name}-stratified", stratified=True)
        shutil.copytree(scratch, target)


if __name__ == "__main__":
    main()
