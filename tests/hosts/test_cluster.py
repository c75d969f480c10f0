"""Builds and training on hosts that have only a bucket in common, while workers come, go and lose the network."""

import json
import shutil
import time

import pytest

import etl
from tests.hosts.network import PIPES, network_of, until
from tests.hosts.workloads import WORKLOADS
from tests.tables import shard_bytes, stored

pytestmark = pytest.mark.slow

JOB = ["python", "-m", "tests.hosts.jobs"]
SCHEDULER = "tcp://scheduler:8786"
HOSTS = ["minio", "scheduler", "driver", "worker1", "worker2", "worker3", "worker4", "rank0", "rank1"]


def ask(process, line=""):
    print(line, file=process.stdin, flush=True)
    answer = process.stdout.readline()
    assert answer, "the job has ended"
    return json.loads(answer)


class Cluster:
    def __init__(self, network):
        self._network = network
        network.environment["AWS_ENDPOINT_URL"] = "http://minio:9000"
        self.minio, scheduler, self.driver = map(network.host, HOSTS[:3])
        (self.minio.root / "data/etl").mkdir(parents=True)
        keys = network.environment["AWS_ACCESS_KEY_ID"], network.environment["AWS_SECRET_ACCESS_KEY"]
        self.minio.environment |= dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), keys, strict=True))
        self.minio.start("minio", "server", "/data", "--address", ":9000")
        scheduler.start("dask", "scheduler", "--host", scheduler.address, "--dashboard-address", "127.0.0.1:0")
        self._watcher = self.driver.start(*JOB, "watch", SCHEDULER, **PIPES)
        self._builder = self.driver.start(*JOB, "build", SCHEDULER, **PIPES)

    def add_worker(self, name):
        """A worker that has lost its scheduler exits. As under compose or Kubernetes, it is then started again."""
        host = self._network.host(name)
        worker = f"dask worker {SCHEDULER} --name {name} --nthreads 1 --memory-limit 2GiB --no-dashboard --no-nanny"
        host.start("sh", "-c", f"while sleep 0.1; do {worker}; done")
        return host

    def wait_for(self, *workers):
        until(lambda: {worker.name for worker in workers} <= ask(self._watcher).keys())

    def hold_in_a_task(self, worker):
        """Without the bucket, it cannot end the first task that it is given."""
        worker.cut_off(self.minio)
        yield
        until(lambda: ask(self._watcher)[worker.name][0])

    def ended(self, worker):
        return ask(self._watcher)[worker.name][1]

    def build(self, spec, before):
        """`before` maps a step to what happens just before it starts. That may be a generator, to go on just after."""
        said = ask(self._builder, json.dumps(spec))
        while isinstance(said, str):
            event = before.pop(said, lambda: None)() or iter(())
            next(event, None)
            print(file=self._builder.stdin, flush=True)
            next(event, None)
            line = self._builder.stdout.readline()
            assert line, "the build has failed"
            said = json.loads(line)
        assert (said, before) == (1, {})


def test_builds_on_several_hosts_equal_local_ones_and_two_ranks_train_from_the_bucket(tmp_path, monkeypatch):
    with network_of(tmp_path, HOSTS, ["minio"]) as network:
        cluster = Cluster(network)
        driver, local = cluster.driver, tmp_path / "local"
        specs = {name: write(local) for name, write in WORKLOADS.items()}
        monkeypatch.chdir(local)
        # As on the driver, each file is a task, so that every worker gets some.
        monkeypatch.setattr("etl.sources.units.UNIT_FILES", 1)
        expected = {name: etl.Dataset(etl.build(spec("raw") | {"output": name}).uri) for name, spec in specs.items()}
        remote = {name: spec("s3://etl/raw") | {"output": f"s3://etl/out/{name}"} for name, spec in specs.items()}
        first, second, third = map(cluster.add_worker, HOSTS[3:6])
        shutil.copytree(local / "tokenizer", driver.root / "home/tokenizer")
        shutil.copytree(local / "raw", driver.root / "home/raw")
        until(lambda: cluster.minio.listens(9000))
        driver.run(*JOB, "upload", "raw", "s3://etl/raw")
        shutil.rmtree(driver.root / "home/raw")
        cluster.wait_for(first, second, third)
        assert first.start("test", "-e", tmp_path, "-o", "-e", "/home/tokenizer").wait() == 1

        def cut_off_for_a_moment():
            yield from cluster.hold_in_a_task(third)
            third.cut_off()
            time.sleep(2)
            third.heal()

        def cut_off_for_good():
            yield from cluster.hold_in_a_task(first)
            first.cut_off()

        def add_one():
            cluster.wait_for(first, cluster.add_worker("worker4"))

        def take_one_away():
            yield from cluster.hold_in_a_task(second)
            second.switch_off()

        cluster.build(remote["table"], {"prepare": cut_off_for_a_moment})
        cluster.build(remote["audio"], {"prepare": cut_off_for_good})
        # Its task may now go on, and write to a dataset that is published.
        first.heal()
        cluster.build(remote["text"], {"dedup: compare": add_one, "prepare": take_one_away})
        cluster.build(remote["graph"], {})
        assert cluster.ended(first)
        assert cluster.ended(network.hosts[-1])

        ranks = [network.host(name) for name in HOSTS[-2:]]
        launch = ["env", "GLOO_SOCKET_IFNAME=eth0", "torchrun", "--nnodes=2", "--master-addr=rank0"]
        jobs = [
            host.start(*launch, f"--node-rank={rank}", *JOB[1:], "train", "s3://etl/out/table", **PIPES)
            for rank, host in enumerate(ranks)
        ]
        trained = [json.loads(job.communicate(timeout=600)[0]) for job in jobs]
        driver.run(*JOB, "download", "s3://etl/out", "out")
        assert [host.name for host in network.hosts if host is not second and host.attempts_elsewhere()] == []

    for name, data in expected.items():
        assert shard_bytes(etl.Dataset(driver.root / "home/out" / name)) == shard_bytes(data), name
    assert sorted(trained[0]["rows"] + trained[1]["rows"]) == sorted(stored(expected["table"])["row"].to_pylist())
    assert trained[0]["weights"] == trained[1]["weights"]
    assert len(trained[0]["losses"]) == len(trained[1]["losses"])
    assert all(rank["losses"][-1] < rank["losses"][0] / 100 for rank in trained)
