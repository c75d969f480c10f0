"""Digest what a user's function depends on beside its own code: files, the user's modules, and bound values."""

# Any text of the code is tried as a path. `os.path` answers no where `Path` would raise, as for a long name.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118, PTH120

import ast
import importlib.util
import inspect
import os
import pickle
import site
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Any

import xxhash

from etl.masking import has_password_or_signature, without_secrets
from etl.rows.siblings import MAIN, ModuleFile

_LONGEST_PATH = 1024
# A function writes to these, so they would differ in every build.
_WRITTEN = (".log", ".lock")


class Dependencies:
    """Collects digests. A file counts if the code, or a value that it uses, spells its path."""

    def __init__(self, folder: str) -> None:
        self._folders = {str(Path.cwd()), folder}
        self._texts: set[str] = set()
        self._seen: set[object] = set()
        self._digests: list[str] = []
        self.modules: dict[str, str] = {}
        """The file of each module of the user's own that the code imports."""

    def digests(self) -> list[str]:
        folders = self._folders | {path for path in self._paths(self._folders) if os.path.isdir(path)}
        # A bare word is far more likely to name a column than a file.
        files = {os.path.realpath(path) for path in self._paths(folders, dotted=True) if os.path.isfile(path)}
        read = (path for path in files - self._seen if not path.endswith(_WRITTEN) and os.access(path, os.R_OK))
        return [*self._digests, *sorted(map(file_digest, read))]

    def add_code(self, code: bytes, module: types.ModuleType | None) -> None:
        """Follow the imports and the paths in a module's source, also those inside functions."""
        variables = vars(module) if module else {}
        self._texts.update(
            os.fspath(v) for k, v in variables.items() if isinstance(v, str | PurePath) and k[:2] != "__"
        )
        if file := variables.get("__file__"):
            self._folders.add(os.path.dirname(file))
            self._seen.add(os.path.realpath(file))
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._texts.add(node.value)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), variables.get("__package__")
                    )
                    for name in (base, *(f"{base}.{alias.name}" for alias in node.names)):
                        self._add_module(name)

    def add_siblings(self, files: Mapping[str, ModuleFile], loaded: Mapping[str, types.ModuleType]) -> None:
        """Digest the files that a `file.py` imports from beside it, and follow what they use."""
        self._seen.update([MAIN, *files, *(name.removeprefix(f"{MAIN}.") for name in files)])
        self._seen.update(os.path.realpath(file.path) for file in files.values())
        for name, file in sorted(files.items()):
            self._digests.append(f"{name} {xxhash.xxh3_64_hexdigest(file.code)}")
            module = loaded.get(name) or types.ModuleType(name)
            module.__file__, module.__package__ = file.path, file.package
            with suppress(SyntaxError, ValueError):  # importing it will say so
                self.add_code(file.code, module)

    def add_callable(self, call: Any, *, top: bool = True) -> None:
        """Follow what a function object uses. The source and plain values of the `top` one are digested elsewhere."""
        if isinstance(call, partial):
            self._digests += call.keywords
            values, call = [*call.args, *call.keywords.values()], call.func
        else:
            values = []
        if inspect.ismethod(call):
            values, call = [*values, call.__self__], call.__func__
        if inspect.isfunction(call) and is_users(call.__code__.co_filename):
            values += [*(call.__defaults__ or ()), *_variables(call)]
            self._digests += map(self._digest, (call.__kwdefaults__ or {}).values())
            self._digests += [] if top else [_source(call)]
            for code in nested_code(call.__code__):
                self._texts.update(constant for constant in code.co_consts if isinstance(constant, str))
            with suppress(SyntaxError):  # the source of a lambda may be part of a line
                self.add_code(textwrap.dedent(_source(call)).encode(), None)
        elif not inspect.isroutine(call):
            values.append(call)
        for value in values:
            is_code = (
                isinstance(value, types.ModuleType | type) or inspect.isfunction(value) or inspect.isbuiltin(value)
            )
            if is_code or (top and isinstance(value, int | float | str | bytes | None)):
                self._stand_in(value)
            else:
                self._digests.append(self._digest(value))

    def _add_module(self, name: str) -> None:
        """Digest a module of the user's own, and what it imports."""
        if name in self._seen:
            return
        self._seen.add(name)
        parent = name.rpartition(".")[0]
        if parent:
            self._add_module(parent)
        if (path := _module_file(name)) and os.path.realpath(path) not in self._seen:
            self.modules[name] = path
            module = sys.modules.get(name) or types.ModuleType(name)
            if name not in sys.modules:
                module.__file__, module.__package__ = path, name if path.endswith("__init__.py") else parent
            self._digests.append(file_digest(path))
            with suppress(SyntaxError):  # importing it will say so
                self.add_code(Path(path).read_bytes(), module)

    def _digest(self, value: Any) -> str:
        digest = xxhash.xxh3_64()
        pickler = _Pickler(types.SimpleNamespace(write=digest.update), 5)
        # Without `fast`, the bytes would depend on which equal objects are the same object.
        pickler.fast, pickler.stand_in = True, self._stand_in
        try:
            pickler.dump(value)
        except Exception:  # pickling runs the user's code, and a connection or a lock has no content to compare
            return type(value).__qualname__
        return digest.hexdigest()

    def _stand_in(self, value: Any) -> str | None:
        """What to digest in place of a value whose pickle would differ between processes, or miss a change."""
        if isinstance(value, str | PurePath):
            if len(text := os.fspath(value)) <= _LONGEST_PATH and ("." in text or "/" in text or text is not value):
                self._texts.add(text)
            return without_secrets(text) if "://" in text and has_password_or_signature(text) else None
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self._digest, value)))
        if isinstance(value, types.ModuleType):
            self._add_module(value.__name__)
            return value.__name__
        if inspect.isfunction(value) or inspect.isclass(value):
            if value not in self._seen:
                self._seen.add(value)
                members = (
                    [value] if inspect.isfunction(value) else [m for kind in value.__mro__ for m in vars(kind).values()]
                )
                for member in filter(inspect.isfunction, members):
                    if is_users(member.__code__.co_filename):
                        self.add_callable(member, top=False)
            return value.__qualname__
        return None

    def _paths(self, folders: set[str], *, dotted: bool = False) -> Iterator[str]:
        for text in self._texts:
            if 0 < len(text) <= _LONGEST_PATH and "\0" not in text and (not dotted or "." in text or "/" in text):
                yield from (os.path.join(folder, os.path.expanduser(text)) for folder in folders)


