import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.environments import ROOT, discard, entry_points, environment

# Beside those of tests/loopback.py: the trainers' own telemetry and experiment trackers, and any GPU.
QUIET = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Trainer:
    """A trainer's environment. `etl` is imported there from this tree."""

    python: Path
    modules: str = str(ROOT)

    def variables(self, **more):
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return os.environ | QUIET | {"PATH": path, "PYTHONPATH": self.modules} | more

    def attempt(self, *arguments, cwd=ROOT, **variables):
        """Run its Python with these arguments, and return the finished process."""
        command = [self.python, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=self.variables(**variables))

    def run(self, *arguments, cwd=ROOT, **variables):
        """The same, for a run that must succeed. Returns what it printed."""
        done = self.attempt(*arguments, cwd=cwd, **variables)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return done.stdout


@pytest.fixture(scope="module")
def install_trainer(tmp_path_factory):
    """`install_trainer(name, requirements)` gives a `Trainer`, whose environment is deleted after the module."""
    names, site = [], entry_points(tmp_path_factory.mktemp("site"))

    def install(name, requirements):
        names.append(name)
        return Trainer(environment(name, requirements), f"{site}{os.pathsep}{ROOT}")

    yield install
    for name in names:
        discard(name)
