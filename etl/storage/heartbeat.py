"""A build's heartbeat: a small file that changes every few seconds, and is removed when the build ends."""

import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

from etl.errors import DatasetError, StoreError
from etl.storage.records import Record, load_json, validated
from etl.storage.store import Store, checksum

STAGING = "_staging"
FOLDER = f"{STAGING}/heartbeats"
INTERVAL_S = 2.0
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Beat(Record):
    build: str
    # The build's folder in the staging area.
    staging: str = ""
    # For a streaming build: the version that its first segment has or will have.
    first_version: int | None = None
    # A count and not a time, so that no two clocks need agree.
    count: int = 0
    # Where the build runs, so that the next one there knows at once that it was killed.
    machine: str = ""
    pid: int = 0


_beating: set[tuple[int, str]] = set()


class Heartbeat:
    def __init__(self, store: Store, beat: Beat) -> None:
        self._store, self.path, self.staging = store, _path(beat.build), beat.staging
        self._beat = beat.model_copy(update={"machine": this_machine(), "pid": os.getpid()})
        self._stopped = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._keep_beating, name="etl-heartbeat", daemon=True)
        self._thread.start()
        _beating.add((os.getpid(), beat.build))

    def stop(self) -> None:
        _beating.discard((os.getpid(), self._beat.build))
        self._stopped.set()
        self._thread.join()
        remove_beat(self._store, self._beat.build)

    def _keep_beating(self) -> None:
        while not self._stopped.wait(INTERVAL_S):
            # If the store stays unreachable, the build's own writes will report it.
            with suppress(StoreError, FileNotFoundError):
                self._write()

    def _write(self) -> None:
        self._beat = self._beat.model_copy(update={"count": self._beat.count + 1})
        self._store.write(self.path, self._beat.model_dump_json().encode(), durable=False)


def is_beating_here(beat: Beat) -> bool:
    return (os.getpid(), beat.build) in _beating


def this_machine() -> str:
    """A digest that is equal only where process ids mean the same. Containers and cloned machines may share a name."""
    boot = _BOOT_ID.exists() and _BOOT_ID.read_text()
    namespace = Path("/proc/self/ns/pid")
    return checksum(f"{socket.gethostname()} {boot} {namespace.exists() and namespace.readlink()}".encode())


def read_beat(store: Store, build: str) -> Beat | None:
    try:
        data = store.read(_path(build))
    except FileNotFoundError:
        return None
    place = store.place(_path(build))
    try:
        return validated(Beat, load_json(data, place), place)
    except DatasetError:  # a power cut can leave half of one
        return Beat(build=build)


def all_beats(store: Store) -> list[Beat]:
    """The heartbeats of running builds, and of builds that were killed."""
    names = [path.removeprefix(f"{FOLDER}/") for path in store.files(FOLDER)]
    beats = (read_beat(store, name.removesuffix(".json")) for name in names if name.endswith(".json"))
    return [beat for beat in beats if beat and f"{beat.build}.json" in names]


def remove_beat(store: Store, build: str) -> None:
    store.remove(_path(build))
    store.remove_if_empty(FOLDER)


def _path(build: str) -> str:
    return f"{FOLDER}/{build}.json"
