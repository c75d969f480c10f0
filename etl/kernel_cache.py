"""Numba's cache of compiled kernels, made to load without the compiler."""

from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys


def load_runtime() -> None:
    """All that a cached kernel needs of numba: a JIT engine, and the functions that allocate arrays."""
    rtsys.initialize(cpu_target.target_context)


class _Entries(CompileResultCacheImpl):
    def reduce(self, cres: Any) -> Any:
        """Leave out the empty environments of numba's own helpers. Unpickling one would import its module."""
        *kernel, environments = super().reduce(cres)
        return *kernel, tuple(own for own in environments if own.consts)


class KernelCache(FunctionCache):
    _impl_class = _Entries

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy, which takes longer than the rest of it."""
        load_runtime()
        return self._load_overload(sig, target_context)
