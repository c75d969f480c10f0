"""Refuse secrets in the places of a spec where they cannot be masked."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from etl.masking import has_password_or_signature, without_secrets
from etl.spec.problems import Problems
from etl.spec.yaml_file import KeyPath
from etl.storage.credentials import is_data_option, is_secret_option

_RULES = ("map", "derive", "filter", "downsample", "join", "aggregate")
_SECTIONS = ("sources", "tables")
_DRIVER_OPTIONS = (("storage_options",), ("cluster", "options"))
_SECRET_VARIABLE = re.compile(
    r"(\w+_)?(\w*PASSWORD|PASSWD|PASS|PASSPHRASE|SECRET(_\w+)?|CREDENTIALS?|SIGNATURE|(API|ACCESS|PRIVATE)_?KEY)"
    r"|\w+_PWD|(\w+_)?(?<!EOS_)(?<!BOS_)(?<!PAD_)(?<!UNK_)TOKEN",
    re.I,
)


def check_secrets(content: Mapping[str, Any], problems: Problems) -> None:
    for path, value in _entries(content):
        key = path[-1]
        block = path[: len(path) - len(within_source(path))]
        drivers = (*_DRIVER_OPTIONS, (*block, "storage_options"), (*block, "catalog_options"))
        if options := next((start for start in drivers if path[: len(start)] == start), None):
            # A driver would quote such a key in its complaint.
            if value is None and path != options and not re.fullmatch(r"[\w.-]+", str(key)):
                problems.add(path, f"a key in `{options[-1]}` has no value. Write `key: value`, with the space.")
        elif _is_stored_as_written(path) and any(
            isinstance(text, str) and has_password_or_signature(text) for text in (key, value)
        ):
            option = path[2] if path[0] in ("features", *_SECTIONS) else path[0]
            problems.add(
                path,
                f"`{option}` is stored with the dataset as written, so it "
                "cannot hold a password or a signature. Match such text with LIKE, or add it in a `function`.",
            )


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.fullmatch(name))


def check_secret_variable(name: str, value: str, text: str, path: KeyPath, problems: Problems) -> None:
    """Refuse a variable with the name of a secret, where the `text` that it became a part of would be stored."""
    if path[0] == "cluster" or within_source(path)[:1] in (("connection",), ("sql",)):
        return
    if _is_stored_as_written(path) or (
        value in without_secrets(text) and not any(is_secret_option(str(key)) for key in path)
    ):
        problems.add(
            path,
            f"`{name}` has the name of a secret, and here its value would be stored with the dataset. Use it in a "
            "`connection`, in `storage_options` or in an address's login or query. If it is no secret, rename it.",
        )


def within_source(path: KeyPath) -> KeyPath:
    """The keys of a path below the block of a source, a table or a benchmark. A path that is in none has none."""
    if path[:2] == ("decontaminate", "against"):
        return path[3:] if path[2:] and isinstance(path[2], int) else path[2:]
    return path[1:] if path[0] == "source" else path[2:] if path[0] in ("sources", "tables") else ()


def _is_stored_as_written(path: KeyPath) -> bool:
    if path[0] == "features" and len(path) > 2:
        return is_data_option(str(path[2]), path[3:] or "")
    return path[2] in _RULES if path[0] in _SECTIONS and len(path) > 2 else path[0] in _RULES


def _entries(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield (*path, key), inner
            yield from _entries(inner, (*path, key))
