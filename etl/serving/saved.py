"""The fitted state as a folder of its own: `fitted.json`, and the vocabularies and assets that it names."""

import re

from etl.errors import DatasetError, InputError
from etl.features.state import FittedState
from etl.storage.columns import Column
from etl.storage.manifest import FORMAT, list_versions
from etl.storage.records import Record, get, load_json, validated
from etl.storage.store import Store

NAME = "fitted.json"
_STATE_FILES = re.compile(
    rf"{NAME}|fitted/(vocabulary|asset)-[0-9a-f]{{16}}\.(arrow|bin)|(fitted/)?\.draft-[0-9a-f]{{32}}"
)


class Saved(Record):
    format: int = FORMAT
    # The version of the dataset that the state was saved from.
    version: int
    vocabulary_version: int | None = None
    # How a row is batched, before any packing.
    columns: tuple[Column, ...]
    state: FittedState


def save(saved: Saved, source: Store, target: Store) -> None:
    """Write the state to `target`. An earlier state in the folder is replaced atomically."""
    present = target.files()
    if foreign := [path for path in present if not _STATE_FILES.fullmatch(path)]:
        raise InputError(
            f"{target}: the folder holds something other than a fitted state ({foreign[0] or 'it is a file'}). "
            "Choose a new or empty folder."
        )
    needed = {ref.path: ref for ref in saved.state.files()}
    for path in needed.keys() - set(present):
        target.write(path, get(source, needed[path]))
    target.write(NAME, saved.model_dump_json(indent=1).encode())
    for path in set(present) - needed.keys() - {NAME}:
        target.remove(path)


def load(store: Store) -> Saved:
    place = store.place(NAME)
    try:
        content = load_json(store.read(NAME), place)
    except FileNotFoundError:
        remedy = "This is a dataset: open it with `etl.Dataset`" if list_versions(store) else "`save_fitted` writes one"
        raise InputError(f"{store}: no fitted state here (there is no {NAME}). {remedy}.") from None
    if isinstance(content, dict) and isinstance(found := content.get("format"), int) and found > FORMAT:
        raise DatasetError(f"{place}: format {found} is newer than this release reads ({FORMAT}). Upgrade shard-etl.")
    return validated(Saved, content, place)
