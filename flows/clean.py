"""`etl clean` as a Prefect flow."""

from typing import Any

from etl.errors import EtlError, require

require("prefect", "prefect")

from prefect import get_run_logger  # noqa: E402

from etl.api import GRACE, clean  # noqa: E402
from etl.report.terminal.changes import clean_text  # noqa: E402
from etl.spec.load import load_spec  # noqa: E402

from .artifacts import post_summary  # noqa: E402
from .build import failed  # noqa: E402
from .parameters import masked_flow  # noqa: E402


@masked_flow("etl-clean")
def clean_dataset(
    spec: str, output: str | None = None, keep: int = 3, grace: str = GRACE, dry_run: bool = False
) -> Any:
    """Remove old versions and abandoned staging. It takes the spec, whose `storage_options` may be needed."""
    try:
        loaded = load_spec(spec, output=output).spec
        result = clean(loaded.output, keep=keep, grace=grace, dry_run=dry_run, storage_options=loaded.storage_options)
    except EtlError as error:
        return failed(error)
    get_run_logger().info("%s", clean_text(result))
    post_summary(result.uri, "clean", clean_text(result))
    return result
