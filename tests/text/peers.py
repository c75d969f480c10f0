"""The environment of transformers and TRL. They pin tokenizers 0.2x, so our own code runs there too, from this tree."""

import os
import subprocess

from tests.environments import ROOT, TORCH, declared, environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_THEIRS = ["transformers==5.27.1", "trl==1.20.0", "datasets==5.2.0", "tokenizers==0.23.3"]
VARIABLES = {"PYTHONPATH": str(ROOT), "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def peer_python():
    return environment("transformers", [TORCH, *_THEIRS, *dict.fromkeys(declared("text", "audio", "image"))])


def trl_templates():
    return next(peer_python().parent.parent.glob("lib/*/site-packages/trl/chat_templates"))


def run_there(*arguments):
    command = [peer_python(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | VARIABLES)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
