"""Scan the text columns that a spec uses as numbers while planning, to find the number format of each.

What `1,200` means, and whether currencies are mixed, shows only in the whole column.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from etl.features.ledger import Ledger
from etl.features.numbers.vector import vector_items
from etl.parsing.amounts import NumberFormat
from etl.parsing.number_formats import INVALID, Examples, examples_for, examples_of, number_format
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import RowTransforms
from etl.sources.base import Format, Probe, Probing, Request
from etl.sources.chunks import read_unit
from etl.sources.csv.format import Delimited
from etl.sources.listing import SourceFile
from etl.sources.units import Unit, cut_units, split_origins
from etl.storage.arrays import to_arrow
from etl.storage.filesystems import Options

_UNIT_BYTES, _CHUNK_BYTES = 32 << 20, 4 << 20


@dataclass(frozen=True)
class Columns:
    """The columns to look at, in the rows that the `rules` leave."""

    names: Collection[str]
    vectors: bool
    """Whether each value is a list, whose items are the numbers."""
    schema: pa.Schema
    """The source columns that must be read to compute `names`."""
    rules: Rules
    rule_inputs: pa.Schema
    function: RowFunction | None = None


@dataclass(frozen=True)
class TextNumbers:
    """Reads the source to collect the example values that decide a column's number format."""

    source: Format
    files: Sequence[SourceFile]
    probes: Sequence[Probe]
    probing: Probing

    def sample(self, columns: Columns) -> dict[str, Examples]:
        """By column, examples from the source's first rows."""
        options = self.probing.storage_options
        chunks = (found for unit in self._units() for found in _chunks(self.source, options, columns, unit))
        return next((found for found in chunks if any(found.values())), _merged(columns, []))

    def scan(self, columns: Columns) -> dict[str, Examples]:
        """By column, examples from all rows."""
        options = self.probing.storage_options
        tasks = [partial(_scan_unit, self.source, options, columns, unit) for unit in self._units()]
        found = self.probing.run("find number formats", tasks) if len(tasks) > 1 else [task() for task in tasks]
        return _merged(columns, found)

    def number_format(self, name: str, examples: Examples, earlier: NumberFormat | None) -> NumberFormat:
        """Raises NoNumberFormat."""
        decimal = self.source.decimal if isinstance(self.source, Delimited) else None
        if isinstance(self.source, Delimited):
            remedy = 'Set `decimal: "."` or `decimal: ","` under `source`.'
        else:
            remedy = (
                f"If the mark groups thousands, remove it with `derive`, as in `replace({name}, ',', '')`. If it is "
                "a decimal mark, cast the digits to a number there."
            )
        if earlier and decimal:
            earlier = earlier._replace(decimal=None)
        return number_format((examples_for(earlier) if earlier else {}) | examples, decimal, remedy)

    def _units(self) -> list[Unit]:
        return cut_units(self.files, self.probes, _UNIT_BYTES)


def _scan_unit(source: Format, options: Options, columns: Columns, unit: Unit) -> dict[str, Examples]:
    found = _merged(columns, [])
    for chunk in _chunks(source, options, columns, unit):
        found = _merged(columns, [found, chunk])
        if all(INVALID in examples for examples in found.values()):
            break
    return found


def _chunks(source: Format, options: Options, columns: Columns, unit: Unit) -> Iterator[dict[str, Examples]]:
    transforms = RowTransforms.for_inputs(columns.rules, columns.rule_inputs, columns.function)
    files = {file_range.number: file_range.file for file_range in unit.ranges}
    request = Request(
        columns.schema, _CHUNK_BYTES, storage_options=options, nested=frozenset(columns.schema.names), is_partial=True
    )
    for chunk in read_unit(source, unit, request):
        ledger = Ledger(len(chunk.origins))
        results = transforms.apply(dict(zip(columns.schema.names, chunk.rows.columns, strict=True)), ledger)
        numbers, _ = split_origins(chunk.origins)
        for number in dict.fromkeys(numbers[ledger.kept].tolist()):
            rows = to_arrow(ledger.kept & (numbers == number))
            found = {}
            for name in columns.names:
                texts = results[name].filter(rows)
                found[name] = examples_of(vector_items(texts)[0] if columns.vectors else texts, f" in {files[number]}")
                if columns.vectors:
                    found[name].pop(INVALID, None)  # the feature rejects that row
            yield found


def _merged(columns: Columns, parts: Sequence[Mapping[str, Examples]]) -> dict[str, Examples]:
    return {
        name: {kind: example for part in reversed(parts) for kind, example in part[name].items()}
        for name in columns.names
    }
