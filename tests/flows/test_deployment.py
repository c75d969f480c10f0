"""The deployment in flows/prefect.yaml, on a real Prefect server and worker."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest

import etl
from tests.environments import ROOT
from tests.tables import ROW, build, shard_bytes, spec_for

pytestmark = pytest.mark.slow

PREFECT = [sys.executable, "-m", "prefect"]


def eventually(probe, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if found := probe():
                return found
        time.sleep(0.5)
    raise TimeoutError


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A client of the server's API, and the environment that reaches it."""
    home = tmp_path_factory.mktemp("prefect")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    environment = os.environ | {"PREFECT_HOME": str(home), "PREFECT_API_URL": url, "PREFECT_UI_ENABLED": "false"}
    with (home / "log").open("w") as log:
        command = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as api:
            eventually(lambda: api.get("/health").is_success)
            yield api, environment
    finally:
        process.terminate()
        process.wait()


def run(environment, *command):
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=400)


def test_the_cron_deployment_builds_what_the_command_builds(server, client, tmp_path):
    api, environment = server
    expected = build(client, tmp_path, ROW, {"row": range(100)}, output="direct")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    # Made through the API: `prefect work-pool create` has the server look the worker types up on the internet.
    from prefect.workers.process import ProcessWorker

    pool = {"name": "etl", "type": "process", "base_job_template": ProcessWorker.get_default_base_job_template()}
    api.post("/work_pools/", json=pool).raise_for_status()
    done = run(environment, *PREFECT, "--no-prompt", "deploy", "--prefect-file", "flows/prefect.yaml", "--all")
    assert done.returncode == 0, done.stdout + done.stderr
    deployment = api.get("/deployments/name/etl-build/nightly").json()
    assert [entry["schedule"]["cron"] for entry in deployment["schedules"]] == ["0 2 * * *"]
    assert (ROOT / deployment["parameters"]["spec"]).exists()

    parameters = {"spec": str(tmp_path / "spec.yaml"), "scheduler": client.scheduler.address}
    run_id = api.post(f"/deployments/{deployment['id']}/create_flow_run", json={"parameters": parameters}).json()["id"]
    done = run(environment, *PREFECT, "worker", "start", "--pool", "etl", "--type", "process", "--run-once")
    assert api.get(f"/flow_runs/{run_id}").json()["state_type"] == "COMPLETED", done.stdout + done.stderr
    assert shard_bytes(etl.Dataset(tmp_path / "out")) == shard_bytes(expected)

    def completed_tasks():
        query = {"flow_runs": {"id": {"any_": [run_id]}}, "sort": "EXPECTED_START_TIME_ASC"}
        tasks = [task for task in api.post("/task_runs/filter", json=query).json() if task["state_type"] == "COMPLETED"]
        return len(tasks) >= 5 and [task["name"].partition("-")[0] for task in tasks]

    assert eventually(completed_tasks, 60) == ["plan", "prepare", "fit", "finish", "commit"]


def test_bad_input_fails_the_run_with_its_message_and_no_traceback(server, tmp_path):
    api, environment = server
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    done = run(environment, sys.executable, "-m", "etl.flows", tmp_path / "spec.yaml")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    [failed] = api.post("/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["FAILED"]}}}}).json()
    assert failed["state"]["message"] == f"{tmp_path}/raw: no such file or folder."
