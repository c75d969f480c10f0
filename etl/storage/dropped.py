"""What a version records of the rows that were filtered out: examples, and the duplicates."""

from collections import Counter
from collections.abc import Iterable

from pydantic import NonNegativeInt, PositiveInt

from etl.storage.records import FileRef, Record, get_record
from etl.storage.store import Store

EXAMPLES_PER_REASON = 3


class Example(Record):
    reason: str
    # The file and the row, as a message would give them.
    place: str
    text: str = ""
    # Of a duplicate: the place of the row that was kept.
    survivor: str = ""
    # Whether that kept row is the survivor of one of the largest clusters.
    of_cluster: bool = False


class Cluster(Record):
    """A row that was kept, with all that were dropped as its duplicates."""

    survivor: str
    rows: PositiveInt


class DuplicateFiles(Record):
    # Parquet files with a row for each duplicate.
    lists: tuple[FileRef, ...]
    # The signatures and the verdicts.
    others: tuple[FileRef, ...]


class Duplicates(Record):
    largest: tuple[Cluster, ...]
    # For later builds: the order of the source's files, and where their signatures and verdicts are.
    record: FileRef
    # A `DuplicateFiles`. Those grow in number with the source, so the manifest does not name them itself.
    listing: FileRef
    # The total size of the signatures and the verdicts.
    size_bytes: NonNegativeInt

    def files(self) -> list[FileRef]:
        return [self.record, self.listing]

    def lists(self, store: Store) -> tuple[FileRef, ...]:
        return get_record(store, self.listing, DuplicateFiles).lists

    def listed_files(self, store: Store) -> list[FileRef]:
        listing = get_record(store, self.listing, DuplicateFiles)
        return [*listing.lists, *listing.others]


def first_examples(examples: Iterable[Example]) -> tuple[Example, ...]:
    """The first few of each reason, and the first of each of the largest clusters."""
    counts, clusters, chosen = Counter[str](), set[str](), []
    for example in examples:
        counts[example.reason] += 1
        if counts[example.reason] <= EXAMPLES_PER_REASON or (example.of_cluster and example.survivor not in clusters):
            chosen.append(example)
            clusters.add(example.survivor)
    return tuple(chosen)
