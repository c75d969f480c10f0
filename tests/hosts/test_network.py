"""The hosts themselves, on which the other tests rely."""

import psutil
import pytest

from tests.hosts.network import network_of

pytestmark = pytest.mark.slow


def test_hosts_share_no_files_and_leave_nothing_behind_after_a_failure(tmp_path):
    def fail():
        with network_of(tmp_path, ["a", "b"]) as network:
            first, second = network.host("a"), network.host("b")
            first.run("touch", "/tmp/own", "/dev/shm/own", "/home/own")
            second.run("sh", "-ec", f"for path in /tmp/own /dev/shm/own /home/own {tmp_path}; do test ! -e $path; done")
            assert first.run("ip", "-4", "route").split()[:3] == ["10.77.0.0/24", "dev", "eth0"]
            assert first.run("ip", "-4", "route").count("\n") == 1
            first.start("sleep", "600")
            started.extend(set(psutil.Process().children(recursive=True)) - before)
            raise KeyError

    before, started = set(psutil.Process().children(recursive=True)), []
    with pytest.raises(KeyError):
        fail()
    assert started
    assert not psutil.wait_procs(started, 30)[1]


def test_a_test_skips_where_namespaces_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.hosts.network._UNSHARE", ["sh", "-c", "echo unshare: Operation not permitted"])
    with pytest.raises(pytest.skip.Exception, match=r"cannot be made here|not installed"), network_of(tmp_path, ["a"]):
        pass
