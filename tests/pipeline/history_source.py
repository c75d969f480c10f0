"""A table in files, and what people do to one over time."""

import shutil
from datetime import datetime, timedelta
from itertools import pairwise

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

    def save(self):
        for name in self._written.keys() - self.files.keys():
            (self.folder / name).unlink()
        for name, rows in self.files.items():
            if self._written.get(name) != rows:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (pyarrow.csv.write_csv if self.is_csv else pq.write_table)(self.table(rows), self.folder / name)
        self._written = {name: list(rows) for name, rows in self.files.items()}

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
