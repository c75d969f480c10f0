"""The trainers in docs/examples/ run as written, learn, and resume."""

import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.reader.batches import Batches
from tests.environments import ROOT
from tests.reader.datasets import ids, make, numbered

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "docs" / "examples"
# Of a model that has learnt nothing.
CHANCE_LOSS = 0.69


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    a, b = np.random.default_rng(0).normal(size=(2, 1500))
    pq.write_table(pa.table({"id": range(1500), "a": a, "b": b, "above": a > b}), folder / "raw.parquet")
    features = {
        "id": {"type": "copy", "column": "id"},
        "dense": {"type": "number", "columns": ["a", "b"]},
        "label": {"type": "label", "column": "above"},
    }
    spec = {"source": {"path": str(folder / "raw.parquet")}, "output": str(folder / "data"), "features": features}
    etl.build(spec | {"split": {"fractions": {"train": 0.8, "validation": 0.2}}})
    return etl.Dataset(folder / "data")


def epochs_of(output):
    """(epoch, loss, rows that rank 0 has read) for each line that a trainer printed."""
    lines = re.findall(r"epoch (\d+): loss ([\d.]+); [\d,]+ batches, ([\d,]+) rows", output)
    return [(int(epoch), float(loss), int(rows.replace(",", ""))) for epoch, loss, rows in lines]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def on_two_processes(script, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    return epochs_of(done.stdout)


def on_this_process(monkeypatch, capsys, script, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(("script", "library"), [("train_ddp.py", "torch"), ("train_accelerate.py", "accelerate")])
def test_two_processes_train_and_one_goes_on(data, tmp_path, monkeypatch, capsys, script, library):
    pytest.importorskip(library)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    arguments = [data.uri, tmp_path / "checkpoint", "--batch-size=16"]
    half = -(-data.rows("train") // 2)
    assert [(epoch, rows) for epoch, _, rows in on_two_processes(script, *arguments)] == [(0, half), (1, 2 * half)]
    if library == "torch":
        alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        for name, value in alone.items():
            monkeypatch.setenv(name, str(value))
    ((epoch, loss, rows),) = epochs_of(on_this_process(monkeypatch, capsys, script, *arguments, "--epochs=3"))
    assert (epoch, rows) == (2, data.rows("train"))
    assert loss < CHANCE_LOSS / 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saved_at", ["mid-epoch", "the last step", "the second epoch"])
def test_lightning_resumes_with_the_very_next_batch(data, tmp_path, saved_at):
    lightning = pytest.importorskip("lightning")
    pytest.importorskip("torch").manual_seed(0)
    fit = runpy.run_path(str(EXAMPLES / "train_lightning.py"))["fit"]
    reference = Batches(data.uri, batch_size=64)
    expected = [ids([batch]) for _ in range(3) for batch in reference]
    saved = {"mid-epoch": 7, "the last step": len(reference), "the second epoch": len(reference) + 4}[saved_at]

    class Watch(lightning.Callback):
        def __init__(self, crash_at=None):
            self.seen, self.crash_at = [], crash_at

        def on_train_batch_start(self, trainer, module, batch, index):
            if len(self.seen) == self.crash_at:
                raise MemoryError
            self.seen.append(ids([batch]))

    first, second = Watch(crash_at=saved + 2), Watch()
    with pytest.raises(MemoryError):
        fit(data.uri, tmp_path, epochs=3, global_batch=64, save_every=saved, callbacks=[first])
    loss = fit(data.uri, tmp_path, epochs=3, global_batch=64, save_every=saved, callbacks=[second])
    assert first.seen[:saved] + second.seen == expected
    assert loss < CHANCE_LOSS / 2


def test_pyarrow_and_json_are_enough(data, tmp_path, monkeypatch, capsys):
    script = EXAMPLES / "read_with_pyarrow.py"
    assert set(re.findall(r"^(?:import|from) (\w+)", script.read_text(), re.M)) == {"json", "sys", "pathlib", "pyarrow"}
    assert on_this_process(monkeypatch, capsys, script.name, data.uri, "train") == f"{data.rows('train')} rows\n"
    # The newest version has so many shards that their list is a file of its own.
    make(tmp_path, numbered(5, 1000))
    make(tmp_path, numbered(300), version=2, block_rows=1, shard_blocks=1)
    blocks = runpy.run_path(str(script))["blocks"](Path(tmp_path), "train")
    assert pa.Table.from_batches(blocks)["id"].to_pylist() == [*range(300)]
