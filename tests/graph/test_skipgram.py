"""Skip-gram batches against plain loops and their stated distributions."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from etl.errors import InputError
from etl.graph.skipgram import SkipGram, _alias_table
from etl.reader.batch import Batch


def pairs_of(batch):
    return list(zip(batch["center"].tolist(), batch["context"].tolist(), strict=True))


@given(st.lists(st.lists(st.integers(0, 9), max_size=6), max_size=5), st.integers(1, 7))
def test_pairs_are_those_within_the_window(walks, window):
    padded = np.array([walk + [-1] * (6 - len(walk)) for walk in walks], np.int64).reshape(-1, 6)
    batch = SkipGram(np.ones(10), window=window, negatives=3, shrink=False)({"walk": padded})
    wanted = [(a, b) for own in walks for i, a in enumerate(own) for j, b in enumerate(own) if 0 < abs(i - j) <= window]
    assert pairs_of(batch) == wanted
    assert batch["negatives"].shape == (len(wanted), 3)
    assert {values.dtype for values in batch.values()} == {np.dtype(np.int64)}


def test_a_shrinking_window_favours_near_nodes():
    pairs = Counter(pairs_of(SkipGram(np.ones(6), window=4, negatives=0)({"walk": np.tile(np.arange(6), (20_000, 1))})))
    assert [pairs[0, other] / 20_000 for other in range(6)] == pytest.approx([0, 1, 0.75, 0.5, 0.25, 0], abs=0.015)


@given(st.lists(st.sampled_from([0, 0.1, 1, 1, 2, 3, 1e6]), min_size=1, max_size=40).filter(any))
def test_the_alias_table_holds_each_weight(weights):
    thresholds, aliases = _alias_table(np.array(weights, np.float64))
    kept = np.clip(thresholds, 0, 1)
    held = (kept + np.bincount(aliases, 1 - kept, len(kept))) / len(kept)
    assert held == pytest.approx(np.divide(weights, sum(weights)), abs=1e-12)
    assert not held[np.equal(weights, 0)].any()


@pytest.mark.parametrize("power", [0.75, 0, -0.5])
def test_negatives_follow_the_frequencies(power):
    counts = np.array([0, 1, 5, 5, 80, 3000, 12])
    negatives = SkipGram(counts, window=1, negatives=50, power=power)({"walk": np.ones((1000, 3), int)})["negatives"]
    seen, wanted = np.bincount(negatives.ravel()), counts[1:] ** float(power)
    assert seen[0] == 0
    assert stats.chisquare(seen[1:], wanted / wanted.sum() * negatives.size).pvalue > 1e-3


def test_subsampling_thins_a_hub_and_closes_the_gap():
    transform = SkipGram([1, 9998, 1], window=1, subsample=0.01)
    pairs = Counter(pairs_of(transform({"walk": np.tile([0, 1, 2, -1], (20_000, 1))})))
    assert pairs[0, 1] / 20_000 == pytest.approx(0.1 + 0.01, abs=0.01)
    assert pairs[0, 1] + pairs[0, 2] == 20_000


def test_draws_repeat_for_a_step_and_differ_between_steps():
    def negatives(seed=0, node=0, **place):
        batch = Batch(walk=np.full((4, 5), node))
        vars(batch).update(place)
        result = SkipGram(np.ones(1000), shrink=False, seed=seed)(batch)
        assert vars(result) == place
        return result["negatives"].tobytes()

    assert negatives(step=3) == negatives(step=3)
    assert len({negatives(), negatives(step=3), negatives(epoch=3), negatives(seed=3), negatives(node=3)}) == 5
    assert negatives(filler=True) == b""


@pytest.mark.parametrize(
    "options",
    [{"window": 0}, {"negatives": 1.5}, {"subsample": 2}, {"power": np.nan}, {"frequencies": [0]}, {"feature": "wlak"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}`"):
        SkipGram(**{"frequencies": [1, 1], **options})({"walk": [[0, 1]]})


def test_walks_of_another_graph_are_refused():
    with pytest.raises(InputError, match="over 2 nodes"):
        SkipGram([1, 1])({"walk": [[0, 2]]})


def test_a_trainer_loads_no_dask_compiler_or_torch():
    code = (
        "import sys; from etl.graph.skipgram import SkipGram; SkipGram([1, 1])({'walk': [[0, 1]]});"
        "print({'dask', 'distributed', 'numba', 'torch'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
