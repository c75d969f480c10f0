"""Virtual environments for peers and oracles whose dependencies would clash with ours. They are kept under out/."""

import fcntl
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# As in infra/constraints.txt: where a CPU build of this release is on offer, pip then needs no CUDA libraries.
TORCH = "torch==2.13.0"


def environment(name, requirements):
    """The Python of an environment with these requirements, which is made on first use."""
    home = ROOT / "out" / "environments" / name
    python, stamp = home / "bin" / "python", home / "installed.txt"
    wanted = "\n".join(requirements)
    home.parent.mkdir(parents=True, exist_ok=True)
    with (home.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == wanted):
            shutil.rmtree(home, ignore_errors=True)
            _run([sys.executable, "-m", "venv", home])
            _run([python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements])
            stamp.write_text(wanted)
    return python


def discard(name):
    """Delete an environment, unless ETL_KEEP_ENVIRONMENTS=1."""
    if os.environ.get("ETL_KEEP_ENVIRONMENTS") != "1":
        shutil.rmtree(ROOT / "out" / "environments" / name, ignore_errors=True)


def declared(*extras):
    """What pyproject.toml requires, with these extras. Installed beside a trainer, it shows that the two agree."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *(line for extra in extras for line in project["optional-dependencies"][extra])]


def lowest(*extras):
    """The same, each pinned to its floor."""
    return list(dict.fromkeys(line.partition(",")[0].replace(">=", "==") for line in declared(*extras)))


def all_extras():
    return set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]) - {
        "all",
        "dev",
    }


def entry_points(folder):
    """Make `folder` one that, on Python's path, gives this tree the entry points that installing it would."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := folder / "shard_etl-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shard-etl\nVersion: 0\n")
    lines = [f"[{group}]\n{name} = {value}\n" for group, points in groups.items() for name, value in points.items()]
    (info / "entry_points.txt").write_text("".join(lines))
    return folder


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
