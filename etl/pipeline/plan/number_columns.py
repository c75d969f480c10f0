"""Which columns of text a spec's rules and features use as numbers, and the number format of each."""

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from etl.features.base import Feature
from etl.features.lists import is_list
from etl.features.numbers.bins import Bins
from etl.features.numbers.number import Number, Target
from etl.features.numbers.vector import Vector
from etl.parsing.amounts import NumberFormat
from etl.parsing.number_formats import INEXACT, INVALID, Examples, NoNumberFormat, has_unit
from etl.pipeline.plan.text_numbers import Columns, TextNumbers
from etl.rows.function import RowFunction
from etl.rows.numeric_text import used_as_numbers
from etl.rows.rules import Rules
from etl.rows.transforms import RowTransforms, RuleError
from etl.sources.schema import SourceSchema
from etl.spec.model import Spec

# By column: its number format, or why it has none.
Formats = dict[str, NumberFormat | NoNumberFormat]


def rule_formats(spec: Spec, columns: SourceSchema, text: TextNumbers, earlier: Mapping[str, NumberFormat]) -> Formats:
    """The formats of the source columns that expressions compute with. Text such as names or dates has no entry."""
    conditions = [*spec.filter, *([spec.downsample.where] if spec.downsample and spec.downsample.where else [])]
    unchanged, used = set(columns.names), list[str]()
    for name, expression in [*spec.derive.items(), *((None, condition) for condition in conditions)]:
        used += used_as_numbers(expression, unchanged)
        unchanged -= {name}
    formats: Formats = {}
    for field in (field for field in columns.select(dict.fromkeys(used)) if field.type == pa.string()):
        name, schema = field.name, pa.schema([field])
        mapped = Rules(map={name: spec.map[name]} if name in spec.map else {})
        try:
            if RowTransforms.for_inputs(mapped, schema, None).made.get(name, pa.string()) != pa.string():
                continue
        except RuleError:  # reported with the other rules
            continue
        wanted = Columns([name], (), schema, mapped, schema)
        if name not in earlier and _is_other_text(text.sample(wanted)[name]):
            continue
        examples = text.scan(wanted)[name]
        if name in earlier or not _is_other_text(examples):
            formats[name] = _format(text, name, examples, earlier.get(name))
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
