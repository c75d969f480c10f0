"""Read a spec file into plain data, with the line of every key."""

import re
import warnings
from contextlib import suppress
from typing import Any, NoReturn

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from etl.encoding import detect_encoding
from etl.errors import SpecError
from etl.masking import MASK
from etl.storage.filesystems import open_filesystem, store_errors

KeyPath = tuple[str | int, ...]

_MOST_BYTES = 16 << 20
_MOST_DEPTH = 50
# Aliases can make a small file stand for a huge one. This many characters may be repeated by them.
_MOST_REPEATED = 2_000_000
_STANDARD_TAG = "tag:yaml.org,2002:"
_TYPES = {
    MappingNode: ("map",),
    SequenceNode: ("seq",),
    ScalarNode: ("str", "int", "float", "bool", "null", "timestamp", "value", "merge"),
}
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(("false", "no", "n", "off"), False)


def read_yaml(uri: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """The file's content and lines. `name` is how messages call the file."""
    text = _read_text(uri, name)
    try:
        with warnings.catch_warnings():
            # The library's warnings quote whole lines, which may hold secrets.
            warnings.simplefilter("ignore", YAMLWarning)
            root = YAML().compose(text)
    except MarkedYAMLError as error:
        raise SpecError(_syntax_message(error, name, text)) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(f"{name}:{line}: remove the control character U+{error.character:04X}.") from None
    except RecursionError:
        raise SpecError(f"{name}: the spec is nested more than {_MOST_DEPTH} deep.") from None
    except (AssertionError, ValueError, OverflowError):
        raise SpecError(f"{name}: not valid YAML: an unknown `%YAML` version, or a `\\U` escape too large.") from None
    converter = _Converter(name)
    return None if root is None else converter.convert(root, ()), converter.lines


def shown_key(key: str | int) -> str:
    """A key for a message. Without the space after its colon, `secret:VALUE` is one key."""
    return re.sub(r"(?s)([:=]|(?<=secret) |(?<=password) |(?<=token) ).+", rf"\1{MASK}", str(key))


def _read_text(uri: str, name: str) -> str:
    filesystem, path = open_filesystem(uri)
    try:
        with store_errors(uri):
            info = filesystem.info(path)
            if info["type"] == "directory" or (info["size"] or 0) > _MOST_BYTES:
                raise SpecError(f"{name}: this is not a spec. Give a YAML file, and the data with `--source`.")
            data = filesystem.cat_file(path)
    except FileNotFoundError:
        raise SpecError(f"{name}: no such spec file.") from None
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding) if encoding else None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{name}:{line}: this line is in another encoding. Save the spec as UTF-8.") from None
    if text is None or "\0" in text:
        raise SpecError(
            f"{name}: this is not a text file in UTF-8, Windows-1252, or UTF-16 with a byte order mark. "
            "Give a YAML spec saved as UTF-8, and the data with `--source`."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


class _Converter:
    """Turns YAML's nodes into dicts, lists and scalars, and refuses what else YAML can express."""

    def __init__(self, name: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._name = name
        self._seen: set[int] = set()
        self._repeated = 0

    def convert(self, node: Node, path: KeyPath) -> Any:
        self._check(node, path, len(path))
        if isinstance(node, ScalarNode):
            return self._scalar(node)
        if isinstance(node, SequenceNode):
            return [self._child(item, item, (*path, number)) for number, item in enumerate(node.value)]
        return {key: self._child(*pair, (*path, key)) for key, pair in self._pairs(node, path, len(path)).items()}

    def _child(self, key: Node, value: Node, path: KeyPath) -> Any:
        self.lines[path] = key.start_mark.line + 1
        return self.convert(value, path)

    def _pairs(self, node: Node, path: KeyPath, depth: int) -> dict[str, tuple[Node, Node]]:
        """A mapping's own entries, and then those that `<<` merges into it."""
        pairs: dict[str, tuple[Node, Node]] = {}
        merged: list[Node] = []
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                kind = "list" if isinstance(key, SequenceNode) else "mapping"
                self._refuse(key, f"a {kind} cannot be a key. If it is meant as text, put it in quotes.")
            self._check(key, path, depth)
            if key.tag == f"{_STANDARD_TAG}merge":
                merged += value.value if isinstance(value, SequenceNode) else [value]
            elif pairs.setdefault(text := str(self._scalar(key)), pair := (key, value)) is not pair:
                self._refuse(key, f'found duplicate key "{shown_key(text)}". Remove one of the two.')
        for other in merged:
            if not isinstance(other, MappingNode):
                self._refuse(other, "`<<` merges a mapping, or a list of mappings.")
            self._check(other, path, depth + 1)
            for text, entry in self._pairs(other, path, depth + 1).items():
                pairs.setdefault(text, entry)
        return pairs

    def _scalar(self, node: ScalarNode) -> Any:
        """Convert a scalar without changing its text: in a spec, 2024-01-01 or 007 may well be a folder or a column."""
        kind = str(node.tag).removeprefix(_STANDARD_TAG)
        # Text copied from a web page has these. YAML takes `key: value` with one for a single piece of text.
        if not node.style and re.search(r"^-?\xa0|:\xa0|\xa0$", node.value):
            self._refuse(node, "there is a no-break space (U+00A0) here. Type an ordinary space, or quote the text.")
        if kind == "bool":
            return _BOOLEANS.get(node.value.lower(), node.value)
        # A number only if it reads back the same. Where an option is a number, pydantic parses the text.
        for number in (int, float) if kind in ("int", "float") else ():
            with suppress(ValueError):
                if str(number(node.value)) == node.value:
                    return number(node.value)
        return None if kind == "null" else str(node.value)

    def _check(self, node: Node, path: KeyPath, depth: int) -> None:
        if str(node.tag).removeprefix(_STANDARD_TAG) not in _TYPES[type(node)]:
            # The tag is not quoted: it may be a password that starts with `!`.
            self._refuse(node, "YAML tags such as `!include` mean nothing in a spec. Quote text that starts with `!`.")
        if depth > _MOST_DEPTH:
            self._refuse(node, f"the spec is nested more than {_MOST_DEPTH} deep, or an alias refers to itself.")
        if id(node) in self._seen:
            self._repeated += 4 + (len(node.value) if isinstance(node, ScalarNode) else 0)
            if self._repeated > _MOST_REPEATED:
                self._refuse(node, f"aliases repeat more than {_MOST_REPEATED:,} characters. Use fewer of them.")
        self._seen.add(id(node))

    def _refuse(self, node: Node, message: str) -> NoReturn:
        raise SpecError(f"{self._name}:{node.start_mark.line + 1}: {message}")


def _syntax_message(error: MarkedYAMLError, name: str, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    line = lines[mark.line] if mark.line < len(lines) else ""
    # The library quotes the name of an alias or a tag, which may be a password that starts with `*` or `!`.
    problem = re.sub(r"(?s)(undefined alias|tag handle|codec) .*", r"\1", str(error.problem))
    if "\t" in line:
        hint = " YAML is indented with spaces, not tabs."
    elif "${" in line:
        hint = ' Within brackets or braces, put a variable in quotes: "${NAME}".'
    elif "alias" in problem:
        hint = ' Put a pattern that starts with * in quotes: "*_id".'
    elif error.context_mark and error.context_mark.line != mark.line:
        hint = f" The cause may be on line {error.context_mark.line + 1}: an open bracket or quote, or its indentation."
    else:
        hint = ""
    return f"{name}:{mark.line + 1}: not valid YAML: {problem}.{hint}"
