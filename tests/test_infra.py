"""The files in infra/, held against the tools that can check them without running them."""

import json
import os
import shutil
import subprocess

import kubernetes_validate
import pytest
from dockerfile_parse import DockerfileParser
from ruamel.yaml import YAML

from etl.spec.load import load_spec
from tests.environments import ROOT

INFRA = ROOT / "infra"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def check_command(words):
    """Dask's own parser takes its arguments."""
    from distributed.cli import dask_scheduler, dask_worker

    if words[0] == "dask":
        command = {"scheduler": dask_scheduler, "worker": dask_worker}[words[1]].main
        assert not command.make_context(words[1], list(words[2:])).params.get("preload_argv")


def test_the_dockerfile_copies_what_exists_and_does_not_run_as_root():
    with (INFRA / "Dockerfile").open("rb") as file:
        steps = DockerfileParser(fileobj=file).structure
    copied = [path for step in steps if step["instruction"] == "COPY" for path in step["value"].split()[:-1]]
    allowed = (INFRA / "Dockerfile.dockerignore").read_text().split()
    assert [path for path in copied if not (ROOT / path).exists() or f"!{path}" not in allowed] == []
    assert [step["value"] for step in steps if step["instruction"] == "USER"] == ["1000"]


def test_compose_takes_the_file_and_publishes_on_loopback_alone():
    command = [tool("docker-compose"), "-f", INFRA / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | {"MINIO_PASSWORD": "a-password"}))[
        "services"
    ]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    for name in ("scheduler", "worker"):
        check_command(services[name]["command"])
    assert subprocess.run(command, capture_output=True).returncode, "it must have no default password"


def test_the_kubernetes_manifests_fit_the_apis_schemas():
    documents = list(YAML(typ="safe").load_all(INFRA / "kubernetes" / "etl.yaml"))
    assert len(documents) == 5
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
        if document["kind"] == "Deployment":
            check_command(document["spec"]["template"]["spec"]["containers"][0]["args"])


def test_the_slurm_example_gives_a_job_script():
    from dask_jobqueue.slurm import SLURMJob

    named = load_spec(INFRA / "slurm" / "clicks.yaml").spec.cluster
    script = SLURMJob("tcp://127.0.0.1:9", name="etl", **named.options).job_script()
    assert all(part in script for part in ("#SBATCH --cpus-per-task=8", "--nthreads 1", "--nworkers 8"))


def test_the_shell_scripts_pass_shellcheck():
    done = subprocess.run(
        [tool("shellcheck"), INFRA / "slurm" / "build.sbatch", ROOT / ".ci" / "run"], capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()
