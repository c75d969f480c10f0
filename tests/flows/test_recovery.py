"""A schedule that looks after itself, on a real Prefect server. Its ticks are seconds apart."""

import json
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

import etl
from tests.flows.services import PYTHON, eventually, service
from tests.tables import ROW, shard_bytes, spec_for, write

pytestmark = pytest.mark.slow

TICKS = "* * * * * */10"
# It stops at a row that ends in 99, while the gate is shut, and notes which process has come so far.
GATE = """
import os, pathlib, time

def wait(rows):
    gate = pathlib.Path(os.environ.get("GATE", "nowhere"))
    while any(row % 100 == 99 for row in rows["row"].to_pylist()) and (gate / "shut").exists():
        (gate / str(os.getpid())).touch()
        time.sleep(0.1)
    return {"row": rows["row"]}
"""
# Several commands in one process. The automations of `first` wait ten seconds, and not minutes.
COMMANDS = """
import json, sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.blocks.webhook import Webhook
from typer.testing import CliRunner
from etl.cli.main import app
from etl.flows import automations

Webhook(url=sys.argv[1]).save("ops")
body = {"problem": "{{subject}}", "text": "{{body}}"}
CustomWebhookNotificationBlock(name="chat", url=sys.argv[1], json_data=body).save("chat")
results, usual = [], (automations.SILENCE_S, automations.LEAST_WAIT_S)
for arguments in json.loads(sys.argv[2]):
    automations.SILENCE_S, automations.LEAST_WAIT_S = (10, 10) if arguments[1] == "first.yaml" else usual
    results.append(CliRunner().invoke(app, arguments, catch_exceptions=False))
print(json.dumps([[result.exit_code, result.output] for result in results]))
"""


@pytest.fixture(scope="module")
def webhook():
    """Its address, and the messages that it has got."""
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/hook", messages
        listener.shutdown()


