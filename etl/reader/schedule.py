"""The epochs of one catalog under a loader's options: the state at which each begins, and the steps from any state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import gt

from etl.errors import InputError
from etl.reader.batch import Extras
from etl.reader.catalog import Catalog
from etl.reader.epoch.mixed import stream_count
from etl.reader.epoch.order import WINDOW_BLOCKS
from etl.reader.epoch.pools import pooling
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.sizing import Sizing
from etl.reader.epoch.state import State
from etl.reader.epoch.steps import Steps
from etl.reader.mixing.mixer import Mixer, checked_mixer
from etl.reader.mixing.steps import MixedSteps
from etl.reader.mixing.weights import Weighting
from etl.reader.older import as_of
from etl.reader.resume import identity_of
from etl.reader.tokens import loss_counts_stand_ins


@dataclass(frozen=True)
class ReadOptions:
    """What a loader was asked for, whichever version it reads."""

    sizing: Sizing
    weighting: Weighting
    extras: Extras
    ranks: Ranks
    lanes: int
    columns: Sequence[str] | None
    vocabulary_version: int | None
    fixed_shape: bool
    # A caller who names the mask weighs the loss by it.
    weighs_rows: bool


class Schedule:
    """Raises InputError if the options do not suit the catalog. It holds no position."""

    def __init__(self, catalog: Catalog, options: ReadOptions) -> None:
        self.catalog, self._options = catalog, options
        self.columns = as_of(catalog.store, catalog.select(options.columns), options.vocabulary_version)
        options.extras.check(self.columns)
        filled = options.weighs_rows or not loss_counts_stand_ins(self.columns)
        shapes = options.sizing.shapes(catalog, self.columns, fixed=options.fixed_shape)
        self.shapes = [shape._replace(filled=filled) for shape in shapes]
        self.batch_sizes = tuple(shape.rows for shape in self.shapes)
        self._streams = stream_count(catalog.buckets)

    @cached_property
    def mixer(self) -> Mixer:
        step_rows = [rows * self._options.ranks.world_size for rows in self.batch_sizes]
        return checked_mixer(self.catalog, self._options.weighting, step_rows)

    def steps(self, state: State) -> Steps | MixedSteps:
        ranks = self._options.ranks
        if state.mix is not None:
            return self.mixer.steps(state, state.mix, ranks)
        # Format 1 had no steps of leftovers. With fixed shapes, all ranks' batches of a step have one shape.
        mixes = state.format > 1 and not self._options.fixed_shape
        return Steps(self.catalog.bucket_rows, self.batch_sizes, ranks.world_size, state, mix_leftovers=mixes)

    def start(self, epoch: int, shuffle: bool, seed: int, *, between: bool = False) -> State:
        """The start of an epoch that has each row once."""
        catalog = self.catalog
        state = State(
            dataset=identity_of(catalog),
            epoch=epoch,
            shuffle=bool(shuffle),
            seed=seed,
            lanes=self._options.lanes,
            window_blocks=WINDOW_BLOCKS,
            streams=self._streams,
            step=0,
            consumed=(0,) * len(catalog.buckets),
            between_epochs=between,
            build=None if catalog.followed is None else catalog.manifest.build,
            segment=catalog.followed,
        )
        return self._with_pools(state)

    def continued(self, before: State, step: int) -> State:
        """The start of the rows that a followed build has added, in the epoch of `before`."""
        start = self.start(before.epoch, before.shuffle, before.seed)
        return self._with_pools(start.model_copy(update={"step": step, "format": before.format}))

    def weighted(self, start: State, before: State | None) -> State:
        """The start of an epoch, with the places in the sources if it is weighted. Once a run is, it stays so."""
        was_weighted = before is not None and before.mix is not None
        if was_weighted or self._options.weighting.applies(self.catalog, start.shuffle):
            return self.mixer.start(start, before)
        return start

    def resumed(self, saved: State) -> State:
        """Go on from a saved state. An epoch that has begun keeps its lanes and its pools."""
        rows, options = self.catalog.bucket_rows, self._options
        if len(saved.consumed) != len(rows) or (saved.mix is None and any(map(gt, saved.consumed, rows))):
            raise InputError(f"The loader state is damaged: `consumed` does not fit buckets of {list(rows)} rows.")
        if saved.pools and saved.mix is None:
            fits = (pools <= steps <= total for (steps, pools), total in zip(saved.pools, rows, strict=True))
            if len(saved.pools) != len(rows) or not self.catalog.length_columns or not all(fits):
                raise InputError(f"The loader state is damaged: `pools` does not fit buckets of {list(rows)} rows.")
        if saved.mix is not None or options.weighting.applies(self.catalog, saved.shuffle):
            saved = self.mixer.resumed(saved, options.lanes)
        if saved.between_epochs:
            saved = saved.model_copy(update={"lanes": options.lanes})
        saved = saved if any(saved.consumed) else self._with_pools(saved)
        return saved.model_copy(update={"dataset": identity_of(self.catalog)})

    def _with_pools(self, start: State) -> State:
        sorts = start.shuffle and start.format > 1 and self.catalog.length_columns
        pools = tuple(
            pooling(bucket.rows, bucket.size_bytes, size * self._options.ranks.world_size, start.lanes)
            for bucket, size in zip(self.catalog.buckets if sorts else (), self.batch_sizes, strict=False)
        )
        return start.model_copy(update={"pools": pools})
