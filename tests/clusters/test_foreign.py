"""Clusters that are not the build's own."""

import distributed
import pytest

import etl
from etl.pipeline.cluster import preflight
from etl.storage.store import Store
from tests.tables import ROW, build, shard_bytes, snapshot, spec_for, write


def test_a_cluster_class_named_in_the_spec_builds_the_same(client, tmp_path):
    expected = build(tmp_path, ROW, {"row": range(100)}, output="expected")
    options = {"n_workers": 0, "threads_per_worker": 1, "memory_limit": "1GiB", "env": {"API_TOKEN": "hunter2"}}
    named = {"class": "distributed.LocalCluster", "workers": 1, "options": options}
    data = etl.Dataset(etl.build(spec_for(tmp_path, ROW, cluster=named)).uri)
    assert shard_bytes(data) == shard_bytes(expected)
    assert not [path for path, file in snapshot(tmp_path).items() if file and b"hunter2" in file[0]]


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"class": "no_such.Cluster"}, "cannot be imported"),
        ({"class": "pathlib.Path"}, "is not a Dask cluster class"),
        ({"class": "distributed.LocalCluster", "options": "token=hunter2"}, "expected keys with values"),
    ],
)
def test_an_invalid_cluster_is_an_error_in_the_spec(tmp_path, named, message):
    write(tmp_path / "raw" / "a", {"row": [1]})
    with pytest.raises(etl.SpecError, match=message) as caught:
        etl.build(spec_for(tmp_path, ROW, cluster=named))
    assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_a_worker_with_another_release_is_refused_before_any_work(client, tmp_path):
    def release(version):
        import etl

        etl.__version__ = version

    write(tmp_path / "raw" / "a", {"row": [1]})
    odd = next(iter(client.nthreads()))
    client.run(release, "0.0.0", workers=[odd])
    try:
        with pytest.raises(etl.EtlError, match=f"The worker at {odd} has shard-etl 0.0.0, and this build runs"):
            etl.build(spec_for(tmp_path, ROW), client=client)
    finally:
        client.run(release, etl.__version__)
    assert not (tmp_path / "out").exists()


def test_a_worker_that_does_not_reach_the_output_is_refused(client, tmp_path):
    """To each process, /proc/self/cwd is its own working folder."""
    write(tmp_path / "raw" / "a", {"row": [1]})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        with pytest.raises(etl.EtlError, match="does not see what the build writes"):
            etl.build(spec_for(tmp_path, ROW) | {"output": "/proc/self/cwd/private"}, client=client)
    assert not (tmp_path / "private").exists()
    Store(tmp_path).write("shared", b"")
    assert client.submit(preflight.reaches_output, Store(tmp_path), "shared", "").result() is None


def test_a_local_cluster_listens_on_loopback_alone(client):
    import psutil

    assert isinstance(client.cluster, distributed.LocalCluster)
    processes = [psutil.Process(pid) for pid in client.run(lambda: __import__("os").getpid()).values()]
    addresses = {
        own.laddr.ip
        for process in (*processes, psutil.Process())
        for own in process.net_connections()
        if own.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}
