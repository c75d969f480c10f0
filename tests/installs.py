"""`make test-install`: a wheel, and an install from git, each build a dataset in a clean environment elsewhere.

Both are made from the last commit, and get the plain install's dependencies alone.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tests.loopback  # noqa: F401
from tests.environments import ROOT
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


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=folder, env=environment, check=True)


def check(folder, requirement):
    write(folder / "raw" / "part.parquet", {"x": [1, 3], "c": ["a", "b"]})
    (folder / "spec.yaml").write_text(SPEC)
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
        check(folder / "wheel", str(next(folder.glob("*.whl"))))
        check(folder / "git", f"git+file://{folder / 'clone'}")


if __name__ == "__main__":
    main()
