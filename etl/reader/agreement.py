"""How the ranks of a job come to read one version, although a build may publish while they start."""

import os
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from etl.errors import EtlError, InputError
from etl.reader.epoch.ranks import Ranks, process_group
from etl.storage.manifest import Manifest, read_manifest
from etl.storage.store import Store

_CONNECT = timedelta(seconds=60)
# The readers that this process has made, by place, split and rank. Each rank's nth reader is to agree with the others'.
_made = Counter[tuple[str, str, int]]()


class Agreement:
    """One reader's part in choosing the version."""

    def __init__(self, store: Store, split: str, ranks: Ranks) -> None:
        self._store, self._split, self._ranks = store, split, ranks
        # The key under which the ranks are still to compare their versions.
        self._unchecked: str | None = None

    def choose(self, version: int | None, newest: Callable[[], Manifest]) -> Manifest:
        """The version to read. For ranks that come from a process group, this is a collective call."""
        store, ranks = self._store, self._ranks
        read = newest if version is None else partial(read_manifest, store, version)
        if ranks.world_size > 1 and ranks.origin == "torch.distributed":
            return _gathered(store, process_group(), read, pinned_here=version is not None)
        manifest = read()
        if ranks.world_size == 1 or version is not None:
            return manifest
        reader = str(store), self._split, ranks.rank
        _made[reader] += 1
        key = f"shard-etl/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{store}/{self._split}/{_made[reader]}"
        if (first := _first_choice(key, manifest.version)) is None:
            self._unchecked = key
        return manifest if first in (None, manifest.version) else read_manifest(store, first)

    def check(self, version: int) -> None:
        """Compare versions once a process group has started, if the ranks could not reach each other before."""
        if self._unchecked is None or (first := _first_choice(self._unchecked, version)) is None:
            return
        if first != version:
            raise InputError(
                f"{self._store}: rank {self._ranks.rank} has version {version}, and another rank has {first}. A build "
                "published while the job started. Pass `version`, or make the loader after the process group."
            )
        self._unchecked = None

    def settle(self) -> None:
        """The version now comes from a saved state, which all ranks share."""
        self._unchecked = None


def _first_choice(key: str, version: int) -> int | None:
    """The version of the first rank to get here, through torchrun's or the process group's store. No rank waits."""
    try:
        if os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
            from torch.distributed import TCPStore

            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            shared = TCPStore(*address, timeout=_CONNECT, wait_for_workers=False)
        elif group := process_group():
            shared = group.distributed_c10d._get_default_store()
        else:
            return None
        return int(shared.compare_set(key, "", str(version)))
    except RuntimeError as error:
        raise EtlError(f"The ranks could not agree on a version ({error}). Pass `version` to the loader.") from None


def _gathered(store: Store, group: Any, read: Callable[[], Manifest], *, pinned_here: bool) -> Manifest:
    """All ranks get one version, or all fail."""
    seen: list[Any] = [None] * group.get_world_size()
    try:
        manifest = read()
    except EtlError as error:
        group.all_gather_object(seen, (None, False, str(error)))
        raise
    group.all_gather_object(seen, (manifest.version, pinned_here, None))
    for rank, (_, _, failure) in enumerate(seen):
        if failure:
            raise EtlError(f"Rank {rank} could not open the dataset: {failure}")
    pinned = sorted({number for number, given, _ in seen if given})
    if len(pinned) > 1:
        raise InputError(f"{store}: the ranks ask for different versions, {pinned}. Pass the same `version` on each.")
    # The oldest is the one that every rank is sure to see.
    agreed = pinned[0] if pinned else min(number for number, _, _ in seen)
    return manifest if agreed == manifest.version else read_manifest(store, agreed)
