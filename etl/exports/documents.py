"""The whole documents of a token feature, for a trainer that cuts its own windows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from etl.dataset import Dataset
from etl.errors import InputError, listed, suggest
from etl.exports.options import ExportOptions
from etl.storage.arrays import to_numpy
from etl.storage.codecs import lengths_of
from etl.storage.columns import UNTRAINED, Column
from etl.storage.manifest import Shard


def token_column(data: Dataset, options: ExportOptions) -> Column:
    """The column to export. Raises InputError where the export would train on other tokens than the dataset does."""
    names = [name for name, feature in data.features.items() if feature.kind in ("text", "chat")]
    columns = {column.name: column for column in data.manifest.columns if column.name in names}
    if not columns:
        raise InputError(f"{data.store}: Megatron reads tokens, and the dataset has no `text` or `chat` feature.")
    if options.text is not None and options.text not in columns:
        raise InputError(f"{data.store}: there is no token feature `{options.text}`. {suggest(options.text, columns)}")
    if options.text is None and len(columns) > 1:
        raise InputError(f"{data.store}: Megatron reads one feature. Choose with --text: {listed(list(columns))}.")
    column = columns[options.text or next(iter(columns))]
    if column.below:
        raise InputError(f"{data.store}: `{column.name}` holds preference pairs, for which Megatron has no place.")
    if column.pad == UNTRAINED and data.fitted_state.features[column.name].options.get("tags"):
        raise InputError(f"{data.store}: `{column.name}` holds tags, not tokens.")
    if column.mask and not options.drop_mask:
        raise InputError(
            f"{data.store}: only some tokens of `{column.name}` are trained, and Megatron's files have no loss mask, "
            "so it would train on the prompts too. Pass --drop-mask if that is meant. `--to parquet` keeps the labels."
        )
    return column


def cut_documents(data: Dataset, column: Column, shards: Sequence[Shard]) -> str | None:
    """The options that have cut documents. `shards` are those of all splits. None if every document is whole."""
    manifest, accounts = data.manifest, data.manifest.accounts
    too_long = data.fitted_state.features[column.name].options.get("too_long")
    packed = next((other.documents for other in manifest.columns if other.documents), None)
    pieces = sum(shard.lengths[packed].total if packed else shard.rows for shard in shards)
    causes = []
    if pieces > accounts.kept and too_long == "split":
        causes.append("`too_long: split`")
    if pieces > accounts.kept and (manifest.spec.get("pack") or {}).get("strategy") == "concatenate":
        causes.append("`strategy: concatenate`")
    if too_long == "truncate" and accounts.counters.get("truncated tokens"):
        causes.append("`too_long: truncate`")
    return " and ".join(causes) or None


def documents_of(block: pa.RecordBatch, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """A block's tokens end to end, and the length of each document."""
    rows = block[column.name]
    lengths = to_numpy(block[column.documents].flatten()) if column.documents else lengths_of(rows)
    return to_numpy(rows.flatten()), lengths.astype(np.int64)


def lacks_end(tokens: np.ndarray, lengths: np.ndarray, ends: Sequence[int]) -> np.ndarray:
    """Which documents end with none of the tokens `ends`."""
    lacking, filled = np.ones(len(lengths), np.bool_), lengths > 0
    lacking[filled] = ~np.isin(tokens[np.cumsum(lengths)[filled] - 1], ends)
    return lacking
