"""Stopping a build whose loss of records is large or lopsided, since the cause is then seldom in the records."""

from collections.abc import Mapping, Sequence

from etl.accounting import RowAudit
from etl.errors import InputError
from etl.spec.split import TRAIN
from etl.storage.manifest import Segment, shards_of
from etl.storage.store import Store

# A trial of ten rows may have a bad one, so a share applies only beyond this many records.
_ALWAYS_ALLOWED = 10
_UNREADABLE_PERCENT, _REJECTED_PERCENT = 1, 10
_SMALLEST_JUDGED_FILE = 20
# Records with these reasons were read correctly, and lack something. Real tables have a few percent, such as cancelled
# flights without a delay. Any other reason suggests that the source is misunderstood or damaged.
_READABLE = frozenset(
    {
        *("missing label", "missing target", "missing text", "missing time", "missing vector", "missing audio"),
        *("empty text", "empty record", "nothing to train on", "too long", "audio too long", "unseen label"),
        *("missing image", "image too large"),
    }
)
_NOT_DATA = ("row of totals", "note below the table", "repeated header")
_REMEDY = "Fix the input, or set `max_rejected` in the spec. With `max_rejected: 100%` the dataset lists them all."


def check_rejected(limit: int | str | None, audit: RowAudit) -> None:
    """`limit` is a number of records, or a percentage of those read. It replaces all the default limits."""
    read, rejected = audit.accounts.read, audit.accounts.rejected
    if limit is not None:
        allowed = limit if isinstance(limit, int) else round(read * float(limit.removesuffix("%")) / 100, 6)
        _refuse_above(allowed, rejected, audit, f"were rejected, which is more than `max_rejected` ({limit})")
        return
    # Totals, notes and repeated headers are listed among the rejected records, but are no lost data.
    rejected = {reason: count for reason, count in rejected.items() if reason not in _NOT_DATA}
    unreadable = {reason: count for reason, count in rejected.items() if reason not in _READABLE}
    for counts, percent, fate in (
        (rejected, _REJECTED_PERCENT, "were rejected"),
        (unreadable, _UNREADABLE_PERCENT, "could not be read"),
    ):
        finding = f"{fate}, which is more than the {percent}% that are allowed without `max_rejected`"
        _refuse_above(max(_ALWAYS_ALLOWED, read * percent / 100), counts, audit, finding)
    _check_files(audit)


def _refuse_above(allowed: float, counts: Mapping[str, int], audit: RowAudit, finding: str) -> None:
    if (lost := sum(counts.values())) > allowed:
        head = f"{lost:,} of {audit.accounts.read:,} records ({lost / audit.accounts.read:.1%}) {finding}."
        reasons = (f"  {count:,} {reason} (first: {audit.examples[reason]})" for reason, count in counts.items())
        raise InputError("\n".join([head, *reasons, _REMEDY]))


def _check_files(audit: RowAudit) -> None:
    lines = [
        f"{name}: {file.rejected:,} of its {file.read:,} records were rejected (first: {file.first_rejection})."
        for name, file in audit.files.items()
        if file.read >= _SMALLEST_JUDGED_FILE and 2 * file.rejected > file.read
    ]
    if lines:
        more = [f"And {len(lines) - 5:,} more files."] * (len(lines) > 5)
        raise InputError(
            "\n".join([*lines[:5], *more, f"A file that loses most of its records stops a build. {_REMEDY}"])
        )


def check_training_rows(
    store: Store, kept: Sequence[Segment], new_rows: int, audit: RowAudit, newest_row: str | None
) -> None:
    if new_rows or any(shard.split == TRAIN for segment in kept for shard in shards_of(store, segment)):
        return
    accounts = audit.accounts
    lines = [f"No training rows are left of the {accounts.read:,} read, so nothing can be fitted."]
    lines += [f"  {count:,} filtered: {reason}" for reason, count in accounts.filtered.items()]
    lines += [
        f"  {count:,} rejected: {reason} ({audit.examples[reason]})" for reason, count in accounts.rejected.items()
    ]
    if accounts.kept:
        lines.append(f"  {accounts.kept:,} fell into other splits")
    raise InputError("\n".join([*lines, newest_row] if newest_row else lines))
