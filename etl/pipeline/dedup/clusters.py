"""Gather each span's duplicates, and follow their chains to the rows that are kept, by pointer jumping.

Each round, a span asks the spans of its survivors whether those are duplicates themselves. That halves every chain.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.blocks import BlockFile
from etl.pipeline.dedup.matching import PLACE_SHARE, SURVIVOR
from etl.pipeline.dedup.record import Span
from etl.pipeline.dedup.verdicts import Verdicts
from etl.shuffle.context import RunTasks
from etl.shuffle.merge import Merge, WordRange
from etl.shuffle.premerge import premerge
from etl.shuffle.runs import ORDER, Run, discard, staged_rows, within, write_runs
from etl.storage.arrays import to_arrow, to_numpy

LARGEST = 10
_ASKER, _COUNT, _ASKED = "asker", "count", "asked"
_MAX_RUNS, _SPANS_PER_TASK = 32, 16

T = TypeVar("T")
Pages = Iterable[list[np.ndarray]]
"""Batches of staged rows: their sort words, and then some of their columns."""

Size = tuple[int, int]
"""A cluster's survivor, and its number of duplicates."""


def collect(
    context: BuildContext, spans: list[Span], rule: int, runs: list[Run], run: RunTasks, workers: int
) -> list[Span]:
    """Add to the spans' verdicts the duplicates that one rule found. `runs` hold those, sorted by place."""
    return _updated(context, "collect duplicates", spans, runs, partial(_collect, context, rule), run, workers)


def resolve(context: BuildContext, spans: list[Span], run: RunTasks, workers: int) -> tuple[list[Span], list[Size]]:
    """Point every duplicate at the row that is finally kept. Returns the spans, and the largest clusters."""
    while True:
        groups = in_groups(spans, workers)
        found = run("find clusters", [partial(_ask, context, group) for group in groups])
        asked = _readable(context, [staged for part in found for staged in part], run, workers)
        answers = run("find clusters", _tasks(partial(_answer, context), groups, asked) if asked else [])
        discard(context, asked)
        if not (moved := [staged for runs, _ in answers for staged in runs]):
            return spans, _largest([size for _, sizes in answers for size in sizes])
        spans = _updated(context, "find clusters", spans, moved, partial(_redirect, context), run, workers)


