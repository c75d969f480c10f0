"""Give each source the identity that it has in the previous version, or else a new one."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import SPLIT
from etl.pipeline.plan.identity_columns import Listed, identity_fields, identity_note, new_identity, splits_by_identity
from etl.pipeline.plan.source_format import probed_sources
from etl.rows.transforms import RowTransforms
from etl.sources.base import Probe, Probing
from etl.sources.listing import SourceFile
from etl.sources.schema import SourceSchema
from etl.storage.splits import Identity, IdentityKind


def listed_sources(
    found: Comparison,
    binding: Binding,
    columns: SourceSchema,
    files: Sequence[SourceFile],
    probes: Sequence[Probe],
    probing: Probing,
) -> dict[str, Listed]:
    """The sources to choose identities for, by name. One of `sources` is left out if none of its files is read."""
    spec = found.spec
    aside = [name for key, name in (spec.split.columns if spec.split else ()) if key in ("stratify", "column")]
    for encoder in binding.encoders:
        if spec.features[encoder.name].traits.kind in ("label", "target"):
            aside += encoder.inputs.names
    labels = _behind(binding.transforms, aside)
    if not spec.sources:
        return {"": Listed(found.snapshot.format, files, probes, probing, columns, binding.schema, labels, {})}
    return {
        name: Listed(
            own.entry.format,
            own.files,
            own.probes,
            own.probing,
            own.columns,
            own.read_for(binding.schema),
            _behind(own.transforms, labels),
            own.renamed,
        )
        for name, own in probed_sources(probes).items()
    }


def choose_identities(found: Comparison, sources: Mapping[str, Listed]) -> tuple[dict[str, Identity], list[str]]:
    """By source: its identity in the previous version, or else a new one. Also returns notes on the new ones."""
    identities, notes, by_uri = {}, [], dict[str, Identity]()
    for name in sorted(found.source_names):
        kept, own, uris = _kept_identity(found, name), sources.get(name), [file.uri for file in found.files_of(name)]
        if kept and not (own and found.reads_all(name) and _is_gone(kept, own)):
            identity = kept
        elif found.steps or not own or not _needs_identity(found, name):
            identity = Identity(kind="position" if found.steps else "unused")
        elif shared := next(filter(None, map(by_uri.get, uris)), None):
            # A row of a file that two sources read must fall into one split.
            identity = shared
        elif own.format.identity_columns:
            identity = Identity(kind="content", columns=own.format.identity_columns)
        else:
            identity = new_identity(found.spec, own)
            if note := splits_by_identity(found.spec) and identity_note(identity):
                notes.append(f"In `{name}`: {note}" if name else note)
        identities[name] = identity
        by_uri |= dict.fromkeys(uris if name and identity.kind != "unused" else (), identity)
    return {name: identities[name] for name in found.source_names}, notes


def common_identity(identities: Mapping[str, Identity]) -> Identity:
    """The manifest's identity. Under `sources` it has only a kind: the least reliable one that any source has."""
    kinds = {identity.kind for identity in identities.values()}
    least_first: tuple[IdentityKind, ...] = ("position", "numbered", "content", "id", "unused")
    return identities.get("") or Identity(kind=next(kind for kind in least_first if kind in kinds))


def identity_schemas(sources: Mapping[str, Listed], identities: Mapping[str, Identity]) -> dict[str, pa.Schema]:
    """By source: the columns that are read for the identity alone. One of `sources` lists the others too."""
    return {
        name: pa.schema(
            field for field in identity_fields(own, identities[name]) if name or field.name not in own.read.names
        )
        for name, own in sources.items()
    }


def _is_gone(identity: Identity, source: Listed) -> bool:
    """Whether the identity's columns have left the source, as after a rename. Every row would get a new identity."""
    present = [name in source.columns.found for name in identity.columns]
    return bool(present) and not (all(present) if source.format.has_one_schema else any(present))


def _behind(transforms: RowTransforms, names: Iterable[str]) -> set[str]:
    return {source for name in names for source in transforms.origins.get(name, [name])}


def _needs_identity(found: Comparison, source: str) -> bool:
    spec = found.spec
    features = any(feature.traits.identity for feature in spec.features.values())
    return splits_by_identity(spec) or bool(spec.downsample) or features or found.may_move_rows_of(source)


def _kept_identity(found: Comparison, source: str) -> Identity | None:
    if found.previous is None or (before := found.previous.predecessor(source, found.files_of(source))) is None:
        return None
    earlier, split = found.previous.identity_of(before), found.spec.split
    if earlier.kind == "position":
        # Rows of format 1 keep their splits. So do its cut-offs, unless `retain` would then leave no training rows.
        splits = split and (split.is_random or (split.moves_forward and not found.spec.retain))
        return earlier if found.is_unchanged(SPLIT) and (splits or found.spec.downsample) else None
    return earlier if earlier.kind != "unused" and _needs_identity(found, source) and found.same_parts else None
