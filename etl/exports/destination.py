"""The folder that an export goes to, where it appears complete or not at all.

Files are written under `_staging/`, moved to their places when all exist, and followed by `_export.json`. A local
folder that does not exist yet is made under a hidden name beside it, and so appears in one rename.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from etl.errors import DatasetError, EtlError, InputError, listed
from etl.exports.result import ExportResult
from etl.pipeline.output import absent_folders
from etl.storage.draft import sync_path
from etl.storage.filesystems import protocol_of, store_errors
from etl.storage.heartbeat import STAGING
from etl.storage.records import Record, load_json, validated
from etl.storage.store import Store

RECORD = "_export.json"
CLAIM = f"{STAGING}/export"


class ExportRecord(Record):
    identity: str
    """A digest of the shards and the options."""
    result: ExportResult
    files: dict[str, int]
    """Each file's size in bytes."""


class Destination:
    def __init__(self, store: Store, identity: str) -> None:
        self.store = self.work = store
        self._identity = identity
        if protocol_of(store.root) == "memory":
            raise InputError(f"{store}: each worker would write to a memory of its own. Give a folder or a bucket.")
        if store.is_local:
            folder, absent = Path(store.root), absent_folders(store)
            if not (nearest := absent[-1].parent if absent else folder).is_dir():
                raise InputError(f"{nearest}: this is a file, and an export needs a folder there.")
            if absent:
                self.work = Store(folder.with_name(f".{folder.name}.exporting"))
        self._new_folders = absent_folders(self.work)

    def finished(self) -> ExportResult | None:
        """This export's result, if it is already there. Raises InputError for any content but its unfinished files."""
        work = self.work
        found = {path: size for path, (size, _) in work.ages().items() if not _is_ignored(path)}
        if RECORD in found:
            record = self._record()
            if record is None or record.identity != self._identity:
                raise InputError(
                    f"{work}: this holds an export of other data or with other options. "
                    "Remove it, or choose another destination."
                )
            if changed := [path for path, size in record.files.items() if found.get(path) != size]:
                raise InputError(
                    f"{work}: this export has been changed, as {listed(changed, 3)} is missing or has another size. "
                    "Remove it, and export again."
                )
            self._make_visible()
            return record.result
        if CLAIM in found:
            self._check_claim()
        elif found:
            raise InputError(
                f"{work}: the folder is not empty ({listed(sorted(found), 3)}). Choose a new or an empty one."
            )
        return None

    def claim(self, layout: str) -> Store:
        """Return the folder that tasks write to, which keeps the files of a killed attempt with the same `layout`."""
        try:
            claimed = self.work.create(CLAIM, self._identity.encode())
        except FileNotFoundError as error:
            raise InputError(f"{self.store}: cannot be written: {error}") from None
        if not claimed:
            self._check_claim()
        return Store(self.work.uri(f"{STAGING}/{layout}"), self.work.options)

    def publish(self, staging: Store, result: ExportResult, files: Mapping[str, int]) -> None:
        work = self.work
        with suppress(FileNotFoundError), ThreadPoolExecutor(1 if work.is_local else 16) as pool:
            list(pool.map(partial(work.adopt, staging), files))
        work.sync_folders(files)
        found = {path: size for path, (size, _) in work.ages().items()}
        if lost := [path for path, size in files.items() if found.get(path) != size]:
            raise EtlError(f"{work}: {listed(lost, 3)} went missing on the way. Is another export writing here?")
        # An attempt that was killed as it moved its files may have divided the rows differently.
        folders = tuple(f"{split}/" for split in result.splits)
        work.remove_all([path for path in found if path.startswith(folders) and path not in files])
        record = ExportRecord(identity=self._identity, result=result, files=dict(files))
        work.write(RECORD, record.model_dump_json(indent=1).encode())
        self._make_visible()

    def withdraw(self, files: list[str]) -> None:
        """After a failure, remove what was written, unless the export is complete."""
        work = self.work
        with suppress(EtlError):  # the store may be what failed
            if self._record() is None:
                work.remove_all(sorted(set(files) & set(work.files())))
                for folder in sorted(
                    {str(parent) for path in files for parent in Path(path).parents[:-1]}, reverse=True
                ):
                    work.remove_if_empty(folder)
                self._remove_staging()
                for new in self._new_folders if work is self.store else (Path(work.root), *self._new_folders):
                    with suppress(OSError):
                        new.rmdir()

    def _record(self) -> ExportRecord | None:
        place = self.work.place(RECORD)
        with suppress(FileNotFoundError, DatasetError):
            return validated(ExportRecord, load_json(self.work.read(RECORD), place), place)
        return None

    def _check_claim(self) -> None:
        if self.work.read(CLAIM) != self._identity.encode():
            raise InputError(
                f"{self.work}: this holds an unfinished export of other data or with other options. "
                "If that is not running any more, remove the folder."
            )

    def _remove_staging(self) -> None:
        # The claim last: without it, what is left would pass for somebody else's files.
        self.work.remove_all([path for path in self.work.files(STAGING) if path != CLAIM])
        self.work.remove_tree(STAGING)

    def _make_visible(self) -> None:
        self._remove_staging()
        if self.work is not self.store:
            with store_errors(self.store.root):
                Path(self.work.root).rename(self.store.root)
                sync_path(Path(self.store.root).parent)


def _is_ignored(path: str) -> bool:
    """Whether `path` is a draft of the claim that a kill left, or a file that tools put in empty folders."""
    return path.startswith(f"{STAGING}/.") or path in (".DS_Store", ".gitignore", ".gitkeep")
