"""A weighted loader's states: where an epoch begins, and how a saved one goes on under other weights or ranks."""

from collections.abc import Sequence
from itertools import chain

from etl.errors import InputError
from etl.reader.catalog import Catalog
from etl.reader.epoch.mixed import STREAMS_BYTES, block_bytes
from etl.reader.epoch.order import WINDOW_BLOCKS
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.state import Earlier, Mix, Place, State
from etl.reader.mixing import plan
from etl.reader.mixing.earlier import unread_rows
from etl.reader.mixing.places import fits, skipped, undealt
from etl.reader.mixing.steps import MixedSteps
from etl.reader.mixing.weights import Weighting, row_parts

# Each pass of a source that has several buckets is a stretch of the plan, which is held in memory.
_MOST_PASSES = 10_000


class Mixer:
    """A catalog under one loader's weights. `step_rows` is the most rows of all ranks in a step, for each bucket."""

    def __init__(self, catalog: Catalog, weighting: Weighting, step_rows: Sequence[int]) -> None:
        self._catalog, self._step_rows = catalog, tuple(step_rows)
        self.shares = weighting.shares(catalog)
        self.parts = row_parts(catalog, self.shares)
        self.epoch_rows = (weighting.epoch_rows or sum(catalog.bucket_rows)) if any(self.parts) else 0
        self._sizes = [[bucket.rows for bucket in source.buckets] for source in catalog.sources.values()]
        self.length = plan.epoch_steps(self._sizes, self.parts, self.epoch_rows, step_rows)
        self._planned: tuple[object, list[list[plan.Portion]]] = None, []

    @property
    def repeats(self) -> dict[str, float]:
        """How many times an epoch reads each source."""
        return {
            name: part and self.epoch_rows * part / sum(self.parts) / source.rows
            for (name, source), part in zip(self._catalog.sources.items(), self.parts, strict=True)
        }

    def first_epoch(self, lanes: int) -> tuple[list[int], list[int]]:
        """The rows and the steps of each bucket in the first epoch."""
        rows, steps = [0] * len(self._step_rows), [0] * len(self._step_rows)
        for portion in chain.from_iterable(self._plan(self._first(), lanes)):
            rows[portion.bucket] += sum(portion.rows)
            steps[portion.bucket] += portion.steps
        return rows, steps

    def steps(self, state: State, mix: Mix, ranks: Ranks) -> MixedSteps:
        return MixedSteps(self._sizes, self._plan(mix, state.lanes), state, mix, ranks)

    def start(self, fresh: State, before: State | None) -> State:
        """The start of `fresh`'s epoch. An epoch since `before` counts as far as it was read, or whole if not begun."""
        if before is None or before.mix is None or before.epoch >= fresh.epoch:
            mix, epoch = self._first(), 0
        else:
            mix, epoch = self._replanned(before.mix, self.epoch_rows), before.epoch + any(before.consumed)
        for _ in range(epoch, fresh.epoch):
            quotas = plan.source_quotas(mix.rows, mix.parts, mix.owed)
            places = tuple(
                tuple(map(skipped, own, sizes, plan.advanced(sizes, begun, quota)))
                for own, sizes, begun, quota in zip(mix.places, self._sizes, mix.begun, quotas, strict=True)
            )
            mix = self._replanned(mix.model_copy(update={"places": places}), self.epoch_rows)
        return fresh.model_copy(update={"mix": mix})

    def finished(self, state: State, mix: Mix) -> State:
        """`state` as the end of its epoch, with the same places."""
        consumed = (self.epoch_rows, *state.consumed[1:])
        return state.model_copy(update={"consumed": consumed, "mix": self._replanned(mix, 0, whole=False)})

    def resumed(self, saved: State, lanes: int) -> State:
        """Go on from a state. Under the same options its plan stands, and under others the rest is planned anew."""
        mix = self._of_unweighted(saved) if saved.mix is None else self._matched(saved, saved.mix)
        done, planned = sum(saved.consumed), (mix.parts, mix.epoch_rows, mix.step_rows)
        if done and planned == (self.parts, self.epoch_rows, self._step_rows):
            return saved.model_copy(update={"mix": mix})
        mix = self._replanned(mix, max(0, self.epoch_rows - done), whole=not done)
        return saved.model_copy(update={"mix": mix, "lanes": lanes if done or saved.between_epochs else saved.lanes})

    def _plan(self, mix: Mix, lanes: int) -> list[list[plan.Portion]]:
        if self._planned[0] != (key := (mix.begun, mix.owed, mix.rows, mix.whole, lanes)):
            quotas = plan.source_quotas(mix.rows, mix.parts, mix.owed)
            found = plan.stretches(self._sizes, mix.begun, quotas, mix.step_rows)
            self._planned = key, plan.lengthened(found, self.length, lanes) if mix.whole else found
        return self._planned[1]

    def _first(self) -> Mix:
        sources = self._catalog.sources
        buckets = [bucket for source in sources.values() for bucket in source.buckets]
        # A lane holds a window of each source in each bucket, and a block of each stream of its segments.
        blocks = max(1, STREAMS_BYTES // max(1, block_bytes(buckets)))
        return Mix(
            sources={name: source.content for name, source in sources.items()},
            window_blocks=min(WINDOW_BLOCKS, blocks),
            streams=blocks,
            parts=self.parts,
            epoch_rows=self.epoch_rows,
            step_rows=self._step_rows,
            rows=self.epoch_rows,
            whole=True,
            owed=(0,) * len(sources),
            begun=tuple((0,) * len(sizes) for sizes in self._sizes),
            places=tuple((Place(),) * len(sizes) for sizes in self._sizes),
        )

    def _replanned(self, mix: Mix, rows: int, *, whole: bool = True) -> Mix:
        """A plan for `rows` more, from the places of `mix`. Under the same weights, shortfalls carry over."""
        places = tuple(tuple(map(undealt, own)) for own in mix.places)
        begun = tuple(tuple(place.taken for place in own) for own in places)
        owed = (0,) * len(places)
        if mix.parts == self.parts:
            given = [sum(now) - sum(then) for now, then in zip(begun, mix.begun, strict=True)]
            owed = tuple(
                debt + part * sum(given) - count * sum(mix.parts)
                for debt, part, count in zip(mix.owed, mix.parts, given, strict=True)
            )
        options = {"parts": self.parts, "epoch_rows": self.epoch_rows, "step_rows": self._step_rows}
        found = {"rows": rows, "whole": whole, "owed": owed, "begun": begun, "places": places}
        earlier = mix.earlier
        if earlier and all(
            sum(taken) >= (earlier.epoch + 1) * sum(own) for taken, own in zip(begun, self._sizes, strict=True)
        ):
            found["earlier"] = None
        return mix.model_copy(update=options | found)

    def _matched(self, saved: State, mix: Mix) -> Mix:
        """The saved places, for this catalog's sources. One that has been added since starts at its beginning."""
        first, names = self._first(), list(mix.sources)
        lists = mix.parts, mix.owed, mix.begun, mix.places
        if any(len(entries) != len(names) for entries in lists):
            raise InputError("The loader state is damaged: `mix` does not have one entry for each of its sources.")
        if names != list(first.sources):
            kept = dict(zip(names, mix.places, strict=True))
            places = tuple(kept.get(name, new) for name, new in zip(first.sources, first.places, strict=True))
            changed = {"sources": first.sources, "places": places, "parts": (), "begun": first.begun}
            mix = mix.model_copy(update=changed)
        for name, own, begun, sizes in zip(mix.sources, mix.places, mix.begun, self._sizes, strict=True):
            if not len(own) == len(begun) == len(sizes) or not all(map(fits, own, sizes, [saved.lanes] * len(sizes))):
                raise InputError(f"The loader state is damaged: its place in `{name}` does not fit {sizes} rows.")
        return mix

    def _of_unweighted(self, saved: State) -> Mix:
        """Each source has had a pass for each unweighted epoch. In the last, it goes on with the rows that are left."""
        earlier = Earlier.model_validate(saved.model_dump()) if any(saved.consumed) else None
        unread = unread_rows(self._catalog, earlier) if earlier else self._sizes
        places = tuple(
            tuple(
                Place((saved.epoch + 1) * size - rest, ((0, rest),) if 0 < rest < size else ())
                for size, rest in zip(sizes, rests, strict=True)
            )
            for sizes, rests in zip(self._sizes, unread, strict=True)
        )
        return self._first().model_copy(update={"places": places, "parts": (), "earlier": earlier})


def checked_mixer(catalog: Catalog, weighting: Weighting, step_rows: Sequence[int]) -> Mixer:
    """A loader's mixer. Raises InputError for weights that cannot be met."""
    if catalog.followed is not None:
        raise InputError(
            f"{catalog.store}: weights need all of each source, and `follow` reads rows as the build adds them. "
            "Leave `follow` out once the build has ended, or read each row once, with `weights=False` alone."
        )
    weighting.check_rows(catalog)
    mixer = Mixer(catalog, weighting, step_rows)
    sizes = {name: [bucket.rows for bucket in source.buckets] for name, source in catalog.sources.items()}
    cut = {name: repeats for name, repeats in mixer.repeats.items() if plan.spans_buckets(sizes[name])}
    if sum(cut.values()) > _MOST_PASSES:
        name = max(cut, key=cut.__getitem__)
        raise InputError(
            f"{catalog.store}: an epoch would read {f'`{name}`' if name else 'the split'} {cut[name]:,.0f} times, and "
            f"with buckets it has room for {_MOST_PASSES:,} passes. Lower the weight, or `epoch_rows`."
        )
    return mixer
