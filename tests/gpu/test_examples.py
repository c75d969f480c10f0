"""The trainers in docs/examples/ have the validation loss on a GPU that they have on the CPU, after a resume too."""

import os
import re
import subprocess
import sys

import pytest

from tests.environments import ROOT
from tests.reader.test_examples import CHANCE_LOSS, EXAMPLES, data, free_port  # noqa: F401

pytestmark = pytest.mark.slow
SEEDED = (
    "import runpy, sys, torch; torch.manual_seed(0); del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)


def validation_loss(script, *arguments, **variables):
    if script == "train_ddp.py":
        # A process group of one rank, with NCCL on the GPU.
        variables |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        variables |= {"MASTER_PORT": str(free_port()), "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", SEEDED, EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
    return float(re.search(r"validation loss: (?:tensor\()?([\d.]+)", done.stdout)[1])


@pytest.mark.parametrize("script", ["train_ddp.py", "train_accelerate.py", "train_lightning.py"])
def test_a_resumed_run_on_the_gpu_equals_an_unbroken_one_on_the_cpu(data, tmp_path, script):  # noqa: F811
    # One GPU, however many the machine has.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    expected = validation_loss(script, data.uri, tmp_path / "cpu", "--epochs=45", CUDA_VISIBLE_DEVICES="")
    for epochs in (40, 45):
        found = validation_loss(script, data.uri, tmp_path / "gpu", f"--epochs={epochs}", CUDA_VISIBLE_DEVICES=first)
    assert found == pytest.approx(expected, abs=2e-4)
    assert found < CHANCE_LOSS / 2
