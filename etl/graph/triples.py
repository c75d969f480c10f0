"""Filtered negatives for batches of knowledge-graph triples. Only NumPy is needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from etl.errors import InputError, listed, suggest

_SIDES = {"head": (0,), "tail": (2,), "both": (0, 2)}
# After this many draws that were all true triples, the entities that remain are listed.
_DRAWS = 32
_READ_ROWS = 1 << 16
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


class NegativeTriples:
    """A `transform` for `Loader` and `Dataset.batches`, which adds `negative_head` and `negative_tail`.

    Both are int64 `[B, negatives]`. A negative is its triple with the head or the tail replaced by a random entity of
    the training split. It is never that triple itself, nor one of the splits named in `known`, which are read once and
    take 8 bytes a triple. `features` names the head, the relation and the tail.

    The draws depend on `seed`, the epoch, the step and the triples, so a resumed run repeats them.
    """

    def __init__(
        self,
        data: Any,
        *,
        negatives: int = 1,
        corrupt: str = "both",
        known: Sequence[str] = ("train",),
        seed: int = 0,
        features: Sequence[str] = ("head", "relation", "tail"),
    ) -> None:
        for name, value, least in (("negatives", negatives, 1), ("seed", seed, 0)):
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
                raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
        if corrupt not in _SIDES:
            raise InputError(f"`corrupt` must be one of {listed(list(_SIDES))}, not {corrupt!r}.")
        if isinstance(known, str) or "train" not in known:
            raise InputError(f"`known` must be a list of splits that includes `train`, not {known!r}.")
        _check_features(data, features)
        self._negatives, self._sides, self._seed, self._features = negatives, _SIDES[corrupt], seed, tuple(features)
        self._entities = np.flatnonzero(data.frequencies(features[0]))
        self._known, filled = np.empty(sum(map(data.rows, known)), np.uint64), 0
        for split in known:
            whole = {"shuffle": False, "rank": 0, "world_size": 1}
            for batch in data.batches(split, batch_size=_READ_ROWS, columns=self._features, **whole):
                hashes = _hashes(self._triples(batch))
                self._known[filled : filled + len(hashes)] = hashes
                filled += len(hashes)
        self._known.sort()

    def __call__(self, batch: Any) -> Any:
        triples = self._triples(batch)
        place = [getattr(batch, "epoch", 0), getattr(batch, "step", 0), xxhash.xxh3_64_intdigest(triples.tobytes())]
        random = np.random.default_rng([self._seed, *place])
        drawn = np.repeat(triples, self._negatives, axis=0)
        own, sides, rows = _hashes(drawn), random.choice(self._sides, len(drawn)), np.arange(len(drawn))
        for _ in range(_DRAWS):
            drawn[rows, sides[rows]] = random.choice(self._entities, len(rows))
            if not len(rows := rows[self._is_true(drawn[rows], own[rows])]):
                break
        for number, side in sorted({(row // self._negatives, sides[row]) for row in rows.tolist()}):
            waiting = rows[(rows // self._negatives == number) & (sides[rows] == side)]
            drawn[waiting] = random.choice(self._all_negatives(triples[number], side), len(waiting))
        shaped = drawn.reshape(len(triples), self._negatives, 3)
        entries: dict[str, Any] = {"negative_head": shaped[..., 0].copy(), "negative_tail": shaped[..., 2].copy()}
        if hasattr(batch[self._features[0]], "new_tensor"):
            import torch

            entries = {name: torch.from_numpy(values) for name, values in entries.items()}
        return batch.holding({**batch, **entries}) if hasattr(batch, "holding") else {**batch, **entries}

    def _triples(self, batch: Any) -> np.ndarray:
        if absent := [name for name in self._features if name not in batch]:
            raise InputError(f"The batch has no {listed(absent)}. Add that to the loader's `columns`.")
        return np.column_stack([np.asarray(batch[name], np.int64) for name in self._features])

    def _is_true(self, triples: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Equal hashes of unequal triples can only cost a negative, and never let a true triple through."""
        hashes = _hashes(triples)
        return (hashes == own) | (self._known.take(self._known.searchsorted(hashes), mode="clip") == hashes)

    def _all_negatives(self, triple: np.ndarray, wanted_side: int) -> np.ndarray:
        """Those on the wanted side or, where every entity makes a true triple there, on the other."""
        for side in sorted(self._sides, key=lambda side: side != wanted_side):
            others = np.tile(triple, (len(self._entities), 1))
            others[:, side] = self._entities
            if len(others := others[~self._is_true(others, _hashes(triple[None]))]):
                return others
        remedy = ' Pass `corrupt="both"`.' if len(self._sides) == 1 else ""
        raise InputError(f"The triple with the ids {triple.tolist()} has no negative: all are true triples.{remedy}")


def _check_features(data: Any, features: Sequence[str]) -> None:
    if isinstance(features, str) or len(features) != 3:
        raise InputError(f"`features` must name a head, a relation and a tail, not {features!r}.")
    for name in features:
        if name not in data.features:
            raise InputError(f"There is no feature `{name}`. {suggest(name, data.features)} Pass it in `features`.")
        if (info := data.features[name]).layout != "fixed" or info.shape or not info.cardinalities:
            raise InputError(f"Feature `{name}` must give one id a row, as a `category` with `column` does.")
    head, _, tail = (data.features[name].options.get("shared") for name in features)
    if head is None or head != tail:
        raise InputError(f"`{features[0]}` and `{features[2]}` need one vocabulary. Give both `shared: entities`.")


def _hashes(triples: np.ndarray) -> np.ndarray:
    return triples.astype(np.uint64) @ _MULTIPLIERS
