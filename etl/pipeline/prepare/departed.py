"""Remember the rows that have left the source, and find those among them that were trained on and are held out now."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare.row_lists import RowList, read_lists
from etl.progress import Progress
from etl.storage.records import FileRef

# So many departed rows are remembered, the latest first, which keeps a rolling dataset's size flat.
_MOST_ROWS = 1 << 20
_BYTES_IN_MEMORY_PER_BYTE = 16


class LeakError(Exception):
    """Rows that the fitted state has seen are held out now, so the build must begin again. The text says how many."""


@dataclass(frozen=True)
class Departed:
    file: FileRef | None = None
    """A row list of the rows that the version lacks, or has only among those that are held out."""
    leaked: int = 0


def find_departed(
    context: BuildContext, earlier: list[FileRef], current: list[FileRef], executor: Executor, *, refitted: bool
) -> Departed:
    """Compare the row lists `earlier`, which the version no longer has, with its `current` ones.

    `earlier` is ordered from the latest. If the version is `refitted`, no earlier row counts as trained on.
    """
    if not earlier:
        return Departed()
    count = -(-_BYTES_IN_MEMORY_PER_BYTE * sum(ref.size_bytes for ref in earlier) // context.task_bytes)
    tasks = [partial(_compare, context, earlier, current, share, count, refitted) for share in range(count)]
    identities, trained, leaks = zip(*executor.run("split: compare rows", tasks, Progress()), strict=True)
    if not len(identity := np.concatenate(identities)):
        return Departed()
    listed = RowList.of_identities(identity, np.zeros(len(identity)), np.concatenate(trained))
    return Departed(listed.write(context.pending, "fitted/departed"), sum(leaks))


def _compare(
    context: BuildContext, earlier: list[FileRef], current: list[FileRef], share: int, count: int, refitted: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """The departed rows among one share of the identities, which were trained on, and how many are held out now."""
    parts = []
    for listed in read_lists(context.dataset_store, earlier):
        mine = listed.identity % np.uint64(count) == share
        parts.append((listed.identity[mine], listed.trained[mine] & (not refitted)))
    identity, trained = map(np.concatenate, zip(*parts, strict=True))
    distinct, firsts, inverse = np.unique(identity, return_index=True, return_inverse=True)
    trained = np.bincount(inverse, trained, len(distinct)) > 0
    in_training, held_out = np.zeros((2, len(distinct)), np.bool_)
    for listed in read_lists(context.dataset_store, current):
        in_training |= listed.has(distinct, trained=True)
        held_out |= listed.has(distinct, trained=False)
    gone = np.flatnonzero(~in_training & (trained | ~held_out))
    latest = gone[np.argsort(firsts[gone])[: _MOST_ROWS // count]]
    return distinct[latest], trained[latest], int(np.count_nonzero(trained & held_out & ~in_training))
