"""Checking the nodes and weights that a table reader gives, and rejecting the records that are not edges."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.sources.base import BadRecord, Records
from etl.sources.edges.columns import NUMBER, Layout
from etl.sources.lines.decoded import WRONG_ENCODING
from etl.sources.listing import SourceFile
from etl.sources.schema import plain_type
from etl.storage.arrays import from_values, offsets_of, to_arrow, to_numpy, validity
from etl.vocabulary.values import canonical_text, canonical_type

# No value is null, and weights are finite and not negative. A file without weights gives only the first two columns.
SCHEMA = pa.schema({"source": pa.string(), "target": pa.string(), "weight": pa.float64()})

_WEIGHT_ATTRIBUTE = r"""^\{.*?['"]weight['"]\s*:\s*(np\.\w+\()?([^,)}]*).*$"""

_Reject = Callable[[np.ndarray, str, Callable[[int], str]], None]


def check_types(file: SourceFile, columns: pa.Schema) -> None:
    """Raise InputError unless a Parquet file's columns can be the source, the target and the weight."""
    weight_tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_string)
    for number, field in enumerate(columns):
        if number < 2 and canonical_type(plain_type(field.type)) is None:
            raise InputError(f"{file}: column `{field.name}` holds {field.type}, not the names of nodes.")
        if number == 2 and not any(test(plain_type(field.type)) for test in weight_tests):
            raise InputError(f"{file}: column `{field.name}` holds {field.type}, not weights.")


def edge_records(columns: Sequence[pa.Array], positions: np.ndarray, bad: list[BadRecord], layout: Layout) -> Records:
    """The edges among these sources, targets and optional weights. `bad` has the records that were not parsed."""
    kept = np.ones(len(positions), np.bool_)

    def reject(rows: np.ndarray, reason: str, detail: Callable[[int], str]) -> None:
        found = np.flatnonzero(rows & kept)
        bad.extend(BadRecord(int(positions[row]), reason, detail(row)) for row in found.tolist())
        kept[found] = False

    columns = [column.cast(plain_type(column.type)) for column in columns]
    empty = from_values([b""], pa.binary())[0]
    sources, targets = (canonical_text(column).view(pa.binary()).fill_null(empty) for column in columns[:2])
    if layout.has_header:
        names = (layout.names[layout.source], layout.names[layout.target])
        source_name, target_name = from_values([name.encode() for name in names], pa.binary())
        repeats = pc.and_(pc.equal(sources, source_name), pc.equal(targets, target_name))
        reject(to_numpy(repeats), "repeated header", lambda _: ", ".join(names))
    _check_names(sources, "source", reject)
    _check_names(targets, "target", reject)
    edges = [sources, targets, *(_weights(column, layout.attributes, reject) for column in columns[2:])]
    if not kept.all():
        edges, positions = [column.filter(to_arrow(kept)) for column in edges], positions[kept]
    arrays = {field.name: column.view(field.type) for field, column in zip(SCHEMA, edges, strict=False)}
    return Records(pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays)), positions, sorted(bad))


def _check_names(names: pa.Array, end: str, reject: _Reject) -> None:
    reject(np.diff(offsets_of(names)) == 0, "missing node", lambda _: f"the {end} is empty")
    try:
        names.cast(pa.string())
    except pa.ArrowInvalid:
        invalid = np.array([name.decode(errors="ignore").encode() != name for name in names.to_pylist()])
        reject(invalid, WRONG_ENCODING, lambda row: f"{names[row].as_py()!r:.80} is not valid UTF-8")


def _weights(given: pa.Array, attributes: bool, reject: _Reject) -> pa.Array:
    def shown(row: int) -> str:
        return f"{str(given[row].as_py())!r:.80}"

    if attributes:
        # NetworkX takes an edge without the attribute to weigh 1.
        given = pc.replace_substring_regex(
            pc.replace_substring_regex(given, _WEIGHT_ATTRIBUTE, r"\2"), r"^\{.*\}$", "1"
        )
    present = validity(given)
    if pa.types.is_string(given.type):
        present, numbers = present & (np.diff(offsets_of(given)) > 0), _parsed(given)
    else:
        numbers = given.cast(pa.float64(), safe=False)
    weights = np.where(validity(numbers), to_numpy(numbers), np.nan)
    reject(~present, "missing weight", lambda _: "")
    reject(np.isnan(weights), "weight is not a number", shown)
    reject(weights < 0, "negative weight", shown)
    reject(np.isinf(weights), "infinite weight", shown)
    return numbers


def _parsed(texts: pa.Array) -> pa.Array:
    """The texts as float64, with nulls for those that are not numbers."""
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.float64())
    valid = pc.match_substring_regex(texts, rf"^({NUMBER}|[+-]?(?i:inf|infinity))$")
    return pc.replace_substring_regex(pc.if_else(valid, texts, None), r"^\+", "").cast(pa.float64())
