import os
import subprocess
import sys

SCRIPT = """
import gc, weakref
import numpy as np
from etl.shuffle.kernels import restore
from etl.shuffle.kernels import squeeze

def task():
    rows, stretches = np.arange(32, dtype=np.uint8), np.array([[0, 8]])
    assert (restore(squeeze(rows, 8, stretches), 4, rows[:8], stretches) == rows).all()
    return weakref.ref(rows)

gc.disable()
print(task()() is None, sum(squeeze.stats.cache_misses.values()))
"""


def test_a_first_run_keeps_no_rows_of_the_task_that_compiled(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "1"]
