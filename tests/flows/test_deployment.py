"""The flows and their deployments, on a real Prefect server and worker."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.torch import Loader
from tests.environments import ROOT
from tests.flows.services import PYTHON, Api, eventually, free_port, s3_server, service
from tests.servers import fresh_root
from tests.tables import ROW, build, shard_bytes, spec_for, write

pytestmark = pytest.mark.slow

PREFECT = [sys.executable, "-m", "prefect"]


def run(environment, *command):
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=400)


def test_the_cron_deployment_builds_what_the_command_builds(server, client, tmp_path):
    api, environment = server
    expected = build(tmp_path, ROW, {"row": range(100)}, output="direct")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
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
        return len(tasks) >= 6 and [task["name"].partition("-")[0] for task in tasks]

    assert eventually(completed_tasks, 60) == ["build", "plan", "prepare", "fit", "finish", "commit"]


def test_one_run_joins_a_table_and_ends_by_naming_its_report(server, client, tmp_path):
    write(tmp_path / "raw" / "a", {"id": range(100)})
    write(table := tmp_path / "rows.parquet", {"id": range(100), "row": range(100)})
    joins = {"tables": {"rows": {"path": str(table)}}, "join": [{"table": "rows", "key": "id"}]}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW, **joins)))
    flags = ["--scheduler", client.scheduler.address, "--report", tmp_path / "report.html"]
    done = run(server[1], sys.executable, "-m", "etl.flows", tmp_path / "spec.yaml", *flags)
    assert done.stdout.endswith(f"in a browser: {tmp_path}/report.html\n"), done.stderr
    assert "<title>out, version 1</title>" in (tmp_path / "report.html").read_text()


def test_bad_input_fails_the_run_with_its_message_and_no_traceback(server, tmp_path):
    api, environment = server
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    done = run(environment, sys.executable, "-m", "etl.flows", tmp_path / "spec.yaml")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    failed = api.post("/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["FAILED"]}}}}).json()
    assert f"{tmp_path}/raw: no such file or folder." in [own["state"]["message"] for own in failed]


RETRIED = """
import sys, threading, time
import etl
from etl.flows.build import build_dataset
from etl.flows.clean import clean_dataset
from etl.pipeline.fit import checks
from etl.storage.heartbeat import Beat
from etl.storage.heartbeat import Heartbeat
from etl.storage.store import Store

spec, output, scheduler = sys.argv[1:]
refuse = checks.refuse

def failing_once(failures):
    checks.refuse = refuse
    raise etl.StoreError("the store is away")

