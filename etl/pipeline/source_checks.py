"""Apply the limits on rejected records to each of a spec's `sources`."""

from collections.abc import Mapping

from etl.accounting import RowAudit
from etl.errors import InputError
from etl.pipeline.fit import checks
from etl.pipeline.tolerance import check_rejected
from etl.spec.checks import Checks
from etl.spec.model import Spec


def check_each_source(spec: Spec, audits: Mapping[str, RowAudit], *, is_last: bool) -> None:
    """Check each source's rejected records by itself, so that a large source cannot hide a misread small one."""
    for name, audit in audits.items():
        try:
            check_rejected(spec.max_rejected, audit)
        except InputError as error:
            raise InputError(f"In the source `{name}`: {error}") from None
        failures = checks.check_counts(Checks(rejected=spec.checks.rejected), audit.accounts, None) if is_last else []
        checks.refuse([f"in the source `{name}`, {failure}" for failure in failures])
