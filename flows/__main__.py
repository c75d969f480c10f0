"""`python -m etl.flows SPEC`: run the flow once. Without a configured Prefect server, it starts a temporary one."""

import sys
from typing import Annotated

import typer

from etl.errors import EtlError
from etl.report.text import printable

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
) -> None:
    """Build a dataset as a Prefect flow. The options are those of `etl build`."""
    keep_quiet(embedded=True)
    from etl.spec.load import load_spec

    try:
        # A fault in the spec need not wait for a server.
        load_spec(spec, source=source, output=output)
        # Prefect reads its settings on import.
        from .build import build_dataset

        build_dataset(spec, source, output, workers, memory, scheduler, limit, stream, retries=0)
    except EtlError as error:
        print(printable(str(error)), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(run)
    app()
