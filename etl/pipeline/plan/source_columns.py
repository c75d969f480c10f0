"""Check each of a spec's `sources` against the columns that are read, and record how its own were read."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import pyarrow as pa

from etl.errors import listed, suggest
from etl.features.base import ColumnsFeature
from etl.features.state import SourceState
from etl.implicit import is_implicit
from etl.joins.options import SOURCE
from etl.options import OptionError
from etl.parsing.words import CODES
from etl.pipeline.joins.work import for_block
from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.mentioned import mentioned_names
from etl.pipeline.plan.probe_findings import merged_parse_options, notes_on
from etl.pipeline.plan.source_entry import ProbedSource
from etl.sources.common_types import is_written_as_text
from etl.sources.schema import becomes_text
from etl.spec.problems import Problems
from etl.storage.records import schema_from_text, schema_to_text


def check_columns(found: Comparison, binding: Binding, sources: Mapping[str, ProbedSource], problems: Problems) -> None:
    """Refuse a source that lacks a column, which would be missing in all its rows."""
    for name, source in sources.items():
        # A column that only earlier files had counts while some of those are kept.
        gone = set(source.columns.names) - source.columns.found if found.reads_all(name) else set()
        offered = [column for column in source.offered if column not in gone or column in source.layout.made]
        for column, reader in _lacking(found, binding, offered):
            if column in source.columns.found:
                source.columns.select([column])  # raises if its files disagree on the type
            problems.add(
                ("sources", name),
                f"the source `{name}` has no column `{column}`, which {reader} reads. {suggest(column, offered)} Make "
                f"it under `{name}`, as in `derive: {{{column}: COLUMN}}`. The expression `'null'` leaves it empty.",
            )
        for column, reader in _misread(found, binding, source.offered):
            problems.add(
                ("sources", name),
                f"column `{column}` holds {source.offered[column]} in `{name}` and text in another source, and feature "
                f"`{reader}` would take those for different values. Give it one type, with `map` or `derive`.",
            )
    problems.check()


def _misread(found: Comparison, binding: Binding, offered: Mapping[str, pa.DataType]) -> Iterator[tuple[str, str]]:
    """The columns that must not become text, each with its feature: `1` and `yes` would be two classes, and a list
    would be one value."""
    for encoder in binding.encoders:
        is_label = found.spec.features[encoder.name].traits.kind == "label"
        for field in encoder.inputs:
            kind = offered.get(field.name, field.type)
            is_text = field.type == pa.string() and field.name not in binding.transforms.made
            is_harmed = not encoder.needs.nested if pa.types.is_nested(kind) else is_label
            if is_text and is_written_as_text(kind) and is_harmed:
                yield field.name, encoder.name


def _lacking(found: Comparison, binding: Binding, offered: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each column that is needed and not `offered`, with what reads it."""
    spec, readers, optional = found.spec, dict[str, str](), set[str]()
    available = list(dict.fromkeys([*offered, *binding.joined, *binding.transforms.made]))
    for encoder in binding.encoders:
        feature, needed = spec.features[encoder.name], encoder.inputs.names
        # A feature may take a column only where there is one, such as a clip's `offset`.
        with suppress(OptionError):
            if not isinstance(feature, ColumnsFeature) and set(own := feature.inputs(available)) <= set(needed):
                optional, needed = optional | set(needed), own
        readers = dict.fromkeys(needed, f"feature `{encoder.name}`") | readers
    # A function that names no columns is given whichever there are.
    if spec.function and not spec.function.columns:
        optional |= set(binding.transforms.inputs.names)
    # Rows without any of a rule's key are no duplicates. With a part of it, distinct rows would seem equal.
    exact = [rule for rule in binding.dedup if rule.options.near is None]
    idle = [rule for rule in exact if set(offered).isdisjoint(rule.columns)]
    spared = {name for rule in idle for name in rule.inputs} | {
        name for rule in exact for name in rule.columns if name not in rule.options.patterns
    }
    spared |= {name for _, names in binding.curation.files for name in names[1:]}
    compared = {name for rule in binding.dedup if rule not in idle for name in rule.options.named}
    optional = (optional | spared) - {*readers, *(set(binding.curation.columns) - spared), *compared, *_ruled(found)}
    for column in binding.schema.names:
        if column not in offered and column not in optional:
            yield column, readers.get(column, "the spec")


def _ruled(found: Comparison) -> list[str]:
    return mentioned_names(found.spec.model_copy(update={"features": {}, "dedup": ()}))


def source_states(found: Comparison, binding: Binding, sources: Mapping[str, ProbedSource]) -> dict[str, SourceState]:
    """How each of `sources` was read, by name. A source of which no file is read keeps its stored state."""
    stored = found.previous.state.sources if found.previous and found.previous.state else {}
    states = stored | {name: _state(source, binding.schema) for name, source in sources.items()}
    return {name: states[name] for name in found.spec.sources if name in states}


def _state(source: ProbedSource, common: pa.Schema) -> SourceState:
    entry, read, offered = source.entry, source.read_for(common), source.offered
    return SourceState(
        rules=entry.options.dumped_rules("map", "function", "derive"),
        rule_inputs=schema_to_text(source.transforms.inputs),
        columns=schema_to_text(read),
        gives=schema_to_text(pa.schema((name, offered[name]) for name in common.names if name in offered)),
        missing={field.name: texts for field in read if (texts := entry.format.missing_values(field))},
        habits=merged_parse_options(read.names, source.probes, source.probing.parse_options),
    )


def retyped(source: ProbedSource, state: SourceState) -> str | None:
    """Why the source's stored segments cannot be kept: its rules may give other values for a column's new type."""
    earlier = source.entry.earlier
    for field in schema_from_text(earlier.columns) if earlier and earlier.columns else ():
        [now] = source.columns.select([field.name])
        kind = now.type
        if is_implicit(field) and not is_implicit(now):
            return f"files of `{source.entry.name}` have a column `{field.name}` of their own now"
        is_ruled = field.name in source.transforms.inputs.names and field.type not in (kind, pa.null())
        if is_ruled or (becomes_text(field.type, kind) and CODES not in state.habits.get(field.name, ())):
            return f"column `{field.name}` of `{source.entry.name}` holds {kind} now"
    return None


def source_notes(binding: Binding, sources: Mapping[str, ProbedSource]) -> Iterator[str]:
    for name, source in sources.items():
        read, offered = source.read_for(binding.schema).names, source.offered
        notes = [for_block(source.entry.block, note) for note in notes_on(read, source.probes)]
        if absent := [column for column in read if column not in source.columns.found]:
            notes.append(f"No file that was read has {listed(absent)}, which is missing in all their rows.")
        if texts := [f.name for f in binding.schema if becomes_text(offered.get(f.name, f.type), f.type)]:
            notes.append(f"The values of {listed(texts)} are read as text, which another source has there.")
        if SOURCE in source.columns.names and SOURCE in binding.schema.names and SOURCE not in read:
            notes.append(
                f"The source's name hides its files' own column `{SOURCE}`. `derive: {{origin: {SOURCE}}}` under "
                f"`{name}` keeps that."
            )
        yield from (f"In `{name}`: {note}" for note in dict.fromkeys(notes))
