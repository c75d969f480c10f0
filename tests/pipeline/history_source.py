"""A table in files, and what people do to one over time."""

import shutil
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

START = datetime(2024, 1, 1)
_FEWEST_FILES, _MOST_FILES = 3, 14


class Source:
    """`files` maps a path within `folder` to its rows. `row` numbers the rows, and so does `id` if `has_id`."""

    def __init__(self, folder, random, *, has_id, is_csv, folders=("train",)):
        self.folder, self.random, self.has_id, self.is_csv, self.folders = folder, random, has_id, is_csv, folders
        self.files, self._written, self._removed = {}, {}, []
        self._day = self._rows = self._names = 0
        shutil.rmtree(folder, ignore_errors=True)
        for name in (*folders, "train", "train", "train"):
            self._add_day(name)

    @property
    def rows(self):
        return {row["row"]: row for rows in self.files.values() for row in rows}

    def table(self, rows):
        return pa.Table.from_pylist([({"id": f"r{row['row']}"} if self.has_id else {}) | row for row in rows])

    def transformed(self, data, numbers):
        rows = self.rows
        return data.transform(self.table(rows[number] for number in numbers))

    def save(self):
        files = self._stored_files()
        for name in self._written.keys() - files.keys():
            (self.folder / name).unlink()
        for name, rows in files.items():
            if self._written.get(name) != rows:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                write = pyarrow.csv.write_csv if name.endswith(".csv") else pq.write_table
                write(self._stored_table(name, rows), self.folder / name)
        self._written = {name: list(rows) for name, rows in files.items()}

    def _stored_files(self):
        return self.files

    def _stored_table(self, name, rows):
        return self.table(rows)

    def append(self):
        self._add_day(self.random.choice(self.folders) if self.random.random() < 0.3 else "train")
        if len(self._training_files()) > _MOST_FILES:
            del self.files[min(self._training_files(), key=lambda name: self.files[name][0]["at"])]

    def append_late_rows(self):
        self.files[self._name("train")] = [self._row(self._day - self.random.randint(1, 4)) for _ in range(5)]

    def correct(self):
        rows = self.files[self._any_file()]
        for place in self.random.sample(range(len(rows)), min(3, len(rows))):
            rows[place] = rows[place] | {"x": self.random.random(), "y": self.random.choice("pq")}

    def delete_rows(self):
        rows = self.files[self._any_file()]
        del rows[: min(self.random.randint(1, 5), len(rows) - 1)]

    def delete_file(self):
        if len(self._training_files()) > _FEWEST_FILES:
            self._removed.append(self.files.pop(self._any_file()))

    def restore_file(self):
        if self._removed:
            self.files[self._name("train")] = self._removed.pop()

    def rename(self):
        name = self._any_file()
        self.files[self._name("train")] = self.files.pop(name)
        (self.folder / name).rename(self.folder / [*self.files][-1])
        self._written[[*self.files][-1]] = self._written.pop(name)

    def recut(self):
        rows = [row for name in self.random.sample(self._training_files(), 2) for row in self.files.pop(name)]
        cuts = sorted({0, len(rows), *self.random.sample(range(1, len(rows)), min(2, len(rows) - 1))})
        for first, stop in pairwise(cuts):
            self.files[self._name("train")] = rows[first:stop]

    def reorder(self):
        self.random.shuffle(self.files[self._any_file()])

    def change_part(self):
        rows = self.files[self._any_file()]
        rows[0] = rows[0] | {"part": 4}

    def move_row(self):
        if len(rows := self.files[self._any_file()]) > 1:
            self.files[self._name(self.folders[-1])] = [rows.pop()]

    def _training_files(self):
        return sorted(name for name in self.files if name.startswith("train/"))

    def _any_file(self):
        return self.random.choice(self._training_files())

    def _name(self, folder):
        self._names += 1
        return f"{folder}/{self.random.choice('amz')}{self._names}.{'csv' if self.is_csv else 'parquet'}"

    def _add_day(self, folder):
        self.files[self._name(folder)] = [self._row(self._day) for _ in range(self.random.randint(40, 90))]
        self._day += 1

    def _row(self, day):
        random, self._rows = self.random, self._rows + 1
        return {
            "row": self._rows,
            "at": START + timedelta(days=day, seconds=random.randrange(86_400)),
            "user": random.randrange(60),
            "item": f"i{3 * day + int(random.expovariate(0.2))}",
            "x": random.gauss(day / 8, 1),
            "y": random.choice("pppq"),
            "part": random.randrange(5),
        }


class Sources(Source):
    """The same table as three sources, each with a third of each file's rows. `books` is CSV with a column renamed.

    `entries` is the spec's `sources`.
    """

    _NAMES = ("web", "books", "news")

    def __init__(self, folder, random, *, has_id, time):
        super().__init__(folder, random, has_id=has_id, is_csv=False)
        self._all = {name: {"path": str(folder / name), "weight": 1} | time for name in self._NAMES}
        self._all["books"] |= {"derive": {"item": "title"}}
        self.entries = {name: self._all[name] for name in self._NAMES[:2]}

    @property
    def rows(self):
        least = {name: int(entry.get("filter", "part > -1").split()[-1]) for name, entry in self.entries.items()}
        return {n: row for n, row in super().rows.items() if row["part"] > least.get(self._NAMES[n % 3], 9)}

    def transformed(self, data, numbers):
        rows, batches = self.rows, []
        for name in self.entries:
            if own := [rows[number] for number in numbers if self._NAMES[number % 3] == name]:
                batches.append(data.transform(self._stored_table(name, own), source=name))
        places = {row: place for place, row in enumerate(np.concatenate([batch["row"] for batch in batches]))}
        return {
            key: np.concatenate([own[key] for own in batches])[list(map(places.get, numbers))] for key in batches[0]
        }

    def rename(self):
        self.files[self._name("train")] = self.files.pop(self._any_file())

    def add_or_remove_source(self):
        name = self.random.choice(self._NAMES if len(self.entries) > 1 else sorted({*self._NAMES} - {*self.entries}))
        self.entries = {own: self._all[own] for own in self._NAMES if (own in self.entries) != (own == name)}

    def change_source(self):
        self._change({"filter": self.random.choice(["part > 0", "part > 1"])})

    def change_weight(self):
        self._change({"weight": self.random.random()})

    def _change(self, keys):
        name = self.random.choice(list(self.entries))
        self.entries = self.entries | {name: self.entries[name] | keys}

    def _stored_files(self):
        files = {}
        for path, row in ((path, row) for path, rows in self.files.items() for row in rows):
            name = self._NAMES[row["row"] % 3]
            files.setdefault(f"{name}/{path}" + ".csv" * (name == "books"), []).append(row)
        return files

    def _stored_table(self, name, rows):
        return self.table(rows).rename_columns({"item": "title"} if name.startswith("books") else {})
