"""Find the Python files that a `file.py` function imports from its own folder."""

import ast
import importlib.util
import posixpath
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import packages_distributions
from typing import NamedTuple

from etl.errors import StoreError
from etl.masking import has_secrets, without_secrets
from etl.storage.filesystems import open_filesystem, protocol_of, store_errors

# The name of the file's own module, and of the package that its siblings are in. No process can import it.
MAIN = "spec_function"


class ModuleFile(NamedTuple):
    path: str
    code: bytes
    package: str
    """Where its relative imports start."""


class Sources(NamedTuple):
    modules: dict[str, ModuleFile]
    """By name: `MAIN`, and `MAIN.helpers` for the file helpers.py beside it."""
    imports_late: bool
    """Whether a function imports one of them only when it is called."""


def read_sources(uri: str) -> Sources:
    """The file, and the files beside it that it imports, directly or through one another."""
    modules = {MAIN: ModuleFile(without_secrets(uri), _read(uri), MAIN)}
    waiting, tried, late = [MAIN], set(), set()
    while waiting:
        for name, is_late in _imports(modules[waiting.pop()]):
            parts = name.split(".")
            late |= {".".join(parts[:2])} if is_late else set()
            for depth in range(2, len(parts) + 1):
                if (own := ".".join(parts[:depth])) not in tried:
                    tried.add(own)
                    if own.rpartition(".")[0] in modules and (found := _find(uri, parts[1:depth])):
                        modules[own] = found
                        waiting.append(own)
    return Sources(modules, bool(late & modules.keys()))


def _imports(file: ModuleFile) -> Iterator[tuple[str, bool]]:
    """The name that each imported module would have as a sibling, and whether a function imports it."""
    try:
        tree = ast.parse(file.code)
    except (SyntaxError, ValueError):  # running it will say so
        return
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    late = {inner for function in functions for inner in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((f"{MAIN}.{alias.name}", node in late) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = sibling_name(node.module or "", node.level, file.package)
                yield from ((f"{base}.{alias.name}", node in late) for alias in node.names)


def sibling_name(name: str, level: int, package: str) -> str:
    return importlib.util.resolve_name("." * level + name, package) if level else f"{MAIN}.{name}"


def _find(uri: str, parts: list[str]) -> ModuleFile | None:
    """As for a script, a local file hides an installed module of its name. A store is asked only for the others."""
    is_local, name = protocol_of(uri) == "file", ".".join([MAIN, *parts])
    place = posixpath.join(posixpath.dirname(uri), *parts)
    # A signed address opens one file only.
    if parts[0] in (*sys.stdlib_module_names, "etl") or parts[-1] == "*" or f"{place}.py" == uri or has_secrets(uri):
        return None
    if not is_local and _is_installed(parts[0]):
        return None
    filesystem, folder = open_filesystem(place)
    for path, package in ((f"{place}/__init__.py", name), (f"{place}.py", name.rpartition(".")[0])):
        with suppress(FileNotFoundError, NotADirectoryError, StoreError):
            code = _read(path)
            # Compiled code cannot be sent, so such a package must be installed.
            is_compiled = is_local and package == name and filesystem.glob(f"{folder}/**/*.so")
            return None if is_compiled else ModuleFile(path, code, package)
    # A folder without __init__.py is a package too, but hides nothing.
    with suppress(OSError, StoreError), store_errors(place):
        if (parts[1:] or not _is_installed(parts[0])) and filesystem.isdir(folder):
            return ModuleFile(f"{place}/__init__.py", b"", name)
    return None


def _is_installed(name: str) -> bool:
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        # A plain folder in the working folder is found too.
        return spec is not None and (spec.has_location or name in packages_distributions())
    return False


def _read(uri: str) -> bytes:
    filesystem, path = open_filesystem(uri)
    with store_errors(uri):
        return filesystem.cat_file(path)
