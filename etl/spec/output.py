"""Find a dataset and its storage options, from its folder or its spec."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from etl.errors import InputError, SpecError
from etl.spec.load import Location, names_spec, read_spec
from etl.spec.problems import Problems
from etl.spec.secrets import check_secrets
from etl.spec.variables import Variables, escaped
from etl.storage.filesystems import absolute

_OPTION = re.compile(r"([\w-]+(?:\.[\w-]+)*)\s*=(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False}
_NUMERIC = re.compile(r"port|retries|(\w+_)?(timeout|size)|max_\w+")


class Output(NamedTuple):
    uri: str
    storage_options: dict[str, Any]


def find_dataset(
    dataset: Location | Mapping[str, Any],
    storage_options: Mapping[str, Any] | None = None,
    *,
    output: str | None = None,
) -> Output:
    """`dataset` is a folder or a spec. `storage_options` are added to the spec's, and `output` replaces its own.

    Only a spec's `output` and `storage_options` are read, so the variables of its other keys need not be set.
    """
    if not isinstance(dataset, Mapping) and not names_spec(dataset):
        return Output(os.fspath(dataset), dict(storage_options or {}))
    uri, options = _read_keys(dataset, ("output", "storage_options"), output)
    return Output(uri, merged(options, storage_options or {}))


def dataset_uri(dataset: Location) -> str:
    """The folder, which a spec can name without any of its credentials."""
    return _read_keys(dataset, ("output",))[0] if names_spec(dataset) else absolute(dataset)


def has_unset_variables(spec: Location) -> bool:
    content, lines, name, _ = read_spec(spec)
    variables = Variables(Problems(name, lines), lines)
    variables.expanded(content)
    return bool(variables.unset)


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(first)
    for key, value in second.items():
        are_nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if are_nested else value
    return result


def parse_options(flag: str, pairs: Iterable[str]) -> dict[str, Any]:
    """Options from `KEY=VALUE` texts, with their variables left in. A key may have dots, and a value may be JSON.

    No message quotes a value.
    """
    options: dict[str, Any] = {}
    for pair in pairs:
        if not (match := _OPTION.fullmatch(pair.strip())):
            raise InputError(f"{flag}: write each as KEY=VALUE, such as 'secret=${{S3_SECRET}}'.")
        keys, text = match[1].split("."), match[2].strip()
        value: Any = _WORDS.get(text.lower(), text)
        # A key or a password may be all digits too.
        if text.startswith(("{", "[")) or (_NUMERIC.fullmatch(keys[-1]) and re.fullmatch(r"\d+(\.\d+)?", text)):
            try:
                value = json.loads(text)
            except (ValueError, RecursionError):
                raise InputError(f"{flag}: the value of `{match[1]}` is not valid JSON.") from None
        for key in reversed(keys):
            value = {key: value}
        options = merged(options, value)
    return options


def expanded_options(flag: str, options: Mapping[str, Any]) -> dict[str, Any]:
    problems = Problems(flag, {})
    expanded = Variables(problems, {}).expanded(options, ("storage_options",))
    problems.check()
    return expanded


def _read_keys(spec: Location | Mapping[str, Any], keys: tuple[str, ...], replaced: str | None = None) -> Output:
    content, lines, name, folder = read_spec(spec)
    if replaced is not None:
        content["output"] = escaped(absolute(replaced))
    problems = Problems(name, lines)
    content = Variables(problems, lines).expanded({key: content[key] for key in keys if key in content})
    check_secrets(content, problems)
    problems.check()
    output, options = content.get("output"), content.get("storage_options") or {}
    if not isinstance(output, str | os.PathLike) or not output:
        raise SpecError(f"{name}: this names no `output`. Give a dataset's folder, or a spec that names one.")
    if not isinstance(options, Mapping):
        problems.add(("storage_options",), "`storage_options` must have keys and values.")
        problems.check()
    return Output(absolute(output, folder), dict(options))
