"""A segment's tally: what the fit needs of its training rows, in files that the segment keeps."""

from dataclasses import dataclass
from functools import partial

from etl.pipeline import summaries
from etl.pipeline.accounts import Books
from etl.pipeline.cluster import Cluster
from etl.pipeline.counts import Entries, Share, add_up, dictionary_of, summed
from etl.pipeline.job import Job
from etl.pipeline.keys import split_and_bucket
from etl.pipeline.prepare import Prepared
from etl.progress import Progress
from etl.spec.split import TRAIN
from etl.storage.records import FileRef, put, table_to_bytes

STATISTICS = "statistics"


@dataclass(frozen=True)
class Tally:
    books: Books
    rows: int
    training_rows: int
    missing: dict[str, int]
    linked: tuple[FileRef, ...]
    statistics: FileRef | None
    counts: list[list[Entries]]
    """By slot: the count of every training value, those too rare for an id included. Each value is in one file."""

    def summaries(self, job: Job) -> dict[str, tuple[FileRef, ...]]:
        """As the manifest lists them."""
        pairs = zip(job.slots, self.counts, strict=True)
        counts = {slot.counts_key: tuple(part.file for part in own if part.file) for slot, own in pairs}
        return {STATISTICS: (self.statistics,), **counts} if self.statistics else counts


def tally(job: Job, prepared: Prepared, cluster: Cluster, progress: Progress) -> Tally:
    statistics = None
    if refs := summaries.narrow(job, prepared.summaries, cluster, progress):
        [statistics] = cluster.run("fit: merge summaries", [partial(_keep_summaries, job, refs)], Progress())
    shares = [
        Share(slot, [Entries(run.files[0].path, *run.dictionaries[slot]) for run in prepared.runs])
        for slot in range(len(job.slots))
    ]
    counts = add_up(job, shares, _keep_counts, "fit: count values", cluster, progress)
    groups = [(group, rows) for run in prepared.runs for group, rows in run.rows.items()]
    return Tally(
        books=prepared.books,
        rows=sum(rows for _, rows in groups),
        training_rows=sum(rows for group, rows in groups if job.splits[split_and_bucket(group)[0]] == TRAIN),
        missing=prepared.missing,
        linked=prepared.linked,
        statistics=statistics,
        counts=[counts[slot] for slot in range(len(job.slots))],
    )


def _keep_summaries(job: Job, refs: list[FileRef]) -> FileRef:
    return put(
        job.pending, "fitted/summaries", ".arrow", summaries.to_bytes(summaries.merged(job, refs)), durable=False
    )


def _keep_counts(job: Job, share: Share) -> Entries:
    counts = dictionary_of(summed(job, share))
    return Entries.of_file(
        put(job.pending, "fitted/counts", ".arrow", table_to_bytes(counts), durable=False), len(counts)
    )
