"""One Prefect server for all the tests here."""

import os
from contextlib import ExitStack

import pytest

from tests.flows.services import PYTHON, Api, eventually, free_port, service


class Server:
    def __init__(self, home):
        self.home, self.port, self._process = home, free_port(), ExitStack()
        url = f"http://127.0.0.1:{self.port}/api"
        self.environment = os.environ | {
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": url,
            "PREFECT_UI_ENABLED": "false",
        }
        self.api = Api(base_url=url, trust_env=False, timeout=60)

    def start(self):
        command = [*PYTHON, "prefect", "server", "start", "--host", "127.0.0.1", "--port", self.port]
        self._process.enter_context(service(command, self.home, self.environment))
        eventually(lambda: self.api.get("/health").is_success)

    def kill(self):
        self._process.close()


@pytest.fixture(scope="package")
def prefect_server(tmp_path_factory):
    from prefect.workers.process import ProcessWorker

    server = Server(tmp_path_factory.mktemp("prefect"))
    try:
        server.start()
        # Made through the API: `prefect work-pool create` has the server look the worker types up on the internet.
        for name in ("etl", "idle"):
            pool = {"name": name, "type": "process", "base_job_template": ProcessWorker.get_default_base_job_template()}
            server.api.post("/work_pools/", json=pool)
        yield server
    finally:
        server.kill()
        server.api.close()


@pytest.fixture
def server(prefect_server):
    """A client of the server's API, and the environment that reaches it."""
    return prefect_server.api, prefect_server.environment
