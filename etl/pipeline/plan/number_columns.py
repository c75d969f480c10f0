"""Which columns of text a spec's rules and features use as numbers, and the number format of each."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

import pyarrow as pa

from etl.features.base import Feature
from etl.features.lists import is_list
from etl.features.numbers.bins import Bins
from etl.features.numbers.number import Number, Target
from etl.features.numbers.vector import Vector
from etl.parsing.amounts import AS_TEXT, NumberFormat
from etl.parsing.number_formats import INEXACT, INVALID, PARENTHESES, Examples, NoNumberFormat, has_unit
from etl.pipeline.plan.text_numbers import Columns, TextNumbers
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import RowTransforms, RuleError
from etl.sources.schema import SourceSchema
from etl.spec.model import Spec

# By column: its number format, or why it has none.
Formats = dict[str, NumberFormat | NoNumberFormat]


def rule_formats(
    spec: Spec,
    columns: SourceSchema,
    function: RowFunction | None,
    text: TextNumbers,
    earlier: Mapping[str, NumberFormat],
) -> Formats:
    """The formats of the text columns that expressions read as numbers, or would if they held amounts.

    A trial binding of the rules asks for each format that it needs.
    """
    formats: Formats = {}
    either_way: set[str] = set()

    @cache
    def examples_in(name: str) -> Examples:
        schema = columns.select([name])
        wanted = Columns([name], (), schema, Rules(map={name: spec.map[name]} if name in spec.map else {}), schema)
        sample = text.sample(wanted)[name]
        return sample if name not in earlier and _is_other_text(sample) else text.scan(wanted)[name]

    def holds_amounts(name: str) -> bool:
        if name in earlier:
            return earlier[name].amounts
        examples = examples_in(name)
        return has_unit(examples) or (PARENTHESES in examples and not _is_other_text(examples))

    def format_of(field: pa.Field, only_amounts: bool) -> NumberFormat | None:
        name = field.name
        if only_amounts:
            # The answer is all that counts here. If every column holds amounts, each is asked for again.
            formats.setdefault(name, AS_TEXT)
            either_way.add(name)
            return AS_TEXT if holds_amounts(name) else None
        if name not in earlier and _is_other_text(examples_in(name)):
            return None
        found = _format(text, name, examples_in(name), earlier.get(name))
        if isinstance(found, NumberFormat):
            found = found._replace(amounts=holds_amounts(name))
        elif name in earlier and name in either_way:
            found = earlier[name]  # rejects the rows that do not fit, so that a later file cannot stop the build
        formats[name] = found
        return found if isinstance(found, NumberFormat) else AS_TEXT

    with suppress(RuleError):  # the real binding reports it
        RowTransforms(spec, columns.names, columns.select, function, format_of=format_of)
    return formats


def feature_formats(
    spec: Spec,
    inputs: Mapping[str, pa.Schema],
    transforms: RowTransforms,
    function: RowFunction | None,
    text: TextNumbers,
    earlier: Mapping[str, NumberFormat],
) -> dict[str, Formats]:
    """By feature, the formats of its `inputs`, judged by the rows that the rules leave."""

    def text_columns(wants: Callable[[Feature, pa.DataType], bool]) -> dict[str, list[str]]:
        return {
            name: [field.name for field in schema if wants(spec.features[name], field.type)]
            for name, schema in inputs.items()
        }

    def columns(names: Sequence[str], vectors: Sequence[str]) -> Columns:
        read = {field.name: field for schema in inputs.values() for field in schema if field.name in names}
        read = {name: field for name, field in read.items() if name not in transforms.made}
        schema = pa.schema((read | {field.name: field for field in transforms.inputs}).values())
        return Columns(names, vectors, schema, spec, transforms.inputs, function)

    numbers = text_columns(lambda feature, kind: isinstance(feature, Number | Target | Bins) and kind == pa.string())
    vectors = text_columns(lambda feature, kind: isinstance(feature, Vector) and _item_type(kind) == pa.string())
    for name, chosen in vectors.items():
        # Embeddings are large, so a vector in one text is read twice only if its first rows show a unit.
        if chosen and inputs[name].field(0).type == pa.string() and chosen[0] not in earlier:
            vectors[name] = chosen * has_unit(text.sample(columns(chosen, chosen))[chosen[0]])
    formats: dict[str, Formats] = {name: {} for name in inputs}
    for wanted, of_items in ((numbers, False), (vectors, True)):
        if names := list(dict.fromkeys(column for chosen in wanted.values() for column in chosen)):
            examples = text.scan(columns(names, names * of_items))
            for name, chosen in wanted.items():
                formats[name] |= {
                    column: _format(text, column, examples[column], earlier.get(column)) for column in chosen
                }
    return formats


def with_formats(schema: pa.Schema, formats: Formats) -> pa.Schema:
    return pa.schema(
        found.attached(field) if isinstance(found := formats.get(field.name), NumberFormat) else field
        for field in schema
    )


def _format(
    text: TextNumbers, name: str, examples: Examples, earlier: NumberFormat | None
) -> NumberFormat | NoNumberFormat:
    try:
        return text.number_format(name, examples, earlier)
    except NoNumberFormat as error:
        return error


def _is_other_text(examples: Examples) -> bool:
    """Names, dates and ids too long for a float keep their order as text."""
    return (INVALID in examples or INEXACT in examples) and not has_unit(examples)


def _item_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind
