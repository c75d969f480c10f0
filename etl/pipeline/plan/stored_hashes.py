"""Find out whether release 0.2.0 hashed text whose accents are characters of their own."""

from collections.abc import Sequence
from functools import partial

from etl.pipeline.plan.diff import PreviousVersion
from etl.sources.base import Format, Probing, Request
from etl.sources.chunks import read_unit
from etl.sources.schema import SourceSchema
from etl.sources.source_file import SourceFile
from etl.sources.units import FileRange, Unit
from etl.storage.records import schema_from_text
from etl.vocabulary.values import composed

_CHUNK_BYTES = 16 << 20


def hashed_decomposed_text(
    previous: PreviousVersion, source: Format, files: Sequence[SourceFile], probing: Probing
) -> bool:
    """Reads the hashed columns of text. Of lists, and of what a rule has made, it assumes so."""
    assert previous.state is not None
    hashing = [own for own in previous.state.features.values() if own.options["type"] in ("hash", "cross")]
    inputs = [field for own in hashing if own.options.get("buckets") for field in schema_from_text(own.inputs)]
    texts = {field.name: field.type for field in inputs if "string" in str(field.type)}
    if not (texts and files):
        return False
    spec, probes = previous.manifest.spec, source.probe_all(files, probing)
    if spec.get("function") or not texts.keys().isdisjoint([*spec.get("map", ()), *spec.get("derive", ())]):
        return True
    columns = SourceSchema(files, [probe.schema for probe in probes])
    schema = columns.select([name for name in texts if name in columns.found])
    if any(kind.num_fields for kind in texts.values()) or len(schema) < len(texts):
        return True
    request = Request(schema, _CHUNK_BYTES, storage_options=probing.storage_options, is_partial=True)
    units = [Unit([FileRange(0, file, probe.parts)]) for file, probe in zip(files, probes, strict=True) if probe.parts]
    return any(probing.run("look for misread values", [partial(_has_any, source, unit, request) for unit in units]))


def _has_any(source: Format, unit: Unit, request: Request) -> bool:
    columns = (values for chunk in read_unit(source, unit, request) for values in chunk.rows.columns)
    return any(composed(values) is not values for values in columns)
