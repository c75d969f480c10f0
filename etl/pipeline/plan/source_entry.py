"""One of a spec's `sources`: probe its files in its own format, and bind its rules to their columns."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa

from etl.errors import InputError
from etl.features.state import SourceState
from etl.implicit import IMPLICIT, is_implicit, names_of
from etl.joins.options import SOURCE
from etl.parsing.words import CODES
from etl.pipeline.joins.work import errors_of_block
from etl.pipeline.plan.bind import PinnedColumns, bound_rules
from etl.pipeline.plan.mentioned import words_in_rules
from etl.pipeline.plan.number_columns import rule_formats
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.rows.function import RowFunction
from etl.rows.numeric_text import formats_of
from etl.rows.transforms import RowTransforms
from etl.sources.base import Format, Probe, Probing
from etl.sources.file_column import probe_files
from etl.sources.nested import root_of
from etl.sources.schema import SourceSchema, known_types
from etl.sources.selection import no_rows_error
from etl.sources.source_file import SourceFile
from etl.spec.model import SourceEntry
from etl.spec.problems import Problems
from etl.storage.records import schema_from_text


@dataclass(frozen=True)
class Entry:
    """An entry of `sources`, with its format and its function."""

    name: str
    options: SourceEntry = field(repr=False)
    format: Format
    function: RowFunction | None
    problems: Problems
    earlier: SourceState | None
    """What the previous version found, if this source is read as it was then."""

    @property
    def block(self) -> str:
        return f"sources.{self.name}"

    def probed(self, files: list[SourceFile], probing: Probing) -> "ProbedSource":
        earlier, rules = self.earlier or SourceState(), self.options
        codes = {name for name, options in earlier.habits.items() if CODES in options}
        probing = replace(
            probing,
            storage_options=rules.storage_options,
            known=schema_from_text(earlier.columns) if earlier.columns else pa.schema([]),
            mentioned=[*probing.mentioned, *words_in_rules(rules)],
            categorical=probing.categorical and probing.categorical._replace(codes=codes),
            parse_options=earlier.habits,
        )
        with errors_of_block(self.block):
            probes = probe_files(self.format, files, probing)
            columns = SourceSchema(files, [probe.schema for probe in probes], known_types(probing.known, probes))
            if not columns.names:
                raise no_rows_error(files)
            inputs = schema_from_text(earlier.rule_inputs) if earlier.rule_inputs else None
            text = TextNumbers(self.format, files, probes, probing)
            formats = rule_formats(rules, columns, self.function, text, formats_of(inputs or ()))
        pinned = PinnedColumns({}, None if inputs is None else names_of(inputs))
        transforms = bound_rules(rules, columns, (), self.function, pinned, formats, self.problems)
        if SOURCE in transforms.made and SOURCE not in columns.names:
            self.problems.add((), f"the column `{SOURCE}` holds the source's name, so no rule of it can make one.")
        self.problems.check()
        return ProbedSource(self, files, probes, probing, columns, transforms)


@dataclass(frozen=True)
class _Layout:
    """What reading a source's files needs. Each of their parts carries it."""

    columns: pa.Schema
    """The columns of the source's files, before its rules."""
    rule_inputs: pa.Schema
    made: frozenset[str]

    def fields_behind(self, wanted: pa.Schema) -> dict[str, pa.Field]:
        """What is read from the files to give these columns. A file may have one that planning did not see."""
        own = {field.name: field for field in (*self.columns, *self.rule_inputs)}
        passed = (field for field in wanted if root_of(field.name, self.made) is None)
        fields = {field.name: own.get(field.name, field) for field in (*passed, *self.rule_inputs)}
        # Without a column, rows could not be counted.
        return fields or dict(list(own.items())[:1])


@dataclass(frozen=True)
class ProbedSource:
    """Some files of one source, as its own format sees them."""

    entry: Entry
    files: list[SourceFile]
    probes: list[Probe]
    probing: Probing
    columns: SourceSchema
    transforms: RowTransforms

    @cached_property
    def layout(self) -> _Layout:
        fields = []
        for name in self.columns.names:
            with suppress(InputError):  # files may disagree on a column that is not read
                fields += self.columns.select([name])
        return _Layout(pa.schema(fields), self.transforms.inputs, frozenset({*self.transforms.made, SOURCE}))

    @cached_property
    def offered(self) -> dict[str, pa.DataType]:
        """The columns after the source's rules."""
        own = {field.name: field.type for field in self.layout.columns}
        hidden = {name for name in own if name not in self.layout.made and root_of(name, self.layout.made)}
        return {name: own[name] for name in own if name not in hidden} | self.transforms.made | {SOURCE: pa.string()}

    @property
    def renamed(self) -> dict[str, str]:
        """By column of the files: the name under which `derive` passes it on unchanged."""
        pairs = ((name, text, self.transforms.origins[name]) for name, text in self.entry.options.derive.items())
        return {
            own: name for name, text, origins in pairs for own in origins if text.strip(' "').lower() == own.lower()
        }

    def read_for(self, wanted: pa.Schema) -> pa.Schema:
        """The files' own columns that are read to give these."""
        fields = self.layout.fields_behind(wanted).values()
        return pa.schema(bare(field) for field in fields if field.name in self.columns.names)


def bare(field: pa.Field) -> pa.Field:
    """The field without what rules have noted on it."""
    return field.with_metadata(IMPLICIT) if is_implicit(field) else field.remove_metadata()
