"""Run scripts as `python SCRIPT ARGUMENTS` does, each forked from this process, so that transformers is imported once.

A line of the input is JSON: the folder, further variables, and the command. The answer is a line with the exit status.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import transformers.modeling_utils
import transformers.trainer  # noqa: F401


def run(folder, variables, command):
    os.chdir(folder)
    os.environ.update(variables)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.argv, sys.path[0] = command, str(Path(command[0]).resolve().parent)
    runpy.run_path(command[0], run_name="__main__")


for line in sys.stdin:
    child = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
    child.start()
    child.join()
    print(child.exitcode, flush=True)
