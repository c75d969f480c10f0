"""`axolotl train`, streaming from buckets on loopback through the s3fs and gcsfs that axolotl pins."""

import json
import shutil

import numpy as np
import pytest
from ruamel.yaml import YAML

import etl
from tests.servers import fresh_root
from tests.trainers import requirements
from tests.trainers.language import build_chats, chat_spec, logged, tiny_model, write_chats
from tests.trainers.running import EXAMPLES, two_ranks

pytestmark = pytest.mark.trainer
SPLIT = {"fractions": {"train": 0.8, "validation": 0.2}}


@pytest.fixture(scope="module")
def trainer(install_trainer):
    return install_trainer("axolotl", requirements.AXOLOTL)


@pytest.fixture(scope="module")
def model(trainer, tmp_path_factory):
    return tiny_model(trainer, tmp_path_factory.mktemp("model"))


@pytest.fixture
def upload(model, tmp_path):
    def build_into(root, **keys):
        write_chats(tmp_path, 120)
        etl.build(chat_spec(tmp_path, model, split=SPLIT, **keys))
        for path in (path for path in (tmp_path / "data").rglob("*") if path.is_file()):
            root.store.write(path.relative_to(tmp_path / "data").as_posix(), path.read_bytes())
        shutil.rmtree(tmp_path / "data")
        return etl.Dataset(root.uri, storage_options=root.options)

    return build_into


@pytest.fixture
def train(trainer, model, tmp_path, s3_endpoint, gcs_endpoint):
    """Runs the example's config with these changes."""

    def run(uri, out, launcher=None, job=None, **changes):
        config = YAML().load((EXAMPLES / "axolotl.yaml").read_text())
        for key in ("datasets", "test_datasets"):
            config[key][0]["path"] = uri
        config.update(base_model=str(model), output_dir=str(tmp_path / out), learning_rate=0.01, logging_steps=1)
        config.update(save_steps=3, save_total_limit=100, bf16=False, **changes)
        config["plugins"] += ["tests.trainers.axolotl_on_cpus.OnCpus"] if launcher or job else []
        YAML().dump(config, tmp_path / "config.yaml")
        # The command only starts this module through accelerate, which triples the time for imports.
        module = ["-m", job or "axolotl.cli.train"]
        command = [trainer.python.parent / "axolotl", "train"] if launcher is None else [*launcher, *module]
        servers = {"AWS_ENDPOINT_URL": s3_endpoint, "STORAGE_EMULATOR_HOST": gcs_endpoint}
        local = {"HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "true"}
        return trainer.attempt(*command, "config.yaml", cwd=tmp_path, **servers, **local)

    return run


def succeeded(done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]


def last_checkpoint(folder):
    return max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))


def test_the_drivers_are_the_old_ones(trainer):
    script = "import gcsfs, s3fs; print(gcsfs.__version__, s3fs.__version__)"
    assert trainer.run("-c", script).split() == ["2025.10.0", "2025.10.0"]


def test_it_learns_from_s3_and_resumes_bit_for_bit(train, upload, s3_endpoint, tmp_path):
    data = upload(fresh_root("s3", s3_endpoint))
    succeeded(train(data.uri, "whole"))
    end = last_checkpoint(tmp_path / "whole")
    losses, validation = logged(end, "loss"), logged(end, "eval_loss")
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; validation {validation}")
    assert len(losses) == 2 * -(-data.rows("train") // 4)
    assert validation[-1] < validation[0] / 2
    assert json.loads((end / "etl_loader.json").read_text())["loader"]["epoch"] == 2
    shutil.copytree(tmp_path / "whole/checkpoint-6", tmp_path / "resumed/checkpoint-6")
    succeeded(train(data.uri, "resumed"))
    assert logged(tmp_path / "resumed" / end.name, "loss") == losses
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_two_ranks_learn_from_packs_in_gcs(train, upload, gcs_endpoint, tmp_path):
    data = upload(fresh_root("gcs", gcs_endpoint), pack={"feature": "input_ids", "length": 192})
    succeeded(train(data.uri, "run", two_ranks(), num_epochs=4, micro_batch_size=1, ddp_backend="gloo"))
    end = last_checkpoint(tmp_path / "run")
    losses, validation = logged(end, "loss"), logged(end, "eval_loss")
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; validation {validation}")
    assert len(losses) == 4 * -(-data.rows("train") // 4)
    assert validation[-1] < validation[0] / 2
    assert json.loads((end / "etl_loader.json").read_text())["loader"]["lanes"] == 2


def test_the_evaluation_loss_is_the_same_on_1_3_and_8_ranks(train, model, tmp_path):
    data = build_chats(tmp_path, model, 50)
    assert data.rows("validation") % 8, "eight ranks would need no stand-in"
    brief = {"max_steps": 3, "eval_on_start": True, "micro_batch_size": 1, "ddp_backend": "gloo"}
    succeeded(done := train(data.uri, "unused", [], "tests.trainers.axolotl_job", **brief))
    losses, tokens = np.transpose(json.loads(done.stdout.splitlines()[-1]))
    found = [logged(tmp_path / f"{count}/checkpoint-3", "eval_loss")[0] for count in (1, 3, 8)]
    print(found, np.average(losses, weights=tokens))
    assert found == pytest.approx([np.average(losses, weights=tokens)] * 3, rel=1e-5)


def test_it_follows_a_streamed_build_for_max_steps(train, model, tmp_path):
    write_chats(tmp_path, 20)
    spec = chat_spec(tmp_path, model)
    etl.build(spec, stream=True)
    off = {"test_datasets": None, "eval_strategy": None}
    succeeded(train(spec["output"], "run", [], shard_etl={"follow": True}, max_steps=12, **off))
    state = json.loads((tmp_path / "run/checkpoint-12/etl_loader.json").read_text())["loader"]
    assert (state["epoch"], state["consumed"]) == (2, [8])
    assert json.loads((tmp_path / "run/checkpoint-3/etl_loader.json").read_text())["loader"]["segment"] == 0


def test_a_key_that_would_be_ignored_stops_it(train):
    done = train("unread", "run", [], sample_packing=True)
    assert done.returncode
    assert "`sample_packing`: The build does that" in done.stdout + done.stderr
