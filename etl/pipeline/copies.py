"""Before planning, copy the rows of queries and frames to the output folder, where every worker can read them.

The copy of a query with a cursor stays in the dataset, so that its rows can be encoded again without the database.
Any other lasts as long as the build. `etl plan` writes nothing, and takes a sample in place of a copy.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from etl.errors import DatasetError, EtlError, InputError, suggest
from etl.joins.options import SOURCE
from etl.options import OptionError
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.output import absent_folders, newest_manifests
from etl.pipeline.staging import remove_staging
from etl.progress import Progress
from etl.sources.copied.format import Copied, CopySource, Frame, Sql, copied_file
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
from etl.storage.records import FileRef, get_record, put
from etl.storage.store import Store


@contextmanager
def copied_sources(
    loaded: LoadedSpec,
    executor: Executor,
    progress: Progress,
    *,
    sampled: bool = False,
    limit: int | None = None,
    run_stage: Callable[[str, Callable[[], Any]], Any] = lambda name, function: function(),
) -> Iterator[list[str]]:
    """Within this, the spec's queries and frames open as any source does. Yields notes on what was only sampled."""
    blocks = {keys: block for keys, block in loaded.spec.blocks.items() if block.format in ("sql", "frame")}
    if not blocks:
        yield []
        return
    store = Store(loaded.spec.output, loaded.spec.storage_options)
    copier = _Copier(loaded, store, newest_manifests(store)[1], executor, sampled, limit, [])

    def copy_all() -> None:
        with Databases(loaded.folder) as databases:
            progress.begin("fetch", len(blocks), "sources")
            try:
                # Queries come first, so that no frame keeps their transaction open.
                ordered = sorted(blocks.items(), key=lambda pair: pair[1].format != "sql")
                for done, (keys, block) in enumerate(ordered, 1):
                    if block.format == "sql":
                        block.given.copy = copier.query(keys, block, databases)
                    else:
                        databases.close()
                        block.given.copy = copier.frames(keys, block)
                    progress.advance(done)
            finally:
                progress.end()

    with ExitStack() as stack:
        if not sampled:
            stack.enter_context(_staged(store, copier.folder, executor))
        run_stage("fetch", copy_all)
        yield [
            f"Only a sample of `{name}` was read, so the build may find other types, times and sizes."
            for name in dict.fromkeys(copier.partly_read)
        ]


@contextmanager
def _staged(store: Store, folder: str, executor: Executor) -> Iterator[None]:
    """The heartbeat keeps `etl clean` away. What a rerun can use stays."""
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
                for path in [*(path / FOLDER for path in new_folders[:1]), *new_folders]:
                    with suppress(OSError):
                        path.rmdir()


@dataclass(frozen=True)
class _Copier:
    loaded: LoadedSpec
    store: Store
    last: Manifest | None
    executor: Executor
    sampled: bool
    limit: int | None
    partly_read: list[str]

    @property
    def folder(self) -> str:
        return digest("copies", self.last and self.last.version)

    @cached_property
    def staging(self) -> Store:
        return Store(self.store.uri(f"{STAGING}/{self.folder}"), self.store.options)

    def frames(self, keys: KeyPath, block: model.Source) -> CopySource:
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
            files.append(self._file(copied, copied.rows.columns, name, split, self.staging))
            rows += copied.rows.rows
        classes = class_names(next(iter(frames.values())))
        return CopySource(Frame(), files, {"rows": rows} | ({"class_names": classes} if classes else {}))

    def query(self, keys: KeyPath, block: model.Source, databases: Databases) -> CopySource:
        problems = self.loaded.problems()
        options = problems.validate(Sql, block.model_extra, keys, " for the format sql")
        problems.check()
        assert options is not None
        with block.given.query_errors(problems, keys):
            return self._query(keys, block, options, databases)

    def _query(self, keys: KeyPath, block: model.Source, options: Sql, databases: Databases) -> CopySource:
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
        store = self.staging if cursor is None else self.store
        # A list of pieces that lie in the staging folder goes when they do.
        saved = f"{FOLDER}/" * (cursor is None) + f"{digest(name)}.json"
        sizes = {path: size for path, (size, _) in store.ages(FOLDER).items()}

        def has_pieces(rows: CopiedRows) -> bool:
            return bool(rows.pieces) and all(sizes.get(piece.path) == piece.size_bytes for piece in rows.pieces)

        ranges = Ranges(query, cursor, list(self._known(name, saved)), has_pieces)
        read_at: dict[str, Any] = {"sql": options.sql}
        if self.sampled:
            copies = ranges.sample(compared=self.last is not None)
        else:
            copy, fetched = ranges.copy(store, lambda copy: self.staging.write(saved, copy.model_dump_json().encode()))
            copies = [Copied(rows) for rows in copy.ranges]
            read_at |= {"rows": sum(rows.rows for rows in copy.ranges), "fetched": fetched}
            if cursor is None:
                read_at["result"] = copy.model_dump(exclude={"ranges": {0: {"pieces", "columns"}}}, exclude_none=True)
            elif read_at["rows"]:
                listed = put(store, f"{FOLDER}/copy", ".json", copy.model_dump_json().encode())
                read_at |= {"cursor": options.cursor, COPY: listed.model_dump()}
        return CopySource(options, [self._file(c, ranges.layout, name, TRAIN, store) for c in copies], read_at)

    def _known(self, name: str, saved: str) -> Iterator[Copy]:
        """What a build that did not end has fetched, and then what the last version was built from."""
        with suppress(FileNotFoundError, ValueError):
            yield Copy.model_validate_json(self.staging.read(saved))
        read_at = self.last.snapshots.get(name, {}) if self.last else {}
        with suppress(DatasetError):
            if COPY in read_at:
                yield get_record(self.store, FileRef.model_validate(read_at[COPY]), Copy)
        if "result" in read_at:
            yield Copy.model_validate(read_at["result"])

    def _file(self, copied: Copied, layout: str, name: str, split: str, store: Store) -> SourceFile:
        if copied.sample is not None and sum(map(len, copied.sample)) < copied.rows.rows:
            self.partly_read.append(name)
        return copied_file(copied, layout, self.loaded.folder, name, split, store)
