"""Reading a spec file into plain data, with the line of every key."""

import codecs
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq, TaggedScalar
from ruamel.yaml.constructor import DuplicateKeyError, RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.scalarbool import ScalarBoolean

from etl.errors import SpecError
from etl.storage.filesystems import open_filesystem, store_errors

KeyPath = tuple[str | int, ...]

_MOST_BYTES = 16 << 20
# Aliases can make a small file stand for a huge tree.
_MOST_VALUES = 1_000_000


class _Constructor(RoundTripConstructor):
    """Scalars keep their spelling: in a spec, 2024-01-01 or 007 may well be a folder or a column."""


def _number(_: _Constructor, node: ScalarNode) -> Any:
    """A number only if it reads back the same. Where an option is a number, pydantic parses the text."""
    for kind in (int, float):
        with suppress(ValueError):
            if str(kind(node.value)) == node.value:
                return kind(node.value)
    return node.value


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Constructor.add_constructor("tag:yaml.org,2002:int", _number)
_Constructor.add_constructor("tag:yaml.org,2002:float", _number)


def read_yaml(uri: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """The file's content and lines. `name` is how messages call the file."""
    filesystem, path = open_filesystem(uri)
    try:
        with store_errors(uri):
            info = filesystem.info(path)
            if info["type"] == "directory" or info["size"] > _MOST_BYTES:
                raise SpecError(f"{name}: this is not a spec. Give a YAML file, and the data with `--source`.")
            data = filesystem.cat_file(path)
    except FileNotFoundError:
        raise SpecError(f"{name}: no such spec file.") from None
    text = _decode(data)
    if "\0" in text:
        raise SpecError(f"{name}: this is not a text file. Give a YAML spec, and the data with `--source`.")
    parser = YAML()
    parser.Constructor = _Constructor
    lines: dict[KeyPath, int] = {}
    try:
        return _plain(parser.load(text), (), lines, name), lines
    except SpecError:
        raise
    except MarkedYAMLError as error:
        raise SpecError(_syntax_message(error, name, text)) from None
    except (YAMLError, RecursionError, ValueError) as error:
        raise SpecError(f"{name}: not valid YAML: {' '.join(str(error).split())}") from None


def _decode(data: bytes) -> str:
    """Text as editors save it: UTF-8, UTF-16 or Windows-1252, with any line ends."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _plain(node: Any, path: KeyPath, lines: dict[KeyPath, int], name: str) -> Any:
    if len(lines) > _MOST_VALUES:
        raise SpecError(f"{name}: the spec has more than {_MOST_VALUES:,} values.")
    if isinstance(node, CommentedMap):
        content = {}
        for key, value in node.items():
            # A merged key has no line of its own.
            position = (node.lc.data or {}).get(key)
            lines[(*path, str(key))] = (position[0] if position else node.lc.line) + 1
            content[str(key)] = _plain(value, (*path, str(key)), lines, name)
        return content
    if isinstance(node, CommentedSeq):
        lines.update({(*path, i): node.lc.item(i)[0] + 1 for i in range(len(node))})
        return [_plain(item, (*path, i), lines, name) for i, item in enumerate(node)]
    if isinstance(node, TaggedScalar):
        raise SpecError(f"{name}:{lines.get(path, 1)}: YAML tags such as `{node.tag}` mean nothing in a spec.")
    if isinstance(node, ScalarBoolean):
        return bool(node)
    return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)


def _syntax_message(error: MarkedYAMLError, name: str, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    line = lines[mark.line] if mark.line < len(lines) else ""
    problem = str(error.problem)
    if isinstance(error, DuplicateKeyError):
        # The library's message quotes both values, which may be secrets.
        return f"{name}:{mark.line + 1}: {problem.partition(' with value')[0]}. Remove one of the two."
    if "\t" in line:
        hint = " YAML is indented with spaces, not tabs."
    elif "alias" in problem:
        hint = ' Put a pattern that starts with * in quotes: "*_id".'
    elif error.context_mark and error.context_mark.line != mark.line:
        hint = f" The cause may be on line {error.context_mark.line + 1}: an open bracket or quote, or its indentation."
    else:
        hint = ""
    return f"{name}:{mark.line + 1}: not valid YAML: {problem}.{hint}"
