"""Check that the output folder is empty or holds a dataset, and find its newest versions."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from etl.errors import InputError
from etl.storage.file_names import LEFT_OVER
from etl.storage.filesystems import protocol_of
from etl.storage.manifest import Manifest, list_versions, read_manifest
from etl.storage.store import Store


def newest_manifests(store: Store) -> tuple[Manifest | None, Manifest | None]:
    """The output's latest version, and its latest complete one. Refuses a folder that holds something else."""
    if protocol_of(store.root) == "memory":
        raise InputError(f"{store}: workers are separate processes, and cannot share this. Give a folder.")
    if store.is_local:
        blocker = next(path for path in (Path(store.root), *Path(store.root).parents) if _exists(path))
        if not blocker.is_dir():
            raise InputError(f"{blocker}: this is a file, so the output cannot be a folder there.")
    if versions := list_versions(store):
        manifests = (read_manifest(store, version) for version in reversed(versions))
        newest = next(manifests)
        return newest, newest if newest.complete else next(
            (manifest for manifest in manifests if manifest.complete), None
        )
    if foreign := next((path for path in store.files() if not LEFT_OVER.fullmatch(path)), None):
        raise InputError(
            f"{store}: the output folder holds something other than a dataset ({foreign or 'it is a file'}). "
            "Choose a new or empty folder."
        )
    return None, None


def absent_folders(store: Store) -> list[Path]:
    """The folders that writing to the store would create, deepest first."""
    root = Path(store.root)
    return [path for path in (root, *root.parents) if not _exists(path)] if store.is_local else []


def remove_empty(folders: Iterable[Path]) -> None:
    """Remove those of the local folders that are empty, in the order given."""
    for path in folders:
        with suppress(OSError):
            path.rmdir()


def _exists(path: Path) -> bool:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise InputError(f"{path}: this is a link to nothing, so the output cannot be a folder there.") from None
        return False
    except OSError as error:
        raise InputError(f"{path}: the output cannot be a folder there: {error.strerror}.") from None
    return True
