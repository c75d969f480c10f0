"""A few of the soak's trials: each fault once, each in another stage. `python -m tests.soak` runs 300."""

import pytest

from tests.soak.trials import Trial, soaking

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with soaking(tmp_path_factory.mktemp("soak")) as run:
        yield run


@pytest.mark.parametrize(
    "trial", [Trial.of(n) for n in (0, 2, 6, 8, 11, 12, 24)], ids=lambda own: f"{own.workload}: {own.fault}"
)
def test_a_broken_build_tears_no_version_and_its_rerun_gives_the_same_bytes(run, trial):
    run(trial)
