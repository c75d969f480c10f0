"""Matching a saved state with the data that it was saved from."""

from contextlib import suppress

from etl.errors import InputError
from etl.reader.catalog import Catalog
from etl.reader.epoch.state import Identity, State
from etl.reader.mixing.weights import Weighting
from etl.storage.manifest import find_manifest


def identity_of(catalog: Catalog) -> Identity:
    return Identity(
        uri=str(catalog.store),
        split=catalog.split,
        version=catalog.version,
        content=catalog.content,
        rows=sum(catalog.bucket_rows),
        source=catalog.source,
    )


def catalog_of(saved: State, current: Catalog, pinned: int | None, weighting: Weighting) -> Catalog:
    """A state goes back to its version, unless `version` or the weight of a new source asks for the current one."""
    added = [name for name in weighting.weights or () if saved.mix and name not in saved.mix.sources]
    if (added or pinned) and _keeps_places(saved, current):
        return current
    catalog = _saved_from(saved.dataset, saved.segment is not None, current, pinned)
    weighting.check(catalog, f" in version {catalog.version}, which the state is from")
    return catalog


def _keeps_places(saved: State, catalog: Catalog) -> bool:
    """Whether a weighted state's places hold in a catalog: it may have other sources, but none has changed."""
    if saved.mix is None or saved.mix.earlier or saved.dataset.split != catalog.split:
        return False
    same = [
        saved.mix.sources[name] == own.content for name, own in catalog.sources.items() if name in saved.mix.sources
    ]
    return bool(same) and all(same) and len(saved.consumed) == len(catalog.buckets)


def _saved_from(saved: Identity, only_added: bool, current: Catalog, pinned: int | None) -> Catalog:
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
                other = manifest and current.of(manifest, only_added=only_added)
                if other and other.content == saved.content:
                    if pinned in (None, saved.version):
                        return other
                    remedy = f"Open the dataset with `version={saved.version}`, or start without the state."
        if saved.content == current.content and only_added == (current.followed is not None):
            return current
    raise InputError(
        f"The loader state is from other data.\n  state:  {saved}\n  loader: {identity_of(current)}\n{remedy}"
    )
