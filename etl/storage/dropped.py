"""What a version records of the rows that were filtered out: examples, and the duplicates."""

from collections import Counter
from collections.abc import Iterable

from pydantic import PositiveInt

from etl.storage.records import FileRef, Record

EXAMPLES_PER_REASON = 3


class Example(Record):
    reason: str
    # The file and the row, as a message would give them.
    place: str
    text: str = ""
    # Of a duplicate: the place of the row that was kept.
    survivor: str = ""
    # Whether that row stands for one of the largest clusters.
    of_cluster: bool = False


class Cluster(Record):
    """A row that was kept, with all that were dropped as its duplicates."""

    survivor: str
    rows: PositiveInt


class Duplicates(Record):
    # Parquet files with a row for each duplicate.
    lists: tuple[FileRef, ...]
    largest: tuple[Cluster, ...]
    # For later builds: the order of the source's files, and the files of signatures and verdicts that this names.
    record: FileRef
    named: tuple[FileRef, ...]

    def files(self) -> list[FileRef]:
        return [self.record, *self.lists, *self.named]


def first_examples(examples: Iterable[Example]) -> tuple[Example, ...]:
    """The first few of each reason, and the first of each of the largest clusters."""
    counts, clusters, chosen = Counter[str](), set[str](), []
    for example in examples:
        counts[example.reason] += 1
        if counts[example.reason] <= EXAMPLES_PER_REASON or (example.of_cluster and example.survivor not in clusters):
            chosen.append(example)
            clusters.add(example.survivor)
    return tuple(chosen)
