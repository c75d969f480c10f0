"""Before planning, copy the rows of queries and frames to the output folder, where every worker can read them.

A copy lasts as long as the build. Of a query with a cursor, the dataset keeps the columns that are read, so that its
rows can be encoded again without fetching them. `etl plan` writes nothing, and takes a sample instead.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from etl.errors import DatasetError, EtlError, InputError, suggest
from etl.joins.options import SOURCE
from etl.options import OptionError
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.kept_copies import columns_read, keep_copy
from etl.pipeline.output import absent_folders, newest_manifests, remove_empty
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.plan import Plan
from etl.pipeline.staging import remove_staging
from etl.progress import Progress
from etl.sources.copied.format import Copied, CopySource, Frame, LeftOutError, Sql, copied_file
from etl.sources.copied.pieces import FOLDER
from etl.sources.frames.batches import class_names
from etl.sources.frames.copy import copy_frame
from etl.sources.listing import SourceFile
from etl.sources.sql.databases import Databases
from etl.sources.sql.ranges import Ranges
from etl.spec import model
from etl.spec.load import LoadedSpec
from etl.spec.open_source import snapshot_key
from etl.spec.split import TRAIN
from etl.spec.yaml_file import KeyPath
from etl.storage.copies import COPY, CopiedRows, Copy
from etl.storage.heartbeat import STAGING, Beat, Heartbeat, all_beats
from etl.storage.manifest import Manifest, list_versions
from etl.storage.records import FileRef, get_record
from etl.storage.store import Store

T = TypeVar("T")

_FORMATS = ("sql", "frame")


@contextmanager
def copied_sources(
    loaded: LoadedSpec,
    executor: Executor,
    progress: Progress,
    *,
    sampled: bool = False,
    limit: int | None = None,
    run_stage: Callable[[str, Callable[[], Any]], Any] = lambda name, function: function(),
) -> Iterator["Copier"]:
    """Copy the spec's queries and frames. Inside the `with` block, they open as any other source does."""
    store = Store(loaded.spec.output, loaded.spec.storage_options)
    has_any = any(block.format in _FORMATS for block in loaded.spec.blocks.values())
    last = newest_manifests(store)[1] if has_any else None
    copier = Copier(loaded, store, last, executor, progress, run_stage, sampled, limit)
    with ExitStack() as stack:
        if has_any and not sampled:
            stack.enter_context(_staged(store, copier.folder, executor))
        if has_any:
            run_stage("fetch", partial(copier.fetch, _FORMATS))
        yield copier


@contextmanager
def _staged(store: Store, folder: str, executor: Executor) -> Iterator[None]:
    """Hold the copies' staging folder against `etl clean`. After a failure, keep what a rerun can use."""
    new_folders, versions = absent_folders(store), list_versions(store)
    heartbeat, failure = Heartbeat(store, Beat(build=uuid.uuid4().hex[:16], staging=folder)), None
    try:
        yield
    except BaseException as error:
        executor.stop_tasks()
        failure = error
        raise
    finally:
        with suppress(EtlError, FileNotFoundError):
            heartbeat.stop()
            # A build that runs beside this one shares the folder, until a new version puts an end to it.
            is_shared = list_versions(store) == versions and any(beat.staging == folder for beat in all_beats(store))
            if not is_shared and (failure is None or isinstance(failure, InputError)):
                store.remove_tree(f"{STAGING}/{folder}/{FOLDER}")
            if not is_shared and (failure is None or not store.files(f"{STAGING}/{folder}")):
                remove_staging(store, folder)
                remove_empty([*(path / FOLDER for path in new_folders[:1]), *new_folders])


