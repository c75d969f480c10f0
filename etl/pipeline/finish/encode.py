"""Apply the fitted state to staged rows: final ids and values, length buckets, and rejection of unseen labels."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import pyarrow as pa

from etl.accounting import RowAudit, RowAuditor, total_audit
from etl.features.chunk import finish_rows, prepared_type
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.id_maps import load_maps
from etl.pipeline.fit.fit import Fit
from etl.pipeline.prepare.lengths import bucket_lengths
from etl.progress import Progress
from etl.shuffle.codec import page_from_bytes
from etl.shuffle.keys import with_buckets
from etl.shuffle.large_values import read_ahead, read_values
from etl.shuffle.merge import read_pages
from etl.shuffle.runs import BYTES, LARGE_BYTES, ORDER, ORIGIN, Run, write_runs
from etl.storage.arrays import columns_by_name, to_arrow, to_numpy
from etl.storage.records import get, load_json
from etl.vocabulary.ids import refused_rows, translated
from etl.vocabulary.rule import REFUSED

_AHEAD_BYTES = 8 << 20


class FinalEncoder:
    """Turns pages of `runs` into finished rows. It holds those runs' id maps in memory."""

    def __init__(self, context: BuildContext, fit: Fit, runs: Sequence[Run]) -> None:
        # The fit may have given a feature an asset, which the build's encoder has not seen.
        encoders = [
            encoder
            if (feature := fit.features[encoder.name]).assets == context.features[encoder.name].assets
            else feature.encoder(encoder.name, context.dataset_store)
            for encoder in context.encoders
        ]
        self._large_types = {encoder.name: prepared_type(encoder) for encoder in context.large_encoders}
        self._encoders = [encoder for encoder in encoders if encoder.name not in self._large_types]
        self._large_encoders = [encoder for encoder in encoders if encoder.name in self._large_types]
        self._staging, self._blocks_ahead = context.staging, _AHEAD_BYTES // context.spec.block_size
        self._fitted = {name: feature.fitted for name, feature in fit.features.items()}
        self._vocabularies = context.vocabulary_indices
        self._maps = load_maps(context, runs)

    def __call__(self, run: Run, page: pa.RecordBatch) -> pa.RecordBatch:
        return page if run.maps is None else self.finished(self.with_final_ids(run, page))

    def with_final_ids(self, run: Run, page: pa.RecordBatch) -> dict[str, pa.Array]:
        arrays = columns_by_name(page)
        for name, indices in self._vocabularies.items():
            arrays[name] = translated(arrays[name], [self._maps[run.files[0].path][index] for index in indices])
        return arrays

    def finished(self, arrays: dict[str, pa.Array]) -> pa.RecordBatch:
        columns = finish_rows(self._encoders, arrays, self._fitted)
        columns |= {name: arrays[name] for name in (*self._large_types, ORDER, BYTES, LARGE_BYTES) if name in arrays}
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def with_large_values(self, blocks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Read and finish the values of which `finished` rows hold only the places."""
        if not self._large_types:
            return blocks
        return map(self._with_values, read_ahead(self._staging, blocks, self._large_types, self._blocks_ahead))

    def _with_values(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        arrays = {name: read_values(self._staging, rows[name], kind) for name, kind in self._large_types.items()}
        columns = columns_by_name(rows)
        columns |= finish_rows(self._large_encoders, arrays, self._fitted)
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def assign_buckets(
    context: BuildContext, fit: Fit, runs: list[Run], executor: Executor, progress: Progress
) -> tuple[list[Run], RowAudit]:
    """Rewrite the runs whose rows need a bucket or have an unseen label. Returns all runs, and the rows rejected."""
    chosen = [run for run in runs if (fit.buckets and fit.buckets.count > 1) or (run.maps and run.maps.has_refused)]
    tasks = [partial(_rewrite_run, context, fit, run) for run in chosen]
    results = executor.run("finish: regroup", tasks, progress, [run.total_rows for run in chosen], "rows")
    replaced = {run.files[0].path: new for run, (new, _) in zip(chosen, results, strict=True)}
    rewritten = [new for run in runs for new in replaced.get(run.files[0].path, [run])]
    return rewritten, total_audit([audit for _, audit in results])


def _rewrite_run(context: BuildContext, fit: Fit, run: Run) -> tuple[list[Run], RowAudit]:
    inputs = context.inputs
    assert inputs is not None
    files = cache(lambda: load_json(get(context.dataset_store, inputs), inputs.path))
    source = context.format.format_of(context.source)
    auditor = RowAuditor(context.pending, source, lambda number: files()[number]["uri"])
    final_encoder = FinalEncoder(context, fit, [run])
    [file] = run.files
    pages = file.pages(context.staging)

    def batches() -> Iterator[pa.RecordBatch]:
        for page, data in zip(pages, read_pages(context, [file.path] * len(pages), pages), strict=True):
            arrays = final_encoder.with_final_ids(run, page_from_bytes(data, run.schema))
            if run.maps and run.maps.has_refused:
                arrays = _without_refused(context, arrays, auditor)
            rows = final_encoder.finished(arrays)
            if fit.buckets:
                buckets = fit.buckets.assign(bucket_lengths(context, arrays))
                words = with_buckets(to_numpy(rows.column(ORDER)), buckets)
                rows = rows.set_column(rows.schema.get_field_index(ORDER), ORDER, to_arrow(words))
            yield rows
            report(int(page["rows"]))

    return write_runs(context, batches(), share=0.9), auditor.close()


def _without_refused(context: BuildContext, arrays: dict[str, pa.Array], auditor: RowAuditor) -> dict[str, pa.Array]:
    origins = to_numpy(arrays[ORIGIN])
    kept = np.ones(len(origins), np.bool_)
    for encoder in context.encoders:
        for number, rule in enumerate(encoder.vocabularies):
            rows = refused_rows(arrays[encoder.name], number) if rule.unknown_id == REFUSED else np.zeros(0, np.int64)
            if len(rows := rows[kept[rows]]):
                kept[rows] = False
                auditor.reject(origins[rows], rule.refusal, f"no training row has this value of `{rule.name}`")
    return {name: array.filter(to_arrow(kept)) for name, array in arrays.items()}
