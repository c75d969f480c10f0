"""Matching a saved state with the data that it was saved from."""

from contextlib import suppress

from etl.errors import InputError
from etl.reader.catalog import Catalog
from etl.reader.epoch.state import Identity
from etl.storage.manifest import find_manifest


def identity_of(catalog: Catalog) -> Identity:
    return Identity(
        uri=str(catalog.store),
        split=catalog.split,
        version=catalog.version,
        content=catalog.content,
        rows=sum(catalog.bucket_rows),
    )


def catalog_of(saved: Identity, only_added: bool, current: Catalog, pinned: int | None) -> Catalog:
    """Find the catalog that a state was saved from: its version's, or the current one if the rows are the same."""
    store = current.store
    remedy = "Open the dataset and split that it was saved from, or start without the state."
    if saved.split == current.split:
        if saved.version != current.version or only_added != (current.followed is not None):
            manifest = find_manifest(store, saved.version)
            if manifest is None and saved.uri == str(store):
                remedy = (
                    f"Version {saved.version} is no longer there, so start without the state. `etl clean` keeps more "
                    "versions with a higher `--keep` or `--grace`."
                )
            with suppress(InputError):  # that version lacks the split
                other = manifest and Catalog(store, manifest, saved.split, only_added=only_added)
                if other and other.content == saved.content:
                    if pinned in (None, saved.version):
                        return other
                    remedy = f"Open the dataset with `version={saved.version}`, or start without the state."
        if saved.content == current.content and only_added == (current.followed is not None):
            return current
    raise InputError(
        f"The loader state is from other data.\n  state:  {saved}\n  loader: {identity_of(current)}\n{remedy}"
    )