checks.refuse = failing_once
other = Heartbeat(Store(output), Beat(build="0" * 16))
threading.Timer(6, other.stop).start()
result = build_dataset(spec, scheduler=scheduler, retry_delay_s=0)
print(result.notes, clean_dataset(spec, keep=1, grace="0").versions_kept)
print(build_dataset(spec, source="/nowhere/```<b>", retry_delay_s=0, return_state=True).type.value)
"""


def test_a_run_waits_its_turn_and_a_retry_resumes_but_not_after_an_error_in_the_input(server, client, tmp_path):
    api, environment = server
    write(tmp_path / "raw" / "a", {"row": range(100)})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    done = run(
        environment, sys.executable, "-c", RETRIED, tmp_path / "spec.yaml", tmp_path / "out", client.scheduler.address
    )
    assert done.stdout.splitlines() == ["('An earlier attempt had prepared 1 of 1 units.',) (1,)", "FAILED"], (
        done.stderr
    )
    assert (done.stderr.count("Retry 1/2 will start"), done.stderr.count("Waiting for it to end")) == (1, 1)
    assert "RolledBack" not in done.stderr
    assert "Traceback" not in done.stderr
    texts = [own["data"] for own in api.post("/artifacts/filter").json() if own["type"] == "markdown"]
    assert "````text\nThe build failed.\n\n/nowhere/```<b>: no such file or folder.\n````" in texts


def test_a_password_in_an_address_of_the_spec_reaches_no_log_or_artifact(server, tmp_path):
    api, environment = server
    write(tmp_path / "raw" / "a", {"text": ["a"]})
    address = f"http://me:hunter2@127.0.0.1:{free_port()}"
    text = {"type": "text", "column": "text"}
    specs = {
        "function": spec_for(tmp_path, {"t": text | {"tokenizer": "characters"}}, function=f"{address}/rules.py:clean"),
        "tokenizer": spec_for(tmp_path, {"t": text | {"tokenizer": f"{address}/tokenizer.json"}}),
    }
    for name, spec in specs.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(spec))
    script = (
        "import sys; from etl.flows.build import build_dataset\n"
        "for spec in sys.argv[1:]: print(build_dataset(spec, retries=1, retry_delay_s=0, return_state=True).message)"
    )
    done = run(environment, sys.executable, "-c", script, *(tmp_path / f"{name}.yaml" for name in specs))
    assert all(name in done.stdout for name in ("function", "tokenizer.json")), done.stdout + done.stderr
    eventually(lambda: "tokenizer.json" in api.post("/logs/filter", json={"sort": "TIMESTAMP_DESC"}).text, 60)
    recorded = [api.post("/logs/filter", json={"sort": "TIMESTAMP_DESC"}).text]
    recorded += [api.post(f"/{kind}/filter").text for kind in ("artifacts", "flow_runs", "task_runs")]
    assert not [text for text in (done.stdout, done.stderr, *recorded) if "hunter2" in text]


def test_scheduled_runs_on_a_separate_cluster_build_only_the_new_file(server, tmp_path):
    api, environment = server
    with ExitStack() as stack:
        endpoint = stack.enter_context(s3_server(tmp_path / "store"))
        root, environment = fresh_root("s3", endpoint), environment | {"AWS_ENDPOINT_URL": endpoint}
        port, local = free_port(), ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        scheduler = f"tcp://127.0.0.1:{port}"
        commands = {
            "scheduler": [*PYTHON, "dask", "scheduler", "--port", port, *local],
            **{
                name: [*PYTHON, "dask", "worker", scheduler, "--nthreads", 1, "--memory-limit", "2GiB", *local]
                for name in "ab"
            },
            "runner": [*PREFECT, "worker", "start", "--pool", "etl", "--type", "process"],
        }
        for name, command in commands.items():
            stack.enter_context(service(command, tmp_path / name, environment | {"PREFECT_WORKER_QUERY_SECONDS": "1"}))

        def add(name, rows):
            sink = pa.BufferOutputStream()
            pq.write_table(pa.table({"row": rows, "c": [f"{name}{row % 3}" for row in rows]}), sink)
            root.store.write(f"raw/{name}", sink.getvalue())

        def published(version):
            query = {"filter": {"event": {"name": ["shard-etl.dataset.published"]}}}
            payloads = [own["payload"] for own in api.post("/events/filter", json=query).json()["events"]]
            return [own for own in payloads if (own["uri"], own["version"]) == (uri, version)]

        uri, features = f"{root.uri}/out", ROW | {"c": {"type": "category", "column": "c"}}
        add("monday", range(50_000))
        spec = {"source": f"{root.uri}/raw", "output": uri, "features": features, "block_size": 10_000}
        spec["storage_options"] = {"key": "${AWS_ACCESS_KEY_ID}", "secret": "${AWS_SECRET_ACCESS_KEY}"}
        root.store.write("spec.yaml", json.dumps(spec).encode())
        scheduling = [
            "schedule",
            f"{root.uri}/spec.yaml",
            "--cron",
            "* * * * *",
            "--pool",
            "etl",
            "--scheduler",
            scheduler,
        ]
        done = run(environment, *PYTHON, "etl", *scheduling, "--json")
        [name] = json.loads(done.stdout)["deployments"]
        deployment = api.get(f"/deployments/name/{name}").json()
        stack.callback(api.delete, f"/deployments/{deployment['id']}")
        assert eventually(lambda: published(1)) == [{"uri": uri, "version": 1, "rows": {"train": 50_000}}]

        batches = iter(Loader(uri, batch_size=100, storage_options=root.options))
        seen = [next(batches)]
        add("tuesday", range(50_000, 50_500))
        eventually(lambda: seen.append(next(batches)) or published(2), 200)
        seen += batches
        assert sorted(row for batch in seen for row in batch["row"].tolist()) == list(range(50_000))

        first, second = (etl.Dataset(uri, version, storage_options=root.options) for version in (1, 2))
        assert second.manifest.segments[0] == first.manifest.segments[0]
        assert second.vocabulary("c")[:6] == first.vocabulary("c")
        assert [segment.accounts.read for segment in second.manifest.segments] == [50_000, 500]
        artifacts = [
            own for own in api.post("/artifacts/filter").json() if name.partition("/")[2] in (own["key"] or "")
        ]
        assert any("It read 500 records, and kept 1 of 2 segments" in str(own["data"]) for own in artifacts)
        assert 100 in [own["data"] for own in artifacts if own["type"] == "progress"]
        runs = api.post("/flow_runs/filter", json={"deployments": {"id": {"any_": [deployment["id"]]}}}).json()
        assert sum(own["auto_scheduled"] and own["start_time"] is not None for own in runs) >= 2

        told = [
            json.dumps([artifacts, runs, deployment, api.post("/logs/filter").json()]),
            *(log.read_text() for log in tmp_path.glob("[!s]*/log")),
        ]
        told += [root.store.read(path).decode(errors="replace") for path in root.store.files("out/manifests")]
        assert not [text for text in told if environment["AWS_SECRET_ACCESS_KEY"] in text]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cron", "at two"], "--cron"),
        (["--cron", "0 2 * * *", "--pool", "absent"], "no work pool `absent`"),
        (["--cron", "0 2 * * *", "--source", "https://me:hunter2@127.0.0.1:9/raw"], "cannot hold a password"),
    ],
)
def test_an_invalid_schedule_is_refused(server, tmp_path, arguments, message):
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    done = run(server[1], *PYTHON, "etl", "schedule", tmp_path / "spec.yaml", *arguments)
    assert (done.returncode, message in done.stderr, "hunter2" in done.stderr) == (2, True, False), done.stderr


def test_without_a_pool_the_command_runs_the_builds_itself(server, client, tmp_path):
    api, environment = server
    write(tmp_path / "raw" / "a", {"row": range(60)})
    write(tmp_path / "more" / "a", {"row": range(40)})
    spec = {"sources": {"a": "raw", "b": "absent"}, "output": "out", "features": ROW}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    command = [*PYTHON, "etl", "schedule", tmp_path / "spec.yaml", "--cron", "0 2 1 1 *", "--name", "served"]
    command += ["--source", f"b={tmp_path / 'more'}"]
    with service(
        [*command, "--scheduler", client.scheduler.address, "--grace", "14d"],
        tmp_path / "home",
        environment | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"},
    ):
        deployment = eventually(lambda: api.get("/deployments/name/etl-build/served").json().get("id"))
        run_id = api.post(f"/deployments/{deployment}/create_flow_run", json={}).json()["id"]
        eventually(lambda: api.get(f"/flow_runs/{run_id}").json()["state_type"] in ("COMPLETED", "FAILED", "CRASHED"))
    assert etl.Dataset(tmp_path / "out").rows() == 100
    assert api.get("/deployments/name/etl-clean/served").json()["parameters"]["grace"] == "14d"


def test_make_up_starts_everything_on_loopback_and_ctrl_c_ends_it(tmp_path):
    write(tmp_path / "raw" / "a", {"row": range(100)})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    port = free_port()
    command = [sys.executable, ROOT / "infra" / "up.py", tmp_path / "spec.yaml", "--workers", 1]
    command += ["--prefect-port", port, "--dask-port", free_port()]
    environment = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    with (
        service(command, tmp_path / "up", environment) as up,
        Api(base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60) as api,
    ):
        try:
            eventually(lambda: "Ctrl-C stops it all" in (tmp_path / "up" / "log").read_text() or up.poll() is not None)
            [deployment] = api.post("/deployments/filter", json={"flows": {"name": {"any_": ["etl-build"]}}}).json()
            api.post(f"/deployments/{deployment['id']}/create_flow_run", json={}).raise_for_status()
            eventually((tmp_path / "out" / "manifests" / "00000001.json").exists)
            children = psutil.Process(up.pid).children(recursive=True)
            listening = []
            for child in children:
                with suppress(psutil.NoSuchProcess):  # the build's workers end about now
                    listening += [own.laddr.ip for own in child.net_connections() if own.status == "LISTEN"]
        finally:
            up.send_signal(signal.SIGINT)
            up.wait(120)
    assert (up.returncode, set(listening)) == (0, {"127.0.0.1"})
    assert [left for left in psutil.wait_procs(children, 20)[1] if left.status() != psutil.STATUS_ZOMBIE] == []
