"""Keeping secrets out of the options that a dataset stores and that its digests are made from."""

import re
from collections.abc import Mapping
from typing import Any

from etl.masking import MASK, without_secrets

# Options that name columns, or hold text that rows are compared with or made of. Masking would change the rows.
_DATA_OPTION = re.compile(r"(\w+_)?columns?|field_\w+|missing|types|special_tokens|chat_template_kwargs")
_SECRET_OPTION = re.compile(
    r"(\w+_)?(password|passphrase|secret|secret_key|api_?key|access_key|(access|auth|api|hf)_token|credentials"
    r"|storage_options|catalog_options)",
    re.I,
)


def is_data_option(key: str, value: Any) -> bool:
    """Whether an option of a feature or a format is stored as written. Any other may hold an address."""
    return bool(_DATA_OPTION.fullmatch(key)) or (key == "vocabulary" and not isinstance(value, str))


def is_secret_option(key: str) -> bool:
    return bool(_SECRET_OPTION.fullmatch(key))


def masked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a feature or a format, as JSON values, without secrets."""
    return {
        key: value if is_data_option(key, value) else _masked(value, is_secret_option(key))
        for key, value in options.items()
    }


def masked_call(call: str) -> str:
    """`file.py:name`, where the file may be an address whose query comes before the name."""
    file, colon, name = call.rpartition(":")
    return without_secrets(file) + colon + name if name.isidentifier() else without_secrets(call)


def masked_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """A spec or some of its keys, as JSON values, without secrets. The text of rules stays as written."""
    masked = dict(spec)
    if "source" in spec:
        masked["source"] = masked_options(spec["source"])
    for section in filter(spec.get, ("sources", "tables")):
        masked[section] = {name: _masked_table(table) for name, table in spec[section].items()}
    if options := spec.get("decontaminate"):
        masked["decontaminate"] = options | {"against": list(map(masked_options, options["against"]))}
    if "output" in spec:
        masked["output"] = without_secrets(spec["output"])
    if "features" in spec:
        masked["features"] = {name: masked_options(options) for name, options in spec["features"].items()}
    if spec.get("function"):
        masked["function"] = spec["function"] | {"call": masked_call(spec["function"]["call"])}
        if files := spec["function"].get("files"):
            masked["function"]["files"] = list(map(without_secrets, files))
    return masked


def _masked_table(table: Mapping[str, Any]) -> dict[str, Any]:
    rules = masked_spec({key: table[key] for key in ("map", "function", "derive", "filter") if key in table})
    return masked_options(table) | rules


def _masked(value: Any, is_secret: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _masked(inner, is_secret or is_secret_option(key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(inner, is_secret) for inner in value]
    if isinstance(value, str):
        return MASK if is_secret else without_secrets(value)
    return value
