"""`etl clean` as a Prefect flow."""

from typing import Any

from etl.errors import EtlError, require

require("prefect", "prefect")

from prefect import get_run_logger  # noqa: E402

from etl.api import GRACE, clean  # noqa: E402
from etl.report.terminal.changes import clean_text  # noqa: E402
from etl.spec.output import find_dataset  # noqa: E402
from etl.spec.schedule_options import TIME_LIMIT  # noqa: E402
from etl.storage.store import Store  # noqa: E402
from etl.storage.turns import AlreadyQueuedError  # noqa: E402

from .artifacts import post_summary  # noqa: E402
from .parameters import masked_flow  # noqa: E402
from .runs import TimeLimitError, failed, mark_overdue_runs, own_turn, skipped, time_limit  # noqa: E402


@masked_flow("etl-clean")
def clean_dataset(
    spec: str,
    output: str | None = None,
    keep: int = 3,
    grace: str = GRACE,
    dry_run: bool = False,
    timeout: str | None = TIME_LIMIT,
) -> Any:
    """Remove old versions and abandoned staging. It takes the spec, whose `storage_options` may be needed."""
    mark_overdue_runs()
    try:
        uri, options = find_dataset(spec, output=output)
        with time_limit(timeout), own_turn(Store(uri, options)):
            result = clean(uri, keep=keep, grace=grace, dry_run=dry_run, storage_options=options)
    except AlreadyQueuedError:
        return skipped()
    except TimeLimitError:
        return failed(EtlError(f"The run reached its time limit of {timeout}."), "TimedOut")
    except EtlError as error:
        return failed(error)
    get_run_logger().info("%s", clean_text(result))
    post_summary(result.uri, "clean", clean_text(result))
    return result
