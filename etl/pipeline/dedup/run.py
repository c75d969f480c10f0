"""Find the duplicates among all rows of a version: sign the units that are new, and apply each rule to the signatures.

A row's verdict depends only on the rows before it, unless a rule has `keep: last` or `order`. So when files have only
been added, the earlier verdicts hold, and only the stored signatures that share a key with a new row are exchanged.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from etl.curation.minhash import bands_for
from etl.pipeline import checkpoints
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.clusters import collect, in_groups, resolve
from etl.pipeline.dedup.lists import list_duplicates
from etl.pipeline.dedup.matching import Matching
from etl.pipeline.dedup.record import STEADY_SPANS, DedupRecord, FileKey, Piece, Span, cut_spans
from etl.pipeline.dedup.rules import DedupRule
from etl.pipeline.dedup.signatures import sign_ranges
from etl.pipeline.task_sizes import items_per_task
from etl.progress import Progress
from etl.rows.rules import Rules
from etl.shuffle.exchange import partition
from etl.shuffle.grouping import group_by_size
from etl.shuffle.runs import discard, page_bytes, within
from etl.sources.listing import SourceFile
from etl.sources.units import UNIT_FILES, FileRange, Unit
from etl.storage.dropped import Cluster, DuplicateFiles, Duplicates
from etl.storage.records import FileRef, put, put_record

T = TypeVar("T")

# A partition reads a page of up to 32 runs in part, so it should read several times as many in full.
_PARTITION_PAGES, _SMALLEST_PARTITION_BYTES = 192, 8 << 20


@dataclass(frozen=True)
class Deduplication:
    context: BuildContext
    rules: Sequence[DedupRule]
    executor: Executor
    progress: Progress

    def sign(self, files: Sequence[SourceFile], units: Sequence[Unit], early: Rules) -> dict[FileKey, list[Piece]]:
        """Compute the signatures of the units' rows.

        `files` is in the source's order. `early` are the spec's rules that need no join.
        """
        # A file that a row names may have changed since a checkpoint, which its unit does not show.
        context = replace(self.context, resumed=False) if self.context.curation.files else self.context
        sign = partial(_sign, context, self.rules, early, -(-len(units) // STEADY_SPANS))
        tasks = [partial(sign, ranges) for ranges in _consecutive(files, units)]
        pieces: dict[FileKey, list[Piece]] = {}
        for key, piece in (pair for part in self._run("sign", tasks) for pair in part):
            pieces.setdefault(key, []).append(piece)
        return pieces

    def judge(
        self, files: Sequence[SourceFile], pieces: Mapping[FileKey, Sequence[Piece]], earlier: DedupRecord | None
    ) -> tuple[DedupRecord, Duplicates]:
        """Find the duplicates among the rows of `files`, which are in the source's order.

        The files that the results name are written to the pending store.
        """
        context, uris = self.context, {(file.split, file.name): str(file) for file in files}
        keys = tuple(dict.fromkeys([*(key for key in (earlier.files if earlier else ()) if key in uris), *uris]))
        settings = checkpoints.digest([rule.options.model_dump() for rule in self.rules], context.boundaries.horizon)
        record = DedupRecord(settings=settings, files=keys, uris=tuple(map(uris.__getitem__, keys)), spans=())
        sources = {(file.split, file.name): file.source for file in files if file.source}
        record = record.model_copy(update={"sources": tuple(map(sources.__getitem__, keys if sources else ()))})
        spans, settled, source_order = cut_spans(keys, pieces), [], None
        if any(rule.options.compares_rows for rule in self.rules):
            ranks = {key: rank for rank, key in enumerate(uris)}
            data = np.array([ranks[key] for key in keys], np.uint64).data.cast("B")
            source_order = put(context.staging, "dedup/order", "", data, durable=False)
        elif earlier and earlier.settings == settings and earlier.uris == record.uris[: len(earlier.uris)]:
            pairs = takewhile(lambda pair: pair[0].pieces == pair[1].pieces, zip(earlier.spans, spans, strict=False))
            settled = [span for span, _ in pairs]

        new, name = spans[len(settled) :], checkpoints.digest(settings, source_order, [span.pieces for span in spans])
        for number in range(len(self.rules)) if new else ():
            matching = Matching(context, number, self.rules[number].options, new[0].first)
            applied = partial(self._apply, matching, settled, new, source_order)
            new = _checkpointed(context, [name, number], list[Span], applied)
        spans, sizes = resolve(context, [*settled, *new], self._run, self._workers)
        reasons = [rule.options.reason for rule in self.rules]
        staged = put_record(context.staging, "dedup/files", record, durable=False)
        listing = partial(list_duplicates, context, staged, reasons)
        due = {number: span.verdicts for number, span in enumerate(spans) if number >= len(settled) and span.verdicts}
        lists = self._run("list", [partial(listing, file) for file in due.values()])
        for number, (listed, digests) in zip(due, lists, strict=True):
            spans[number] = spans[number].model_copy(update={"listed": listed, "digests": digests})
        spans[: len(settled)] = settled
        record = record.model_copy(update={"spans": tuple(spans), "largest": tuple(place for place, _ in sizes)})
        named = DuplicateFiles(lists=tuple(span.listed for span in spans if span.listed), others=tuple(record.named()))
        return record, Duplicates(
            largest=tuple(Cluster(survivor=record.describe(context.format, place), rows=n + 1) for place, n in sizes),
            record=put_record(context.pending, "inputs/dedup", record, durable=False),
            listing=put_record(context.pending, "inputs/dedup-files", named, durable=False),
            size_bytes=sum(ref.size_bytes for ref in named.others),
        )

    def _apply(self, matching: Matching, settled: list[Span], new: list[Span], order: FileRef | None) -> list[Span]:
        context, near, new_keys = self.context, matching.rule.near, None
        width = bands_for(near).number + 1 if near else 1
        keys = width * sum(span.rows for span in new)
        if settled and matching.can_filter(keys):
            [new_keys] = self._run("list new keys", [partial(matching.key_filter, new, keys)])
        groups = [group for spans in (settled, new) for group in in_groups(spans, self._workers)]
        tasks = [partial(matching.stage, group, new_keys) for group in groups]
        if not (runs := [run for part in self._run("sort by key", tasks) for run in part]):
            return new
        size_bytes = sum(file.loaded_bytes for run in runs for file in run.files)
        most_bytes = max(_PARTITION_PAGES * page_bytes(context), items_per_task(size_bytes))
        share_bytes = min(most_bytes, max(_SMALLEST_PARTITION_BYTES, size_bytes // (2 * self._workers)))
        parts = [
            part for [part] in partition(context, [runs], self._run, workers=self._workers, partition_bytes=share_bytes)
        ]
        order = order if matching.rule.compares_rows else None
        tasks = [partial(matching.match, replace(part, runs=within(part.runs, *part.words)), order) for part in parts]
        found = [run for part in self._run("compare", tasks) for run in part]
        discard(context, parts[0].runs)
        return collect(context, new, matching.number, found, self._run, self._workers)

    @property
    def _workers(self) -> int:
        return self.executor.budget.workers

    def _run(self, name: str, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        return self.executor.run(f"dedup: {name}", tasks, self.progress)


def _consecutive(files: Sequence[SourceFile], units: Sequence[Unit]) -> list[list[FileRange]]:
    """The units' ranges for each task, in the source's order, so that a span reads few files of signatures."""
    ranks = {(file.split, file.name): rank for rank, file in enumerate(files)}
    ranges = [span for unit in units for span in unit.ranges if not span.skipped]
    ranges.sort(key=lambda span: (span.parts[0].start, span.skip))
    ranges.sort(key=lambda span: ranks[span.file.split, span.file.name])
    sizes, count = [sum(part.size_bytes for part in span.parts) for span in ranges], items_per_task(len(units))
    most_bytes = count * max((unit.size_bytes * unit.shares for unit in units), default=0)
    return group_by_size(ranges, sizes, max_size=most_bytes, max_items=count * UNIT_FILES)


def _sign(
    context: BuildContext, rules: Sequence[DedupRule], early: Rules, file_blocks: int, ranges: list[FileRange]
) -> list[tuple[FileKey, Piece]]:
    name, kind = [checkpoints.unit_digest(Unit(ranges)), file_blocks], list[tuple[FileKey, Piece]]
    return _checkpointed(context, name, kind, partial(sign_ranges, context, rules, early, ranges, file_blocks))


def _checkpointed(context: BuildContext, name: object, kind: type[T], compute: Callable[[], T]) -> T:
    return checkpoints.computed(context, f"dedup-{checkpoints.digest(name)}", kind, compute)
