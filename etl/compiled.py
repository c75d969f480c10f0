"""Compile loops with numba, which is imported only when a loop first runs. A build's driver runs none."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compile_now(function: Callable[..., Any], **options: Any) -> Any:
    """Make a kernel that is cached on disk and releases the GIL, so that a busy worker still answers its scheduler.

    A kernel must not assign an array to a slice. That takes seconds to compile, and leaves cycles of exceptions which
    hold the callers' frames, and so a whole task's rows.
    """
    import numba

    from etl.kernel_cache import KernelCache

    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no folder can hold the cache
        compiled._cache = KernelCache(function)
    return compiled


def compile_borrowing(function: Callable[..., Any]) -> Any:
    """As `compile_now`, for a kernel that makes and returns no array. It counts no references, so calls are cheap."""
    return compile_now(function, _nrt=False)


def compile_inline(function: Callable[..., Any]) -> Any:
    """As `compile_borrowing`, for a small kernel that others call for each value, where a call would cost the most."""
    return compile_now(function, _nrt=False, forceinline=True)


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba would compile a kernel again for each mix of writable and read-only arguments."""
    view = array.view()
    view.setflags(write=False)
    return view


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile `function` at its first call. It may call no other kernel. `__wrapped__` is the plain Python version."""
    compiled = cache(lambda: compile_now(function))

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return compiled()(*arguments, **keywords)

    call.compiled = compiled  # type: ignore[attr-defined]
    return call
