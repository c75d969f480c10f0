"""Skip-gram pairs with negative samples, from batches of walks. Only NumPy is needed."""

from typing import Any

import numpy as np
import xxhash

from etl.errors import InputError, suggest


class SkipGram:
    """A `transform` for `Loader` and `Dataset.batches`. `frequencies` is `Dataset.frequencies(feature)`.

    The transform replaces a batch's entries with `center` `[P]`, `context` `[P]` and `negatives` `[P, negatives]`,
    all int64. As in word2vec, each centre looks as far as a number drawn from 1 to `window`, unless `shrink` is
    false, and negatives are drawn in proportion to `frequencies ** power`. With `subsample`, such as 0.001, nodes that
    make up more than about that share of all visits are thinned out first.

    The draws depend on `seed`, the epoch, the step and the walks, so a resumed run repeats them. A filler batch
    gives no pairs.
    """

    def __init__(
        self,
        frequencies: Any,
        *,
        window: int = 10,
        negatives: int = 5,
        power: float = 0.75,
        subsample: float | None = None,
        shrink: bool = True,
        seed: int = 0,
        feature: str = "walk",
    ) -> None:
        counts = np.asarray(frequencies, np.float64)
        if counts.ndim != 1 or not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
            raise InputError("`frequencies` must hold a count for each node, as `Dataset.frequencies` gives them.")
        for name, value, least in (("window", window, 1), ("negatives", negatives, 0), ("seed", seed, 0)):
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
                raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
        if not -8 <= power <= 8:
            raise InputError(f"`power` must be between -8 and 8, not {power!r}.")
        if subsample is not None and not 0 < subsample < 1:
            raise InputError(f"`subsample` must be a share between 0 and 1, or None, not {subsample!r}.")
        self._window, self._negatives, self._shrink = window, negatives, shrink
        self._seed, self._feature = seed, feature
        seen = counts > 0
        self._thresholds, self._aliases = _alias_table(np.power(counts, power, out=np.zeros(len(counts)), where=seen))
        self._survival = None
        if subsample is not None:
            rarity = np.divide(subsample * counts.sum(), counts, out=np.ones(len(counts)), where=seen)
            self._survival = np.sqrt(rarity) + rarity

    def __call__(self, batch: Any) -> Any:
        if self._feature not in batch:
            raise InputError(
                f"The batch has no `{self._feature}`. {suggest(self._feature, batch)} Pass it as `feature`."
            )
        given = batch[self._feature]
        walks = np.ascontiguousarray(given, np.int64)
        if walks.ndim != 2 or walks.max(initial=0) >= len(self._aliases):
            raise InputError(f"`{self._feature}` is not a batch of walks over {len(self._aliases):,} nodes.")
        place = [getattr(batch, "epoch", 0), getattr(batch, "step", 0), xxhash.xxh3_64_intdigest(walks.tobytes())]
        random = np.random.default_rng([self._seed, *place])
        center, context = self._pairs(walks[:0] if getattr(batch, "filler", False) else walks, random)
        picks = random.integers(len(self._aliases), size=(len(center), self._negatives))
        negatives = np.where(random.random(picks.shape) < self._thresholds[picks], picks, self._aliases[picks])
        entries: dict[str, Any] = {"center": center, "context": context, "negatives": negatives}
        if hasattr(given, "new_tensor"):
            import torch

            entries = {name: torch.from_numpy(values) for name, values in entries.items()}
        return batch.holding(entries) if hasattr(batch, "holding") else entries

    def _pairs(self, walks: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        present = walks >= 0
        if self._survival is not None:
            present &= random.random(walks.shape) < self._survival[walks]
        nodes, sizes = walks[present], present.sum(axis=1)
        places, stops = np.arange(len(nodes)), np.repeat(np.cumsum(sizes), sizes)
        reach = random.integers(1, self._window + 1, len(nodes)) if self._shrink else self._window
        firsts = np.maximum(places - reach, stops - np.repeat(sizes, sizes))
        counts = np.minimum(places + reach + 1, stops) - firsts - 1
        centers = np.repeat(places, counts)
        contexts = np.arange(len(centers)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        return nodes[centers], nodes[contexts + (contexts >= centers)]


def _alias_table(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds and aliases, without a loop.

    Lay the light entries' shortfalls end to end, and beside them the heavy entries' surpluses. A light entry is filled
    by the heavy one beside its start. What a heavy entry gives beyond its surplus, the next heavy one gives back to it.
    """
    thresholds = weights * (len(weights) / weights.sum())
    is_heavy = thresholds >= min(1.0, thresholds.max())
    light, heavy = np.flatnonzero(~is_heavy), np.flatnonzero(is_heavy)
    shortfalls = np.concatenate([[0], np.cumsum(1 - thresholds[light])])
    surpluses = np.cumsum(thresholds[heavy] - 1)
    aliases = np.arange(len(weights))
    aliases[light] = heavy[np.searchsorted(surpluses[:-1], shortfalls[:-1], side="right")]
    aliases[heavy[:-1]] = heavy[1:]
    thresholds[heavy] = 1 - (shortfalls[np.searchsorted(shortfalls[:-1], surpluses)] - surpluses)
    return thresholds, aliases