def in_groups(spans: Sequence[Span], workers: int) -> list[Sequence[Span]]:
    """Group consecutive spans into tasks, the same number of them for each worker."""
    count = workers * (-(-len(spans) // (_SPANS_PER_TASK * workers)) or 1)
    return [spans[low:high] for low, high in pairwise(len(spans) * n // count for n in range(count + 1)) if low < high]


def _readable(context: BuildContext, runs: list[Run], run: RunTasks, workers: int) -> list[Run]:
    return runs and premerge(context, runs, run, workers=workers, share=PLACE_SHARE, max_runs=_MAX_RUNS)


def _tasks(
    function: Callable[[Sequence[Span], list[Run], WordRange], T], groups: list[Sequence[Span]], runs: list[Run]
) -> list[Callable[[], T]]:
    """Make a task for each group of spans, with its range of places and the runs' files that overlap it."""
    ends = [*(group[0].first for group in groups[1:]), 1 << 64]
    ranges = [WordRange(group[0].first, end - 1) for group, end in zip(groups, ends, strict=True)]
    return [partial(function, group, within(runs, *words), words) for group, words in zip(groups, ranges, strict=True)]


def _updated(
    context: BuildContext,
    step: str,
    spans: list[Span],
    runs: list[Run],
    update: Callable[[Sequence[Span], list[Run], WordRange], dict[int, BlockFile | None]],
    run: RunTasks,
    workers: int,
) -> list[Span]:
    """`update` reads runs that are sorted by place, and gives new verdicts by the spans' first places."""
    runs = _readable(context, runs, run, workers)
    parts = run(step, _tasks(update, in_groups(spans, workers), runs) if runs else [])
    discard(context, runs)
    new = {first: file for part in parts for first, file in part.items()}
    return [span.model_copy(update={"verdicts": new[span.first]}) if span.first in new else span for span in spans]


def _by_span(
    context: BuildContext, spans: Sequence[Span], runs: list[Run], words: WordRange, *names: str
) -> Iterator[tuple[Span, Pages]]:
    """The spans that have rows in the runs, each with those rows."""
    firsts = np.array([span.first for span in spans], np.uint64)

    def parts() -> Iterator[tuple[int, list[np.ndarray]]]:
        for page in Merge(context, runs, words).pages():
            columns = [to_numpy(page.column(name)) for name in (ORDER, *names)]
            report(0)
            for number, (low, high) in enumerate(pairwise([*columns[0].searchsorted(firsts), page.num_rows])):
                if low < high:
                    yield number, [values[low:high] for values in columns]

    for number, group in groupby(parts(), lambda part: part[0]):
        yield spans[number], (columns for _, columns in group)


def _collect(
    context: BuildContext, rule: int, spans: Sequence[Span], runs: list[Run], words: WordRange
) -> dict[int, BlockFile | None]:
    saved = {}
    for span, pages in _by_span(context, spans, runs, words, SURVIVOR):
        parts = [Verdicts.load(context.dataset_store, span.verdicts)]
        for places, survivors in pages:
            parts.append(_one_each(Verdicts(places, np.full(len(places), rule, np.uint8), survivors)))
        saved[span.first] = _saved(context, _one_each(Verdicts(*map(np.concatenate, zip(*parts, strict=True)))))
    return saved


def _one_each(found: Verdicts) -> Verdicts:
    """Keep one verdict for each row. Where several bands found a match, the earliest match counts."""
    order = np.lexsort((found.survivor, found.place))
    order = order[np.unique(found.place[order], return_index=True)[1]]
    return Verdicts(*(values[order] for values in found))


def _saved(context: BuildContext, verdicts: Verdicts) -> BlockFile | None:
    """Write a span's verdicts, after following the chains of duplicates that stay within the span."""
    survivors = verdicts.survivor.copy()
    while len((found := verdicts.find(survivors))[0]):
        survivors[found[0]] = survivors[found[1]]
    return verdicts._replace(survivor=survivors).save(context.pending)


def _ask(context: BuildContext, spans: Sequence[Span]) -> list[Run]:
    rows = (
        staged_rows({_ASKER: to_arrow(np.full(len(counts), span.first, np.uint64)), _COUNT: to_arrow(counts)}, places)
        for span in spans
        for verdicts in [Verdicts.load(context.dataset_store, span.verdicts)]
        for places, counts in [np.unique(verdicts.survivor, return_counts=True)]
    )
    return write_runs(context, rows, PLACE_SHARE)


def _answer(
    context: BuildContext, spans: Sequence[Span], asked: list[Run], words: WordRange
) -> tuple[list[Run], list[Size]]:
    sizes, unfinished = list[Size](), (np.zeros(0, np.uint64), np.zeros(0, np.int64))

    def answers(span: Span, pages: Pages) -> Iterator[pa.RecordBatch]:
        nonlocal sizes, unfinished
        verdicts = Verdicts.load(context.dataset_store, span.verdicts)
        for places, askers, counts in pages:
            hits, found = verdicts.find(places)
            yield staged_rows(
                {_ASKED: to_arrow(places[hits]), SURVIVOR: to_arrow(verdicts.survivor[found])}, askers[hits]
            )
            places, starts = np.unique(np.append(unfinished[0], places), return_index=True)
            counts = np.add.reduceat(np.append(unfinished[1], counts), starts)
            top, unfinished = np.argsort(-counts[:-1], kind="stable")[:LARGEST], (places[-1:], counts[-1:])
            sizes = _largest([*sizes, *zip(places[top].tolist(), counts[top].tolist(), strict=True)])

    batches = (rows for own in _by_span(context, spans, asked, words, _ASKER, _COUNT) for rows in answers(*own))
    runs = write_runs(context, batches, PLACE_SHARE)
    return runs, [*sizes, *zip(unfinished[0].tolist(), unfinished[1].tolist(), strict=True)]


def _redirect(
    context: BuildContext, spans: Sequence[Span], moved: list[Run], words: WordRange
) -> dict[int, BlockFile | None]:
    saved = {}
    for span, pages in _by_span(context, spans, moved, words, _ASKED, SURVIVOR):
        _, asked, further = map(np.concatenate, zip(*pages, strict=True))
        verdicts, order = Verdicts.load(context.dataset_store, span.verdicts), np.argsort(asked)
        hits, found = Verdicts(asked[order], asked, further).find(survivors := verdicts.survivor.copy())
        survivors[hits] = further[order][found]
        saved[span.first] = _saved(context, verdicts._replace(survivor=survivors))
    return saved


def _largest(sizes: list[Size]) -> list[Size]:
    return sorted(sizes, key=lambda size: (-size[1], size[0]))[:LARGEST]
