"""The `etl` command. Each subcommand computes a result, and prints it as text or as JSON."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from etl import api
from etl.cli.bars import shown_progress
from etl.dataset import Dataset
from etl.errors import EtlError, InputError
from etl.reader.sizing import Sizing
from etl.report import text
from etl.report.overview import overview
from etl.report.sample import sample
from etl.report.verify import verify as verify_dataset
from etl.storage.records import Record
from etl.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Uri = Annotated[str, typer.Argument(metavar="URI", help="The dataset's folder.")]
Version = Annotated[int | None, typer.Option(metavar="N", help="A version other than the newest.")]
_AS_LOADER = "As the loader's option of this name."


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shard-etl {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the release.")
    ] = False,
) -> None:
    """Turn raw data too big for memory into training-ready shards."""


@app.command()
def build(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help="The YAML spec.")],
    source: Annotated[str | None, typer.Option(metavar="PATH", help="Read this, not the spec's source.")] = None,
    output: Annotated[str | None, typer.Option(metavar="URI", help="Write here, not to the spec's output.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Local worker processes. By default, as cores and memory allow.")
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="For all processes, such as 2GiB. By default, half the machine's."),
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="ROWS", help="Build a sample from across the source.")] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Commit segments as they are built.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build the dataset that a spec describes."""
    with (
        _reported(as_json, "No complete version was published." if stream else "Nothing was published."),
        shown_progress() as progress,
    ):
        result = api.build(
            spec,
            source=source,
            output=output,
            workers=workers,
            memory=memory,
            scheduler=scheduler,
            limit=limit,
            stream=stream,
            progress=progress,
        )
    _show(result, text.build_text(result), as_json)


@app.command()
def inspect(
    uri: Uri,
    rows: Annotated[
        int | None, typer.Argument(metavar="[N]", help="With --sample, how many rows. 3 by default.")
    ] = None,
    sampled: Annotated[
        bool, typer.Option("--sample", help="Also print rows, with their trained tokens marked.")
    ] = False,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="With --sample, a split other than train.")] = None,
    version: Version = None,
    batch_size: Annotated[int | None, typer.Option(metavar="N", help=_AS_LOADER)] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help=_AS_LOADER)] = None,
    max_seconds: Annotated[float | None, typer.Option(metavar="S", help=_AS_LOADER)] = None,
    quadratic_seconds: Annotated[float | None, typer.Option(metavar="S", help=_AS_LOADER)] = None,
    pad_to_multiple_of: Annotated[int | None, typer.Option(metavar="N", help=_AS_LOADER)] = None,
    world_size: Annotated[
        int | None, typer.Option(metavar="N", help="The ranks that will train. 1 by default.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a dataset's rows, splits, features and buckets. With a batch budget, also an epoch's steps and padding."""
    with _reported(as_json):
        budget = (batch_size, max_tokens, max_seconds, pad_to_multiple_of, quadratic_seconds)
        sizing = Sizing(*budget) if any(given is not None for given in (*budget, world_size)) else None
        if not sampled and (rows is not None or split is not None):
            raise InputError("A number of rows and --split go with --sample.")
        data = Dataset(uri, version)
        result = overview(data, sizing, 1 if world_size is None else world_size)
        if sampled:
            result = result.model_copy(update={"sample": sample(data, split or "train", 3 if rows is None else rows)})
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    _show(result, text.overview_text(result) + text.sample_text(result.sample, colour=colour), as_json)


@app.command()
def verify(uri: Uri, version: Version = None, as_json: AsJson = False) -> None:
    """Check every file of a dataset against its manifest."""
    with _reported(as_json), shown_progress() as progress:
        result = verify_dataset(Dataset(uri, version), progress)
    _show(result, text.verdict_text(result), as_json)
    raise typer.Exit(0 if result.ok else 1)


def main() -> None:
    # A scheduler's polite kill should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="etl")


def _show(result: Record, rendered: str, as_json: bool) -> None:
    print(json.dumps(result.model_dump(mode="json"), indent=2) if as_json else rendered)


@contextmanager
def _reported(as_json: bool, outcome: str = "") -> Iterator[None]:
    """End with a message rather than a traceback. Any other exception is a bug, and keeps its traceback."""
    try:
        yield
    except (EtlError, KeyboardInterrupt) as error:
        message, status = (str(error), error.exit_status) if isinstance(error, EtlError) else ("Interrupted.", 1)
        # Only a fault in the input is sure to have come before the commit.
        lines = [message, outcome] if outcome and isinstance(error, InputError) else [message]
        print(text.printable("\n".join(lines)), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit_status": status}))
        raise typer.Exit(status) from None
