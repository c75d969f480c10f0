"""Run a `file.py` function and the files that it imports from beside it, also in a process that lacks them.

They never stay in `sys.modules`, so a long-lived worker holds no old copy, and two specs may each have a helpers.py.
"""

import builtins
import sys
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import ModuleType
from typing import Any

from etl.rows.siblings import MAIN, Sources, sibling_name

_lock = threading.RLock()
# In a worker: the last few functions that were run again from their source, so that each task need not.
_rerun: dict[str, "FileFunction"] = {}
_MOST_RERUN = 16


class FileFunction:
    def __init__(self, sources: Sources, name: str, key: str = "") -> None:
        self.sources, self._name, self._key = sources, name, key or uuid.uuid4().hex
        self.modules: dict[str, ModuleType] = {}
        """The modules that have been run."""
        self.call = getattr(self._module(MAIN), name)

    def __call__(self, rows: Any) -> Any:
        return self.call(rows)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function travels with the values that it uses, such as a table that the file read, if it can."""
        if self._travels_whole:
            return _itself, (self.call,)
        return _from_sources, (self.sources, self._name, self._key)

    @cached_property
    def _travels_whole(self) -> bool:
        import cloudpickle

        # Pickling runs the user's code, and fails for such things as a lock or a function under `functools.cache`.
        with suppress(Exception):
            return not self.sources.imports_late and bool(cloudpickle.dumps(self.call))
        return False

    def _module(self, name: str) -> ModuleType:
        parent, _, last = name.rpartition(".")
        with _lock:
            package = self._module(parent) if parent not in ("", MAIN) else None
            if name in self.modules:
                return self.modules[name]
            if (file := self.sources.modules.get(name)) is None:
                raise ModuleNotFoundError(f"No module named {name.removeprefix(f'{MAIN}.')!r}")
            module = self.modules[name] = ModuleType(name)
            own_builtins = vars(builtins) | {"__import__": self._import}
            vars(module).update(__file__=file.path, __package__=file.package, __builtins__=own_builtins)
            # `dataclasses` looks a class's module up there.
            sys.modules[name] = module
            try:
                exec(compile(file.code, file.path, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del self.modules[name]
                raise
            finally:
                sys.modules.pop(name, None)
            if package:
                setattr(package, last, module)
            return module

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """`__import__`, for the user's files."""
        full = sibling_name(name, level, (globals or {}).get("__package__") or MAIN)
        first = ".".join(full.split(".")[:2])
        if not level and first not in self.sources.modules:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = self._module(full)
        for item in fromlist or ():
            if f"{full}.{item}" in self.sources.modules and not hasattr(module, item):
                setattr(module, item, self._module(f"{full}.{item}"))
        return module if fromlist else self.modules[first]


def _itself(call: Any) -> Any:
    return call


def _from_sources(sources: Sources, name: str, key: str) -> FileFunction:
    with _lock:
        if key not in _rerun:
            if len(_rerun) >= _MOST_RERUN:
                del _rerun[next(iter(_rerun))]
            _rerun[key] = FileFunction(sources, name, key)
        return _rerun[key]
