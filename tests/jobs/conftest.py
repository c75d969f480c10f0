"""The whole jobs of docs/examples run in copies of their folders, with shard-etl installed from a wheel."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.environments import ROOT
from tests.text.peers import VARIABLES, peer_python

HERE = Path(__file__).parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
ENVIRONMENT = os.environ | VARIABLES | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Job:
    """An example's folder, and the ways to run something there. Each returns what was printed."""

    folder: Path
    python: Path
    forks: subprocess.Popen | None
    environment: dict

    def run(self, *arguments, status=0):
        command = [self.python, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-6000:]
        return done.stdout

    def etl(self, *arguments):
        return self.run(self.python.with_name("etl"), *arguments)

    def beside_transformers(self, *arguments):
        variables = dict(self.environment.items() - ENVIRONMENT.items())
        print(json.dumps([str(self.folder), variables, list(map(str, arguments))]), file=self.forks.stdin, flush=True)
        assert self.forks.stdout.readline() == "0\n", (self.folder / "stderr").read_text()[-6000:]
        return (self.folder / "stdout").read_text()


def install(wheel, home, libraries):
    """An environment with the wheel, which borrows its dependencies. A .pth file among those is not followed."""
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip = [*PIP, "--python", python, "install", "--no-deps", "--no-compile", wheel]
    subprocess.run(pip, env=ENVIRONMENT, cwd=home, check=True)
    [own] = home.glob("lib/*/site-packages")
    (own / "borrowed.pth").write_text(f"{libraries}\n")
    where = [python, "-c", "import etl, etl.flows; print(etl.__path__[0]); print(etl.flows.__path__[0])"]
    found = subprocess.check_output(where, env=ENVIRONMENT, cwd=home, text=True)
    assert found.splitlines() == [str(own / "etl"), str(own / "etl" / "flows")]
    return python


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("etl", "flows"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "."], cwd=folder, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("installed"), sysconfig.get_path("purelib"))


@pytest.fixture(scope="session")
def forks(wheel, tmp_path_factory):
    [libraries] = peer_python().parent.parent.glob("lib/*/site-packages")
    command = [install(wheel, home := tmp_path_factory.mktemp("trainers"), libraries), HERE / "forked.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=home, env=ENVIRONMENT, **pipes) as process:
        yield process


@pytest.fixture(scope="session")
def example(installed, tmp_path_factory):
    def copy(name, forks=None, **variables):
        folder = shutil.copytree(ROOT / "docs" / "examples" / name, tmp_path_factory.mktemp("job") / name)
        return Job(folder, installed, forks, ENVIRONMENT | variables)

    return copy
