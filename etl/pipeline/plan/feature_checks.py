"""Check that a spec's features can go together, and with its `bucket`, `pack` and `downsample`."""

from collections.abc import Sequence
from dataclasses import replace

from etl.features.base import Encoder
from etl.features.chunk import no_rows
from etl.features.ids import IdEncoder
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder
from etl.features.protocols import CountsIds, ReservesNames, row_lengths
from etl.pipeline.finish.pack import documents_column
from etl.spec.model import Spec
from etl.spec.problems import Problems


def check_weights(spec: Spec, encoders: list[Encoder], problems: Problems) -> None:
    name = spec.downsample and spec.downsample.weight
    if any(column == name for _, column in spec.deciding_columns) or any(
        encoder.name != name and name in encoder.inputs.names for encoder in encoders
    ):
        problems.add(("downsample", "weight"), f"a column is named `{name}` too. Give `weight` another name.")


def check_shared(encoders: list[Encoder], problems: Problems) -> None:
    first: dict[str | None, tuple[str, object]] = {}
    for encoder in encoders:
        for rule in (rule for rule in encoder.vocabularies if rule.shared):
            limits = replace(rule, name="", grows=True)
            if (other := first.setdefault(rule.shared, (encoder.name, limits)))[1] != limits:
                problems.add(
                    ("features", encoder.name, "shared"),
                    f"feature `{encoder.name}` shares a vocabulary with `{other[0]}`, so it needs the same "
                    "`min_count`, `max_size` and `oov_buckets`.",
                )


def check_combinations(spec: Spec, encoders: list[Encoder], problems: Problems) -> None:
    for encoder in [encoder for encoder in encoders if encoder.needs.splits_records][1:]:
        problems.add(("features", encoder.name), "only one feature can split records into several rows.")
    for encoder in encoders:
        clash = f"{encoder.name}_length"
        if clash in spec.features and _length_varies(encoder):
            problems.add(
                ("features", clash), f"`{clash}` is the batch key for the lengths of `{encoder.name}`. Rename it."
            )
        packed = spec.pack is not None and spec.pack.feature == encoder.name
        reserved = encoder.reserved_names(packed=packed) if isinstance(encoder, ReservesNames) else []
        for name in [*reserved, documents_column(encoder.name)] if packed else reserved:
            if name in spec.features:
                problems.add(("features", name), f"feature `{encoder.name}` needs the name `{name}`. Rename this one.")
        if spec.pack and not packed and (reason := _why_not_in_packs(encoder, spec.pack.feature)):
            problems.add(("features", encoder.name), reason)
        if spec.bucket and encoder.name in spec.bucket.names and not _length_varies(encoder):
            problems.add(
                ("bucket", spec.bucket.key), f"feature `{encoder.name}` has no length that varies to bucket by."
            )


def _why_not_in_packs(encoder: Encoder, packed: str) -> str | None:
    """A pack holds each document's other features as lists of their stored values, which a batch has as they are."""
    if _length_varies(encoder):
        return f"its length varies, so it cannot go with `pack`. Only `{packed}` may."
    if isinstance(encoder, LoadingEncoder):
        return "images and clips cannot go with `pack`. `bucket` cuts the padding too."
    if isinstance(encoder, IdEncoder) and encoder.one_hot:
        return "one-hot vectors cannot go with `pack`. Use `encoding: id`."
    return None


def check_id_columns(given: Sequence[str], encoders: list[Encoder], problems: Problems) -> None:
    for encoder in encoders:
        if isinstance(encoder, CountsIds) and encoder.id_column not in given:
            problems.add(
                ("features", encoder.name),
                f"feature `{encoder.name}`: this source does not say what the ids in `{encoder.id_column}` stand for. "
                "`type: copy` keeps them as they are.",
            )


def _length_varies(encoder: Encoder) -> bool:
    prepared = encoder.prepare(no_rows(encoder.inputs), Ledger(0))
    return row_lengths(encoder, prepared.flatten() if encoder.needs.splits_records else prepared) is not None
