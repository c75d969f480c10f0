import os
import subprocess
import sys

import pytest

from etl.kernel_cache import USUAL_KERNELS

SCRIPT = """
import gc, weakref
import numpy as np
from etl.shuffle.kernels import gather

def task():
    rows, copy = np.arange(32, dtype=np.uint8), np.empty(32, np.uint8)
    gather(np.array([rows.ctypes.data]), np.zeros(4, np.uint32), np.arange(4), 8, copy)
    assert (copy == rows).all()
    return weakref.ref(rows)

gc.disable()
print(task()() is None, sum(gather.stats.cache_misses.values()))
"""


def test_a_first_run_keeps_no_rows_of_the_task_that_compiled(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "1"]


LOADING = """
import sys
import numpy as np
from etl.compiled import compile_now

@compile_now
def doubled(values):
    result = np.empty(len(values), values.dtype)
    for at, value in enumerate(values):
        result[at] = 2 * value
    return result

print([doubled(np.arange(2, dtype=kind)).tolist() for kind in ("int64", "float64")], len(doubled.stats.cache_hits))
print("numba.np.arrayobj" in sys.modules)
"""


@pytest.mark.slow
def test_a_cached_kernel_loads_without_the_compiler_and_only_for_its_own_signature(tmp_path):
    (tmp_path / "script.py").write_text(LOADING)

    def run():
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, tmp_path / "script.py"], env=env, text=True).splitlines()

    assert run() == ["[[0, 2], [0.0, 2.0]] 0", "True"]
    assert run() == ["[[0, 2], [0.0, 2.0]] 2", "False"]
    # What two workers leave if they save the two signatures at once.
    for_ints, for_floats = sorted(tmp_path.glob("cache/*/*.nbc"))
    for_floats.write_bytes(for_ints.read_bytes())
    assert run()[0] == "[[0, 2], [0.0, 2.0]] 1"


SHARING = """
import sys
from pathlib import Path
from etl import kernel_cache
from etl.compiled import compile_now, kernel

@compile_now
def first(x):
    return x + 1

@kernel
def second(x):
    return x + 2

@compile_now
def third(x):
    return x + 3

kernel_cache.USUAL_KERNELS = Path(__file__).with_name("usual.txt")
if sys.argv[1:]:
    print(first._cache.claim(), third._cache.claim(), flush=True)
    input()
print(first(1), *(len(own.signatures) for own in (second.compiled(), third)))
"""


@pytest.mark.slow
def test_a_process_compiles_other_kernels_while_one_is_claimed_and_never_waits_for_it(tmp_path):
    (tmp_path / "script.py").write_text(SHARING)
    lines = ["first (int64,)", "gone (int64,)", "second (int64, int64)", "second (int64,)", "third (int64,)"]
    (tmp_path / "usual.txt").write_text("".join(f"__main__:{line}\n" for line in lines))
    command = [sys.executable, tmp_path / "script.py"]
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}, "text": True}
    with subprocess.Popen([*command, "hang"], stdin=-1, stdout=-1, **options) as hanging:
        assert hanging.stdout.readline() == "True True\n"
        assert subprocess.check_output(command, timeout=60, **options) == "2 1 0\n"
        hanging.kill()
    for entry in tmp_path.glob("cache/*/*.nb?"):
        entry.unlink()
    # The claims have ended with their process.
    assert subprocess.check_output(command, **options) == "2 0 0\n"


@pytest.mark.slow
def test_the_usual_kernels_are_those_that_a_build_calls(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.usual_kernels", tmp_path / "found"], check=True)
    found, listed = (sorted(path.read_text().splitlines()) for path in (tmp_path / "found", USUAL_KERNELS))
    assert found == listed, "run `python -m tests.usual_kernels`"


PRELOADED = """
import numpy as np
from etl.kernel_cache import load_usual_kernels
from etl.compiled import compile_now
from etl.sources.parquet.value_kernels import find_values

list(load_usual_kernels())
loaded = len(find_values.signatures)

@compile_now
def fits(pages, count, spans):
    return find_values(pages, np.int64(0), len(pages), np.int64(4), count, spans)

pages, spans = np.zeros(8, np.uint8), np.empty((3, 2), np.int32)
print(loaded, find_values(pages, 0, 8, 4, 2, spans), fits(pages, 3, spans) if loaded else None)
"""


@pytest.mark.slow
def test_usual_kernels_are_loaded_only_if_cached_and_a_new_kernel_can_call_them(tmp_path):
    (tmp_path / "script.py").write_text(PRELOADED)
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    found = [subprocess.check_output([sys.executable, tmp_path / "script.py"], env=env, text=True) for _ in range(2)]
    assert found == ["0 True None\n", "1 True False\n"]
