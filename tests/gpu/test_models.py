"""A packed language model has the losses on a GPU that it has on the CPU. Its ids are stored as uint16."""

import json
from functools import cache

import numpy as np
import pytest

from tests.inline import build_inline
from tests.tables import spec_for, write
from tests.text.peers import run_there

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    # A few ids, so that there is something to learn, of which some are beyond int16.
    documents = [(rng.integers(1, 50, length) * 1_000).tolist() for length in rng.integers(2, 90, 60)]
    write(folder / "raw" / "rows.parquet", {"ids": documents})
    (folder / "documents.json").write_text(json.dumps(documents))
    features = {"input_ids": {"type": "text", "column": "ids", "vocabulary_size": 50_000}}
    build_inline(spec_for(folder, features, output="packed", pack={"feature": "input_ids", "length": 128}))
    return cache(lambda name: json.loads(run_there("-m", "tests.gpu.model_job", folder, name).splitlines()[-1]))


@pytest.mark.parametrize("kind", ["default", "fixed"])
@pytest.mark.parametrize(
    ("attention", "dtype"),
    [(attention, dtype) for attention in ("eager", "sdpa", "flex_attention") for dtype in ("float32", "bfloat16")]
    + [("flash_attention_2", "bfloat16")],
)
def test_packs_give_the_loss_and_gradient_of_their_documents(job, attention, dtype, kind):
    gaps, limit = job("packed")[f"{attention} {dtype} {kind}"], {"float32": 1e-4, "bfloat16": 3e-2}[dtype]
    assert gaps["loss"] < limit / 10
    assert gaps["gradient"] < limit


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_documents_that_see_each_other_would_be_noticed(job, attention):
    assert job("packed")[f"{attention} bfloat16 bare"]["gradient"] > 0.2


@pytest.mark.parametrize("run", ["plain", "resumed", "copied ahead"])
def test_trainer_has_the_losses_of_the_cpu(job, run):
    assert job("float32")[run] == pytest.approx(job("on_cpu"), rel=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "flash"])
def test_trainer_comes_close_in_bfloat16(job, attention):
    assert job("bfloat16")[attention] == pytest.approx(job("on_cpu"), rel=2e-3)
