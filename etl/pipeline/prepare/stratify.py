"""Make a random split's shares exact, with a short list of exceptions: identities that go to another part than drawn.

Only a row that no version has had becomes an exception, so no row moves. The new rows make up for whatever the earlier
ones lack, so each stratum's shares hold over the whole history.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare.read import RecordReader
from etl.pipeline.prepare.row_lists import NO_PART, RowList, check_strata, is_among, read_lists
from etl.progress import Progress
from etl.shuffle.keys import mix
from etl.sources.units import Unit
from etl.spec.split import TRAIN
from etl.storage.records import FileRef

Cell = tuple[str, int]
"""A stratum and a part."""
Entry = tuple[int, int, str, int]
"""An identity, its part, a stratum, and its rows in that."""

# Candidates beyond a cell's surplus, since one that stands for several rows may not fit.
_SPARE = 32
_SWEEPS = 4
_LISTS_PER_TASK = 8


def list_rows(units: Sequence[tuple[BuildContext, Unit]], executor: Executor, progress: Progress) -> list[FileRef]:
    """Stage the row lists that these units would have under the exceptions so far."""
    tasks = [
        partial(_list_unit, context, unit)
        for context, unit in units
        if any(file_range.file.split == TRAIN for file_range in unit.ranges)
    ]
    return [ref for part in executor.run("split pre-scan", tasks, progress) for ref in part]


def balance(
    context: BuildContext, new: list[FileRef], kept: list[FileRef], known: list[FileRef], executor: Executor
) -> FileRef | None:
    """The exceptions that balance the rows of the lists `new` and `kept`. No row of `known` or `kept` gets a new one.

    Groups that are not stratified are left as drawn, unless a part would have none.
    """
    split, earlier = context.spec.split, context.boundaries.exceptions
    assert split is not None

    def run(task: partial, refs: list[FileRef]) -> list:
        tasks = [partial(task, refs[first : first + _LISTS_PER_TASK]) for first in range(0, len(refs), _LISTS_PER_TASK)]
        return executor.run("split: balance", tasks, Progress())

    counts: dict[str, np.ndarray] = {}
    for found in run(partial(_count, context), [*kept, *new]):
        counts |= {name: counts.get(name, 0) + rows for name, rows in found.items()}
    check_strata(len(counts), split.stratify)
    if not counts:
        return earlier
    strata = sorted(counts)
    rows = np.array([counts[name] for name in strata])
    # Which fold is held out must change no row's part.
    trained = np.array(split.model_copy(update={"fold": None}).parts) == TRAIN
    surplus = rows - _quotas(rows.sum(axis=1), np.array(split.shares) / sum(split.shares), trained)
    empty = rows.sum(axis=0) == 0 if split.groups else np.zeros(rows.shape[1], np.bool_)
    wanted = {
        (name, part): max(int(extra), 0) + _SPARE
        for name, extras in zip(strata, surplus, strict=True)
        if (split.stratify and extras.any()) or empty.any()
        for part, extra in enumerate(extras)
    }
    taken = list(dict.fromkeys([*known, *kept, *([earlier] if earlier else [])]))
    chosen = _first(run(partial(_candidates, context, wanted, taken), new) if wanted else [], wanted)
    if not chosen:
        return earlier
    identities = np.unique(np.concatenate(list(chosen.values())))
    entries = [entry for found in run(partial(_entries, context, identities), new) for entry in found]
    moves = _Mover(rows, surplus, strata, entries, fills=bool(split.groups)).moves()
    if not moves:
        return earlier
    before = list(read_lists(context.dataset_store, [earlier] if earlier else []))
    identity = np.concatenate([*(old.identity for old in before), np.array(list(moves), np.uint64)])
    part = np.concatenate([*(old.part for old in before), list(moves.values())])
    return RowList.of_identities(identity, part, identity != identity).write(context.pending, "fitted/exceptions")


def _quotas(sizes: np.ndarray, shares: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """The rows that each stratum owes each part: its share, rounded so that the parts' totals are right too.

    Rounding each alone would leave a small split empty where strata are small. Every stratum gets a training row.
    """
    exact = (sizes[:, None] * shares).round(9)
    quotas, owed = np.floor(exact).astype(np.int64), np.zeros(len(shares))
    for stratum in np.argsort(sizes, kind="stable"):
        own, rests = quotas[stratum], exact[stratum] - quotas[stratum]
        claims = np.where(rests > 0, owed + rests, -np.inf)
        if trained.any() and not own[trained].any():
            claims[np.where(trained, claims, -np.inf).argmax()] = np.inf
        own[np.argsort(-claims, kind="stable")[: sizes[stratum] - own.sum()]] += 1
        owed += exact[stratum] - own
    return quotas


class _Mover:
    """Moves identities, in a random order, wherever that brings the strata nearer to their shares.

    With `fills`, every part gets one if that is possible.
    """

    def __init__(
        self, rows: np.ndarray, surplus: np.ndarray, strata: list[str], entries: Iterable[Entry], *, fills: bool
    ) -> None:
        self._surplus, self._held, self._fills = surplus.copy(), rows.sum(axis=0), fills
        # A row of a rare stratum counts for more.
        self._weights = 1 / rows.sum(axis=1)
        places = {name: place for place, name in enumerate(strata)}
        self._drawn: dict[int, int] = {}
        self._rows: dict[int, dict[int, int]] = {}
        for identity, part, name, count in entries:
            self._drawn[identity], by_stratum = part, self._rows.setdefault(identity, {})
            by_stratum[places[name]] = by_stratum.get(places[name], 0) + count
        order = np.array(list(self._drawn), np.uint64)
        self._parts = {identity: self._drawn[identity] for identity in order[np.argsort(mix(order))].tolist()}

    def moves(self) -> dict[int, int]:
        """The new part of each identity that moves."""
        for _ in range(_SWEEPS):
            before = dict(self._parts)
            for identity in before:
                if (costs := self._costs(identity)).min() < -1e-15:
                    self._move(identity, int(costs.argmin()))
            if before == self._parts:
                break
        for part in np.flatnonzero(self._held == 0).tolist() if self._fills else ():
            cheapest = min(self._parts, key=lambda identity: self._costs(identity)[part])
            if np.isfinite(self._costs(cheapest)[part]):
                self._move(cheapest, part)
        return {identity: part for identity, part in self._parts.items() if part != self._drawn[identity]}

    def _costs(self, identity: int) -> np.ndarray:
        """For each part: by how much a move there would raise the squared errors. None may empty a part."""
        here, rows = self._parts[identity], self._rows[identity]
        costs = np.zeros(len(self._held))
        for stratum, count in rows.items():
            surplus = self._surplus[stratum]
            costs += self._weights[stratum] * count * (count + surplus - surplus[here])
        costs[here] = np.inf
        return costs + np.inf if self._fills and self._held[here] == sum(rows.values()) else costs

    def _move(self, identity: int, part: int) -> None:
        here, self._parts[identity] = self._parts[identity], part
        for stratum, count in self._rows[identity].items():
            self._surplus[stratum, [here, part]] += -count, count
            self._held[[here, part]] += -count, count


def _list_unit(context: BuildContext, unit: Unit) -> tuple[FileRef, ...]:
    reader = RecordReader(context, unit, trial=True)
    for _ in reader.assigned(reader.split_request()):
        pass
    return reader.row_lists()


def _lists(context: BuildContext, refs: Sequence[FileRef]) -> Iterable[RowList]:
    return (listed for ref in refs for listed in read_lists(context.store_for(ref.path), [ref]))


def _count(context: BuildContext, refs: list[FileRef]) -> dict[str, np.ndarray]:
    assert context.spec.split is not None
    counts: dict[str, np.ndarray] = {}
    for listed in _lists(context, refs):
        table, split = np.zeros((len(listed.strata), len(context.spec.split.parts)), np.int64), listed.part != NO_PART
        np.add.at(table, (listed.stratum[split], listed.part[split]), listed.rows[split])
        counts |= {
            name: counts.get(name, 0) + rows for name, rows in zip(listed.strata, table, strict=True) if rows.any()
        }
    return counts


def _candidates(
    context: BuildContext, wanted: dict[Cell, int], taken: list[FileRef], refs: list[FileRef]
) -> dict[Cell, np.ndarray]:
    lists = list(_lists(context, refs))
    free = [listed.part != NO_PART for listed in lists]
    for earlier in _lists(context, taken):
        free = [mask & ~earlier.has(listed.identity) for mask, listed in zip(free, lists, strict=True)]
    found = []
    for listed, mask in zip(lists, free, strict=True):
        cells = listed.stratum[mask].astype(np.int64) * 256 + listed.part[mask]
        order = np.argsort(cells, kind="stable")
        present, starts = np.unique(cells[order], return_index=True)
        names = [(listed.strata[cell // 256], cell % 256) for cell in present.tolist()]
        found.append(dict(zip(names, np.split(listed.identity[mask][order], starts[1:]), strict=False)))
    return _first(found, wanted)


def _first(parts: Sequence[dict[Cell, np.ndarray]], wanted: dict[Cell, int]) -> dict[Cell, np.ndarray]:
    """Of each cell, as many identities as are wanted. They are hashes, so the lowest are a random choice."""
    cells = {cell for part in parts for cell in part if cell in wanted}
    return {
        cell: np.unique(np.concatenate([part[cell][: wanted[cell]] for part in parts if cell in part]))[: wanted[cell]]
        for cell in sorted(cells)
    }


def _entries(context: BuildContext, identities: np.ndarray, refs: list[FileRef]) -> list[Entry]:
    return [
        (int(listed.identity[i]), int(listed.part[i]), listed.strata[listed.stratum[i]], int(listed.rows[i]))
        for listed in _lists(context, refs)
        for i in np.flatnonzero(is_among(listed.identity, identities) & (listed.part != NO_PART))
    ]
