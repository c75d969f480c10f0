"""A queue in a dataset's folder, so that scheduled runs work on it one at a time.

A run takes a numbered ticket, and has its turn when no lower ticket is left. It keeps a heartbeat beside the tickets,
so the runs behind it can tell that it has died and remove its ticket. No server holds any of this state.
"""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from etl.errors import EtlError
from etl.storage.heartbeat import STAGING, Beat, Heartbeat, all_beats, remove_beat, this_machine
from etl.storage.records import Record, load_json, validated
from etl.storage.running import running_builds
from etl.storage.store import Store

TURNS = f"{STAGING}/turns"
_TICKET = re.compile(r"\d{8}\.json")
_PAUSE_S = 1.0
# A live run may be silent for this long, as when a request to the store is retried.
_TRUSTED_S = 60.0


class Ticket(Record):
    heartbeat: str
    run: str
    work: str | None
    """Runs with the same `work` would do the same thing."""
    machine: str
    pid: int

    @property
    def has_no_process(self) -> bool:
        return self.machine == this_machine() and not psutil.pid_exists(self.pid)


class AlreadyQueuedError(Exception):
    """An earlier run is waiting to do the same work. It has not started, so it will see all that this one would."""


class Turn:
    def __init__(self, store: Store, run: str, work: str | None = None) -> None:
        self._store, self._queue = store, Store(store.uri(TURNS), store.options)
        self._ticket = Ticket(
            heartbeat=uuid.uuid4().hex[:16], run=run, work=work, machine=this_machine(), pid=os.getpid()
        )
        self._path = ""

    @contextmanager
    def taken(self, on_wait: Callable[[], None], on_dead: Callable[[str], None]) -> Iterator[None]:
        """Wait for earlier runs, and for builds that took no ticket. `on_dead` gets each run that has died."""
        with ExitStack() as stack:
            stack.callback(self._remove_folders)
            stack.callback(self._start_heartbeat().stop)
            self._take_ticket()
            stack.callback(self._return_ticket)
            has_waited = False
            while self._must_wait(on_dead):
                if not has_waited:
                    on_wait()
                has_waited = True
                time.sleep(_PAUSE_S)
            yield

    def check(self) -> None:
        """Raise if this run was silent for so long that another took it for dead."""
        if self._read(self._path) != self._ticket:
            raise EtlError(f"{self._store}: this run was silent for too long, so a later one has taken its turn.")

    def _start_heartbeat(self) -> Heartbeat:
        beat = Beat(build=self._ticket.heartbeat)
        try:
            return Heartbeat(self._queue, beat)
        except FileNotFoundError:  # a run that was ending removed the empty folder
            return Heartbeat(self._queue, beat)

    def _take_ticket(self) -> None:
        while True:
            self._path = f"{max((int(path[:8]) for path in self._paths()), default=0) + 1:08}.json"
            if self._queue.create(self._path, self._ticket.model_dump_json().encode()):
                # The number may have been used and returned since the listing, and then a higher one has its turn.
                if self._paths()[-1:] == [self._path]:
                    return
                self._return_ticket()

    def _return_ticket(self) -> None:
        if self._read(self._path) == self._ticket:
            self._queue.remove(self._path)

    def _must_wait(self, on_dead: Callable[[str], None]) -> bool:
        paths = self._paths()
        self.check()
        if self._path not in paths:
            return True
        earlier = {path: ticket for path in paths if path < self._path and (ticket := self._read(path))}
        if not earlier:
            return bool(running_builds(self._store))
        beats = {beat.build for beat in all_beats(self._queue)}
        alive = {beat.build for beat in running_builds(self._queue, _TRUSTED_S)}
        alive -= {ticket.heartbeat for ticket in earlier.values() if ticket.has_no_process}
        ahead = []
        # A run returns its ticket before it ends its heartbeat, so one that has ended is not taken for dead.
        for path, ticket in earlier.items():
            if self._read(path) != ticket:
                continue
            if ticket.heartbeat in alive:
                ahead.append(ticket)
            else:
                self._queue.remove(path)
                # An earlier attempt of this run may have been unable to return its ticket.
                if ticket.run != self._ticket.run:
                    on_dead(ticket.run)
        for name in beats - alive:
            remove_beat(self._queue, name)
        if self._ticket.work and any(ticket.work == self._ticket.work for ticket in ahead[1:]):
            raise AlreadyQueuedError
        return bool(ahead or running_builds(self._store))

    def _paths(self) -> list[str]:
        return list(filter(_TICKET.fullmatch, self._queue.files()))

    def _read(self, path: str) -> Ticket | None:
        with suppress(FileNotFoundError):
            place = self._queue.place(path)
            return validated(Ticket, load_json(self._queue.read(path), place), place)
        return None

    def _remove_folders(self) -> None:
        for folder in (f"{TURNS}/{STAGING}", TURNS, STAGING):
            self._store.remove_if_empty(folder)
