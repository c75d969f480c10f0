"""What an epoch takes of each source. No shard is read."""

from etl.dataset import Dataset
from etl.reader.catalog import Catalog
from etl.reader.mixing.mixer import Mixer
from etl.reader.mixing.weights import WEIGHTED_SPLIT, Weighting, measured_column, source_lengths
from etl.storage.records import Record


class SourceOverview(Record):
    rows: int
    """Its training rows."""
    length: int | None
    """The total length of those rows in the packed or bucketed column."""
    hours: float | None
    share: float
    """Its share of an epoch's total length, or else of an epoch's rows."""
    epoch_rows: float
    repeats: float
    """How many times an epoch reads it."""


def source_overviews(data: Dataset, weighting: Weighting) -> dict[str, SourceOverview]:
    if WEIGHTED_SPLIT not in data.splits or not (data.manifest.sources or weighting != Weighting()):
        return {}
    catalog, column = Catalog(data.store, data.manifest, WEIGHTED_SPLIT), measured_column(data.manifest)
    weighting.check(catalog)
    mixer, lengths = Mixer(catalog, weighting, [1] * len(catalog.buckets)), source_lengths(catalog)
    repeats = mixer.repeats
    return {
        name: SourceOverview(
            rows=source.rows,
            length=lengths[name] if column else None,
            hours=lengths[name] / column.rate / 3600 if column and column.rate else None,
            share=mixer.shares[name],
            epoch_rows=repeats[name] * source.rows,
            repeats=repeats[name],
        )
        for name, source in catalog.sources.items()
        if name
    }
