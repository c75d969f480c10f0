"""Numba's cache of compiled kernels, made to load without the compiler."""

from typing import Any

from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys


def load_runtime() -> None:
    """All that a cached kernel needs of numba: a JIT engine, and the functions that allocate arrays."""
    rtsys.initialize(cpu_target.target_context)


class KernelCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy, which takes longer than the rest of it."""
        load_runtime()
        return self._load_overload(sig, target_context)
