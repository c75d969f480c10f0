"""The match rate of each join and aggregate."""

from etl.storage.manifest import Manifest
from etl.storage.records import Record


class Matches(Record):
    aggregate: bool
    """Whether it is an aggregate, which matches if it finds any row."""
    matched: int
    unmatched: int
    rate: float


def matches(manifest: Manifest) -> dict[str, Matches]:
    """By name. The joins come first, and of those the ones that most records reached."""
    accounts = manifest.accounts
    # An aggregate is named after its table and its first column.
    starts = tuple(f"{entry['table']}.{next(iter(entry['columns']))}" for entry in manifest.spec.get("aggregate") or ())
    found = {
        name: Matches(
            aggregate=name.startswith(starts),
            matched=accounts.matched.get(name, 0),
            unmatched=accounts.unmatched.get(name, 0),
            rate=rate,
        )
        for name, rate in accounts.match_rates.items()
    }
    return dict(sorted(found.items(), key=lambda pair: (pair[1].aggregate, -pair[1].matched - pair[1].unmatched)))
