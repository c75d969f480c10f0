"""An exact, resumable epoch of NumPy batches. docs/training.md is the manual."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from etl.errors import InputError
from etl.reader.agreement import Agreement
from etl.reader.arguments import Count, Index, Integer, checked
from etl.reader.batch import ROW_MASK, Batch, BatchBuilder, Extras, Hooks, PixelTransform
from etl.reader.catalog import Catalog
from etl.reader.epoch.ranks import find_ranks
from etl.reader.epoch.sizing import Sizing
from etl.reader.epoch.state import State, parse_state
from etl.reader.fetch import Fetch, FetchState
from etl.reader.follow import first_catalog, first_manifest, last_catalog, next_catalog
from etl.reader.mixing.steps import MixedStep
from etl.reader.mixing.weights import Weighting
from etl.reader.resume import catalog_of
from etl.reader.schedule import ReadOptions, Schedule
from etl.reader.stats import Stats
from etl.reader.threads import Prefetcher
from etl.storage.filesystems import Options
from etl.storage.manifest import read_manifest
from etl.storage.store import Store


class Batches:
    """One rank's batches of a split. Each `for` loop over it is one epoch, and the next loop is the next epoch.

    All ranks take `len(self)` steps, which together hold every row once, or each source's share under weights.
    Sizes are maxima for one rank. Give at least one of the first three options.

    - `batch_size`: the rows in a batch, or a list with a size for each bucket.
    - `max_tokens`, `max_seconds`: the tokens or the audio in a batch, padding included.
    - `quadratic_seconds`: with q, a clip of s seconds counts as s + s²/q against `max_seconds`, as attention costs.
    - `pad_to_multiple_of`: round the width of variable-length columns up to a multiple of this.
    - `fixed_shape`: give all batches of a bucket one shape, and add `row_mask`.
    - `columns`: the only names to put in the batch. This saves decoding, but blocks are still fetched whole.
    - `transform`: a function that is applied to each batch.
    - `mask_key`: add a boolean for each row under this key, which is false for a stand-in row.
    - `cu_seq_lens`: add the bounds of packed documents under this name, for a model of your own.
    - `attention_arguments`: add `use_cache`, `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`,
      with which a model of transformers keeps packed documents apart.
    - `source`: read only this one of the spec's `sources`.
    - `weights`: a number for every source, in place of the spec's. 0 leaves one out, and `False` reads each row once.
    - `temperature`: in place of weights, weigh each source by its size to the power of 1 / `temperature`.
    - `epoch_rows`: the rows of a weighted epoch, on all ranks together. By default, as many as the split has.
    - `shuffle`: by default only `train` is shuffled.
    - `seed`: must be the same on every rank.
    - `rank`, `world_size`: detected unless given.
    - `lanes`: by default the world size. Fix it to get the same global batches on any number of ranks.
    - `version`: the dataset's version, by default the newest.
    - `vocabulary_version`: ids that are newer than this version become unknown.
    - `follow`: read a `--stream` build while it runs.
    - `storage_options`: passed to the fsspec filesystem.
    - `fetch`: a `Fetch`, for the read-ahead and the cache.
    """

    # What the steps of the current catalog are counted from.
    _start: State
    # Where this epoch was entered: at its beginning, or at a loaded state.
    _entered: tuple[Schedule, State]
    # Where the next pass begins, if not after the last delivered batch.
    _restart: tuple[Schedule, State] | None

    def __init__(
        self,
        uri: str | os.PathLike[str],
        split: str = "train",
        *,
        batch_size: int | Sequence[int] | None = None,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        quadratic_seconds: float | None = None,
        pad_to_multiple_of: int | None = None,
        fixed_shape: bool = False,
        columns: Sequence[str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        mask_key: str | None = None,
        cu_seq_lens: bool = False,
        attention_arguments: bool = False,
        source: str | None = None,
        weights: Mapping[str, float] | Literal[False] | None = None,
        temperature: float | None = None,
        epoch_rows: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        lanes: int | None = None,
        version: int | None = None,
        vocabulary_version: int | None = None,
        follow: bool = False,
        storage_options: Options | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise InputError(f"`transform` must be a function of a batch, not {transform!r}.")
        if fetch is not None and not isinstance(fetch, Fetch):
            raise InputError(f"`fetch` must be a `Fetch(...)`, not {fetch!r}.")
        sizing = Sizing(batch_size, max_tokens, max_seconds, pad_to_multiple_of, quadratic_seconds)
        weighting = Weighting(weights, temperature, epoch_rows)
        self._transform = transform
        weighs_rows = mask_key is not None
        mask_key = ROW_MASK if fixed_shape and mask_key is None else mask_key
        extras = Extras(mask_key, bool(cu_seq_lens), bool(attention_arguments))
        self._ranks = find_ranks(rank, world_size)
        lanes = checked("lanes", lanes, Count | None) or self._ranks.world_size
        self._options = ReadOptions(
            sizing, weighting, extras, self._ranks, lanes, columns, vocabulary_version, bool(fixed_shape), weighs_rows
        )
        self._pinned = checked("version", version, Count | None)
        fetch = fetch or Fetch()
        self._fetch_state, self._silence_s = FetchState(fetch), fetch.silence_s
        store = Store(uri, storage_options, timeout_s=fetch.timeout_s)
        newest = partial(first_manifest, store, fetch.silence_s) if follow else partial(read_manifest, store)
        self._agreement = Agreement(store, split, self._ranks)
        manifest = self._agreement.choose(self._pinned, newest)
        self._follows = follow
        if follow and manifest.first_version is not None:
            # The version only identifies the build, whose later rows are in later versions.
            self._pinned = None
        catalog = (
            first_catalog(store, manifest, split, source) if follow else Catalog(store, manifest, split, source=source)
        )
        weighting.check(catalog)
        self._use_catalog(catalog)
        # Counts the calls of `_seek`, which end any pass in progress.
        self._seeks = 0
        self._open_passes = 0
        shuffle = split == "train" if shuffle is None else shuffle
        self._seek(self._schedule.weighted(self._schedule.start(0, shuffle, checked("seed", seed, Integer)), None))

    @property
    def _catalog(self) -> Catalog:
        return self._schedule.catalog

    @property
    def version(self) -> int:
        return self._catalog.version

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.world_size

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The most rows in one rank's batch, for each bucket."""
        return self._schedule.batch_sizes

    @property
    def epoch(self) -> int:
        """The epoch in progress. The number goes up as an epoch's last batch is delivered."""
        return self._start.epoch

    @property
    def step(self) -> int:
        """Batches delivered in this epoch, those before a resume included."""
        return self._step

    @property
    def steps_left(self) -> int:
        """Batches still to come in this epoch."""
        self._check_has_length()
        return self._start.step + len(self._schedule.steps(self._start)) - self._step

    @property
    def weights(self) -> dict[str, float] | None:
        """The share that each source is to get. None if an epoch has each row once."""
        return None if self._start.mix is None else dict(self._schedule.mixer.shares)

    @property
    def passes(self) -> dict[str, float] | None:
        """Under weights: how many times all ranks together have read each source, before a resume too."""
        if (mix := self._position().mix) is None:
            return None
        sources = zip(self._catalog.sources.items(), mix.places, strict=True)
        return {name: sum(place.taken for place in places) / (own.rows or 1) for (name, own), places in sources}

    @property
    def stats(self) -> Stats:
        return self._fetch_state.stats

    def __len__(self) -> int:
        """The steps of a whole epoch. A resume does not shorten it, as trainers ask once and keep the answer."""
        self._ranks.check_current()
        self._check_has_length()
        if (mix := self._start.mix) is not None:
            # The epoch after a resume can need more steps, if that has left a pass uneven between buckets.
            return max(self._schedule.mixer.length, self._step + self.steps_left if mix.whole else 0)
        return len(self._schedule.steps(self._schedule.start(0, False, 0)))

    def __iter__(self) -> Iterator[Any]:
        """Yield the rest of the epoch.

        Training goes on where a pass was left. A pass that took a single batch was only a look, and one over an
        unshuffled held-out split was part of an evaluation: after those, the next begins where they began.
        """
        self._ranks.check_current()
        self._agreement.check(self.version)
        began = self._restart or (self._schedule, self._position())
        self._go_to(*began)
        seeks, asked_at = self._seeks, time.perf_counter()
        self._open_passes += 1
        try:
            while (yield from self._read_catalog(began, seeks, asked_at)):
                asked_at = time.perf_counter()
                self._check_no_seek(seeks)
                self._use_catalog(next_catalog(self._catalog, self._silence_s))
                self._set_start(self._schedule.continued(self._start, self._step))
        finally:
            self._open_passes -= 1

    def _read_catalog(self, began: tuple[Schedule, State], seeks: int, asked_at: float) -> Generator[Any, None, bool]:
        """Yield the rest of the current catalog. Returns whether the epoch continues in a later version."""
        clock, start = asked_at, self._start
        continues = self._catalog.followed is not None and not self._catalog.manifest.complete
        steps, hooks, consumed = self._schedule.steps(start), self._hooks(), list(start.consumed)
        last, trains = start.step + len(steps), start.shuffle or self._catalog.split == "train"
        if not steps:
            if not continues:
                self._end_epoch(start)
            return continues
        schedule, pixels = self._schedule, self._transform if isinstance(self._transform, PixelTransform) else None
        builder = BatchBuilder(
            self._catalog,
            schedule.columns,
            self._fetch_state,
            self._ranks,
            schedule.shapes,
            self._options.extras,
            pixels,
        )
        with closing(Prefetcher(builder.batches(start, steps, hooks.prepare))) as prefetcher:
            for number in range(start.step + 1, last + 1):
                self._check_no_seek(seeks)
                ready = next(prefetcher)
                batch = hooks.deliver(ready.prepared)
                ready.step.advance(consumed)
                self._start, self._step, self._consumed = start, number, consumed
                if ready.sources and isinstance(ready.step, MixedStep):
                    self._places = ready.step.places
                    self.stats.add_sources(*ready.sources)
                self._restart = None if trains and number > began[1].step + 1 else began
                if number == last and not continues:
                    self._end_epoch(start)
                now = time.perf_counter()
                self.stats.add_batch(ready.rows, ready.items, ready.padding_items, now - asked_at, now - clock)
                clock = now
                yield batch
                asked_at = time.perf_counter()
        return continues

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. It begins at the top or, in the epoch of a loaded state, at that state."""
        start = self._start
        if (epoch := checked("epoch", epoch, Index)) == start.epoch:
            if not self._open_passes:
                self._go_to(*self._entered)
            return
        chosen = self._schedule.start(epoch, start.shuffle, start.seed)
        if self._resumed and start.between_epochs and epoch == start.epoch - 1:
            # The caller saved on this epoch's last batch and is coming back to finish it. Nothing is left of it.
            chosen = chosen.model_copy(update={"step": len(self), "consumed": self._catalog.bucket_rows})
            self._seek(chosen if start.mix is None else self._schedule.mixer.finished(chosen, start.mix))
            return
        if self._follows and (catalog := self._catalog).manifest.first_version is not None:
            if epoch == 0:
                self._use_catalog(first_catalog(catalog.store, catalog.manifest, catalog.split, catalog.source))
            else:
                self._use_catalog(last_catalog(catalog, self._silence_s))
            chosen = self._schedule.start(epoch, start.shuffle, start.seed)
        self._seek(self._schedule.weighted(chosen, self._restart[1] if self._restart else self._position()))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as JSON data. It is the same on every rank."""
        return self._position().model_dump(mode="json")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, with its version and seed, on any ranks and with any batch size or weights."""
        saved = parse_state(state)
        schedule = Schedule(catalog_of(saved, self._catalog, self._pinned, self._options.weighting), self._options)
        start, self._schedule = schedule.resumed(saved), schedule
        self._seek(start)
        self._resumed = True
        self._agreement.settle()

    def _position(self) -> State:
        between = self._start.between_epochs and not self._step
        position = {"step": self._step, "consumed": tuple(self._consumed), "between_epochs": between}
        if (mix := self._start.mix) is not None:
            position["mix"] = mix.model_copy(update={"places": self._places})
        return self._start.model_copy(update=position)

    def _hooks(self) -> Hooks:
        return Hooks(self._transformed)

    def _transformed(self, batch: Batch) -> Any:
        if self._transform is None or batch.transformed:
            return batch
        result = self._transform(batch)
        if result is None:
            raise InputError("`transform` returned None. It must return the batch: dropping one would unbalance ranks.")
        return batch.holding(result) if type(result) is dict else result

    def _use_catalog(self, catalog: Catalog) -> None:
        """Read this catalog from now on, if the options suit it."""
        self._schedule = Schedule(catalog, self._options)

    def _check_has_length(self) -> None:
        if self._catalog.followed is not None:
            raise TypeError(
                "While a loader follows a build, its first epoch has no known length. Train for a number of steps."
            )

    def _check_no_seek(self, seeks: int) -> None:
        if seeks != self._seeks:
            raise InputError("`set_epoch` or `load_state_dict` moved the loader during a pass. Start a new one.")

    def _end_epoch(self, start: State) -> None:
        if (catalog := self._catalog).followed is not None:
            self._use_catalog(catalog.of(catalog.manifest))
        fresh = self._schedule.start(start.epoch + 1, start.shuffle, start.seed, between=True)
        self._enter(self._schedule.weighted(fresh, self._position()))

    def _seek(self, start: State) -> None:
        self._seeks += 1
        self._enter(start)

    def _enter(self, start: State) -> None:
        self._entered, self._restart, self._resumed = (self._schedule, start), None, False
        self._set_start(start)

    def _go_to(self, schedule: Schedule, start: State) -> None:
        self._schedule, self._restart = schedule, None
        self._set_start(start)

    def _set_start(self, start: State) -> None:
        self._start, self._step, self._consumed = start, start.step, list(start.consumed)
        self._places = start.mix.places if start.mix else ()
