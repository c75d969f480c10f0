"""Check that a worker has the driver's copy of the code that tasks name: a `function`'s module, and plug-ins.

Code that travels with the task, as a `file.py` or a lambda does, needs no check.
"""

import importlib.util
import inspect
import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import psutil

from etl.masking import without_secrets
from etl.rows.dependencies import Dependencies, is_users, nested_code
from etl.rows.file_function import FileFunction
from etl.rows.rules import Function
from etl.storage.store import checksum

_PLUG_IN_GROUPS = ("etl.features", "etl.sources", "etl.source_kinds")

# In a worker: each module's digest when a check first found it loaded. Reloading gives a module another spec.
_first_seen: dict[str, tuple[ModuleSpec | None, str]] = {}


def user_modules(task: object) -> set[str]:
    """The modules that a worker must import for this task, other than libraries."""
    finder = _Finder(io.BytesIO())
    finder.imported, finder.named = set(), set()
    finder.dump(task)
    found = {name for name in finder.imported if name and (_package(name) in _plug_ins() or is_users(_file(name)))}
    by_value = {*cloudpickle.list_registry_pickle_by_value(), "__main__", "etl"}
    return {name for name in found | finder.named if _file(name) and by_value.isdisjoint((name, _package(name)))}


def code_digests(modules: Iterable[str]) -> dict[str, str]:
    """Of these modules, of what is loaded of their packages, and of the user's modules that they import."""
    dependencies, packages = Dependencies("."), set(map(_package, modules))
    for name in modules:
        dependencies.add_code(Path(_file(name)).read_bytes(), sys.modules[name])
    loaded = {name: _file(name) for name in list(sys.modules) if _package(name) in packages}
    return {name: _digest(file) for name, file in sorted((dependencies.modules | loaded).items()) if file}


def has_same_code(needed: Sequence[str], digests: Mapping[str, str]) -> str | None:
    """A check. A module that the worker lacks counts only if it is `needed`, since the task may never import it."""
    loaded, remedy = set(sys.modules), "Install the same code everywhere, and restart the workers."
    importlib.invalidate_caches()
    for name in needed:
        try:
            importlib.import_module(name)
        except Exception as error:  # importing runs the user's code
            return f"cannot import the module `{name}` ({type(error).__name__}: {error}). {remedy}"
    for name, digest in digests.items():
        if not (file := _file(name) or _unloaded_file(name)):
            continue
        if _digest(file) != digest:
            return f"has another copy of the module `{name}` than this build, in {file}. {remedy}"
        if (module := sys.modules.get(name)) and _is_stale(module, digest, is_fresh=name not in loaded):
            return f"has loaded an older copy of the module `{name}` than is now in {file}. Restart the workers."
    return None


class _Finder(cloudpickle.Pickler):
    imported: set[str]
    named: set[str]
    """By a spec's `function`, so they count even if they are installed as libraries are."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, Function):
            place = value.call.rpartition(":")[0] if isinstance(value.call, str) else _module_of(value.call)
            self.named |= set() if without_secrets(place).endswith(".py") else {place}
        elif isinstance(value, FileFunction):
            # It may travel as source, which imports these again.
            used = [own for module in value.modules.values() for own in vars(module).values()]
            self.imported |= {own.__name__ for own in used if inspect.ismodule(own)}
            self.imported |= {own.__module__ for own in used if inspect.isfunction(own) or inspect.isclass(own)}
        elif isinstance(value, ModuleType):
            self.imported.add(value.__name__)
        elif reduced is NotImplemented and (inspect.isclass(value) or inspect.isfunction(value)):
            self.imported.add(value.__module__)
        return reduced


def _module_of(call: Any) -> str:
    """The module from which a worker imports the function, if it does."""
    call = getattr(call, "func", call)
    named = call if hasattr(call, "__qualname__") else type(call)
    return "" if "<" in named.__qualname__ else getattr(named, "__module__", None) or ""


def _is_stale(module: ModuleType, digest: str, *, is_fresh: bool) -> bool:
    """Whether the file has changed since this process loaded it."""
    seen = _first_seen.get(module.__name__)
    if seen and seen[0] is module.__spec__:
        return seen[1] != digest
    loader = module.__loader__
    # A decorator may rewrite a function's code, so only a file that is newer than the process is compared.
    if not is_fresh and type(loader) is SourceFileLoader and _is_newer(loader.path):
        compiled = set(nested_code(loader.source_to_code(loader.get_data(loader.path), loader.path)))
        if any(code.co_filename == loader.path and code not in compiled for code in _functions(module)):
            return True
    _first_seen[module.__name__] = module.__spec__, digest
    return False


def _is_newer(file: str) -> bool:
    return Path(file).stat().st_ctime > psutil.Process().create_time()


def _functions(module: ModuleType) -> Iterator[CodeType]:
    values = list(vars(module).values())
    members = [member for value in values if inspect.isclass(value) for member in vars(value).values()]
    return (value.__code__ for value in (*values, *members) if inspect.isfunction(value))


def _file(name: str) -> str:
    """The source file of a module that is loaded, or an empty string."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    return file if file.endswith(".py") and Path(file).is_file() else ""


def _unloaded_file(name: str) -> str:
    with suppress(Exception):  # finding a module imports its package
        spec = importlib.util.find_spec(name)
        return spec.origin if spec and spec.origin and Path(spec.origin).is_file() else ""
    return ""


def _digest(file: str) -> str:
    return checksum(Path(file).read_bytes().replace(b"\r\n", b"\n"))


def _package(name: str) -> str:
    return name.partition(".")[0]


@cache
def _plug_ins() -> set[str]:
    return {_package(point.module) for group in _PLUG_IN_GROUPS for point in entry_points(group=group)}
