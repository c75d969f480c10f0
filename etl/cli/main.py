"""The `etl` command. Each subcommand computes a result, and prints it as text or as JSON."""

import io
import json
import os
import signal
import sys
from typing import Annotated, Any

import typer

from etl import api
from etl.cli import versions
from etl.cli.bars import shown_progress
from etl.cli.export import export
from etl.cli.schedule import schedule
from etl.cli.shared import (
    STORAGE_OPTION,
    AsJson,
    SpecFile,
    StorageOptions,
    Uri,
    Version,
    flags,
    located,
    reported,
    show,
)
from etl.dataset import Dataset
from etl.errors import InputError
from etl.reader.epoch.sizing import Sizing
from etl.reader.mixing.weights import Weighting
from etl.report.inspect.overview import overview
from etl.report.inspect.sample import sample
from etl.report.inspect.verify import verify as verify_dataset
from etl.report.terminal import changes, inspection, text
from etl.report.terminal.init import init_text
from etl.spec.run_options import CLUSTER_OPTIONS, RunOptions
from etl.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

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
def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The data: a file, a folder or a pattern.")],
    spec: Annotated[str | None, typer.Option("-o", "--spec", metavar="SPEC", help="The file to write.")] = None,
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="The model to train, or its folder.")] = None,
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="For Whisper: the spoken language. For mBART and NLLB: SOURCE,TARGET."),
    ] = None,
    sql: Annotated[
        str | None, typer.Option(metavar="QUERY", help="Read this query. PATH is then its connection, such as '${DB}'.")
    ] = None,
    storage: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Look at the data, and write a commented spec that builds."""
    from etl.spec.output import parse_options

    with reported(as_json, "Nothing was written."):
        access = parse_options(STORAGE_OPTION, storage or ())
        result = api.init(
            path, spec, target=target, tokenizer=tokenizer, language=language, sql=sql, storage_options=access
        )
    show(result, init_text(result), as_json)


@app.command()
@flags(RunOptions, "source", "output", *CLUSTER_OPTIONS, "limit", "stream")
def plan(spec: SpecFile, *, as_json: AsJson = False, **options: Any) -> None:
    """Say what a build would read, keep and rebuild, and why. Writes nothing."""
    with reported(as_json), shown_progress() as progress:
        result = api.plan(spec, progress=progress, **options)
    show(result, changes.plan_text(result), as_json)


@app.command()
@flags(RunOptions)
def build(spec: SpecFile, *, as_json: AsJson = False, **options: Any) -> None:
    """Build the dataset that a spec describes."""
    outcome = "No complete version was published." if options["stream"] else "Nothing was published."
    with reported(as_json, outcome), shown_progress() as progress:
        result = api.build(spec, progress=progress, **options)
    show(result, text.build_text(result), as_json)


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
    temperature: Annotated[float | None, typer.Option(metavar="T", help=_AS_LOADER)] = None,
    epoch_rows: Annotated[int | None, typer.Option(metavar="N", help=_AS_LOADER)] = None,
    storage: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Show a dataset's rows, splits, features and buckets. With a batch budget, also an epoch's steps and padding."""
    with reported(as_json):
        budget = (batch_size, max_tokens, max_seconds, pad_to_multiple_of, quadratic_seconds)
        sizing = Sizing(*budget) if any(given is not None for given in (*budget, world_size)) else None
        if not sampled and (rows is not None or split is not None):
            raise InputError("A number of rows and --split go with --sample.")
        uri, access = located(uri, storage)
        data = Dataset(uri, version, storage_options=access)
        result = overview(
            data, sizing, 1 if world_size is None else world_size, Weighting(None, temperature, epoch_rows)
        )
        if sampled:
            result = result.model_copy(update={"sample": sample(data, split or "train", 3 if rows is None else rows)})
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    show(result, inspection.overview_text(result) + inspection.sample_text(result.sample, colour=colour), as_json)


@app.command()
def report(
    uri: Uri,
    file: Annotated[
        str | None, typer.Option("-o", "--file", metavar="FILE", help="The page. By default NAME-report.html.")
    ] = None,
    version: Version = None,
    samples: Annotated[int, typer.Option(metavar="N", help="How many rows to show whole.")] = 6,
    storage: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page that shows what a dataset holds."""
    with reported(as_json):
        uri, access = located(uri, storage)
        result = api.write_report(uri, file, version=version, samples=samples, storage_options=access)
    show(result, text.report_text(result), as_json)


@app.command()
def verify(uri: Uri, version: Version = None, storage: StorageOptions = None, as_json: AsJson = False) -> None:
    """Check every file of a dataset against its manifest."""
    with reported(as_json), shown_progress() as progress:
        uri, access = located(uri, storage)
        result = verify_dataset(Dataset(uri, version, storage_options=access), progress)
    show(result, inspection.verdict_text(result), as_json)
    raise typer.Exit(0 if result.ok else 1)


app.command()(export)
app.command()(versions.compact)
app.command()(versions.pin)
app.command()(versions.unpin)
app.command()(versions.clean)
app.command()(schedule)


@app.command()
def schema(as_json: AsJson = True) -> None:
    """Print the spec's JSON Schema, for an editor."""
    from etl.spec.schema import json_schema

    print(json.dumps(json_schema(), indent=2))


def main() -> None:
    # SIGTERM, as a job scheduler sends it, should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column's name may be more than the terminal's encoding can show.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="etl")
