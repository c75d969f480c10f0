"""`etl export`."""

from typing import Annotated, Any

import typer

from etl import api
from etl.cli.bars import shown_progress
from etl.cli.shared import AsJson, StorageOptions, Uri, Version, flags, located, options_of, reported, show
from etl.exports.options import FILE_OPTIONS, ExportOptions
from etl.exports.result import ExportResult
from etl.options import format_size
from etl.report.terminal.text import paragraphs, table
from etl.spec.run_options import CLUSTER_OPTIONS, RunOptions

_ADVICE = {
    "nemo": "Merge these settings, which are also in nemo.yaml there, into NeMo's configuration:",
    "megatron": "Give Megatron these arguments, which are also in megatron.args and blend.json there:",
}


@flags(ExportOptions, *FILE_OPTIONS)
@flags(RunOptions, *CLUSTER_OPTIONS)
def export(
    uri: Uri,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder, on disk or in a bucket.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="parquet, webdataset, nemo or megatron.")],
    version: Version = None,
    split: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this split. May be repeated.")] = None,
    *,
    storage: StorageOptions = None,
    destination_option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="As --storage-option, for DEST.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a dataset as Parquet, WebDataset, NeMo's tars or Megatron's tokens, with a folder for each split."""
    with reported(as_json, "Nothing was exported."), shown_progress() as progress:
        uri, options["storage_options"] = located(uri, storage)
        inherited = options["storage_options"] if _share_a_bucket(uri, destination) else {}
        options["destination_options"] = options_of(destination_option, "--destination-option") or inherited
        result = api.export(uri, destination, to, version=version, splits=split or None, progress=progress, **options)
    show(result, _text(result), as_json)


def _share_a_bucket(uri: str, destination: str) -> bool:
    return "://" in uri and uri.split("/")[:3] == destination.split("/")[:3]


def _text(result: ExportResult) -> str:
    what = f"version {result.version} of {result.uri}"
    if result.written:
        head = f"Exported {what} to {result.destination}, as {result.to}."
    else:
        head = f"{result.destination} holds this export of {what} already. Nothing was written."
    rows = [
        [name, f"{split.rows:,}", f"{split.files:,}", format_size(split.size_bytes)]
        for name, split in result.splits.items()
    ]
    return paragraphs(
        [head],
        table(["split", "rows", "files", "size"], rows),
        [_ADVICE[result.to]] if result.settings else [],
        (result.settings or "").splitlines(),
        [f"Note: {note}" for note in result.notes],
    )
