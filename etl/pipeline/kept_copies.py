"""Keep the copy of a query with a cursor in the dataset, without the columns that the build does not read.

A dataset goes to people who may not see the database, so `select *` must not put an unused column of emails there.
"""

from collections.abc import Collection
from functools import partial

import pyarrow.parquet as pq

from etl.joins.options import SOURCE
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.plan.plan import Plan
from etl.progress import Progress
from etl.sources.copied.format import check_kept
from etl.sources.copied.pieces import FOLDER, write_groups
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import opened
from etl.spec.yaml_file import KeyPath
from etl.storage.copies import CopiedRows, Copy, Piece
from etl.storage.records import FileRef, put_record, schema_from_text
from etl.storage.store import Store


def columns_read(plan: Plan, keys: KeyPath) -> set[str]:
    """The columns that the build reads from the source or the table whose block `keys` lead to."""
    tables = plan.binding.joins.joins.tables if plan.binding.joins else {}
    name = str(keys[1]) if keys[1:] else ""
    if keys[0] == "tables":
        return set(tables[name].inputs.names if name in tables else ())
    state = plan.source_states.get(name)
    schema = schema_from_text(state.columns) if state and state.columns else plan.binding.schema
    history = tables[SOURCE].inputs.names if SOURCE in tables else ()
    return {*schema.names, *history, *plan.identities[name].columns}


def keep_copy(
    copy: Copy, read: Collection[str], staging: Store, store: Store, executor: Executor, progress: Progress
) -> FileRef:
    """Write the columns that are `read` to the dataset, and return the list of their files. Raises LeftOutError."""
    for rows in copy.ranges:
        check_kept(rows.left_out, read)
    left_out = tuple(name for name in schema_from_text(copy.ranges[0].columns).names if name not in read)
    due = [rows for rows in copy.ranges if rows.left_out != left_out]
    tasks = [partial(_narrowed, rows, left_out, staging if rows.left_out is None else store, store) for rows in due]
    done = {rows.name: rows for rows in (executor.run("fetch: store the rows", tasks, progress) if tasks else ())}
    copy = copy.model_copy(update={"ranges": tuple(done.get(rows.name, rows) for rows in copy.ranges)})
    return put_record(store, f"{FOLDER}/copy", copy)


def _narrowed(rows: CopiedRows, left_out: tuple[str, ...], source: Store, store: Store) -> CopiedRows:
    def narrowed(piece: Piece) -> Piece:
        # A build that reads the kept pieces must cut the same units as one that has just fetched them.
        stored = SourceFile(source.uri(piece.path), piece.path, "", piece.size_bytes, piece.checksum)
        with opened(stored, source.options) as handle:
            file = pq.ParquetFile(handle, page_checksum_verification=True)
            names = [name for name in file.schema_arrow.names if name not in left_out]
            groups = ((file.read_row_group(n).select(names), size) for n, (_, size) in enumerate(piece.groups))
            return write_groups(groups, store)

    return rows.model_copy(update={"pieces": tuple(map(narrowed, rows.pieces)), "left_out": left_out})
