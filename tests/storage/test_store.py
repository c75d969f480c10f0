"""What a Store promises, on local disk, S3 and GCS."""

import errno
import json
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from etl.errors import InputError, StoreError
from etl.storage.filesystems import absolute, without_secrets
from etl.storage.store import Store
from tests.servers import fresh_root


@pytest.fixture
def store(store_root):
    return store_root.store


def race(store, path, runners=6):
    """Exactly one creator wins, and the file is that one's."""
    start = threading.Barrier(runners)

    def create(number):
        start.wait()
        return store.create(path, bytes([number]) * 1000)

    with ThreadPoolExecutor(runners) as pool:
        (winner,) = (number for number, won in enumerate(pool.map(create, range(runners))) if won)
    assert store.read(path) == bytes([winner]) * 1000


def test_files_and_ranges_come_back(store):
    store.write("a/b.bin", b"0123456789")
    store.write("a/empty", b"")
    copy = pickle.loads(pickle.dumps(store))
    assert [copy.read("a/b.bin", *span) for span in [(), (2, 5), (0, 1), (7,), (4, 4), (8, 99)]] == [
        b"0123456789",
        b"234",
        b"0",
        b"789",
        b"",
        b"89",
    ]
    assert [store.read_buffer("a/b.bin", 7, size).to_pybytes() for size in (2, 9)] == [b"78", b"789"]
    assert (store.size("a/b.bin"), store.read("a/empty")) == (10, b"")


def test_a_missing_file_or_folder(store):
    for attempt in (store.read, store.size, lambda path: store.read_buffer(path, 0, 1)):
        with pytest.raises(FileNotFoundError):
            attempt("absent")
    store.remove("absent")
    assert store.files("absent") == []


def test_of_racing_creators_exactly_one_wins(store):
    rounds = 30 if store.is_local else 4
    for number in range(rounds):
        race(store, f"m/{number}")
    assert len(store.files("m")) == rounds


def test_creating_is_exclusive_on_a_mount_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", refuse)
    for number in range(10):
        race(Store(tmp_path), f"m/{number}")
    assert not list(tmp_path.glob("m/.draft*"))


def test_creating_an_empty_file_overwrites_nothing(store):
    assert store.create("a", b"first")
    assert not store.create("a", b"")
    assert store.read("a") == b"first"


def test_an_interrupted_draft_publishes_nothing(store):
    def interrupted():
        with store.draft("shards") as draft:
            draft.write(bytes(9 << 20))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert store.files() == []


def test_a_draft_of_several_parts_arrives_whole(store):
    data = os.urandom(17 << 20)
    with store.draft("shards") as draft:
        draft.write(data)
        assert "shards/a" not in store.files()
        draft.publish("shards/a")
    assert store.files() == ["shards/a"]
    assert store.read("shards/a") == data


@pytest.mark.parametrize("name", ["a[1]", "a*", "a?", "a#b", "a 1%20é"])
def test_a_name_is_never_a_pattern(store, name):
    others = ["a1/x", "f/a", "f/a1"]
    for path in [*others, f"f/{name}", f"{name}/x"]:
        store.write(path, path.encode())
    assert store.read(f"f/{name}") == f"f/{name}".encode()
    assert store.files(name) == [f"{name}/x"]
    store.remove(f"f/{name}")
    store.remove_tree(name)
    assert store.files() == others


def test_a_folder_is_not_a_prefix_of_its_neighbours(store):
    for path in ("run/a", "run2/a", "run.txt"):
        store.write(path, b"x")
    store.remove_tree("run")
    assert store.files() == ["run.txt", "run2/a"]


def test_an_object_replaced_by_another_process_is_read_afresh(store_root, store):
    store.write("f/a", b"short")
    assert (store.files("f"), store.size("f/a"), store.read("f/a")) == (["f/a"], 5, b"short")
    # A filesystem object of its own, which cannot clear the first one's caches.
    other = Store(store_root.uri, {**store_root.options, "skip_instance_cache": True})
    other.write("f/a", b"a good deal longer")
    other.write("f/b", b"")
    assert (store.files("f"), store.size("f/a"), store.read("f/a")) == (["f/a", "f/b"], 18, b"a good deal longer")


def test_a_failure_names_its_place(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=f"{tmp_path}/file"):
        Store(tmp_path).write("file/below", b"x")
    with pytest.raises(InputError, match="cannot open `nosuch://`"):
        Store("nosuch://place").read("a")


@pytest.mark.parametrize(
    ("uri", "start", "expected"),
    [
        ("b/../c", "/a", "/a/c"),
        ("file:///x/", "/a", "/x"),
        ("s3://bucket/x/", "/a", "s3://bucket/x"),
        ("x", "s3://bucket/a/", "s3://bucket/a/x"),
    ],
)
def test_absolute(uri, start, expected):
    assert absolute(uri, start) == expected


def test_secrets_are_left_out_of_messages():
    assert without_secrets("sftp://me:pa55@host/a?token=abc") == "sftp://me@host/a"


FORKING = """
import gc, json, os, sys, weakref
from etl.storage.store import Store

store = Store(sys.argv[1], json.loads(sys.argv[2]))
store.write("a", b"1")
held = weakref.ref(store.locate("a")[0])
if os.fork() == 0:
    store.read("a")
    gc.collect()
    os._exit(held() is None)
print(os.wait()[1], store.read("a"))
"""


@pytest.mark.slow
def test_a_forked_child_does_not_close_its_parents_connections(s3_endpoint):
    root = fresh_root("s3", s3_endpoint)
    done = subprocess.run(
        [sys.executable, "-c", FORKING, root.uri, json.dumps(root.options)], capture_output=True, text=True
    )
    assert (done.stdout, "different loop" in done.stderr) == ("0 b'1'\n", False)
