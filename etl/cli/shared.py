"""What the subcommands share: their common options, and how a result or an error is printed."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from etl.errors import EtlError, InputError
from etl.report.terminal.text import printable
from etl.storage.records import Record

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Uri = Annotated[str, typer.Argument(metavar="URI", help="The dataset's folder.")]
SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="The YAML spec.")]
Source = Annotated[str | None, typer.Option(metavar="PATH", help="Read this, not the spec's source.")]
Output = Annotated[str | None, typer.Option(metavar="URI", help="Write here, not to the spec's output.")]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="Local worker processes. By default, as cores and memory allow.")
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="For all processes, such as 2GiB. By default, half the machine's.")
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Limit = Annotated[int | None, typer.Option(metavar="ROWS", help="Build a sample from across the source.")]
Stream = Annotated[bool, typer.Option("--stream", help="Commit segments as they are built.")]


def show(result: Record, rendered: str, as_json: bool) -> None:
    print(json.dumps(result.model_dump(mode="json"), indent=2) if as_json else rendered, flush=True)


@contextmanager
def reported(as_json: bool, outcome: str = "") -> Iterator[None]:
    """End with a message rather than a traceback. Any other exception is a bug, and keeps its traceback."""
    try:
        yield
    except (EtlError, KeyboardInterrupt) as error:
        message, status = (str(error), error.exit_status) if isinstance(error, EtlError) else ("Interrupted.", 1)
        # Only a fault in the input is sure to have come before the commit.
        lines = [message, outcome] if outcome and isinstance(error, InputError) else [message]
        print(printable("\n".join(lines)), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit_status": status}))
        raise typer.Exit(status) from None
