"""A build that sets too many records aside fails, or that is left without training rows, since the
cause is then seldom in the records."""

from collections.abc import Sequence

from etl.errors import InputError
from etl.pipeline.accounts import Books
from etl.spec.split import TRAIN
from etl.storage.manifest import Segment, shards_of
from etl.storage.store import Store

# Real tables lack a few labels in a hundred, and a trial of ten rows may have a bad one.
_DEFAULT_PERCENT, _ALWAYS_ALLOWED = 10, 10


def check_rejected(limit: int | str | None, books: Books) -> None:
    """`limit` is a number of records, or a percentage of those read."""
    accounts = books.accounts
    rejected = sum(accounts.rejected.values())
    if limit is None:
        allowed = max(_ALWAYS_ALLOWED, accounts.read * _DEFAULT_PERCENT / 100)
    else:
        allowed = limit if isinstance(limit, int) else round(accounts.read * float(limit.removesuffix("%")) / 100, 6)
    if rejected <= allowed:
        return
    rule = f"{_DEFAULT_PERCENT}% by default" if limit is None else limit
    lines = [
        f"{rejected:,} of {accounts.read:,} records ({rejected / accounts.read:.1%}) were rejected, "
        f"which is more than `max_rejected` ({rule}).",
        *(f"  {count:,} {reason} (first: {books.examples[reason]})" for reason, count in accounts.rejected.items()),
        "Mend the input, or raise `max_rejected` in the spec. With `max_rejected: 100%` the dataset lists them all.",
    ]
    raise InputError("\n".join(lines))


def check_training_rows(store: Store, standing: Sequence[Segment], new_rows: int, books: Books) -> None:
    if new_rows or any(shard.split == TRAIN for segment in standing for shard in shards_of(store, segment)):
        return
    accounts = books.accounts
    lines = [f"No training rows are left of the {accounts.read:,} read, so nothing can be fitted."]
    lines += [f"  {count:,} filtered: {reason}" for reason, count in accounts.filtered.items()]
    lines += [
        f"  {count:,} rejected: {reason} ({books.examples[reason]})" for reason, count in accounts.rejected.items()
    ]
    if accounts.kept:
        lines.append(f"  {accounts.kept:,} fell into other splits")
    raise InputError("\n".join(lines))