@pytest.fixture(scope="module")
def idle(prefect_server, webhook, tmp_path_factory):
    """What `etl schedule` said of some schedules in a pool without workers."""
    folder = tmp_path_factory.mktemp("idle")
    for name in ("first", "second", "third"):
        source = {"sql": "select 1 as row", "connection": "${ONLY_ON_THE_WORKER}"}
        spec = {"source": source, "output": f"{name} {{{{ 1 }}}} '\"", "features": ROW}
        (folder / f"{name}.yaml").write_text(json.dumps(spec))
    commands = {
        "unscheduled": ["second", "--after", "first.yaml"],
        "first": ["first", "--cron", TICKS, "--notify", "custom-webhook/chat"],
        "second": ["second", "--after", "first.yaml", "--notify", "webhook/ops"],
        "third with a rule": ["third", "--cron", "0 2 1 1 *", "--notify", "webhook/ops"],
        "third": ["third", "--after", "second.yaml"],
        "circle": ["first", "--after", "third.yaml"],
        "no block": ["third", "--cron", TICKS, "--notify", "webhook/absent"],
        "address": ["third", "--cron", TICKS, "--notify", "https://127.0.0.1:9/hunter2"],
    }
    listed = [
        ["schedule", f"{name}.yaml", "--name", name, "--pool", "idle", *rest] for name, *rest in commands.values()
    ]
    command = [sys.executable, "-c", COMMANDS, webhook[0], json.dumps(listed)]
    done = subprocess.run(command, env=prefect_server.environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    prefect_server.api.post(f"/deployments/{deployment(prefect_server.api, 'first')['id']}/pause_deployment")
    return dict(zip(commands, json.loads(done.stdout), strict=True))


def deployment(api, name):
    return api.get(f"/deployments/name/etl-build/{name}").json()


def runs(api, name, *states):
    query = {"deployments": {"name": {"any_": [name]}}, "sort": "EXPECTED_START_TIME_ASC"}
    found = api.post("/flow_runs/filter", json=query).json()
    return [run for run in found if not states or run["state_name"] in states]


def events(api, name, **filters):
    return api.post("/events/filter", json={"filter": {"event": {"name": [name]}, **filters}}).json()["events"]


def told(webhook, problem):
    return [message for message in webhook[1] if message["problem"].endswith(problem)]


def gated_spec(folder):
    (folder / "gate.py").write_text(GATE)
    (folder / "shut").touch()
    write(folder / "raw" / "a", {"row": range(100)})
    (folder / "spec.yaml").write_text(json.dumps(spec_for(folder, ROW, function=f"{folder}/gate.py:wait")))


@contextmanager
def one_run(server, name, folder, **parameters):
    """A run of a deployment on the spec in `folder`, in a process such as a worker starts."""
    api, environment = server
    body = {"parameters": {"spec": str(folder / "spec.yaml"), **parameters}}
    run = api.post(f"/deployments/{deployment(api, name)['id']}/create_flow_run", json=body).json()["id"]
    api.post(f"/flow_runs/{run}/set_state", json={"state": {"type": "PENDING"}})
    environment = environment | {"GATE": str(folder), "PREFECT__FLOW_RUN_ID": run}
    with service([*PYTHON, "prefect.engine"], folder / "engine", environment):
        yield run


def test_a_wrong_schedule_is_refused_and_a_new_one_replaces_the_old(server, idle):
    api, _ = server
    refused = {name: text for name, (status, text) in idle.items() if status}
    causes = {"unscheduled": "no deployment", "circle": "never end", "no block": "no block", "address": "TYPE/NAME"}
    assert refused.keys() == causes.keys(), idle
    assert [name for name, cause in causes.items() if cause not in refused[name] or "hunter2" in refused[name]] == []
    assert deployment(api, "third")["schedules"] == []
    names = [automation["name"] for automation in api.post("/automations/filter").json()]
    assert {name.partition(": ")[2] for name in names if "/third" in name} == {"dead run", "follow"}


def test_the_server_itself_ends_a_silent_run_and_says_when_nothing_runs(server, idle, webhook, tmp_path):
    api, _ = server
    gated_spec(tmp_path)
    with one_run(server, "first", tmp_path) as run:
        eventually(lambda: events(api, "prefect.flow-run.heartbeat", resource={"id": [f"prefect.flow-run.{run}"]}))
    assert told(webhook, "Late") == []
    overdue = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T00:00:00Z"}}
    missed = api.post(f"/deployments/{deployment(api, 'first')['id']}/create_flow_run", json={"state": overdue}).json()
    crash, late = (eventually(lambda own=own: told(webhook, own), 120)[0]["text"] for own in ("Crashed", "Late"))
    assert crash.endswith("ended as Crashed. Its heartbeat stopped.")
    assert late.endswith("""/first {{ 1 }} '": a run is due, and nothing runs it.""")
    assert [own["id"] for own in runs(api, "first", "Crashed")] == [run]
    eventually(lambda: missed["id"] in [own["id"] for own in runs(api, "first", "Cancelled")], 120)


def test_a_run_stops_at_its_time_limit_and_only_a_good_one_is_followed(prefect_server, server, idle, webhook, tmp_path):
    api, _ = server
    gated_spec(tmp_path)
    with one_run(server, "second", tmp_path, timeout="3s"):
        [message] = eventually(lambda: told(webhook, "TimedOut"))
    assert message["dataset"].endswith("""/second {{ 1 }} '\"""")
    assert message["text"].endswith("The run reached its time limit of 3s. The next one resumes.")
    (tmp_path / "shut").unlink()
    # A run of long ago, whose end the server never heard of.
    lost = api.post(f"/deployments/{deployment(api, 'second')['id']}/create_flow_run", json={}).json()["id"]
    api.post(f"/flow_runs/{lost}/set_state", json={"state": {"type": "RUNNING"}, "force": True})
    with closing(sqlite3.connect(prefect_server.home / "prefect.db", timeout=60)) as database, database:
        database.execute(
            "update flow_run_state set timestamp = '2020' || substr(timestamp, 5) where flow_run_id = ?", [lost]
        )
    with one_run(server, "second", tmp_path):
        eventually(lambda: runs(api, "second", "Completed"))
        [follower] = eventually(lambda: runs(api, "third"), 120)
    assert (etl.Dataset(tmp_path / "out").rows(), follower["parameters"]["spec"][-10:]) == (100, "third.yaml")
    assert [run["id"] for run in runs(api, "second", "Crashed")] == [lost]


@contextmanager
def runner(folder, environment, most_runs):
    """`etl schedule`, which ends as in a power cut, with all its runs. `most_runs` spares a busy machine."""
    environment = environment | {"PREFECT_RUNNER_PROCESS_LIMIT": str(most_runs)}
    command = [*PYTHON, "etl", "schedule", folder / "spec.yaml", "--cron", TICKS, "--name", "kept", "--stale", "1s"]
    with service([*command, "--notify", "webhook/ops"], folder / "runner", environment) as process:
        try:
            yield process
        finally:
            for own in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    own.kill()


def test_later_ticks_publish_after_the_runner_and_the_server_are_killed(prefect_server, idle, webhook, tmp_path):
    api, gate = prefect_server.api, tmp_path / "gate"
    environment = prefect_server.environment | {"GATE": str(gate), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    (tmp_path / "gate.py").write_text(GATE)
    spec = spec_for(tmp_path, ROW, function=f"{tmp_path}/gate.py:wait", segment_size=1)
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))

    def add_day(day):
        """Two files at once, the second of which waits at the gate."""
        for half in (0, 1):
            write(tmp_path / "new" / f"{day}-{half}", {"row": range(100 * day + 50 * half, 100 * day + 50 * half + 50)})
        (tmp_path / "raw").mkdir(exist_ok=True)
        (tmp_path / "new").rename(tmp_path / "raw" / str(day))
        etl.build(spec, output=tmp_path / "direct")

    def at_the_gate():
        return [int(path.name) for path in gate.iterdir() if path.name != "shut"]

    def check_version(number):
        eventually((tmp_path / "out" / "manifests" / f"{number:08}.json").exists)
        data = etl.Dataset(tmp_path / "out")
        assert (data.version, data.rows()) == (number, 100 * number)
        assert shard_bytes(data) == shard_bytes(etl.Dataset(tmp_path / "direct"))

    def artifacts(kind):
        found = api.post("/artifacts/filter", json={"artifacts": {"key": {"like_": f"out-%-{kind}"}}}).json()
        return [artifact for artifact in found if str(tmp_path) in artifact["data"]]

    gate.mkdir()
    (gate / "shut").touch()
    add_day(0)
    with runner(tmp_path, environment, 3):
        # One run builds, one waits, and the next is not needed.
        eventually(lambda: at_the_gate() and runs(api, "kept", "Skipped"))
        assert len(at_the_gate()) == 1
        logs = api.post("/logs/filter", json={"sort": "TIMESTAMP_DESC"}).json()
        [killed] = {log["flow_run_id"] for log in logs if "prepare" in log["message"]} & {
            run["id"] for run in runs(api, "kept", "Running")
        }
    for path in list(gate.iterdir()):
        path.unlink()
    # As release 0.2.0 left it.
    api.patch(f"/deployments/{deployment(api, 'kept')['id']}", json={"concurrency_limit": 1})

    with ExitStack() as stack:
        process = stack.enter_context(runner(tmp_path, environment, 1))
        stack.callback(api.delete, f"/deployments/{deployment(api, 'kept')['id']}")
        check_version(1)
        assert deployment(api, "kept")["global_concurrency_limit"] is None
        assert api.get(f"/flow_runs/{killed}").json()["state_type"] == "CRASHED"
        eventually(lambda: any("had prepared 1 of 2 units" in own["data"] for own in artifacts("build")), 120)
        assert "no new version for over 1s" in eventually(lambda: told(webhook, "Stale"))[0]["text"]

        (gate / "shut").touch()
        add_day(1)
        [builder] = eventually(at_the_gate)
        prefect_server.kill()
        # The build goes too, so the server has a run that holds the dataset and will never end.
        psutil.Process(builder).kill()
        (gate / "shut").unlink()
        prefect_server.start()
        check_version(2)
        eventually(lambda: any("Version 2 of 2" in own["data"] for own in artifacts("report")))
        assert process.poll() is None

        def announced():
            payloads = [event["payload"] for event in events(api, "shard-etl.dataset.published")]
            return {payload["version"] for payload in payloads if payload["uri"] == str(tmp_path / "out")}

        eventually(lambda: announced() == {1, 2}, 120)
        ticks = Counter(run["expected_start_time"] for run in runs(api, "kept"))
        assert set(ticks.values()) == {1}
        reported = {own["flow_run_id"] for own in artifacts("report")}
        assert {run["id"] for run in runs(api, "kept", "Completed")[:1]} <= reported
