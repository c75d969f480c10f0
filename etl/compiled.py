"""Compiling a loop with numba, which is imported only when the loop first runs. A build's driver runs none."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compile_now(function: Callable[..., Any]) -> Any:
    """Cached on disk, and run without the interpreter lock, so that a busy worker still answers its scheduler.

    A kernel must not assign an array to a slice. That takes seconds to compile, and leaves cycles of exceptions which
    hold the callers' frames, and so a whole task's rows.
    """
    import numba

    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # no folder can hold the cache
        return numba.njit(nogil=True, error_model="numpy")(function)


def read_only(array: np.ndarray) -> np.ndarray:
    """A view for a kernel that gets arrays of both kinds, and would otherwise be compiled for each mixture."""
    view = array.view()
    view.setflags(write=False)
    return view


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a loop that calls no other kernel. Its plain Python form stays at hand as `__wrapped__`."""
    compiled = cache(lambda: compile_now(function))

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return compiled()(*arguments, **keywords)

    return call
