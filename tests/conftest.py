import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tests.loopback  # noqa: F401
from etl.imports import COLLECT_AFTER
from tests.postgres import fresh_database, postgres_server, programs
from tests.servers import Root, fresh_root, serving

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(COLLECT_AFTER)

# These take longest. They start first, in this order, so that none runs alone at the end.
LONGEST = ["flows/test_recovery", "docs/test_manual", "hosts/test_cluster", "flows/test_deployment", "jobs/", "hosts/"]
LONGEST += ["trainers/", "clusters/", "pairs/", "pipeline/", "text/", "soak/", "test_floors", "curation/", "sources/"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs Dask's processes or an object store is a slow test."""
    items.sort(key=lambda item: [item.nodeid.startswith(f"tests/{own}") for own in LONGEST], reverse=True)
    for item in items:
        store = item.callspec.params.get("store_root") if hasattr(item, "callspec") else None
        servers = store in ("s3", "gcs") or {"client", "s3_endpoint", "gcs_endpoint", "remote", "postgres"} & set(
            item.fixturenames
        )
        if servers and not item.get_closest_marker("trainer"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """The collector need not look through the imported libraries again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """No test cuts the power."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "fdatasync"):
            patch.setattr(os, name, lambda _: None, raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real public files that ETL_TEST_DATA names."""
    folder = os.environ.get("ETL_TEST_DATA")
    if not folder:
        pytest.skip("ETL_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def builds_in_this_process():
    """A build or export that is given no workers, scheduler or client starts no cluster, however large it is."""
    from etl.pipeline.cluster import dask_executor
    from etl.pipeline.cluster.executor import RETRIES
    from tests.inline import PicklingExecutor

    open_executor = dask_executor.open_executor

    def open_in_process(options, client=None, named=None):
        executor = open_executor(options, client, named)
        if executor.is_local and options.workers is None:
            return PicklingExecutor(executor.budget.workers, executor.budget.task_bytes, RETRIES)
        return executor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dask_executor, "open_executor", open_in_process)
        yield


@pytest.fixture(scope="session")
def client():
    """Two real Dask worker processes, shared so that each test need not start its own."""
    from etl.pipeline.cluster.dask_executor import DaskExecutor

    with DaskExecutor(workers=2, memory="3GiB") as executor:
        yield executor.client


@pytest.fixture(scope="session")
def s3_endpoint():
    with serving("tests.servers", "s3") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs_endpoint():
    with serving("tests.servers", "gcs") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def postgres_port():
    if programs() is None:
        pytest.skip("PostgreSQL is not installed")
    with postgres_server() as port:
        yield port


@pytest.fixture
def postgres(postgres_port):
    """The address of an empty PostgreSQL database, with its password."""
    return fresh_database(postgres_port)


@pytest.fixture(params=["local", "s3", "gcs"])
def store_root(request, tmp_path):
    """An empty place on each kind of store: `.uri`, and the `.options` that reach it from any process."""
    if request.param == "local":
        return Root("local", str(tmp_path / "store"))
    return fresh_root(request.param, request.getfixturevalue(f"{request.param}_endpoint"))
