"""One case: its sources on disk, its builds, and the model of the records as they now are."""

import pyarrow as pa

import etl
from tests.pairs import records
from tests.pairs.model import Model
from tests.pairs.records import HELD_OUT, PART_ROWS, SECOND
from tests.pairs.sources import KINDS, Place, as_written
from tests.pairs.specs import functions_of, spec_of
from tests.tables import write

LIMIT = 40


class Trial:
    def __init__(self, case, turn, folder, shared, request):
        self.case, self.folder, self.shared = case, folder, shared
        self.form = KINDS[case["source"]][turn % len(KINDS[case["source"]])]
        self._places = {name: Place(folder / name, request, {}) for name in ("a", "b")}
        self._parts, self._blocks = {}, {}
        for first in (0, PART_ROWS, 2 * PART_ROWS, *[HELD_OUT] * (case["split"] == "paths")):
            self._write(first, records.part(first))
        if case["sources"]:
            self._parts[SECOND] = records.part(SECOND)
            write(folder / "second.parquet", pa.Table.from_pylist([self._second(row) for row in self._parts[SECOND]]))
        self._write_tables(0)

    def _write(self, first, rows):
        name, self._parts[first] = "b" if first == HELD_OUT else "a", rows
        written = [as_written(row, self.form, self.shared) for row in rows]
        self._blocks[name] = self.form.write(self._places[name], first, written)

    def _second(self, record):
        row = as_written(record, self.form, self.shared)
        return row | {"audio": row["clip"], "image": row["picture"]}

    def _write_tables(self, edition):
        self._tables = records.tables(edition)
        for name, rows in self._tables.items():
            write(self.folder / f"{name}.parquet", pa.Table.from_pylist(rows))

    def change(self):
        match self.case["later"]:
            case "added" | "compacted":
                self._write(3 * PART_ROWS, records.part(3 * PART_ROWS))
            case "changed":
                self._write(PART_ROWS, records.part(PART_ROWS, edition=1))
                self._write_tables(1)
            case "removed":
                # A graph numbers its nodes afresh, so only the last can go without changing the others' walks.
                self._write(2 * PART_ROWS if self.case["source"] == "edges" else 0, [])

    @property
    def spec(self):
        block = self._blocks["a"]
        if "b" in self._blocks:
            paths = {split: self._blocks[name].get("path", name) for split, name in (("train", "a"), ("test", "b"))}
            block = block | {"path": paths}
        return spec_of(self.case, self.form, block, self.folder, self.shared)

    @property
    def options(self):
        return {"stream": self.case["stream"], "limit": LIMIT if self.case["limit"] else None}

    def build(self, **options):
        return etl.build(self.spec, **self.options | options, allow_shrink=True)

    def model(self):
        order = sorted(self._parts, key=lambda first: (first == SECOND, first))
        return Model(self.case, [row for first in order for row in self._parts[first]], self._tables)

    def transformed(self, data, model, numbers):
        """Batches of these records, each given as its source has it."""
        tables = {name: self._tables[name] for name in self.spec.get("tables", ())}
        if self.case["aggregate"] == "own":
            common = self._second if self.case["sources"] else self._raw
            tables["source"] = [common(row) for row in model.history()]
        options = {"function": functions_of(self.case, self.form) or None, "tables": tables or None}
        for source, convert in (("first", self._raw), ("second", self._second)):
            if rows := [convert(model.records[n]) for n in numbers if model.row(n)["source"] == source]:
                yield data.transform(rows, source=source if self.case["sources"] else None, **options)

    def _raw(self, record):
        row = self._second(record) | {"walk": [record["row_id"], int(record["text"].split()[3][0])]}
        return {name: row[name] for name in self.form.only} or as_written(record, self.form, self.shared)
