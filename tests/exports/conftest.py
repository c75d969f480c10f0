import pytest

from tests.exports import samples


@pytest.fixture(scope="session")
def table(client, tmp_path_factory):
    return samples.table(client, tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="session")
def speech(client, tmp_path_factory):
    return samples.bucketed_speech(client, tmp_path_factory.mktemp("speech"))
