"""The weights of a dataset's sources, and the shares of the rows that they come to."""

from collections.abc import Mapping
from dataclasses import dataclass

from etl.errors import InputError, listed, suggest
from etl.reader.arguments import Count, Positive, Weights, check_fields
from etl.reader.catalog import Catalog
from etl.storage.columns import Column
from etl.storage.manifest import Manifest

WEIGHTED_SPLIT = "train"
# Shares of the rows are whole numbers of this unit, so that all ranks compute the same plan.
_PARTS = 1 << 40


@dataclass(frozen=True)
class Weighting:
    """The loader's options. Where they give no weights, the manifest's apply to a shuffled training split."""

    weights: Weights | None = None
    temperature: Positive | None = None
    epoch_rows: Count | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.weights is not None and self.temperature is not None:
            raise InputError("`temperature` derives weights from the sources' sizes. Pass it or `weights`, not both.")
        if isinstance(self.weights, Mapping) and not any(self.weights.values()):
            raise InputError("`weights` needs a source with a weight above 0.")

    def check(self, catalog: Catalog, where: str = "") -> None:
        """Refuse weights that are not for this dataset's sources."""
        names = list(catalog.manifest.sources)
        if not (self.weights or self.temperature):
            return
        option = "weights" if self.weights else "temperature"
        if not names:
            raise InputError(f"{catalog.store}: `{option}` needs a dataset whose spec has `sources`.")
        if catalog.source is not None:
            raise InputError(f"`source` reads one source alone, so `{option}` cannot go with it.")
        if isinstance(self.weights, Mapping):
            for name in (name for name in self.weights if name not in names):
                raise InputError(f"{catalog.store}: there is no source `{name}`{where}. {suggest(name, names)}")
            if missing := [name for name in names if name not in self.weights]:
                raise InputError(f"{catalog.store}: `weights` lacks {listed(missing)}. A weight of 0 leaves one out.")

    def applies(self, catalog: Catalog, shuffle: bool) -> bool:
        if catalog.split != WEIGHTED_SPLIT:
            return False
        return bool(self.weights or self.temperature or self.epoch_rows or (shuffle and self._stored(catalog)))

    def shares(self, catalog: Catalog) -> dict[str, float]:
        """Each source's share of the length that is read. Without any weights, that is its share of the split."""
        weights: Mapping[str, float] = (sizes := source_lengths(catalog))
        if self.temperature:
            largest = max(sizes.values()) or 1
            weights = {name: (size / largest) ** (1 / self.temperature) for name, size in sizes.items()}
        else:
            weights = self.weights or self._stored(catalog) or sizes
        largest_weight = max(weights.values()) or 1
        scaled = {name: weights.get(name, 0) / largest_weight if size else 0.0 for name, size in sizes.items()}
        total = sum(scaled.values()) or 1
        return {name: weight / total for name, weight in scaled.items()}

    def check_rows(self, catalog: Catalog) -> None:
        """Refuse a weight that no rows can meet. A sample may not have reached every source."""
        weights = self.weights or ({} if self.temperature or catalog.manifest.limit else self._stored(catalog))
        if empty := [name for name, size in source_lengths(catalog).items() if weights.get(name) and not size]:
            raise InputError(
                f"{catalog.store}: source {listed(empty)} has a weight, and nothing in split `{catalog.split}`. "
                "Give it 0, in the spec or with `weights=`."
            )
        if self.epoch_rows and not any(catalog.bucket_rows):
            raise InputError(f"{catalog.store}: split `{catalog.split}` has no rows to make `epoch_rows` of.")

    def _stored(self, catalog: Catalog) -> dict[str, float]:
        if self.weights is False or catalog.source is not None:
            return {}
        return {name: source.weight for name, source in catalog.manifest.sources.items() if source.weight}


def measured_column(manifest: Manifest) -> Column | None:
    """The column of whose length the weights are shares. Without one, they are shares of the rows."""
    grouping = manifest.packing or manifest.buckets
    return next((column for column in manifest.columns if grouping and column.name == grouping.column), None)


def source_lengths(catalog: Catalog) -> dict[str, int]:
    """Each source's items of the measured column, or else its rows. Both rows of a pair count."""
    if (column := measured_column(catalog.manifest)) is None:
        return {name: source.rows for name, source in catalog.sources.items()}
    sides = [name for name in (column.name, column.below) if name]
    return {
        name: sum(shard.lengths[side].total for bucket in source.buckets for shard in bucket.shards for side in sides)
        for name, source in catalog.sources.items()
    }


def row_parts(catalog: Catalog, shares: Mapping[str, float]) -> tuple[int, ...]:
    """The proportions of rows that give these shares of the length: a source of short rows must give more of them."""
    lengths = source_lengths(catalog)
    rates = [shares[name] and shares[name] * source.rows / lengths[name] for name, source in catalog.sources.items()]
    total = sum(rates)
    return tuple(max(1, round(_PARTS * rate / total)) if rate else 0 for rate in rates)
