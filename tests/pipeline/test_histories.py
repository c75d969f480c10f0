"""After any history of edits and builds, a version equals a fresh build."""

import pytest

from tests.pipeline.histories import KINDS, SOURCE_STEPS, STEPS, History

OF_SOURCES = [kind for kind in KINDS if "sources" in kind]
OTHERS = [kind for kind in KINDS if kind not in OF_SOURCES]


@pytest.mark.parametrize("kind", ["id", "content", "by and stratify", "folds", "time", "folders", "retain and last"])
def test_a_short_history(tmp_path, kind):
    History(tmp_path, kind, seed=0).run(2)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(OTHERS, 1)))
def test_a_history_with_every_step(tmp_path, seed, kind):
    History(tmp_path, kind, seed).run(len(STEPS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", OF_SOURCES)
def test_a_history_of_several_sources(tmp_path, kind):
    history = History(tmp_path, kind, seed=0)
    steps = [*SOURCE_STEPS, "recut", "stream", "kill", "compact"]
    for step in history.random.sample(steps, len(steps)):
        history.step(step)
