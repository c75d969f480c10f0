"""Gather each span's duplicates, and follow their chains to the rows that are kept, by pointer jumping.

Each round, a span asks the spans of its survivors whether those are duplicates themselves. That halves every chain.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.matching import PLACE_SHARE, SURVIVOR
from etl.pipeline.dedup.record import Span
from etl.pipeline.dedup.verdicts import Verdicts
from etl.shuffle.context import RunTasks
from etl.shuffle.merge import Merge, WordRange
from etl.shuffle.premerge import premerge
from etl.shuffle.runs import ORDER, Run, discard, staged_rows, write_runs
from etl.storage.arrays import to_arrow, to_numpy

LARGEST = 10
_ASKER, _COUNT, _ASKED = "asker", "count", "asked"
_MAX_RUNS = 32

Size = tuple[int, int]
"""A cluster's survivor, and its number of duplicates."""


def collect(
    context: BuildContext, spans: list[Span], rule: int, runs: list[Run], run: RunTasks, workers: int
) -> list[Span]:
    """The spans, with the duplicates that a rule has staged by place."""
    runs = _readable(context, runs, run, workers)
    tasks = [partial(_collect, context, span, words, rule, runs) for span, words in _ranges(spans)]
    spans = run("collect duplicates", tasks) if runs else spans
    discard(context, runs)
    return spans


def resolve(
    context: BuildContext, spans: list[Span], groups: int, run: RunTasks, workers: int
) -> tuple[list[Span], list[Size]]:
    """The spans with survivors that are no duplicates, and the largest clusters. Each of `groups` tasks asks."""
    while True:
        tasks = [partial(_ask, context, part) for part in in_groups(spans, groups)]
        asked = _readable(context, [staged for part in run("find clusters", tasks) for staged in part], run, workers)
        replies = [partial(_answer, context, span, words, asked) for span, words in _ranges(spans) if asked]
        answers = run("find clusters", replies)
        discard(context, asked)
        if not (moved := [staged for runs, _ in answers for staged in runs]):
            return spans, _largest([size for _, sizes in answers for size in sizes])
        moved = _readable(context, moved, run, workers)
        spans = run("find clusters", [partial(_redirect, context, span, moved) for span in spans])
        discard(context, moved)


def in_groups(spans: Sequence[Span], count: int) -> list[Sequence[Span]]:
    """At most so many groups of consecutive spans."""
    return [spans[low:high] for low, high in pairwise(len(spans) * n // count for n in range(count + 1)) if low < high]


def _readable(context: BuildContext, runs: list[Run], run: RunTasks, workers: int) -> list[Run]:
    return runs and premerge(context, runs, run, workers=workers, share=PLACE_SHARE, max_runs=_MAX_RUNS)


def _ranges(spans: Sequence[Span]) -> Iterator[tuple[Span, WordRange]]:
    ends = [*(span.first for span in spans[1:]), 1 << 64]
    return ((span, WordRange(span.first, end - 1)) for span, end in zip(spans, ends, strict=False))


def _pages(context: BuildContext, runs: list[Run], words: WordRange, *names: str) -> Iterator[list[np.ndarray]]:
    return ([to_numpy(page.column(name)) for name in names] for page in Merge(context, runs, words).pages())


def _collect(context: BuildContext, span: Span, words: WordRange, rule: int, runs: list[Run]) -> Span:
    parts = [Verdicts.load(context.dataset_store, span.verdicts)]
    for places, survivors in _pages(context, runs, words, ORDER, SURVIVOR):
        parts.append(_one_each(Verdicts(places, np.full(len(places), rule, np.uint8), survivors)))
    return _with_verdicts(context, span, _one_each(Verdicts(*map(np.concatenate, zip(*parts, strict=True)))))


def _one_each(found: Verdicts) -> Verdicts:
    """Several bands may each have found a row a match. The earliest counts."""
    order = np.lexsort((found.survivor, found.place))
    order = order[np.unique(found.place[order], return_index=True)[1]]
    return Verdicts(*(values[order] for values in found))


def _with_verdicts(context: BuildContext, span: Span, verdicts: Verdicts) -> Span:
    """Chains within the span are followed at once."""
    survivors = verdicts.survivor.copy()
    while len((found := verdicts.find(survivors))[0]):
        survivors[found[0]] = survivors[found[1]]
    return span.model_copy(update={"verdicts": verdicts._replace(survivor=survivors).save(context.pending)})


def _ask(context: BuildContext, spans: Sequence[Span]) -> list[Run]:
    rows = (
        staged_rows({_ASKER: to_arrow(np.full(len(counts), span.first, np.uint64)), _COUNT: to_arrow(counts)}, places)
        for span in spans
        for verdicts in [Verdicts.load(context.dataset_store, span.verdicts)]
        for places, counts in [np.unique(verdicts.survivor, return_counts=True)]
    )
    return write_runs(context, rows, PLACE_SHARE)


def _answer(context: BuildContext, span: Span, words: WordRange, asked: list[Run]) -> tuple[list[Run], list[Size]]:
    verdicts, sizes = Verdicts.load(context.dataset_store, span.verdicts), list[Size]()
    unfinished = np.zeros(0, np.uint64), np.zeros(0, np.int64)

    def answers() -> Iterator[pa.RecordBatch]:
        nonlocal sizes, unfinished
        for places, askers, counts in _pages(context, asked, words, ORDER, _ASKER, _COUNT):
            hits, found = verdicts.find(places)
            yield staged_rows(
                {_ASKED: to_arrow(places[hits]), SURVIVOR: to_arrow(verdicts.survivor[found])}, askers[hits]
            )
            places, starts = np.unique(np.append(unfinished[0], places), return_index=True)
            counts = np.add.reduceat(np.append(unfinished[1], counts), starts)
            top, unfinished = np.argsort(-counts[:-1], kind="stable")[:LARGEST], (places[-1:], counts[-1:])
            sizes = _largest([*sizes, *zip(places[top].tolist(), counts[top].tolist(), strict=True)])

    runs = write_runs(context, answers(), PLACE_SHARE)
    return runs, [*sizes, *zip(unfinished[0].tolist(), unfinished[1].tolist(), strict=True)]


def _redirect(context: BuildContext, span: Span, moved: list[Run]) -> Span:
    if not (pages := list(_pages(context, moved, WordRange(span.first, span.first), _ASKED, SURVIVOR))):
        return span
    asked, further = map(np.concatenate, zip(*pages, strict=True))
    verdicts, order = Verdicts.load(context.dataset_store, span.verdicts), np.argsort(asked)
    hits, found = Verdicts(asked[order], asked, further).find(survivors := verdicts.survivor.copy())
    survivors[hits] = further[order][found]
    return _with_verdicts(context, span, verdicts._replace(survivor=survivors))


def _largest(sizes: list[Size]) -> list[Size]:
    return sorted(sizes, key=lambda size: (-size[1], size[0]))[:LARGEST]
