"""`make docs`: the reference of the spec, of the commands and of the Python API, written from the code."""

import inspect
import json
from pathlib import Path

import typer

from etl.cli.main import app
from etl.features.registry import FEATURES
from etl.options import format_size
from etl.sources.registry import FORMATS
from etl.spec.model import Spec
from tests.docs.python_reference import python_page

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. Change the code, and not the page. -->"
_KINDS = {"string": "text", "integer": "whole number", "number": "number", "boolean": "`true` or `false`"}
# pydantic keeps its own names for a bound that follows a validator.
_LOWER = {"minimum": "at least", "ge": "at least", "exclusiveMinimum": "above", "gt": "above"}
_UPPER = {"maximum": "at most", "le": "at most", "exclusiveMaximum": "below", "lt": "below"}


def pages():
    return {FOLDER / "spec.md": spec_page(), FOLDER / "cli.md": cli_page(), FOLDER / "python.md": python_page(NOTICE)}


def spec_page():
    lines = [NOTICE, "", "# Spec reference", ""]
    lines += ["Every key of a spec. [The spec](../spec.md) explains how they work together.", ""]
    schema = Spec.model_json_schema()
    schema["required"].remove("source")
    lines += _block("##", "Top-level keys", schema, first=("source", "sources", "output", "features"))
    for title, key, registry in (("Feature types", "type", FEATURES), ("Source formats", "format", FORMATS)):
        names = ", ".join(f"[`{name}`](#{key}-{name})" for name in registry.built_in)
        lines += [f"## {title}", "", f"{names}.", ""]
        for name in registry.built_in:
            lines += _block("###", f"`{key}: {name}`", registry.get(name).model_json_schema())
    return "\n".join(lines)


def _block(level, title, schema, definitions=None, first=()):
    """A table of options, and then one for each option that is a block itself."""
    definitions, rows, nested = definitions or schema.get("$defs", {}), [], []
    options = {key: own for key, own in schema.get("properties", {}).items() if key != "type"}
    for key in dict.fromkeys([*first, *options]):
        option, meaning = options[key], options[key].get("description", "")
        values = "text, list or mapping" if key == "path" else _values(option, key)
        forms = {"a block": option.get("anyOf", [option]), "a list of blocks": [option.get("items", {})]}
        has_blocks = key in ("sources", "tables") and "additionalProperties" in option
        forms |= {"blocks by name": [option["additionalProperties"]]} if has_blocks else {}
        blocks = [(form, own["$ref"]) for form, owns in forms.items() for own in owns if "$ref" in own]
        if blocks:
            inner = definitions[blocks[0][1].rpartition("/")[2]]
            values, meaning = f"[{blocks[0][0]}](#{key})", meaning or inner.get("description", "")
            nested += _block(f"{level}#", f"`{key}`", inner, definitions)
        if not meaning:
            raise ValueError(f"The option `{key}` of {title} has no docstring, which the reference needs.")
        rows.append(
            [f"`{key}`", values, "required" if key in schema.get("required", ()) else _default(option, key), meaning]
        )
    about = [" ".join(schema["description"].split()), ""] if "description" in schema else []
    return [f"{level} {title}", "", *about, *_table(["Key", "Values", "Default", "Meaning"], rows), *nested]


def _values(option, key=""):
    if isinstance(option.get("type"), list):
        option = option | {"anyOf": [{"type": own} for own in option["type"]]}
    if "anyOf" in option:
        parts = [
            _values(own | {bound: option[bound] for bound in _LOWER | _UPPER if bound in option}, key)
            for own in option["anyOf"]
        ]
        # What takes any value as its text is text.
        return "text" if {"text", _KINDS["boolean"]} < set(parts) else ", or ".join(dict.fromkeys(filter(None, parts)))
    if "enum" in option or "const" in option:
        return ", ".join(_literal(own) for own in option.get("enum") or [option["const"]])
    match option.get("type"):
        case "null":
            return ""
        case "array":
            return (
                "pair"
                if "prefixItems" in option
                else f"list of {_values(own)}"
                if "enum" in (own := option["items"])
                else "list"
            )
        case "object":
            return "mapping"
        case "string" if option.get("format") == "date":
            return "date"
        case "integer" if _is_size(key):
            return "size" + (f" up to {_size(top)}" if (top := option.get("le", option.get("maximum"))) else "")
        case "integer" | "number" as kind:
            sides = (
                [f"{word} {_number(option[own])}" for own, word in side.items() if own in option]
                for side in (_LOWER, _UPPER)
            )
            return ", ".join([_KINDS[kind], *(own[0] for own in sides if own)])
    return _KINDS.get(option.get("type"), "any")


def _is_size(key):
    return key in Spec.model_fields and key.endswith("_size")


def _size(size_bytes):
    return format_size(size_bytes).replace(".0 ", "")


def _number(value):
    if isinstance(value, int) and value > 1 << 20 and value.bit_count() == 1:
        return f"2^{value.bit_length() - 1}"
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"


def _default(option, key):
    value = option.get("default")
    if value in (None, [], {}) or (isinstance(value, list) and not any(value)) or isinstance(value, dict):
        return ""
    return f"`{_size(value)}`" if _is_size(key) else _literal(value)


def _literal(value):
    plain = isinstance(value, str) and value.replace("_", "").replace("-", "").isalnum()
    return f"`{value if plain else json.dumps(value)}`"


def cli_page():
    root = typer.main.get_command(app)
    lines = [NOTICE, "", "# Command reference", ""]
    lines += [
        "`etl COMMAND --help` prints the same, and `etl --version` the release. See also [Building](../building.md).",
        "",
    ]
    lines += _table(
        ["Command", "What it does"],
        [[f"[`{name}`](#etl-{name})", own.help.partition("\n\n")[0]] for name, own in root.commands.items()],
    )
    for name, command in root.commands.items():
        rows, usage = [], ["etl", name]
        for own in command.params:
            is_option = own.param_type_name == "option"
            value = [] if is_option and own.is_flag else [own.metavar or own.name.upper()]
            spelled = " ".join([", ".join(sorted(own.opts, key=len))] * is_option + value)
            usage += [spelled] * (own.required or not is_option)
            default = (
                "required"
                if own.required
                else ""
                if own.default is None or own.default is False
                else _literal(own.default)
            )
            rows.append([f"`{spelled}`", default, own.help or ""])
        lines += [
            f"## `etl {name}`",
            "",
            inspect.cleandoc(command.help),
            "",
            "```text",
            f"{' '.join(usage)} [OPTIONS]",
            "```",
            "",
        ]
        lines += _table(["Argument", "Default", "Meaning"], rows)
    return "\n".join(lines)


def _table(header, rows):
    cells = [
        [" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in [header, ["---"] * len(header), *rows]
    ]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""] if rows else []


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
