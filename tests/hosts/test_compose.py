"""The compose file without a container engine: each service's own command, environment and user, on a host of its own.

The installed packages stand in for the image, and are read-only as its are.
"""

import json
import os
import shutil
import subprocess

import psutil
import pytest
from dockerfile_parse import DockerfileParser

import etl
from tests.environments import ROOT
from tests.hosts.network import network_of, program, until
from tests.tables import ROW, build, shard_bytes

pytestmark = pytest.mark.slow

SCHEDULE = ["etl", "schedule", "s3://etl/spec.yaml", "--cron", "0 2 * * *", "--pool", "etl"]
SCHEDULER = ["--scheduler", "tcp://scheduler:8786"]


class Container:
    def __init__(self, network, name, service):
        self.host, self.service = network.host(name), service
        self.host.environment = network.installed | {"HOME": "/home"}
        self.place = {}
        if "build" in service:
            with (ROOT / service["build"]["dockerfile"]).open("rb") as file:
                image = DockerfileParser(fileobj=file)
                steps = {step["instruction"]: step["value"] for step in image.structure}
                self.host.environment |= image.envs | {"HOME": steps["WORKDIR"]}
            self.place = {"user": int(steps["USER"]), "folder": steps["WORKDIR"]}
            (home := self.host.root / steps["WORKDIR"].lstrip("/")).mkdir()
            shutil.chown(home, self.place["user"], self.place["user"])
        self.host.environment |= service["environment"]
        self.process = None

    def start(self):
        command = [*(self.service.get("entrypoint") or ()), *(self.service.get("command") or ())]
        self.process = self.host.start(*command, **self.place)

    def is_healthy(self):
        assert self.process.poll() is None
        return self.host.listens(4200) and not self.host.start(*self.service["healthcheck"]["test"][1:]).wait()

    def run(self, *command):
        return self.host.run(*command, **self.place)


def test_the_services_start_and_run_a_scheduled_build(tmp_path):
    command = [program("docker-compose"), "-f", ROOT / "infra/compose.yaml", "config", "--format", "json"]
    config = subprocess.check_output(command, env=os.environ | {"MINIO_PASSWORD": "a-password"})
    services = json.loads(config)["services"]
    with network_of(tmp_path, services, ["minio"]) as network:
        containers = {name: Container(network, name, service) for name, service in services.items()}
        prefect, runner, worker = containers["prefect"], containers["prefect-worker"], containers["worker"]
        for container in containers.values():
            if container is not runner:
                container.start()
        expected = build(tmp_path / "local", ROW, {"row": range(100)})
        files = runner.host.root / "tmp/files"
        shutil.copytree(tmp_path / "local/raw", files / "raw")
        (files / "spec.yaml").write_text(json.dumps({"source": "raw", "output": "out", "features": ROW}))
        until(prefect.is_healthy)
        runner.start()
        runner.run("python", "-m", "tests.hosts.jobs", "upload", "/tmp/files/", "s3://etl")
        until(lambda: "started!" in runner.host.log)
        runner.run(*SCHEDULE, *SCHEDULER, "--name", "nightly")
        runner.run("prefect", "deployment", "run", "etl-build/nightly", "--watch", "--watch-interval", "1")
        runner.run("python", "-m", "tests.hosts.jobs", "download", "s3://etl/out", "/tmp/out")
        assert shard_bytes(etl.Dataset(runner.host.root / "tmp/out")) == shard_bytes(expected)

        page = runner.run(
            "python", "-c", "import httpx; print(httpx.get('http://prefect:4200', follow_redirects=True).text)"
        )
        assert "<title>Prefect" in page
        spawned = psutil.Process(worker.process.pid).children(recursive=True)[-1]
        assert (spawned.uids().real, spawned.environ()["MALLOC_TRIM_THRESHOLD_"]) == (1000, str(1 << 40))
        assert {host.name: host.attempts_elsewhere() for host in network.hosts} == dict.fromkeys(services, 0)
