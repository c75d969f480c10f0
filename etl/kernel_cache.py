"""Numba's cache of compiled kernels, made to load without the compiler, and to be filled by several workers at once."""

import zlib
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature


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

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy, which takes longer than importing numba."""
        load_runtime()
        found = self._load_overload(sig, target_context)
        # Two workers that save different signatures at once may give both the same file.
        return found if found and found.signature.args == tuple(normalize_signature(sig)[0]) else None
