"""The subcommands that look after a dataset's versions."""

from typing import Annotated, Any

import typer

from etl import api
from etl.cli.bars import shown_progress
from etl.cli.shared import AsJson, StorageOptions, Uri, Version, flags, located, options_of, reported, show
from etl.report.terminal import changes
from etl.report.terminal.text import paragraphs
from etl.spec.run_options import CLUSTER_OPTIONS, RunOptions
from etl.storage.pins import PinResult

_Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="The pin's name. By default version-N.")]


@flags(RunOptions, *CLUSTER_OPTIONS)
def compact(
    dataset: Uri,
    *,
    storage: StorageOptions = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Merge small segments into a new version with the same rows, splits and ids."""
    with reported(as_json, "Nothing was published."), shown_progress() as progress:
        result = api.compact(dataset, storage_options=options_of(storage), progress=progress, **options)
    show(result, changes.compact_text(result), as_json)


def clean(
    uri: Uri,
    keep: Annotated[int, typer.Option(metavar="N", help="How many of the newest complete versions stay.")] = 3,
    grace: Annotated[str, typer.Option(metavar="TIME", help="Keep what was in use within this time.")] = api.GRACE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    storage: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Remove old versions that are not pinned, and abandoned staging."""
    with reported(as_json):
        uri, access = located(uri, storage)
        result = api.clean(uri, keep=keep, grace=grace, dry_run=dry_run, storage_options=access)
    show(result, changes.clean_text(result), as_json)


def pin(
    uri: Uri, version: Version = None, name: _Name = None, storage: StorageOptions = None, as_json: AsJson = False
) -> None:
    """Keep a version until it is unpinned, whatever `etl clean` is told."""
    with reported(as_json):
        uri, access = located(uri, storage)
        result = api.pin(uri, version, name=name, storage_options=access)
    show(result, _pins_text(result), as_json)


def unpin(
    uri: Uri,
    version: Annotated[int | None, typer.Option(metavar="N", help="Remove every pin of this version.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Remove the pin of this name.")] = None,
    storage: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Remove a pin, so that `etl clean` may remove its version."""
    with reported(as_json):
        uri, access = located(uri, storage)
        result = api.unpin(uri, version, name=name, storage_options=access)
    show(result, _pins_text(result), as_json)


def _pins_text(result: PinResult) -> str:
    done = [f"Unpinned version {version} of {result.uri} (`{name}`)." for name, version in result.removed.items()]
    done += [f"Pinned version {version} of {result.uri} as `{name}`." for name, version in result.added.items()]
    pins = [f"  {name}: version {version}" for name, version in result.pins.items()]
    return paragraphs(done, ["Pins:", *pins] if pins else ["No version is pinned now."])