class _Pickler(pickle.Pickler):
    stand_in: Any

    def persistent_id(self, value: Any) -> Any:
        # The pickler asks again about the text that stands in, so that goes as bytes.
        return None if (text := self.stand_in(value)) is None else text.encode(errors="backslashreplace")


def file_digest(path: str) -> str:
    digest = xxhash.xxh3_64()
    with Path(path).open("rb") as file:
        while data := file.read(4 << 20):
            digest.update(data)
    return digest.hexdigest()


def _module_file(name: str) -> str | None:
    """The source file of a module of the user's own, found without importing anything."""
    first, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(first) if first and first not in ("__main__", "etl") else None
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    below = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()] if rest else []
    paths = [str(file) for path in below for file in (path / "__init__.py", path.with_suffix(".py"))]
    found = next(filter(os.path.isfile, paths), None) if rest else spec.origin
    return found if found and found.endswith(".py") and is_users(found) else None


def is_users(path: str) -> bool:
    return not path.startswith("<frozen") and not os.path.realpath(path).startswith(_library_folders())


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    ]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _variables(call: types.FunctionType) -> Iterator[Any]:
    """The values of the enclosing and global variables that a function uses."""
    for cell in call.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    names = dict.fromkeys(name for code in nested_code(call.__code__) for name in code.co_names)
    yield from (call.__globals__[name] for name in names if name in call.__globals__)


def _source(call: types.FunctionType) -> str:
    try:
        return inspect.getsource(call)
    except OSError:
        codes = list(nested_code(call.__code__))
        constants = [
            value for code in codes for value in code.co_consts if isinstance(value, int | float | str | tuple)
        ]
        return repr([[(code.co_code, code.co_names) for code in codes], constants])
