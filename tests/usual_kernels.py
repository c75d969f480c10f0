"""`python -m tests.usual_kernels [PATH]` lists the kernels that a build of clicks calls, in the order of first use."""

import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from numba.core.registry import CPUDispatcher

from etl.kernel_cache import USUAL_KERNELS
from tests.benchmarks.clicks_data import clicks_table, spec_of
from tests.inline import build_inline

ROWS = 250_000


def main(path=USUAL_KERNELS):
    lines, compile_for = [], CPUDispatcher._compile_for_args

    def noted(kernel, *arguments):
        types = tuple(map(kernel.typeof_pyval, arguments))
        lines.append(f"{kernel.py_func.__module__}:{kernel.py_func.__name__} {types}\n")
        return compile_for(kernel, *arguments)

    CPUDispatcher._compile_for_args = noted
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(clicks_table(0, ROWS), source := Path(folder, "clicks.parquet"))
        build_inline(spec_of(source, Path(folder, "output")))
    Path(path).write_text("".join(dict.fromkeys(lines)))


if __name__ == "__main__":
    main(*sys.argv[1:])
