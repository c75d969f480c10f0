"""Where the records of each source and joined table were read, and what became of them."""

from collections.abc import Mapping
from typing import Any

from etl.dataset import Dataset
from etl.report.figures import shortened
from etl.storage.credentials import masked_spec
from etl.storage.manifest import Accounts
from etl.storage.records import Record, get, load_json

_NAMED_PATHS = 3


class Origin(Record):
    name: str
    """Empty for a spec's one `source`."""
    joined: bool
    places: list[str]
    """Its first few paths, or its query."""
    more_places: int
    format: str | None
    version: str | None
    """The version that was read, for a Delta Lake or Iceberg table."""
    weight: float | None
    """Its share of the weights."""
    accounts: Accounts


def origins(data: Dataset) -> list[Origin]:
    manifest, spec = data.manifest, masked_spec(data.manifest.spec)
    weights = sum(source.weight or 0 for source in manifest.sources.values())

    def origin(group: str, name: str, accounts: Accounts, weight: float | None = None) -> Origin:
        block = spec.get(group, {}).get(name, {}) if name else spec.get(group, {})
        places, snapshot = _places(block), manifest.snapshots.get(f"{group}.{name}" if name else group, {})
        return Origin(
            name=name,
            joined=group == "tables",
            places=places[:_NAMED_PATHS],
            more_places=len(places[_NAMED_PATHS:]),
            format=block.get("format"),
            version=str(snapshot["version"]) if "version" in snapshot else None,
            weight=weight and weight / weights,
            accounts=accounts,
        )

    named = [
        origin("sources", name, own, manifest.sources[name].weight) for name, own in manifest.source_accounts.items()
    ]
    tables = manifest.joins.tables if manifest.joins else {}
    return [
        *(named or [origin("source", "", manifest.accounts)]),
        *(origin("tables", name, table.accounts) for name, table in tables.items()),
    ]


def expired_files(data: Dataset) -> int:
    """The number of files that were not read, since all their rows are older than `retain` allows."""
    ref = data.manifest.timeline and data.manifest.timeline.expired
    return len(load_json(get(data.store, ref), ref.path)) if ref else 0


def _places(block: Mapping[str, Any]) -> list[str]:
    paths = [path for group in (block.get("path") or {}).values() for path in group]
    return paths or [shortened(block[key], 200) for key in ("sql", "table") if block.get(key)]
