"""Numba's cache of compiled kernels, made to load without the compiler, and to be filled by several workers at once.

Workers need the same kernels in the same order. So one that finds another compiling its kernel compiles the next of
`usual_kernels.txt`, and then looks in the cache again. None ever waits: with nothing left, it compiles its own too.
"""

import fcntl
import pkgutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature
from numba.core.targetconfig import ConfigStack

# Each line has a kernel that builds of tables call, and its argument types. `python -m tests.usual_kernels` writes it.
USUAL_KERNELS = Path(__file__).with_name("usual_kernels.txt")
# What a line that is out of date raises. It costs only time.
_OUT_OF_DATE = (ImportError, AttributeError, TypeError, NumbaError)


def load_runtime() -> None:
    """All that a cached kernel needs of numba: a JIT engine, and the functions that allocate arrays."""
    rtsys.initialize(cpu_target.target_context)


class _Entries(CompileResultCacheImpl):
    @property
    def filename_base(self) -> str:
        """Differs with the source. Numba writes its index first, which for a moment would name an old kernel's file."""
        return f"{super().filename_base}.{zlib.crc32(repr(self.locator.get_source_stamp()).encode()):08x}"

    def reduce(self, cres: Any) -> Any:
        """Leave out the empty environments of numba's own helpers. Unpickling one would import its module."""
        *kernel, environments = super().reduce(cres)
        return *kernel, tuple(own for own in environments if own.consts)


class KernelCache(FunctionCache):
    _impl_class = _Entries
    _lock: IO[bytes] | None = None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy, which takes longer than importing numba."""
        load_runtime()
        others = _compile_others(f"{self._py_func.__module__}:{self._py_func.__name__}")
        while not (found := self.find(sig, target_context)) and not self.claim() and next(others, False):
            pass
        return found

    def save_overload(self, sig: Any, data: Any) -> None:
        super().save_overload(sig, data)
        self.release()

    def claim(self) -> bool:
        """Tell other processes that this one compiles the kernel, unless one of them does. A claim ends with it."""
        try:
            if not self._lock:
                self._lock = Path(self.cache_path, f"{self._impl.filename_base}.lock").open("ab")  # noqa: SIM115
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            # Where files cannot be locked, each process compiles for itself.
            return not isinstance(error, BlockingIOError)
        return True

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    def find(self, sig: Any, target_context: Any) -> Any:
        found = self._load_overload(sig, target_context)
        # Two workers that save different signatures at once may give both the same file.
        return found if found and found.signature.args == tuple(normalize_signature(sig)[0]) else None


def load_usual_kernels() -> Iterator[None]:
    """Load those that are in the cache, and yield before each, so that the caller can stop."""
    for name, types in _usual():
        yield
        with suppress(*_OUT_OF_DATE):
            kernel, signature = _kernel(name), normalize_signature(types)[0]
            if found := kernel._cache.find(signature, kernel.targetctx):
                # As numba does after loading, so that other kernels can call this one.
                kernel.targetctx.insert_user_function(found.entry_point, found.fndesc, [found.library])
                kernel.add_overload(found)


def _compile_others(taken: str) -> Iterator[bool]:
    """If `taken` is a usual kernel, yield after compiling or loading each other one that no process has claimed."""
    usual = _usual()
    # A kernel that is compiled in the middle of another would inherit its options.
    if ConfigStack.top_or_none() is not None or taken not in dict(usual):
        return
    for name, types in usual:
        with suppress(*_OUT_OF_DATE):
            other = _kernel(name)
            if name != taken and other._cache.claim():
                try:
                    other.compile(normalize_signature(types)[0])
                finally:
                    other._cache.release()
                yield True


def _usual() -> list[list[str]]:
    return [line.split(" ", 1) for line in USUAL_KERNELS.read_text().splitlines()]


def _kernel(name: str) -> Any:
    found = pkgutil.resolve_name(name)
    return found.compiled() if hasattr(found, "compiled") else found
