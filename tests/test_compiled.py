import os
import subprocess
import sys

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
