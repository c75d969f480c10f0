import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tests.loopback  # noqa: F401
from tests.servers import Root, fresh_root, serving

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real public files that ETL_TEST_DATA names."""
    folder = os.environ.get("ETL_TEST_DATA")
    if not folder:
        pytest.skip("ETL_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def builds_in_this_process():
    """A build that is given no workers, scheduler or client starts no cluster, however large it is."""
    from etl.pipeline.cluster.executor import Executor

    for_work = Executor.for_work
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "for_work", lambda self, small: for_work(self, small=True))
        yield


@pytest.fixture(scope="session")
def client():
    """Two real Dask worker processes, shared so that each test need not start its own."""
    from etl.pipeline.cluster.executor import Executor

    with Executor(workers=2, memory="3GiB") as cluster:
        yield cluster.client


@pytest.fixture(scope="session")
def s3_endpoint():
    with serving("tests.servers", "s3") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs_endpoint():
    with serving("tests.servers", "gcs") as endpoint:
        yield endpoint


@pytest.fixture(params=["local", "s3", "gcs"])
def store_root(request, tmp_path):
    """An empty place on each kind of store: `.uri`, and the `.options` that reach it from any process."""
    if request.param == "local":
        return Root("local", str(tmp_path / "store"))
    return fresh_root(request.param, request.getfixturevalue(f"{request.param}_endpoint"))
