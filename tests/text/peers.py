"""The environment of transformers and TRL. They pin tokenizers 0.2x, so our own code runs there too, from this tree."""

import os
import subprocess

from tests.environments import ROOT
from tests.oracles import python_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIABLES = {"PYTHONPATH": str(ROOT), "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def peer_python():
    return python_of("transformers")


def trl_templates():
    return next(peer_python().parent.parent.glob("lib/*/site-packages/trl/chat_templates"))


def run_there(*arguments):
    command = [peer_python(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | VARIABLES)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
