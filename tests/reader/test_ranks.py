"""Finding the rank, and real process groups."""

import json
import signal
import subprocess
import sys

import pytest

from etl.errors import InputError
from etl.reader.batches import Batches
from tests.environments import ROOT
from tests.reader.datasets import make, numbered, sequences

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = SBATCH | {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("environment", "given", "expected"),
    [
        ({}, {}, (0, 1)),
        ({"RANK": "3", "WORLD_SIZE": "4"}, {}, (3, 4)),
        ({"RANK": "3", "WORLD_SIZE": "4"}, {"rank": 1, "world_size": 2}, (1, 2)),
        (SRUN, {}, (2, 4)),
        (SBATCH, {}, (0, 1)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, {}, (1, 2)),
        (SRUN | {"RANK": "17", "WORLD_SIZE": "32"}, {}, (17, 32)),
    ],
)
def test_the_rank_comes_from_the_launcher(tmp_path, monkeypatch, environment, given, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    batches = Batches(make(tmp_path, numbered(4)), batch_size=1, **given)
    assert (batches.rank, batches.world_size) == expected


def test_an_impossible_rank_in_the_environment_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "4")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="RANK=4 and WORLD_SIZE=4"):
        Batches(make(tmp_path, numbered(4)), batch_size=1)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The folder in which gloo_job.py has run, and its ranks' exit codes."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("jobs")
    make(folder / "data", sequences([1, 3, 8, 20, 5, 2, 13] * 43), edges=[3, 8], block_rows=8)
    for view in ("view0", "view1", "unlaunched", "given", "torchrun"):
        make(folder / view, numbered(8))
    make(folder / "view1", numbered(12), version=2)
    command = [sys.executable, "-m", "tests.reader.gloo_job", folder]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=240)
    return folder, json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_a_job_killed_on_two_processes_finishes_on_three_with_every_row_once(jobs):
    folder, codes = jobs
    assert (codes["killed"][1], codes["resumed"]) == (-signal.SIGKILL, [0, 0, 0])
    checkpoint, result = (json.loads((folder / f"{name}.json").read_text()) for name in ("checkpoint", "result"))
    assert checkpoint["loader"]["step"] == 10
    assert 0 < sum(checkpoint["seen"]) < 301
    assert result["seen"] == [1] * 301


@pytest.mark.slow
def test_ranks_of_a_process_group_open_one_version_or_all_fail(jobs):
    folder, codes = jobs
    assert codes["opened"] == [0, 0]
    outcomes = [json.loads((folder / f"outcomes{rank}.json").read_text()) for rank in range(2)]
    for outcome in outcomes:
        assert outcome["unpinned"] == 1
        assert "different versions, [1, 2]" in outcome["pinned apart"]
        assert "absent: no dataset here" in outcome["one fails"]
        assert "made as rank 0 of 1" in outcome["made early"]
    assert outcomes[0]["by hand"] == 2


@pytest.mark.slow
def test_ranks_that_make_no_collective_call_read_one_version_or_stop(jobs):
    folder, codes = jobs
    # Each rank's second loader is made after the build, and moves on to its version.
    assert codes["torchrun"] == {"0": [1, 2], "1": [1, 2]}
    first, second = (json.loads((folder / f"unlaunched{rank}.json").read_text()) for rank in range(2))
    assert (codes["unlaunched"], first, second[1]) == ([0, 0], [1, [1, 2]], [1, 2])
    assert "rank 1 has version 2, and another rank has 1" in second[0]
