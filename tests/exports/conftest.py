import pytest

from tests.exports import samples


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return samples.table(tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    return samples.bucketed_speech(tmp_path_factory.mktemp("speech"))
