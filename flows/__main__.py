"""`python -m etl.flows SPEC`: run the flow once. Without a configured Prefect server, it starts a temporary one."""

import atexit
import sys
from typing import Annotated

import typer

from etl.api import write_report
from etl.errors import EtlError
from etl.report.terminal.text import printable, report_text

from .settings import keep_quiet


def run(
    spec: Annotated[str, typer.Argument(metavar="SPEC")],
    source: str | None = None,
    output: str | None = None,
    workers: int | None = None,
    memory: str | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
    stream: bool = False,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Then write the report here.")] = None,
) -> None:
    """Build a dataset as a Prefect flow. The options are those of `etl build`."""
    keep_quiet(embedded=True)
    last_words: list[str] = []
    # Registered before Prefect's handlers, so that it runs after the one that logs the temporary server's end.
    atexit.register(lambda: [print(f"\n{text}") for text in last_words])
    from etl.spec.load import load_spec

    try:
        # A fault in the spec need not wait for a server.
        own = load_spec(spec, source=source, output=output).spec
        # Prefect reads its settings on import.
        from .build import build_dataset

        result = build_dataset(spec, source, output, workers, memory, scheduler, limit, stream, retries=0)
        if report is not None:
            page = write_report(own.output, report, version=result.version, storage_options=own.storage_options)
            last_words.append(report_text(page))
    except EtlError as error:
        print(printable(str(error)), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(run)
    app()
