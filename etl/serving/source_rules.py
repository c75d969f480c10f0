"""Apply the rules of one of a spec's `sources` to the rows that `transform` is given."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from etl.errors import InputError
from etl.features.ledger import Ledger
from etl.features.state import SourceState
from etl.joins.options import SOURCE
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import RowTransforms
from etl.serving.table_columns import TableColumns
from etl.storage.records import schema_from_text, validated


class SourceRules:
    def __init__(self, name: str, state: SourceState) -> None:
        self.name, self.state = name, state
        self.rules = validated(Rules, state.rules, f"the rules of the source `{name}`")
        self.inputs = schema_from_text(state.rule_inputs) if state.rule_inputs and state.rules else pa.schema([])
        self._columns = TableColumns(self.inputs, state.missing, state.habits)
        self._bound: dict[RowFunction | None, RowTransforms] = {}

    def apply(
        self, given: Mapping[str, Any], function: RowFunction | None, ledger: Ledger
    ) -> tuple[dict[str, Any], set[str]]:
        """The columns that the rules make, with `source`, and the names of those that are made of absent ones.

        A column that the rows bring in place of all that it is made of stays as it is.
        """
        transforms, count = self._transforms(function), len(ledger.kept)
        columns = transforms.apply(self._columns.convert(self.inputs, given, count), ledger)
        lacking = set(self.inputs.names) - given.keys()
        made, absent = {SOURCE: [self.name] * count}, set()
        for name in transforms.made.keys() - {SOURCE}:
            origins = transforms.origins[name] or set(self.inputs.names if name in transforms.returned else ())
            if not (name in given and origins and origins <= lacking):
                made[name] = columns[name]
                if lacking & transforms.origins[name] or (lacking and columns[name].null_count == count):
                    absent.add(name)
        return made, absent

    def _transforms(self, function: RowFunction | None) -> RowTransforms:
        if (named := self.rules.function) and not callable(function):
            raise InputError(
                f"The source `{self.name}` was built with the function `{named.call}`, which is never loaded from a "
                f"dataset. Import it, and pass it: `transform(rows, function={{{self.name!r}: ...}})`."
            )
        if function is not None and not named:
            raise InputError(f"The source `{self.name}` was built without a `function`, so `transform` takes none.")
        if function not in self._bound:
            self._bound = {function: RowTransforms.for_inputs(self.rules, self.inputs, function)}
        return self._bound[function]
