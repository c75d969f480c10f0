"""Encode raw rows with a fitted state, exactly as the build encoded the source's rows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, listed, suggest
from etl.features.base import Encoder
from etl.features.chunk import finish_rows, prepare_rows
from etl.features.copy import CopyEncoder
from etl.features.folds import OutOfFoldEncoder
from etl.features.ledger import Ledger
from etl.features.protocols import Coerces, EncodesOne
from etl.features.registry import traits_of
from etl.features.state import FittedState, SourceState
from etl.joins.joiner import JoinState
from etl.joins.options import SOURCE
from etl.rows.expression import column_tokens
from etl.rows.function import RowFunction, named_function
from etl.rows.rules import Rules
from etl.rows.transforms import Columns, RowTransforms
from etl.serving.convert import columns_of, convert, plain_value, widened
from etl.serving.misspelled import KeyCheck
from etl.serving.source_rules import SourceRules
from etl.serving.tables import Functions, GivenFunctions, IndexedTable, Joiner, refuse_partly_given
from etl.serving.text_parser import TextParser, keys_in_other_case
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.records import schema_from_text, validated
from etl.storage.store import Store
from etl.vocabulary.ids import Vocabulary, final_ids, refused_rows

_NO_JOINS = "These rows were built without `join` or `aggregate`, so they take no `tables`."


class Transformer:
    def __init__(self, state: FittedState, store: Store) -> None:
        self._encoders = [feature.encoder(name, store) for name, feature in state.features.items()]
        self._inputs = {encoder.name: encoder.inputs.names for encoder in self._encoders}
        self._encode_one = {
            encoder.name: encoder.encode_one for encoder in self._encoders if isinstance(encoder, EncodesOne)
        }
        self._fitted = {name: feature.fitted for name, feature in state.features.items()}
        self._parsers = _parsers(state)
        self._sources = {name: SourceRules(name, own) for name, own in state.sources.items()}
        self._source: SourceRules | None = None
        self._by_source: dict[str, Transformer] = {}
        self._rules = validated(Rules, state.rules, f"{store}: the rules")
        self._has_rules = bool(state.rules)
        self._rule_inputs = schema_from_text(state.rule_inputs) if state.rule_inputs else pa.schema([])
        self._transforms: dict[RowFunction | None, RowTransforms] = {}
        self._named: dict[str, RowFunction] = {}
        self._joiner = Joiner(validated(JoinState, state.joins, f"{store}: the joins")) if state.joins else None
        self._joined = set(self._joiner.state.columns if self._joiner else ())
        self._join_inputs = self._joiner.source.schema.names if self._joiner else []
        read = chain(*self._inputs.values(), self._rule_inputs.names, self._join_inputs, sorted(self._joined))
        self._wanted = dict.fromkeys(read)
        self._any_case = {name.casefold(): name for name in state.habits if name in self._wanted}
        self._any_case |= self._joiner.source.any_case if self._joiner else {}
        self._revision, self._similar = state.revision, state.similar_columns
        self._keys = self._key_check(self._wanted)
        kinds = {name: traits_of(feature.options["type"]).kind for name, feature in state.features.items()}
        self._labels = {name for name, kind in kinds.items() if kind in ("label", "target")}
        # Text under this name is what a model is to write, such as a transcript.
        self._labels |= {"labels"} if kinds.get("labels") == "text" else set()
        loaded: dict[object, Vocabulary] = {}
        self._vocabularies: dict[str, list[Vocabulary]] = {encoder.name: [] for encoder in self._encoders}
        for encoder in (encoder for encoder in self._encoders if encoder.vocabularies):
            for rule, file in zip(encoder.vocabularies, state.features[encoder.name].vocabularies, strict=True):
                if (key := rule.shared or (encoder.name, rule.name)) not in loaded:
                    loaded[key] = file.vocabulary(rule, store)
                self._vocabularies[encoder.name].append(loaded[key])

    def of_source(self, name: str) -> "Transformer":
        """The transformer for rows as the files of one of the spec's `sources` have them."""
        if name not in self._sources:
            hint = suggest(str(name), self._sources) if self._sources else "These rows were built without `sources`."
            raise InputError(f"There is no source `{name}`. {hint}")
        if name not in self._by_source:
            own, source = copy(self), self._sources[name]
            ruled = {*source.inputs.names, *source.rules.derive, SOURCE}
            own._source, own._has_rules = source, self._has_rules or bool(source.state.rules)
            own._parsers = {column: parser for column, parser in _parsers(source.state).items() if column not in ruled}
            own._wanted = self._wanted | dict.fromkeys(source.inputs.names)
            own._any_case = self._any_case | {column.casefold(): column for column in source.state.habits}
            own._keys = own._key_check([*(self._wanted.keys() - ruled), *source.inputs.names])
            self._by_source[name] = own
        return self._by_source[name]

    def encode_one(self, row: Mapping[str, Any]) -> dict[str, Any] | None:
        """Encode one row without Arrow, in a fraction of the time. None if a value needs the general path."""
        if self._has_rules or self._wanted.keys().isdisjoint(row) or not self._joined <= row.keys():
            return None
        row = {**row, SOURCE: self._source.name} if self._source else row
        if self._sources and not self._wanted.keys() <= row.keys():
            return None
        if self._any_case and keys_in_other_case(row, self._wanted, self._any_case):
            return None
        self._keys.check_row(row)
        batch: dict[str, Any] = {}
        for encoder in self._encoders:
            names = self._inputs[encoder.name]
            if any("." in name and name not in row for name in names):
                return None
            if encoder.needs.optional and row.keys().isdisjoint(names):
                continue
            values = [row.get(name) for name in names]
            if encoder.name in self._labels and any(value is None for value in values):
                continue
            if self._parsers:
                pairs = zip(map(self._parsers.get, names), values, strict=True)
                values = [parser.value(plain_value(value)) if parser else value for parser, value in pairs]
            encode = self._encode_one.get(encoder.name)
            entries = encode(values, self._fitted[encoder.name], self._vocabularies[encoder.name]) if encode else None
            if not entries:
                return None
            batch |= entries
        return batch

    def indexed(self, tables: Mapping[str, Any], function: GivenFunctions | None) -> dict[str, IndexedTable]:
        if self._joiner is None:
            raise InputError(_NO_JOINS)
        return self._joiner.indexed(tables, self._functions(function))

    def __call__(
        self,
        rows: Any,
        features: Sequence[str] | None,
        function: GivenFunctions | None,
        tables: Mapping[str, Any] | None,
    ) -> pa.RecordBatch:
        """Return the rows as they would be stored. An absent column is missing in every row."""
        given, count, keys = columns_of(rows, self._wanted, self._any_case)
        if self._sources and not self._source and count:
            self._refuse_unruled(given, keys, features)
        if count and keys and not given:
            hint = suggest(keys[0], self._wanted)
            raise InputError(f"The rows have none of the dataset's columns, only {listed(keys)}. {hint}")
        if features is None:
            self._keys.check_rows(rows)
        else:
            columns = [column for name in features for column in self._inputs[name]]
            self._key_check([*columns, *(self._join_inputs if tables else ())]).check_rows(rows)
        functions = self._functions(function)
        ledger, transforms = Ledger(count, filters=False), self._row_transforms(functions.get(SOURCE))
        joined: Columns = {}
        underived: set[str] = set()
        if self._source:
            own, underived = self._source.apply(given, functions.get(self._source.name), ledger)
            given |= own
        if self._joiner:
            self._joiner.check_names(tables := {} if tables is None else tables)
            refuse_partly_given(rows, self._joined & given.keys())
            given |= self._joiner.source.times(given, count)
            joined = self._joiner.columns(given, *self._joined_for(features, transforms), tables, functions, ledger)
        elif tables:
            raise InputError(_NO_JOINS)
        as_read = CopyEncoder("", transforms.inputs, flat=False)
        read = {field.name: self._converted(as_read, field, given, count)[0] for field in transforms.inputs} | joined
        made = {name: values for name, values in transforms.apply(read, ledger).items() if name in transforms.made}
        present = (given.keys() - underived) | joined.keys()
        lacking, absent = read.keys() - present, self._wanted.keys() - present - made.keys()
        if lacking:
            absent |= {name for name in made if lacking & transforms.origins[name] or made[name].null_count == count}
        made = joined | made
        encoders = [
            encoder
            for encoder in self._encoders
            if (features is None or encoder.name in features)
            and not (encoder.needs.optional and count and absent.issuperset(encoder.inputs.names))
        ]
        inputs, unknown = {}, {}
        for encoder in encoders:
            converted = [
                (made[field.name], []) if field.name in made else self._converted(encoder, field, given, count)
                for field in encoder.inputs
            ]
            inputs[encoder.name] = pa.RecordBatch.from_arrays([values for values, _ in converted], encoder.inputs.names)
            unknown[encoder.name] = [unknown_rows for _, unknown_rows in converted]
        incomplete = {name for name in self._labels & inputs.keys() if _has_missing(inputs[name])}
        encoders = [encoder for encoder in encoders if encoder.name not in incomplete]

        prepared = prepare_rows(encoders, inputs, ledger)
        if ledger.rejections:
            first = min(ledger.rejections, key=lambda rejection: rejection.rows[0])
            details = first.details()
            raise _rejected(first.rows[0], first.reason, details if isinstance(details, str) else details[0])
        arrays = dict(prepared.arrays)
        for encoder in encoders:
            if encoder.vocabularies:
                arrays[encoder.name] = self._ids(encoder, arrays[encoder.name], unknown[encoder.name], prepared.records)
        finished = finish_rows(encoders, arrays, self._fitted)
        return pa.RecordBatch.from_arrays(list(finished.values()), list(finished))

    def _joined_for(self, features: Sequence[str] | None, transforms: RowTransforms) -> tuple[set[str], set[str]]:
        """The joined columns that the features need, and those that their labels and targets read."""
        inputs, labels = set[str](), set[str]()
        for encoder in (encoder for encoder in self._encoders if features is None or encoder.name in features):
            names = [name for name in self._inputs[encoder.name] if not _is_target(encoder, name)]
            origins = {origin for name in names for origin in transforms.origins.get(name, [name])}
            (labels if encoder.name in self._labels else inputs).update(origins & self._joined)
        return inputs, labels

    def _functions(self, function: GivenFunctions | None) -> Functions:
        if not isinstance(function, Mapping):
            is_own = self._source and self._source.rules.function and not self._rules.function
            return {self._source.name if self._source and is_own else SOURCE: self._loaded(function)}
        if self._joiner:
            self._joiner.check_names({name: call for name, call in function.items() if name not in self._sources})
        return {name: self._loaded(call) for name, call in function.items()}

    def _loaded(self, function: RowFunction | str | None) -> RowFunction | None:
        if isinstance(function, str) and function not in self._named:
            self._named[function] = named_function(function)
        return self._named[function] if isinstance(function, str) else function

    def _refuse_unruled(self, given: Collection[str], keys: Sequence[str], features: Sequence[str] | None) -> None:
        """Rows that name no source must have the columns that a source's rules, or its name, would give them."""
        names = [name for name in features or self._inputs if name not in self._labels]
        read = chain(*(self._inputs[name] for name in names), self._rule_inputs.names, self._join_inputs)
        for column in (column for column in read if column not in given):
            for source in self._sources.values():
                is_made = column in source.rules.derive or source.rules.function
                unused = set(source.inputs.names).intersection(keys) - self._wanted.keys()
                if (is_made and unused) or (column == SOURCE and self._encodes_source(names)):
                    raise InputError(
                        f"The rows lack the column `{column}`. Give it, or say which source they come from, as in "
                        f"`transform(rows, source={source.name!r})`."
                    )

    def _encodes_source(self, features: Iterable[str]) -> bool:
        """Whether more than a `filter` reads the column `source`."""
        words = chain(self._rules.map, *map(column_tokens, self._rules.derive.values()), self._join_inputs)
        return SOURCE in {*words, *(column for name in features for column in self._inputs[name])}

    def _converted(
        self, encoder: Encoder, field: pa.Field, given: Mapping[str, Any], count: int
    ) -> tuple[pa.Array, list[int]]:
        values = widened(field, given.get(field.name)) if self._revision > 1 else given.get(field.name)
        coercion = encoder if isinstance(encoder, Coerces) else Coerces()
        return convert(coercion, field, values, count, self._parsers.get(field.name))

    def _key_check(self, columns: Iterable[str]) -> KeyCheck:
        # Revision 1 did not record the source's similar columns, which would be taken for typos.
        own = [name for name in columns if name not in self._joined]
        return KeyCheck(own, [*self._wanted, *self._similar], self._any_case, typos=self._revision > 1)

    def _row_transforms(self, function: RowFunction | None) -> RowTransforms:
        if (named := self._rules.function) and not callable(function):
            raise InputError(
                f"These rows were built with the function `{named.call}`, which is never loaded from a dataset. "
                "Pass it, or its name: `transform(rows, function=...)`."
            )
        if function is not None and not named:
            raise InputError("These rows were built without a `function`, so `transform` takes none.")
        if function not in self._transforms:
            transforms = RowTransforms.for_inputs(self._rules, self._rule_inputs, function, self._revision)
            self._transforms = {function: transforms}
        return self._transforms[function]

    def _ids(self, encoder: Encoder, values: pa.Array, unknown: list[list[int]], records: np.ndarray) -> pa.Array:
        ids = final_ids(values, self._vocabularies[encoder.name])
        if any(unknown):
            matrix = to_numpy(ids).copy()
            for number, (rule, rows) in enumerate(zip(encoder.vocabularies, unknown, strict=True)):
                matrix[np.isin(records, rows), number] = rule.unknown_id
            ids = to_arrow(matrix)
        for number, rule in enumerate(encoder.vocabularies):
            if rule.unknown_id < 0 and len(refused := refused_rows(ids, number)):
                raise _rejected(records[refused[0]], rule.refusal, f"no training row had this value of `{rule.name}`")
        return ids


def _parsers(state: FittedState | SourceState) -> dict[str, TextParser]:
    names = (*state.missing, *state.habits)
    return {name: TextParser(name, state.missing.get(name, ()), state.habits.get(name)) for name in names}


def _is_target(encoder: Encoder, column: str) -> bool:
    return isinstance(encoder, OutOfFoldEncoder) and column == encoder.target


def _has_missing(rows: pa.RecordBatch) -> bool:
    return any(pc.any(pc.is_null(values, nan_is_null=True)).as_py() for values in rows.columns)


def _rejected(row: int, reason: str, detail: str) -> InputError:
    return InputError(f"Row {row} would be rejected by a build: {reason}" + (f" ({detail})." if detail else "."))