@dataclass(frozen=True)
class Copier:
    loaded: LoadedSpec
    store: Store
    last: Manifest | None
    executor: Executor
    progress: Progress
    run_stage: Callable[[str, Callable[[], Any]], Any]
    sampled: bool
    limit: int | None
    _partly_read: list[str] = field(default_factory=list)
    _to_keep: dict[KeyPath, tuple[Copy, str, dict[str, Any]]] = field(default_factory=dict)
    """For each query with a cursor: its copy, the cursor, and its entry in the manifest's `snapshots`."""

    @property
    def folder(self) -> str:
        return digest("copies", self.last and self.last.version)

    @cached_property
    def staging(self) -> Store:
        return Store(self.store.uri(f"{STAGING}/{self.folder}"), self.store.options)

    @property
    def notes(self) -> list[str]:
        return [
            f"Only a sample of `{name}` was read, so the build may find other types, times and sizes."
            for name in dict.fromkeys(self._partly_read)
        ]

    def fetch(self, formats: tuple[str, ...], *, whole: bool = False) -> None:
        """Copy the sources and tables of these formats.

        With `whole`, fetch again what was kept without some columns.
        """
        # Queries come first, so that no frame keeps their transaction open.
        blocks = [pair for name in formats for pair in self.loaded.spec.blocks.items() if pair[1].format == name]
        self._to_keep.clear()
        with Databases(self.loaded.folder) as databases:
            self.progress.begin("fetch", len(blocks), "sources")
            try:
                for done, (keys, block) in enumerate(blocks, 1):
                    if block.format == "sql":
                        block.given.copy = self._query(keys, block, databases, whole)
                    else:
                        databases.close()
                        block.given.copy = self._frames(keys, block)
                    self.progress.advance(done)
            finally:
                self.progress.end()

    def retried(self, work: Callable[[], T]) -> T:
        """Do the work. If it reads a column that the dataset has not kept, fetch whole rows and do it again."""
        with suppress(LeftOutError):
            return work()
        self.run_stage("fetch", partial(self.fetch, ("sql",), whole=True))
        return work()

    def keep(self, plan: Comparison) -> Comparison:
        """Store what the plan's versions keep of each query with a cursor."""
        if isinstance(plan, Plan):
            for keys, (copy, cursor, read_at) in self._to_keep.items():
                read, executor = {cursor, *columns_read(plan, keys)}, self.executor.for_work(small=plan.is_small)
                read_at[COPY] = keep_copy(copy, read, self.staging, self.store, executor, self.progress).model_dump()
        return plan

    def _frames(self, keys: KeyPath, block: model.Source) -> CopySource:
        name, frames, files, rows = snapshot_key(keys), block.given.frames, [], 0
        if not frames:
            problems = self.loaded.problems()
            problems.add((*keys, "format"), f"`{name}` is a frame. Pass it, as in `etl.build(spec, source=frame)`.")
            problems.check()
        for split, frame in frames.items():
            store = None if self.sampled else self.staging
            try:
                copied = copy_frame(frame, "" if split == TRAIN else split, store, self.executor.dask_scheduler)
            except InputError as error:
                raise InputError(f"`{name}`: {error}") from None
            files.append(self._file(copied, copied.rows.columns, name, split))
            rows += copied.rows.rows
        classes = class_names(next(iter(frames.values())))
        return CopySource(Frame(), files, {"rows": rows} | ({"class_names": classes} if classes else {}))

    def _query(self, keys: KeyPath, block: model.Source, databases: Databases, whole: bool) -> CopySource:
        problems = self.loaded.problems()
        options = problems.validate(Sql, block.model_extra, keys, " for the format sql")
        problems.check()
        assert options is not None
        with block.given.query_errors(problems, keys):
            return self._result(keys, block, options, databases, whole)

    def _result(
        self, keys: KeyPath, block: model.Source, options: Sql, databases: Databases, whole: bool
    ) -> CopySource:
        name, query = snapshot_key(keys), databases.query(block.given.connection, block.given.sql)
        if options.cursor is not None and options.cursor not in query.names:
            hint = suggest(options.cursor, query.names)
            raise OptionError("cursor", f"the result has no column `{options.cursor}`. {hint}")
        is_kept = not self.limit and keys[0] != "decontaminate"
        cursor = query.names.index(options.cursor) if options.cursor is not None and is_kept else None
        if (
            self.limit
            and keys[0] in ("source", "sources")
            and all(entry.table != SOURCE for entry in self.loaded.spec.aggregate)
        ):
            query = query.sampled(self.limit)
        saved = f"{FOLDER}/{digest(name)}.json"
        staged = _sizes(self.staging)
        kept = _sizes(self.store) if cursor is not None else {}

        def has_pieces(rows: CopiedRows) -> bool:
            sizes = staged if rows.left_out is None else {} if whole and rows.left_out else kept
            return bool(rows.pieces) and all(sizes.get(piece.path) == piece.size_bytes for piece in rows.pieces)

        ranges = Ranges(query, cursor, list(self._known(name, saved)), has_pieces)
        read_at: dict[str, Any] = {"sql": options.sql}
        if self.sampled:
            copies = ranges.sample(compared=self.last is not None)
        else:
            copy, fetched = ranges.copy(
                self.staging, lambda so_far: self.staging.write(saved, so_far.model_dump_json().encode())
            )
            copies = [Copied(rows) for rows in copy.ranges]
            read_at |= {"rows": sum(rows.rows for rows in copy.ranges), "fetched": fetched}
            if cursor is None:
                read_at["result"] = copy.model_dump(exclude={"ranges": {0: {"pieces", "columns"}}}, exclude_none=True)
            elif read_at["rows"]:
                read_at["cursor"] = options.cursor
                self._to_keep[keys] = copy, query.names[cursor], read_at
        return CopySource(options, [self._file(c, ranges.layout, name, TRAIN) for c in copies], read_at)

    def _known(self, name: str, saved: str) -> Iterator[Copy]:
        """Yield earlier copies of a query: that of an interrupted build, and then that of the last version."""
        with suppress(FileNotFoundError, ValueError):
            yield Copy.model_validate_json(self.staging.read(saved))
        read_at = self.last.snapshots.get(name, {}) if self.last else {}
        with suppress(DatasetError):
            if COPY in read_at:
                yield get_record(self.store, FileRef.model_validate(read_at[COPY]), Copy)
        if "result" in read_at:
            yield Copy.model_validate(read_at["result"])

    def _file(self, copied: Copied, layout: str, name: str, split: str) -> SourceFile:
        store = self.staging if copied.rows.left_out is None else self.store
        if copied.sample is not None and sum(map(len, copied.sample)) < copied.rows.rows:
            self._partly_read.append(name)
        return copied_file(copied, layout, self.loaded.folder, name, split, store)


def _sizes(store: Store) -> dict[str, int]:
    return {path: size for path, (size, _) in store.ages(FOLDER).items()}
