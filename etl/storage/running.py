"""Find the builds that are running in a dataset's folder."""

import time

from etl.storage.heartbeat import FOLDER, INTERVAL_S, Beat, all_beats
from etl.storage.store import Store

# A build whose heartbeat stays the same for this long was killed.
WATCH_S = 6 * INTERVAL_S
PAUSE_S = 0.25


def running_builds(store: Store, trusted_s: float = 0) -> list[Beat]:
    """Builds whose heartbeat is younger than `trusted_s`, or changes while it is watched, whatever the clocks say."""
    first = {beat.build: beat for beat in all_beats(store)}
    ages = store.ages(FOLDER) if first and trusted_s else {}
    running = {build for build in first if time.time() - ages.get(f"{FOLDER}/{build}.json", (0, 0))[1] < trusted_s}
    latest, deadline = first, time.monotonic() + WATCH_S
    while latest.keys() - running and time.monotonic() < deadline:
        time.sleep(PAUSE_S)
        latest = {beat.build: beat for beat in all_beats(store)}
        running |= {build for build, beat in latest.items() if beat != first.get(build)}
    return [beat for build, beat in latest.items() if build in running]
