"""Claim a staging folder. A build takes over a dead build's, to resume, but never shares a running one's."""

import os
import time
import uuid

import psutil

from etl.storage import running
from etl.storage.heartbeat import Beat, Heartbeat, all_beats, is_beating_here, read_beat, this_machine
from etl.storage.store import Store


def claim_staging(store: Store, beat: Beat) -> Heartbeat:
    """Start the heartbeat. Its `staging` is the folder that `beat` asks for, or a new one if that is in use."""
    earlier = [other for other in all_beats(store) if other.staging == beat.staging]
    if not _any_alive(store, earlier):
        heartbeat, known = Heartbeat(store, beat), {beat.build, *(other.build for other in earlier)}
        try:
            # Of two builds that start together, at least one sees the other now.
            if not any(other.staging == beat.staging and other.build not in known for other in all_beats(store)):
                return heartbeat
        except BaseException:
            heartbeat.stop()
            raise
        heartbeat.stop()
    return Heartbeat(store, beat.model_copy(update={"staging": uuid.uuid4().hex[:16]}))


def _any_alive(store: Store, beats: list[Beat]) -> bool:
    """Whether any of the builds is running. Unless its process is known to have ended, its heartbeat is watched."""
    if any(is_beating_here(beat) for beat in beats):
        return True
    watched, deadline = [beat for beat in beats if not _has_ended(beat)], time.monotonic() + running.WATCH_S
    while watched and time.monotonic() < deadline:
        time.sleep(running.PAUSE_S)
        latest = [read_beat(store, beat.build) for beat in watched]
        if any(now and now != before for now, before in zip(latest, watched, strict=True)):
            return True
        watched = list(filter(None, latest))
    return False


def _has_ended(beat: Beat) -> bool:
    if beat.machine != this_machine():
        return False
    try:
        return beat.pid == os.getpid() or psutil.Process(beat.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
