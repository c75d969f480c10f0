"""Compare the tables with the previous version, to find the segments whose rows could see what has changed."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from etl.errors import DatasetError
from etl.joins.joiner import JoinState
from etl.joins.options import SOURCE
from etl.pipeline.checkpoints import stamp_of
from etl.pipeline.joins.tables import combined, digest_unit
from etl.pipeline.joins.visible import JoinRecord, TableFile, View, scope_of, seen_in
from etl.pipeline.joins.work import Definitions
from etl.pipeline.plan.diff import PreviousVersion
from etl.pipeline.plan.file_groups import FileGroup
from etl.pipeline.plan.fingerprint import Fingerprints
from etl.pipeline.plan.tables import ListedTable, ListedTables
from etl.sources.base import Probing
from etl.storage.records import get_record
from etl.storage.store import Store


def stored_record(previous: PreviousVersion | None, fingerprints: Fingerprints) -> JoinRecord | None:
    """The record of the previous version's joins, if the spec is the same and all its files are there."""
    if previous is None or previous.manifest.recipe != fingerprints or not (joins := previous.manifest.joins):
        return None
    try:
        return get_record(previous.store, joins.record, JoinRecord) if previous.has(list(joins.files())) else None
    except DatasetError:
        return None


def with_table_changes(
    groups: list[FileGroup],
    tables: ListedTables,
    previous: PreviousVersion | None,
    fingerprints: Fingerprints,
    probing: Probing,
) -> list[FileGroup]:
    """The groups, with a reason to rebuild each one whose rows could see a change in a table."""
    if not (tables.options and previous and previous.state and previous.manifest.recipe == fingerprints):
        return groups
    kept = {(file.split, file.name) for group in groups if not group.reason for file in group.files}
    if (record := stored_record(previous, fingerprints)) is None:
        return [replace(group, reason=group.reason or "a file of the last joins is missing") for group in groups]
    definitions = definitions_of(tables, JoinState.model_validate(previous.state.joins))
    views, reasons = [view for view in record.views if not kept.isdisjoint(view.files)], dict[object, str]()
    for name, before in record.tables.items() if views else ():
        for view, reason in _changes(definitions, tables.tables[name], before, views, previous.store, probing):
            reasons = dict.fromkeys(view.files, reason) | reasons

    def reason_of(group: FileGroup) -> str | None:
        return group.reason or next(filter(None, (reasons.get((file.split, file.name)) for file in group.files)), None)

    return [replace(group, reason=reason_of(group), again=not group.reason) for group in groups]


def definitions_of(tables: ListedTables, state: JoinState) -> Definitions:
    functions = {name: table.function for name, table in tables.tables.items()}
    readings = {name: table.reading for name, table in tables.tables.items()}
    return Definitions(state, functions, readings, uuid.uuid4().hex)


def _changes(
    definitions: Definitions,
    table: ListedTable,
    before: tuple[TableFile, ...],
    views: list[View],
    store: Store,
    probing: Probing,
) -> Iterator[tuple[View, str]]:
    known, stamps = {file.stamp: file for file in before}, list(map(stamp_of, table.files))
    if stamps == [file.stamp for file in before]:
        return
    owner, inputs = (
        "the source" if table.name == SOURCE else f"`{table.name}`",
        definitions.joins.tables[table.name].inputs,
    )
    columns = table.columns(probing)
    if not set(inputs.names) <= set(columns.names) or columns.select(inputs.names).types != inputs.types:
        yield from ((view, f"the columns of {owner} have changed") for view in views)
        return
    scopes = [scope_of(definitions.joins, table.name, view) for view in views]
    due = [number for number, stamp in enumerate(stamps) if stamp not in known]
    units = table.units(probing, definitions.joins.tables[table.name]).only(due)
    tasks = [partial(digest_unit, definitions, table.name, unit, scopes, store) for unit in units]
    contents = combined(probing.run(f"compare {table.name}", tasks), due, scopes)
    new = {stamps[n]: TableFile(stamp=stamps[n], uri=str(table.files[n]), content=contents[n]) for n in due}
    now, gone = [new.get(stamp) or known[stamp] for stamp in stamps], known.keys() - set(stamps)
    for view, scope in zip(views, scopes, strict=True):
        if seen_in(now, scope) != seen_in(before, scope):
            changed = [*new.values(), *(file for file in before if file.stamp in gone), *now]
            place = next((file for file in changed if file.content.seen(scope).rows), changed[0]).uri
            yield view, f"rows of {owner} that it can see have changed, in {place}"
