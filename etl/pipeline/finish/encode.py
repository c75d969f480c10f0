"""Applying the fitted state to staged rows."""

from collections.abc import Sequence

import pyarrow as pa

from etl.features.chunk import finish_rows
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.id_maps import load_maps
from etl.pipeline.fit.fit import Fit
from etl.shuffle.runs import BYTES, ORDER, Run
from etl.vocabulary.ids import translated


class FinalEncoder:
    """Finishes pages of the given runs, whose id maps it holds."""

    def __init__(self, context: BuildContext, fit: Fit, runs: Sequence[Run]) -> None:
        self._encoders = context.encoders
        self._fitted = {name: feature.fitted for name, feature in fit.features.items()}
        self._slots = context.slots_of
        self._maps, self._starts = load_maps(context, runs)

    def __call__(self, run: Run, page: pa.RecordBatch) -> pa.RecordBatch:
        return page if run.maps is None else self.finished(self.with_final_ids(run, page))

    def with_final_ids(self, run: Run, page: pa.RecordBatch) -> dict[str, pa.Array]:
        arrays = dict(zip(page.schema.names, page.columns, strict=True))
        for name, slots in self._slots.items():
            arrays[name] = translated(arrays[name], self._starts[run.files[0].path][slots], self._maps)
        return arrays

    def finished(self, arrays: dict[str, pa.Array]) -> pa.RecordBatch:
        columns = finish_rows(self._encoders, arrays, self._fitted)
        columns |= {name: arrays[name] for name in (ORDER, BYTES) if name in arrays}
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
