"""`python -m etl.flows SPEC`: run the flow once. Without a configured Prefect server, it starts a temporary one."""

import atexit
from typing import Annotated, Any

import typer

from etl.api import write_report
from etl.cli.shared import SpecFile, flags, reported
from etl.report.terminal.text import report_text
from etl.spec.load import load_spec
from etl.spec.run_options import RunOptions

from .settings import keep_quiet


@flags(RunOptions)
def run(
    spec: SpecFile,
    *,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Then write the report here.")] = None,
    **options: Any,
) -> None:
    """Build a dataset as a Prefect flow. The options are those of `etl build`."""
    keep_quiet(embedded=True)
    final_lines: list[str] = []
    # Registered before Prefect's handlers, so that it runs after the one that logs the temporary server's end.
    atexit.register(lambda: [print(f"\n{text}") for text in final_lines])
    with reported(as_json=False):
        # An invalid spec is reported without waiting for a server.
        loaded = load_spec(spec, source=options["source"], output=options["output"]).spec
        # Prefect reads its settings on import.
        from .build import build_dataset

        result = build_dataset(spec, retries=0, timeout=None, **options)
        if report is not None:
            page = write_report(loaded.output, report, version=result.version, storage_options=loaded.storage_options)
            final_lines.append(report_text(page))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(run)
    app()
