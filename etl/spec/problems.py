"""A spec's errors, collected so that the user sees them all at once, each with its file and line."""

import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from etl.errors import SpecError, suggest
from etl.masking import without_secrets
from etl.options import OptionError
from etl.spec.yaml_file import KeyPath, shown_key

Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "tuple_type": "expected a list, such as [a, b]",
    "list_type": "expected a list, such as [a, b]",
    "dict_type": "expected keys with values",
    "model_type": "expected keys with values",
    "string_type": "expected text",
    "string_too_short": "it is empty",
}


class Problems:
    """`name` is the spec's file, and `lines` holds the line of each key. A spec given as a dict has no lines."""

    def __init__(self, name: str, lines: Mapping[KeyPath, int]) -> None:
        self._name = name
        self._lines = lines
        self._found: dict[tuple[int, str], None] = {}
        self._block: KeyPath = ()

    def within(self, block: KeyPath) -> "Problems":
        """A collector of its own, whose paths start at this block of the spec."""
        inner = Problems(self._name, self._lines)
        inner._block = block
        return inner

    def add(self, path: KeyPath, message: str) -> None:
        path = (*self._block, *path)
        known = (path[:size] for size in range(len(path), 0, -1) if path[:size] in self._lines)
        line = self._lines.get(next(known, ()), 1 if self._lines else 0)
        place = f"{self._name}:{line}" if line else ".".join([self._name, *map(shown_key, path)])
        self._found[line, f"{place}: {message}"] = None

    def __bool__(self) -> bool:
        return bool(self._found)

    def check(self) -> None:
        """Raise what has been found, if anything."""
        if self._found:
            messages = (message for _, message in sorted(self._found, key=lambda found: found[0]))
            # The error being handled, if any, may quote a secret.
            raise SpecError("\n".join(messages)) from None

    def validate(self, model: type[Model], content: Any, path: KeyPath = (), owner: str = "") -> Model | None:
        """Return the model, or record its errors and return None. `owner` ends the phrase "unknown option `x` ..."."""
        try:
            return model.model_validate(content)
        except ValidationError as error:
            details = error.errors(include_url=False)
        by_key: dict[KeyPath, list[Any]] = {}
        for detail in details:
            by_key.setdefault(_keys(model, detail["loc"]), []).append(detail)
        meant = set()
        for keys, (first, *_) in by_key.items():
            if first["type"] == "extra_forbidden":
                hint = suggest(str(keys[-1]), _model_at(model, keys[:-1]).model_fields)
                meant.add((keys[:-1], hint))
                where = f" in `{_last_name(keys[:-1])}`" if len(keys) > 1 else owner
                self.add(path + keys, f"unknown option `{shown_key(keys[-1])}`{where}. {hint}")
        for keys, group in by_key.items():
            self._explain(
                path + keys, group, misspelt=(keys[:-1], f"Did you mean `{(path + keys or ('',))[-1]}`?") in meant
            )
        return None

    def _explain(self, path: KeyPath, group: list[Any], *, misspelt: bool) -> None:
        """Add one message for a key's errors. A key that has several forms gets an error for each."""
        first = group[0]
        key = shown_key(_last_name(path))
        cause = first.get("ctx", {}).get("error")
        # A list also counts as too short when its only item was refused, which has a message of its own.
        if first["type"] == "extra_forbidden" or (first["type"] == "too_short" and first["input"] and not group[1:]):
            return
        if first["type"] == "missing" and isinstance(path[-1], int):
            self.add(path, f"`{key}`: the list is too short.")
        elif first["type"] == "missing":
            if not misspelt:
                self.add(path, f"`{key}` is missing" + (f" from `{_last_name(path[:-1])}`." if len(path) > 1 else "."))
        elif isinstance(cause, OptionError):
            self.add((*path, cause.key), f"`{cause.key}`: {cause.message}")
        elif first["type"] == "literal_error":
            choices = [choice.strip("' ") for choice in first["ctx"]["expected"].replace(" or ", ",").split(",")]
            other = " A number is allowed too." if len(group) > 1 else ""
            given = _shown(first["input"])
            self.add(path, f"`{key}` cannot be {given}. {suggest(given.strip('`'), choices)}{other}")
        elif cause is not None:
            self.add(path, f"`{key}`: {cause}.")
        elif first["type"] == "too_short":
            self.add(path, f"`{key}` is empty.")
        else:
            expected = _EXPECTED.get(first["type"], first["msg"].replace("Input should be", "expected"))
            secret = not {"storage_options", "catalog_options", "cluster"}.isdisjoint(path)
            self.add(path, f"`{key}`: {expected}" + ("." if secret else f", but found {_shown(first['input'])}."))


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else f"`{without_secrets(str(value))[:80]}`"


def _last_name(path: KeyPath) -> str:
    """An item of a list goes by the list's name."""
    return next((part for part in reversed(path) if isinstance(part, str)), "the spec")


def _keys(model: type[BaseModel], location: KeyPath) -> KeyPath:
    """A pydantic location without the names that it gives to the members of a union."""
    kept: list[str | int] = []
    for part in location:
        if isinstance(part, str) and kept and (part.endswith("]") or part in ("float", "int", "str", "bool")):
            break
        kept.append(part)
    return tuple(kept)


def _model_at(model: type[BaseModel], keys: KeyPath) -> type[BaseModel]:
    for key in keys:
        if field := model.model_fields.get(str(key)):
            options = (field.annotation, *typing.get_args(field.annotation))
            model = next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), model)
    return model
