"""Find the text columns that a spec's rules and features use as numbers, and the number format of each."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

import pyarrow as pa

from etl.features.lists import ListsFeature, is_list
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
    spec: Rules,
    columns: SourceSchema,
    function: RowFunction | None,
    text: TextNumbers,
    earlier: Mapping[str, NumberFormat],
    joined: Sequence[str] = (),
) -> Formats:
    """The formats of the text columns that expressions read as numbers, or would if they held amounts.

    A trial binding of the rules asks for each format that it needs.
    """
    formats: Formats = {}
    text_would_do: set[str] = set()

    @cache
    def examples_in(name: str) -> Examples:
        schema = columns.select([name])
        wanted = Columns([name], False, schema, Rules(map={name: spec.map[name]} if name in spec.map else {}), schema)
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
            # The caller only tests for None here, and asks again if it goes on to read the column as numbers.
            formats.setdefault(name, AS_TEXT)
            text_would_do.add(name)
            return AS_TEXT if holds_amounts(name) else None
        if name not in earlier and _is_other_text(examples_in(name)):
            return None
        found = _format(text, name, examples_in(name), None if earlier.get(name) == AS_TEXT else earlier.get(name))
        if isinstance(found, NumberFormat):
            found = found._replace(amounts=holds_amounts(name))
        elif name in earlier and name in text_would_do:
            found = earlier[name]  # rejects the rows that do not fit, so that a later file cannot stop the build
        formats[name] = found
        return found if isinstance(found, NumberFormat) else AS_TEXT

    with suppress(RuleError):  # the real binding reports it
        RowTransforms(spec, columns.names, columns.select, function, format_of=format_of, joined=joined)
    return formats


def feature_formats(
    spec: Spec,
    inputs: Mapping[str, pa.Schema],
    transforms: RowTransforms,
    function: RowFunction | None,
    text: TextNumbers,
    earlier: Mapping[str, NumberFormat],
) -> dict[str, Formats]:
    """The number formats of each feature's `inputs`, judged by the rows that the rules leave."""

    def columns(names: Sequence[str], vectors: bool) -> Columns:
        read = {field.name: field for schema in inputs.values() for field in schema if field.name in names}
        read = {name: field for name, field in read.items() if name not in transforms.made}
        schema = pa.schema((read | {field.name: field for field in transforms.inputs}).values())
        return Columns(names, vectors, schema, spec, transforms.inputs, function)

    def needs_format(field: pa.Field, vectors: bool) -> bool:
        if vectors and field.type == pa.string() and field.name not in earlier:
            # Embeddings are large, so a vector in one text is read twice only if its first rows show a unit.
            return has_unit(text.sample(columns([field.name], vectors))[field.name])
        return (field.type.value_type if vectors and is_list(field.type) else field.type) == pa.string()

    def is_cut(name: str) -> bool:
        return isinstance(feature := spec.features[name], ListsFeature) and feature.separator is not None

    formats: dict[str, Formats] = {name: {} for name in inputs}
    for numeric, vectors in (("values", False), ("items", True)):
        features = [name for name in inputs if spec.features[name].traits.numeric == numeric and not is_cut(name)]
        pairs = [(name, field.name) for name in features for field in inputs[name] if needs_format(field, vectors)]
        examples = text.scan(columns([column for _, column in pairs], vectors)) if pairs else {}
        for name, column in pairs:
            formats[name][column] = _format(text, column, examples[column], earlier.get(column))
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
    """Whether a column holds names, dates or ids too long for a float, which must stay text."""
    return (INVALID in examples or INEXACT in examples) and not has_unit(examples)
