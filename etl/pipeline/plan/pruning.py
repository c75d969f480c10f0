"""Find the files in which no row can meet a `filter`, by their partitions, so that they are counted and not read.

This follows the choice of types and of the rows' identity, to which all files contribute, and so changes neither.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from etl.features.ledger import Ledger
from etl.rows.expression import Expression
from etl.rows.transforms import RowTransforms, filter_reason
from etl.sources.base import Part, Probe, Skipped
from etl.sources.hive import partition_values
from etl.sources.listing import SourceFile


def filter_reasons(
    transforms: RowTransforms, files: Sequence[SourceFile], probes: Sequence[Probe], changed: Collection[str] = ()
) -> list[str | None]:
    """For each file, the reason for which the filters drop all its rows, if its partition tells.

    `changed` are further columns that no longer have the files' values when the filters see them.
    """
    reasons: list[str | None] = [None] * len(files)
    if not transforms.filters:
        return reasons
    values = [_shared_values(file, probe) for file, probe in zip(files, probes, strict=True)]
    bounds = [file.bounds or {} for file in files]
    usable = {name for known in (*values, *bounds) for name in known} - {*transforms.made, *changed}
    for condition in (condition for condition in transforms.filters if usable.intersection(condition.columns)):
        for term in (term for term in condition.terms() if term.columns and usable.issuperset(term.columns)):
            fields = [transforms.inputs.field(name) for name in term.columns]
            fails = _fails(term, fields, values)
            if term.is_monotonic():
                ends = [[{name: pair[end] for name, pair in own.items()} for own in bounds] for end in (0, 1)]
                fails |= _fails(term, fields, ends[0]) & _fails(term, fields, ends[1])
            for number in np.flatnonzero(fails).tolist():
                reasons[number] = reasons[number] or filter_reason(condition)
    return reasons


def pruned(probes: Sequence[Probe], reasons: Sequence[str | None]) -> list[Probe]:
    """The probes, where a file that has a reason has one part, which is skipped."""

    def skipping(probe: Probe, reason: str) -> Probe:
        counts = [part.rows for part in probe.parts if part.rows is not None]
        skipped = Skipped(reason, sum(counts) if len(counts) == len(probe.parts) else None)
        return replace(probe, parts=[Part(-1, -1, 0, 0, skipped=skipped)])

    return [skipping(probe, why) if why and probe.parts else probe for probe, why in zip(probes, reasons, strict=True)]


def pruning_notes(probes: Sequence[Probe]) -> Iterator[str]:
    if skipped := [part.skipped for probe in probes for part in probe.parts[:1] if part.skipped]:
        uncounted = sum(file.rows is None for file in skipped)
        note = f"`filter` rules out {len(skipped):,} of {len(probes):,} files by their partitions."
        yield note + (
            f" The records of {uncounted:,} are not counted, since that takes reading them." * bool(uncounted)
        )


def _shared_values(file: SourceFile, probe: Probe) -> Mapping[str, Any]:
    """A column in the file itself comes before a folder of that name."""
    if file.partition is not None:
        return file.partition
    folders = partition_values(file)
    return {name: text for name, text in folders.items() if not probe.schema.get_all_field_indices(name)}


def _fails(term: Expression, fields: list[pa.Field], values: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """Which files have these columns among their `values`, and do not meet the term."""
    numbers = [number for number, own in enumerate(values) if all(field.name in own for field in fields)]
    fails, ledger = np.zeros(len(values), np.bool_), Ledger(len(numbers))
    try:
        columns = {field.name: _array([values[number][field.name] for number in numbers], field) for field in fields}
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        return fails  # reading the files reports this
    # Rows for which the term cannot be computed are rejected, and must be listed.
    fails[numbers] = ~term.holds(columns, ledger) & ledger.kept
    return fails


def _array(values: list[Any], field: pa.Field) -> pa.Array:
    """A folder's value is text, and is cast as it is when the file is read."""
    return pa.array(values, pa.string() if any(isinstance(value, str) for value in values) else field.type).cast(
        field.type
    )
