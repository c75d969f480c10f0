"""The plan stage: list the source, check the spec against it, and cut it into units. It writes nothing."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from etl.errors import InputError
from etl.features.base import Assets, Encoder, existing_column
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.options import OptionError
from etl.pipeline.cluster import Cluster
from etl.pipeline.output import newest_manifest
from etl.pipeline.pack import documents_column
from etl.progress import Progress
from etl.sources.base import Format, Probe
from etl.sources.derived import DerivingFormat
from etl.sources.listing import SourceFile, list_files
from etl.sources.registry import FORMATS
from etl.sources.schema import SourceSchema
from etl.sources.units import Unit, cut_units
from etl.spec.load import LoadedSpec
from etl.spec.model import Spec
from etl.spec.problems import Problems
from etl.storage.filesystems import Options, protocol_of, without_secrets
from etl.storage.manifest import Manifest
from etl.storage.store import Store, checksum
from etl.vocabulary.values import canonical_type

# Up to this many files are probed here, which is quicker than waiting for a cluster; more go to it in such lots.
_PROBE_FILES = 256
_PART_BYTES = 4 << 20
# Enough for the first block of a compressed file.
_HEAD_BYTES = 160 << 10


@dataclass(frozen=True)
class Plan:
    spec: Spec
    format: Format
    files: list[SourceFile]
    schema: pa.Schema
    encoders: list[Encoder]
    assets: dict[str, Assets]
    splits: tuple[str, ...]
    units: list[Unit]
    fingerprint: str
    parent: Manifest | None


def make_plan(loaded: LoadedSpec, cluster: Cluster, progress: Progress) -> Plan:
    spec = loaded.spec
    options = spec.source.storage_options
    listed = list_files(spec.source.path, options, spec.output)
    parent = newest_manifest(Store(spec.output, spec.storage_options))
    source = _format(loaded, listed)
    files = source.select(listed, options)
    probes = _probe(source, files, options, cluster, progress)
    columns = SourceSchema(files, [probe.schema for probe in probes])

    problems = loaded.problems()
    encoders, assets = _bind_features(loaded, columns, problems)
    wanted = [name for encoder in encoders for name in encoder.inputs.names] + _split_column(spec, columns, problems)
    problems.check()
    _check_together(spec, encoders, problems)
    _check_id_columns(source, encoders, problems)
    problems.check()

    unit_rows = min((encoder.unit_rows for encoder in encoders if encoder.unit_rows), default=None)
    units = cut_units(files, probes, min(encoder.unit_bytes for encoder in encoders), unit_rows)
    if not units:
        raise InputError(f"{files[0]}: the file has no rows" + (", nor has any other." if files[1:] else "."))
    splits = (*(spec.split.fractions if spec.split else ()), *(file.split for file in files))
    content = [
        resolved(spec, source) | {"output": None},
        describe_files(files),
        {name: {key: checksum(data) for key, data in own.items()} for name, own in assets.items()},
    ]
    return Plan(
        spec=spec,
        format=source,
        files=files,
        schema=columns.select(dict.fromkeys(wanted)),
        encoders=encoders,
        assets=assets,
        splits=tuple(dict.fromkeys(splits)),
        units=units,
        fingerprint=checksum(json.dumps(content).encode()),
        parent=parent,
    )


def resolved(spec: Spec, source: Format) -> dict[str, object]:
    """The spec with every default filled in, and without secrets."""
    content = spec.model_dump(mode="json")
    name = next(name for name in FORMATS.names() if FORMATS.get(name) is type(source))
    paths = {split: [without_secrets(path) for path in listed] for split, listed in spec.source.path.items()}
    own = {"path": paths, "format": name, **source.model_dump(mode="json")}
    return content | {"source": own, "output": without_secrets(spec.output)}


def describe_files(files: Sequence[SourceFile]) -> list[dict[str, object]]:
    described = [vars(file) | {"uri": str(file), "companions": describe_files(file.companions)} for file in files]
    return [{key: value for key, value in file.items() if value != []} for file in described]


def _format(loaded: LoadedSpec, files: list[SourceFile]) -> Format:
    source = loaded.spec.source
    name = source.format
    if name is None:
        first = next((file for file in files if file.size_bytes), files[0])
        head = first.read(0, _HEAD_BYTES, source.storage_options)
        kinds = ((name, FORMATS.get(name)) for name in FORMATS.names())
        fitting = ((name, kind) for name, kind in kinds if kind and kind.recognises(files, head))
        if source.model_extra:
            # Of two formats that fit, the user means the one whose options are given.
            given = source.model_extra.keys()
            fitting = (pair for pair in sorted(fitting, key=lambda pair: not given <= pair[1].model_fields.keys()))
        name = next((name for name, _ in fitting), None)
        if name is None:
            finding = "the file is in no known format" if head else "the file is empty (0 bytes)"
            raise InputError(f"{first}: {finding}. The formats are: {', '.join(FORMATS.names())}.")
    problems, kind = loaded.problems(), FORMATS.get(name)
    checked = problems.validate(kind, source.model_extra, ("source",), f" for the format {name}") if kind else None
    problems.check()
    assert checked is not None
    return checked


def _probe(
    source: Format, files: list[SourceFile], options: Options, cluster: Cluster, progress: Progress
) -> list[Probe]:
    if len(files) <= _PROBE_FILES:
        return _probe_lot(source, files, options)
    lots = [files[start : start + _PROBE_FILES] for start in range(0, len(files), _PROBE_FILES)]
    tasks = [partial(_probe_lot, source, lot, options) for lot in lots]
    return [probe for lot in cluster.run("plan", tasks, progress, list(map(len, lots)), "files") for probe in lot]


def _probe_lot(source: Format, files: list[SourceFile], options: Options) -> list[Probe]:
    with ThreadPoolExecutor(1 if protocol_of(files[0].uri) == "file" else 16) as pool:
        probes = list(pool.map(lambda file: source.probe(file, _PART_BYTES, options), files))
    # Files mostly share a schema, and sharing the object too keeps the result small.
    for i in range(1, len(probes)):
        if probes[i].schema.equals(probes[i - 1].schema):
            probes[i] = Probe(probes[i - 1].schema, probes[i].parts)
    return probes


def _bind_features(
    loaded: LoadedSpec, columns: SourceSchema, problems: Problems
) -> tuple[list[Encoder], dict[str, Assets]]:
    encoders = []
    assets: dict[str, Assets] = {}
    for name, feature in loaded.spec.features.items():
        try:
            inputs = columns.select(feature.inputs(columns.names))
            assets[name] = feature.assets(loaded.folder)
            encoders.append(feature.encoder(name, inputs, assets[name]))
        except OptionError as error:
            problems.add(("features", name, error.key), f"feature `{name}`: {error.message}")
    return encoders, assets


def _split_column(spec: Spec, columns: SourceSchema, problems: Problems) -> list[str]:
    if spec.split is None or spec.split.by is None:
        return []
    try:
        field = columns.select([existing_column("by", spec.split.by, columns.names)]).field(0)
    except OptionError as error:
        problems.add(("split", "by"), f"`by`: {error.message}")
        return []
    if canonical_type(field.type) is None or pa.types.is_null(field.type):
        problems.add(("split", "by"), f"`by`: column `{field.name}` holds {field.type}, not values to split by.")
    return [field.name]


def _check_together(spec: Spec, encoders: list[Encoder], problems: Problems) -> None:
    for encoder in [encoder for encoder in encoders if encoder.splits_records][1:]:
        problems.add(("features", encoder.name), "only one feature can split records into several rows.")
    for encoder in encoders:
        clash = f"{encoder.name}_length"
        if clash in spec.features and _length_varies(encoder):
            problems.add(
                ("features", clash), f"`{clash}` is the batch key for the lengths of `{encoder.name}`. Rename it."
            )
        packed = spec.pack is not None and spec.pack.feature == encoder.name
        for name in [*encoder.reserved_names(packed=packed), *[documents_column(encoder.name)] * packed]:
            if name in spec.features:
                problems.add(("features", name), f"feature `{encoder.name}` needs the name `{name}`. Rename this one.")
        if spec.pack and not packed and _length_varies(encoder):
            problems.add(
                ("features", encoder.name),
                f"its length varies, so it cannot go with `pack`. Only `{spec.pack.feature}` may.",
            )
        if spec.bucket and spec.bucket.feature == encoder.name and not _length_varies(encoder):
            problems.add(("bucket", "feature"), f"feature `{encoder.name}` has no length that varies to bucket by.")


def _check_id_columns(source: Format, encoders: list[Encoder], problems: Problems) -> None:
    given = source.id_columns if isinstance(source, DerivingFormat) else ()
    for encoder in encoders:
        if encoder.id_column is not None and encoder.id_column not in given:
            problems.add(
                ("features", encoder.name),
                f"feature `{encoder.name}`: this source does not say what the ids in `{encoder.id_column}` stand for. "
                "`type: copy` keeps them as they are.",
            )


def _length_varies(encoder: Encoder) -> bool:
    prepared = encoder.prepare(no_rows(encoder.inputs), Ledger(0))
    return encoder.lengths(prepared.flatten() if encoder.splits_records else prepared) is not None
