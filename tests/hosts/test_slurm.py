"""The Slurm example on a real Slurm of one node, in a network of its own."""

import json

import pytest
from ruamel.yaml import YAML

import etl
from tests.environments import ROOT
from tests.hosts.network import network_of, until
from tests.tables import shard_bytes, write

pytestmark = pytest.mark.slow

# Only the node is on its network, so it needs no authentication. It claims more than the machine has.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/tmp
SlurmdSpoolDir=/tmp
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
KillWait=2
NodeName=node CPUs=8 RealMemory=32000
PartitionName=all Nodes=node Default=YES
"""
# The driver is job 1, and the first workers are job 2.
WAIT_FOR_THE_END = """
import os, pathlib, time

def rows(batch):
    if os.environ.get("SLURM_JOB_ID") == "2":
        pathlib.Path("/shared/busy").touch()
        time.sleep(600)
    return {"seen": batch["label"]}
"""


@pytest.fixture
def node(tmp_path):
    with network_of(tmp_path, ["node"], ["slurmctld", "slurmd", "sbatch"]) as network:
        host = network.host("node")
        (host.root / "etc/slurm").mkdir()
        (host.root / "etc/slurm/slurm.conf").write_text(CONFIGURATION)
        (host.root / "etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        host.environment |= {"DASK_JOBQUEUE__SLURM__INTERFACE": "eth0"}
        host.start("slurmctld", "-D")
        host.start("slurmd", "-D")
        until(lambda: host.listens(6817) and "idle" in host.run("sinfo"))
        for part in range(4):
            rows = range(500 * part, 500 * (part + 1))
            columns = {"I1": rows, "C1": [f"c{n % 7}" for n in rows], "label": [n % 2 for n in rows]}
            write(host.root / f"shared/raw/clicks/{part}.parquet", columns)
        yield host
        assert host.attempts_elsewhere() == 0


def example(node, options=(), **cluster):
    """The example's spec, for one job of two workers."""
    spec = YAML(typ="safe").load(ROOT / "infra/slurm/clicks.yaml")
    spec["cluster"] |= {"workers": 2, **cluster}
    spec["cluster"]["options"] |= {"cores": 2, "processes": 2, "memory": "4GiB", **dict(options)}
    spec["function"] = "wait.py:rows"
    (node.root / "shared/wait.py").write_text(WAIT_FOR_THE_END)
    (node.root / "shared/clicks.yaml").write_text(json.dumps(spec))
    return spec


def jobs(node):
    return node.run("squeue", "--noheader", "--states=all", "--sort=i", "--format=%T").split()


def test_a_job_that_reaches_its_time_limit_is_replaced(node):
    spec, shared = example(node), node.root / "shared"
    node.run("sbatch", ROOT / "infra/slurm/build.sbatch", "/shared/clicks.yaml")
    until(lambda: (shared / "busy").exists() or jobs(node)[0] == "FAILED")
    node.run("scontrol", "update", "JobId=2", "EndTime=now+1")
    until(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(jobs(node)))
    assert jobs(node)[:2] == ["COMPLETED", "TIMEOUT"], (node.root / "home/slurm-1.out").read_text()
    assert len(jobs(node)) == 3

    del spec["cluster"]
    places = {"source": shared / "raw/clicks", "output": shared / "local"}
    local = etl.build(spec | {"function": f"{shared}/wait.py:rows"}, **places)
    assert shard_bytes(etl.Dataset(shared / "datasets/clicks")) == shard_bytes(etl.Dataset(local.uri))


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"options": {"queue": "absent"}}, "Invalid partition name"),
        ({"options": {"job_extra_directives": ["--hold"]}, "wait": "2s"}, "no workers for 2 s"),
    ],
)
def test_jobs_that_are_refused_or_never_start_end_the_build_with_the_cause(node, cluster, message):
    example(node, **cluster)
    assert node.start("etl", "build", "/shared/clicks.yaml").wait(300) == 1
    assert message in node.log
    assert "Traceback" not in node.log
    assert set(jobs(node)) <= {"CANCELLED"}
