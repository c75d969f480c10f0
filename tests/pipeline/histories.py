"""Random histories of edits and builds, held after each step against a fresh build and against the source's rows.

A long run is `python -m tests.pipeline.histories --steps 1000`.
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np

import etl
import tests.loopback  # noqa: F401
from etl.pipeline.build import run_build
from etl.report.inspect.verify import verify
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor, build_inline
from tests.pipeline.history_source import START, Source, Sources
from tests.tables import ROW, stored

FRACTIONS = {"train": 0.7, "validation": 0.2, "test": 0.1}
LAST = {"time": "at", "last": {"validation": "12h", "test": "12h"}, "gap": "1h"}
KINDS = {
    "id": {"split": {"fractions": FRACTIONS}},
    "content": {"split": {"fractions": FRACTIONS}},
    "by": {"split": {"fractions": FRACTIONS, "by": ["user", "part"]}},
    "stratify": {"split": {"fractions": FRACTIONS, "stratify": "y"}},
    "by and stratify": {"split": {"fractions": FRACTIONS, "by": "user", "stratify": "y"}},
    "folds": {"split": {"folds": 4, "fold": 0}},
    "time": {"split": {"time": "at", "fractions": FRACTIONS, "gap": "1h"}},
    "last": {"split": LAST},
    "cutoffs": {"split": {"time": "at", "cutoffs": {"test": "2024-03-01"}}},
    "column": {"split": {"column": "part", "values": {"train": [0, 1, 2], "test": [4]}}},
    "folders": {},
    "retain": {"retain": "5d", "split": {"fractions": FRACTIONS}},
    "retain and last": {"retain": "5d", "split": LAST},
    "retain and time": {"retain": "5d", "split": {"time": "at", "fractions": FRACTIONS}},
    "sources and id": {"split": {"fractions": FRACTIONS}},
    "sources and stratify": {"split": {"fractions": FRACTIONS, "stratify": "y"}},
    "sources, retain and last": {"retain": "5d", "split": LAST},
}
FEATURES = ROW | {
    "x": {"type": "number", "column": "x"},
    "item": {"type": "category", "column": "item", "min_count": 2, "max_size": 400},
    "y": {"type": "label", "column": "y"},
}
EDITS = ["append"] * 4 + ["append_late_rows", "correct", "delete_rows", "delete_file", "restore_file"]
EDITS += ["rename", "recut", "reorder"]
STEPS = [*EDITS, "hold_out_rows", "change_spec", "change_spec", "compact", "clean", "kill", "stream"]
SOURCE_STEPS = ["add_or_remove_source"] * 2 + ["change_source", "change_weight"]
_MOST_WAITING = 0.01


class Killed(BaseException):
    """Like a signal, it is no failure after which a build tidies up."""


class DyingExecutor(PicklingExecutor):
    def __init__(self, steps):
        super().__init__()
        self._steps = steps

    def run(self, step, tasks, progress, *arguments, **options):
        self._steps -= 1
        if self._steps < 0:
            super().run(step, tasks[:1], progress)
            raise Killed
        return super().run(step, tasks, progress, *arguments, **options)


class History:
    def __init__(self, folder, kind, seed):
        self.folder, self.kind, self.random = Path(folder), kind, random.Random(f"{kind} {seed}")
        folders = ("train", "test") if kind == "folders" else ("train",)
        raw, has_id, time = self.folder / "raw", kind.endswith("id"), {"time": "at"} if "retain" in kind else {}
        if "sources" in kind:
            self.source, self.steps = Sources(raw, self.random, has_id=has_id, time=time), STEPS + SOURCE_STEPS
            self.spec = {"sources": self.source.entries}
        else:
            self.source, self.steps = Source(raw, self.random, has_id=has_id, is_csv=seed % 2, folders=folders), STEPS
            self.spec = {"source": {"path": {name: str(raw / name) for name in folders}} | time}
        self.spec |= KINDS[kind] | {"features": FEATURES, "output": str(self.folder / "out"), "max_rejected": "100%"}
        self.done, self._before, self._trained, self._splits, self._options = [], None, set(), {}, {}
        self.step("append")

    def run(self, steps):
        """Every kind of step comes once before any comes again."""
        waiting = []
        for _ in range(steps):
            waiting = waiting or self.random.sample(self.steps, len(self.steps))
            self.step(waiting.pop())

    def step(self, name):
        self.done.append(name)
        spec, self._options = self.spec, {}
        try:
            getattr(self.source if hasattr(self.source, name) else self, name)()
            self.source.save()
            self.spec = self.spec | ({"sources": self.source.entries} if "sources" in spec else {})
            build_inline(self.spec, allow_shrink=True, **self._options)
            self._check(spec)
        except Exception as error:
            error.add_note(f"After: {', '.join(self.done)}\nThe spec: {self.spec}")
            raise

    def change_spec(self):
        features, split = self.spec["features"], self.spec.get("split", {})
        user = {} if "user" in features else {"user": {"type": "category", "column": "user"}}
        changes = [
            {"features": dict(reversed(features.items()))},
            {"features": FEATURES | user},
            {"features": features | {"x": FEATURES["x"] | {"scale": self.random.choice(["standard", "quantile"])}}},
            {"filter": self.random.choice(["user > 5", "user > 10", "user >= 0"])},
            {"block_size": self.random.choice([999, 9999])},
            {"segment_size": self.random.choice(["8KiB", "1GiB"])},
        ]
        if "retain" in self.spec:
            changes += [{"retain": self.random.choice(["4d", "7d"])}] * 2
        if "folds" in split:
            changes += [{"split": split | {"fold": (split["fold"] + 1) % split["folds"]}}] * 4
        self.spec = self.spec | self.random.choice(changes)

    def hold_out_rows(self):
        {"column": self.source.change_part, "folders": self.source.move_row}.get(self.kind, self.source.correct)()

    def compact(self):
        etl.compact(self.spec["output"])

    def clean(self):
        etl.clean(self.spec["output"], keep=1, grace=0)

    def kill(self):
        """The source changes again before the next build, or it does not."""
        self.stream() if self.random.random() < 0.3 else getattr(self.source, self.random.choice(EDITS))()
        self.source.save()
        dying = DyingExecutor(self.random.randrange(10))
        with suppress(Killed):
            run_build(load_spec(self.spec), dying, allow_shrink=True, **self._options)
        if (data := etl.Dataset(self.spec["output"])).version > self._before.version:
            self._check(self.spec)
        assert verify(data).ok
        if self.random.random() < 0.5:
            self.source.append()

    def stream(self):
        self.source.append()
        self.source.append()
        self._options = {"stream": True}

    def _check(self, earlier_spec):
        data = etl.Dataset(self.spec["output"])
        shutil.rmtree(self.folder / "fresh", ignore_errors=True)
        fresh = etl.Dataset(build_inline(self.spec | {"output": str(self.folder / "fresh")}).uri)
        assert verify(data).ok
        assert data.manifest.accounts.balanced
        assert [(name, own.weight) for name, own in data.manifest.sources.items()] == [
            (name, entry["weight"]) for name, entry in self.spec.get("sources", {}).items()
        ]
        assert not build_inline(self.spec).built, "a second build found more to do"
        splits, same_split = splits_of(data), earlier_spec.get("split") == self.spec.get("split")
        self._check_splits(data, splits, fresh, same_split)
        self._check_values(data, fresh)
        self._check_fit(data, splits, same_split)
        self._before, self._splits = data, (self._splits if same_split else {}) | splits
        self._ids = {name: ids_of(data, name) for name in ("item", "y")}

    def _check_splits(self, data, splits, fresh, same_split):
        split, wanted, rows = self.spec.get("split", {}), splits_of(fresh), self._expected_rows()
        assert splits.keys() <= rows.keys()
        if "stratify" in split:
            assert splits.keys() == wanted.keys()
        elif data.manifest.cutoffs != fresh.manifest.cutoffs:
            # A cut-off does not go back for a few rows.
            assert data.manifest.cutoffs == tuple(np.maximum(fresh.manifest.cutoffs, self._before.manifest.cutoffs))
            assert len(dict(splits.items() ^ wanted.items())) <= 0.05 * len(rows)
        else:
            assert splits == wanted
        if not {"gap", "column"} & split.keys():
            assert splits.keys() == rows.keys()
        if split.keys() & {"fractions", "folds"} and "time" not in split and same_split:
            assert not {row for row in splits if self._splits.get(row, splits[row]) != splits[row]}, "rows have moved"
        if "by" in split:
            groups = {(*(rows[row][name] for name in np.ravel(split["by"])), own) for row, own in splits.items()}
            assert len(groups) == len({group[:-1] for group in groups})
        if "time" in split:
            in_order = sorted(splits, key=lambda row: (rows[row]["at"], data.splits.index(splits[row])))
            assert [splits[row] for row in in_order] == sorted(splits.values(), key=data.splits.index)
        if "time" in split and "fractions" in split:
            assert abs(data.rows("test") / len(rows) - FRACTIONS["test"]) < 0.02

    def _expected_rows(self):
        least = int(self.spec.get("filter", "user > -1").replace(">= 0", "> -1").split()[-1])
        rows = {number: row for number, row in self.source.rows.items() if row["user"] > least}
        days = int(self.spec["retain"][:-1]) if "retain" in self.spec else None
        edge = max(row["at"] for row in rows.values()) - timedelta(days) if days else START - timedelta(99)
        return {number: row for number, row in rows.items() if row["at"] >= edge}

    def _check_values(self, data, fresh):
        rows = self.source.rows
        for split in filter(data.rows, data.splits):
            [batch] = data.batches(split, batch_size=1 << 20, shuffle=False)
            np.testing.assert_equal(self.source.transformed(data, batch["row"].tolist()), batch)
        trained = [rows[number] for number in stored(data)["row"].to_pylist()]
        counts, ids = Counter(row["item"] for row in trained), ids_of(data, "item")
        assert {item: data.frequencies("item")[n] for item, n in ids.items()} == {item: counts[item] for item in ids}
        waiting = sum(count for item, count in counts.items() if count >= 2 and item not in ids)
        assert waiting <= _MOST_WAITING * len(trained)
        if "mean" in (statistics := data.features["x"].statistics):
            assert abs(np.mean([row["x"] for row in trained]) - statistics["mean"][0]) <= statistics["std"][0]

    def _check_fit(self, data, splits, same_split):
        """Ids in use stay, and no row that was trained on is held out, unless the build says that it fitted afresh."""
        leaked = {row for row in self._trained if splits.get(row, "train") != "train"}
        is_new = self._before is not None and data.version > self._before.version
        refitted = data.manifest.changes.refitted if is_new else {}
        if "item" in refitted:
            moved_back = data.manifest.cutoffs and data.manifest.cutoffs[0] < self._before.manifest.cutoffs[0]
            assert leaked or moved_back or not same_split, refitted
            self._trained = set()
        elif self._before:
            assert not leaked, "rows that were trained on are held out"
            for name, before in self._ids.items():
                in_use, ids = {self.source.rows[row][name] for row in splits}, ids_of(data, name)
                assert all(ids.get(value) == before[value] for value in in_use & before.keys())
        self._trained |= {row for row, split in splits.items() if split == "train"}


def splits_of(data):
    pairs = [(row, split) for split in data.splits for row in stored(data, split)["row"].to_pylist()]
    assert len(dict(pairs)) == len(pairs), "a row is stored twice"
    return dict(pairs)


def ids_of(data, name):
    return {value: n for n, value in enumerate(data.vocabulary(name)) if value and value[0] in "ipq"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="In all, shared among the kinds of split.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    options = parser.parse_args()
    for number, kind in enumerate(options.kinds):
        with tempfile.TemporaryDirectory() as folder:
            history = History(folder, kind, options.seed + number)
            history.run(-(-options.steps // len(options.kinds)))
            print(f"{kind}: {len(history.done) - 1} steps are clean", flush=True)


if __name__ == "__main__":
    main()
