"""Errors meant for users. Each message names the place, the finding and, where there is one, the remedy."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType

from etl.masking import masked_message


class EtlError(Exception):
    """A failure that the command line reports without a traceback."""

    exit_status = 1

    def __init__(self, *args: object) -> None:
        # Masked here, so that no message can quote an address with its password, whoever writes it.
        super().__init__(*(masked_message(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(EtlError, ValueError):
    """An error in what the user gave: a path, a file, a row or an argument. Trying again will not help."""

    exit_status = 2


class SpecError(InputError):
    """An error in the spec."""


class BudgetError(InputError):
    """The work cannot be done within the memory budget."""


class CheckError(InputError):
    """The data fails a check that the spec sets."""


class DatasetError(EtlError):
    """A stored file is missing, damaged or in a format that this release does not know."""


class StoreError(EtlError):
    """The store refused a request or did not answer."""


class RowRejected(Exception):
    """A row is set aside, and the build goes on. Rows are counted by `reason`, which is one of a few fixed phrases."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class MissingExtraError(EtlError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise MissingExtraError(
            f"`{error.name}` is not installed. Install shard-etl with its `{extra}` extra: shard-etl[{extra}]."
        ) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or lists the choices where none is close."""
    known = list(choices)
    folded = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(word.lower(), folded, n=1) or [
        choice for choice in folded if len(word) > 2 and word.lower() in choice
    ]
    if close:
        return f"Did you mean `{folded[close[0]]}`?"
    if not known:
        return "There are none."
    return f"Choose from {listed(known)}."


def listed(names: Sequence[str], shown: int = 12) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(f"`{name}`" for name in names[:shown]) + rest


def changed_during_build(file: object) -> InputError:
    return InputError(f"{file}: the file changed during the build. Build again once it is complete.")
