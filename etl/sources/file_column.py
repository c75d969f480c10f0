"""The column `file`, which holds the path of a row's file within its source, unless the files have such a column."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from etl.implicit import IMPLICIT, is_implicit
from etl.sources.base import Format, Probe, Probing
from etl.sources.hive import partition_values
from etl.sources.registry import SOURCES
from etl.sources.selection import name_of_format
from etl.sources.source_file import SourceFile
from etl.sources.units import RuledFormat

FILE = pa.field("file", pa.string(), metadata=IMPLICIT)


def probe_files(source: Format, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
    """The format's probes, with `file` if the spec names it. A table's files are no concern of its users."""
    known = pa.schema(field for field in probing.known if not is_implicit(field))
    probes = source.probe_all(files, replace(probing, known=known))
    if FILE.name not in probing.mentioned or isinstance(source, RuledFormat) or name_of_format(source) in set(SOURCES):
        return probes
    schemas = {id(probe.schema): probe.schema for probe in probes}
    names = [*(schema.names for schema in (known, *schemas.values())), *map(partition_values, files)]
    if any(FILE.name in own for own in names):
        return probes
    schemas = {key: schema.append(FILE) if len(schema) else schema for key, schema in schemas.items()}
    return [replace(probe, schema=schemas[id(probe.schema)]) for probe in probes]
