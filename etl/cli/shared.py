"""What the subcommands share: their common options, and how a result or an error is printed."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from etl.errors import EtlError, InputError
from etl.report.terminal.text import printable
from etl.spec.run_options import CallOptions, Function, flag_of
from etl.storage.records import Record

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Uri = Annotated[str, typer.Argument(metavar="URI|SPEC", help="The dataset's folder, or its spec.")]
STORAGE_OPTION = "--storage-option"
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(STORAGE_OPTION, metavar="KEY=VALUE", help="For the store, such as 'secret=${NAME}'. May be repeated."),
]
SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="The YAML spec.")]
Version = Annotated[int | None, typer.Option(metavar="N", help="A version other than the newest.")]


def flags(model: type[CallOptions], *names: str) -> Callable[[Function], Function]:
    """Give a command the fields `names` of `model`, or all of them, as flags. They arrive in its `**options`."""

    def annotate(name: str, kind: Any, field: FieldInfo) -> Any:
        return Annotated[kind, typer.Option(flag_of(name), metavar=field.title, help=field.description)]

    return model.as_keywords(*names, annotate=annotate)


def options_of(pairs: list[str] | None, flag: str = STORAGE_OPTION) -> dict[str, Any]:
    from etl.spec.output import expanded_options, parse_options

    return expanded_options(flag, parse_options(flag, pairs or ()))


def located(dataset: str, pairs: list[str] | None) -> tuple[str, dict[str, Any]]:
    """The folder and the storage options that a command's arguments give."""
    from etl.spec.output import find_dataset

    return find_dataset(dataset, options_of(pairs))


def show(result: Record, rendered: str, as_json: bool) -> None:
    print(json.dumps(result.model_dump(mode="json"), indent=2) if as_json else rendered, flush=True)


@contextmanager
def reported(as_json: bool, outcome: str = "") -> Iterator[None]:
    """End with a message rather than a traceback. Any other exception is a bug, and keeps its traceback."""
    try:
        yield
    except (EtlError, KeyboardInterrupt) as error:
        message, status = (str(error), error.exit_status) if isinstance(error, EtlError) else ("Interrupted.", 1)
        # Only an error in the input is sure to have come before the commit.
        lines = [message, outcome] if outcome and isinstance(error, InputError) else [message]
        print(printable("\n".join(lines)), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit_status": status}))
        raise typer.Exit(status) from None
