"""`etl export`."""

from typing import Annotated

import typer

from etl import api
from etl.cli.bars import shown_progress
from etl.cli.shared import AsJson, Memory, Scheduler, Uri, Workers, reported, show
from etl.exports.result import ExportResult
from etl.options import format_size
from etl.report.terminal.text import paragraphs, table


def export(
    uri: Uri,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder, on disk or in a bucket.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="parquet, webdataset or nemo.")],
    version: Annotated[int | None, typer.Option(metavar="N", help="A version other than the newest.")] = None,
    split: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this split. May be repeated.")] = None,
    file_size: Annotated[str, typer.Option(metavar="SIZE", help="About the most that one file holds.")] = "256MiB",
    world_size: Annotated[int, typer.Option(metavar="N", help="Make files that so many ranks share evenly.")] = 1,
    audio_format: Annotated[str, typer.Option(metavar="FORMAT", help="Of clips: flac or wav.")] = "flac",
    spread: Annotated[
        bool, typer.Option("--spread", help="parquet: give each of a feature's `columns` a column of its own.")
    ] = False,
    audio: Annotated[str | None, typer.Option(metavar="FEATURE", help="nemo: the clips, if several could be.")] = None,
    text: Annotated[str | None, typer.Option(metavar="FEATURE", help="nemo: the transcripts, likewise.")] = None,
    max_seconds: Annotated[
        float | None, typer.Option(metavar="S", help="nemo: the audio in a batch, for the settings. 200 by default.")
    ] = None,
    workers: Workers = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Write a dataset as Parquet, WebDataset or NeMo's tars, with a folder for each split."""
    with reported(as_json, "Nothing was exported."), shown_progress() as progress:
        result = api.export(
            uri,
            destination,
            to=to,
            version=version,
            splits=split or None,
            file_size=file_size,
            world_size=world_size,
            audio_format=audio_format,
            spread=spread,
            audio=audio,
            text=text,
            max_seconds=max_seconds,
            workers=workers,
            memory=memory,
            scheduler=scheduler,
            progress=progress,
        )
    show(result, _text(result), as_json)


def _text(result: ExportResult) -> str:
    what = f"version {result.version} of {result.uri}"
    if result.written:
        head = f"Exported {what} to {result.destination}, as {result.to}."
    else:
        head = f"{result.destination} holds this export of {what} already. Nothing was written."
    rows = [
        [name, f"{own.rows:,}", f"{own.files:,}", format_size(own.size_bytes)] for name, own in result.splits.items()
    ]
    return paragraphs(
        [head],
        table(["split", "rows", "files", "size"], rows),
        ["Merge these settings, which are also in nemo.yaml there, into NeMo's configuration:"] * bool(result.settings),
        (result.settings or "").splitlines(),
        [f"Note: {note}" for note in result.notes],
    )
