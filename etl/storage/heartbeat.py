"""A build's heartbeat: a small file that changes every few seconds, and is removed when the build ends."""

import threading
from contextlib import suppress

from etl.errors import DatasetError, StoreError
from etl.storage.records import Record, load_json, validated
from etl.storage.store import Store

STAGING = "_staging"
FOLDER = f"{STAGING}/heartbeats"
INTERVAL_S = 2.0


class Beat(Record):
    build: str
    # The build's folder in the staging area.
    staging: str = ""
    # For a streaming build: the version that its first segment has or will have.
    first_version: int | None = None
    # A count and not a time, so that no two clocks need agree.
    count: int = 0


class Heartbeat:
    def __init__(self, store: Store, beat: Beat) -> None:
        self._store, self._beat, self.path = store, beat, _path(beat.build)
        self._stopped = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._keep_beating, name="etl-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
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
