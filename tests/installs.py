"""`make test-install`: a wheel, and an install from git, each build a dataset in a clean environment elsewhere.

Both are made from the last commit, and get the plain install's dependencies alone. Then the lowest releases of torch
and of Prefect are tried, which take too long to install for tests/test_floors.py.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tests.loopback  # noqa: F401
from tests.environments import ROOT, declared, discard, environment, lowest
from tests.tables import write

SPEC = """
source: {path: raw}
output: out
features:
  x: {type: number, column: x}
  c: {type: category, column: c}
"""
READ = """
import etl, importlib.util
data = etl.Dataset("out")
assert "site-packages" in etl.__file__ and not importlib.util.find_spec("pandas")
assert sorted(next(iter(data.batches(batch_size=2)))["x"]) == [-1, 1]
assert data.transform({"x": 3, "c": "b"})["c"].tolist() == [4]
for module, extra in {"etl.torch": "torch", "etl.flows.build": "prefect"}.items():
    try:
        importlib.import_module(module)
    except ImportError as error:
        assert f"shard-etl[{extra}]" in str(error)
    else:
        raise AssertionError(module)
"""
TRAIN = """
import torch
from etl.torch import Loader
loader, model = Loader("out", batch_size=1), torch.nn.Embedding(9, 1)
first = next(iter(loader))
model(first["c"]).sum().backward()
rest = Loader("out", batch_size=1)
rest.load_state_dict(loader.state_dict())
assert sorted(batch["x"].item() for batch in [first, *rest]) == [-1, 1]
"""


def run(folder, *command):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=folder, env=variables, check=True)


def write_spec(folder):
    write(folder / "raw" / "part.parquet", {"x": [1, 3], "c": ["a", "b"]})
    (folder / "spec.yaml").write_text(SPEC)


def check_floor(folder, wheel, extra, others, *commands):
    """With this extra at its floor, beside `others`, Python must run each of the commands."""
    floors = [line for line in lowest(extra) if line not in lowest()]
    python = environment(f"lowest-{extra}", [*others, *floors, str(wheel)])
    write_spec(folder)
    for command in commands:
        run(folder, python, *command)
    discard(f"lowest-{extra}")
    print(f"{', '.join(floors)} passes.")


def check(folder, requirement):
    write_spec(folder)
    run(folder, sys.executable, "-m", "venv", "venv")
    run(folder, "venv/bin/pip", "install", "--quiet", "--no-compile", requirement)
    run(folder, "venv/bin/etl", "build", "spec.yaml")
    run(folder, "venv/bin/etl", "report", "out")
    run(folder, "venv/bin/python", "-c", READ)
    print(f"{requirement} builds and reads a dataset.")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder, "git", "clone", "--quiet", ROOT, "clone")
        run(folder, sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
        check(folder / "wheel", str(wheel := next(folder.glob("*.whl"))))
        check(folder / "git", f"git+file://{folder / 'clone'}")
        os.environ["PREFECT_HOME"] = str(folder / "prefect-home")
        flow = [("-c", "import etl.flows.schedule"), ("-m", "etl.flows", "spec.yaml"), ("-m", "etl", "verify", "out")]
        check_floor(folder / "prefect", wheel, "prefect", declared(), *flow)
        # A release of torch that is so old needs a NumPy of its time.
        check_floor(folder / "torch", wheel, "torch", lowest(), ("-m", "etl", "build", "spec.yaml"), ("-c", TRAIN))


if __name__ == "__main__":
    main()
