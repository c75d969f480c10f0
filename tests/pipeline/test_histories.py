"""After any history of edits and builds, a version equals a fresh build."""

import pytest

from tests.pipeline.histories import KINDS, History


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_history(tmp_path, kind):
    History(tmp_path, kind, seed=0).run(2)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS, 1)))
def test_a_history_with_every_step(tmp_path, seed, kind):
    history = History(tmp_path, kind, seed)
    history.run(len(history.steps))
