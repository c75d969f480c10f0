"""Read the columns of times that `retain` and `split` go by, in the rows that pass the rules."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa

from etl.features.ledger import Ledger
from etl.features.numbers.quantiles import Sketch
from etl.pipeline.context import BuildContext
from etl.pipeline.joins.attach import joined_chunks, with_keys
from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.prepare.read import request_of
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.rows.expression import column_tokens
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import Columns, RowTransforms
from etl.sources.base import Format, Request
from etl.sources.chunks import read_unit
from etl.sources.units import Chunk, Unit, split_origins
from etl.spec.model import Spec
from etl.spec.split import TRAIN
from etl.storage.arrays import columns_by_name, to_arrow, to_numpy
from etl.storage.manifest import Segment
from etl.storage.records import get, table_from_bytes, table_to_bytes
from etl.storage.splits import RETAIN_TIME, SPLIT_TIME, TIMES, TimeRanges, united
from etl.storage.store import Store

_BINS, _CHUNK_BYTES = 1 << 14, 16 << 20
_SKETCH_COLUMNS = ("low", "high", "count")


def retain_axes(spec: Spec, binding: Binding) -> dict[str, TimeAxis]:
    return {RETAIN_TIME: TimeAxis(binding.field(spec.time_column))} if spec.retain and spec.time_column else {}


@dataclass(frozen=True)
class TimeScan:
    source: Format
    request: Request
    axes: dict[str, TimeAxis]
    """Under `RETAIN_TIME`, `SPLIT_TIME` or both."""
    rules: Rules
    rule_inputs: pa.Schema
    function: RowFunction | None
    context: BuildContext | None = None
    """A context in which curation and the joins have run.

    Without one, the scan skips them and the rules that need them.
    """

    @classmethod
    def of(
        cls, found: Comparison, binding: Binding, axes: dict[str, TimeAxis], context: BuildContext | None = None
    ) -> "TimeScan":
        curation = context.curation if context and context.curation.steps else None
        spec, joined, names = found.spec, set() if context else binding.joined, {axis.name for axis in axes.values()}
        folded = {name.casefold() for name in joined}
        filters = [text for text in spec.filter if folded.isdisjoint(map(str.casefold, column_tokens(text)))]
        rules, inputs = Rules(), pa.schema([])
        names |= set(curation.columns if curation else ())
        if filters or names & binding.transforms.made.keys():
            derive = {name: text for name, text in spec.derive.items() if name not in joined}
            rules = Rules.model_construct(map=spec.map, function=spec.function, derive=derive, filter=tuple(filters))
            inputs = pa.schema(own for own in binding.transforms.inputs if context or own.name in binding.schema.names)
        schema = pa.schema(field for field in binding.schema if field.name in {*names, *inputs.names})
        request = Request(schema, _CHUNK_BYTES, storage_options=spec.source.storage_options, is_partial=True)
        if context is None:
            return cls(found.snapshot.format, request, axes, rules, inputs, found.function)
        request = with_keys(context, replace(request_of(context), schema=schema, is_partial=True))
        return cls(context.format, request, axes, rules, inputs, found.function, context)

    def ranges(self, unit: Unit) -> dict[str, TimeRanges]:
        """The earliest and the latest times in each of the unit's files, by the file's key."""
        keys = {span.number: span.file.key for span in unit.ranges}
        found: dict[str, TimeRanges] = {file_key: {} for file_key in keys.values()}
        for numbers, by_key in self._times(unit):
            present, starts = np.unique(numbers, return_index=True)
            for key, times in by_key.items() if len(numbers) else ():
                lows, highs = np.fmin.reduceat(times, starts).tolist(), np.fmax.reduceat(times, starts).tolist()
                for number, low, high in zip(present.tolist(), lows, highs, strict=True):
                    if low == low:
                        found[keys[number]] = united([found[keys[number]], {key: (low, high)}])
        return found

    def sketch(self, units: Sequence[Unit], horizon: float | None) -> Sketch:
        """A sketch of the times that the split goes by, in the rows that are retained."""
        total = merged([])
        for _, by_key in (chunk for unit in units for chunk in self._times(unit)):
            times = by_key[SPLIT_TIME] if horizon is None else by_key[SPLIT_TIME][by_key[RETAIN_TIME] >= horizon]
            total = merged([total, Sketch.of(times, _BINS)])
        return total

    def _times(self, unit: Unit) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yield each chunk's file numbers, and its times. Those of rows that do not count are NaN."""
        transforms = RowTransforms.for_inputs(self.rules, self.rule_inputs, self.function)
        training = [span.number for span in unit.ranges if span.file.split == TRAIN]
        context, chunks = self.context, read_unit(self.source, unit, self.request)
        curation = context.curation if context and context.curation.steps else None
        for chunk, raw, ledger in joined_chunks(context, unit, chunks) if context else map(_unjoined, chunks):
            columns, numbers = transforms.apply(raw, ledger, curation), split_origins(chunk.origins)[0]
            counts = {RETAIN_TIME: ledger.kept, SPLIT_TIME: ledger.kept & np.isin(numbers, training)}
            yield (
                numbers,
                {
                    key: np.where(counts[key], axis.values(columns[axis.name]), np.nan)
                    for key, axis in self.axes.items()
                },
            )


def _unjoined(chunk: Chunk) -> tuple[Chunk, Columns, Ledger]:
    return chunk, columns_by_name(chunk.rows), Ledger(len(chunk.origins))


def merged(sketches: Sequence[Sketch]) -> Sketch:
    return reduce(lambda first, second: first.merge(second, _BINS), sketches, Sketch.of(np.zeros(0), _BINS))


def sketch_to_bytes(sketch: Sketch) -> pa.Buffer:
    columns = [to_arrow(getattr(sketch, name)) for name in _SKETCH_COLUMNS]
    metadata = {"dropped_bits": str(sketch.dropped_bits)}
    return table_to_bytes(pa.RecordBatch.from_arrays(columns, list(_SKETCH_COLUMNS), metadata=metadata), "zstd")


def stored_sketch(store: Store, segments: Iterable[Segment]) -> Sketch | None:
    refs = [ref for segment in segments for ref in segment.summaries.get(TIMES, ())]
    return merged([_from_bytes(get(store, ref)) for ref in refs]) if refs else None


def _from_bytes(data: bytes) -> Sketch:
    table = table_from_bytes(data)
    low, high, count = (to_numpy(table.column(name).combine_chunks()) for name in _SKETCH_COLUMNS)
    return Sketch(low, high, count, int(table.schema.metadata[b"dropped_bits"]))
