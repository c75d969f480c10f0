import json
import os
import pickle
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pytest

from etl.pipeline.plan import sampler
from tests.environments import environment
from tests.hub import serving_hub
from tests.images.pictures import put
from tests.pairs.records import HELD_OUT, PART_ROWS, QUESTION, SECOND, clip, picture
from tests.text.talks import write_tokenizer
from tests.web import serving_files


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The tokenizer, the benchmark, and each record's clip and picture."""
    folder = tmp_path_factory.mktemp("pairs")
    write_tokenizer(folder / "tokenizer")
    put(folder / "quiz.jsonl", json.dumps({"question": QUESTION}))
    for n in (*range(4 * PART_ROWS), *(first + more for first in (SECOND, HELD_OUT) for more in range(PART_ROWS))):
        put(folder / f"{n}.wav", clip(n))
        put(folder / f"{n}.png", picture(n))
    return folder


@pytest.fixture(autouse=True)
def short_streams(monkeypatch):
    """So few records then take two commits."""
    monkeypatch.setattr(sampler, "_FEWEST_RECORDS", 24)
    monkeypatch.setattr(sampler, "_UNITS_A_SEGMENT", 2)
    monkeypatch.setattr(sampler, "_FIRST_SEGMENT_UNITS", 0)
    monkeypatch.setattr(sampler, "_FIRST_FITTED_SEGMENT_UNITS", 0)


@pytest.fixture
def web():
    with serving_files() as server:
        server.abilities = ("ranges", "etag")
        yield server


@pytest.fixture
def hub():
    with serving_hub() as server:
        yield server


@pytest.fixture(scope="session")
def readers():
    """Calls a function of readers_job.py. Only the packages are installed, and they run beside this torch."""
    packages = {"megatron": ["megatron-core==0.16.1"], "tars": ["webdataset==1.0.2", "braceexpand"]}
    homes = [environment(name, ["--no-deps", *own]).parent.parent for name, own in packages.items()]
    path = os.pathsep.join(str(next(home.glob("lib/*/site-packages"))) for home in homes)
    command = [sys.executable, Path(__file__).with_name("readers_job.py")]
    with Popen(command, stdin=PIPE, stdout=PIPE, env=os.environ | {"PYTHONPATH": path}) as job:

        def read(name, path):
            pickle.dump((name, path), job.stdin)
            job.stdin.flush()
            return pickle.load(job.stdout)

        yield read
