"""How many rows of each bucket one rank's batch may hold."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from etl.errors import DatasetError, InputError
from etl.reader.arguments import seconds, whole
from etl.reader.catalog import Bucket, Catalog
from etl.reader.collate import padded
from etl.storage.columns import Column


class Sizing:
    """Limits on a batch. All that are given hold, and they are met from the manifest's lengths alone."""

    def __init__(
        self,
        batch_size: int | Sequence[int] | None = None,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        pad_to_multiple_of: int | None = None,
        quadratic_seconds: float | None = None,
    ) -> None:
        if batch_size is None and max_tokens is None and max_seconds is None:
            raise InputError("Say how large a batch is: pass `batch_size`, `max_tokens` or `max_seconds`.")
        self._rows: int | list[int] | None = None
        if isinstance(batch_size, Sequence | np.ndarray) and not isinstance(batch_size, str):
            self._rows = [whole(f"batch_size[{bucket}]", size) for bucket, size in enumerate(batch_size)]
        elif batch_size is not None:
            self._rows = whole("batch_size", batch_size)
        self._tokens = None if max_tokens is None else whole("max_tokens", max_tokens)
        self._seconds = None if max_seconds is None else seconds("max_seconds", max_seconds)
        self._quadratic_s = None if quadratic_seconds is None else seconds("quadratic_seconds", quadratic_seconds)
        if quadratic_seconds is not None and max_seconds is None:
            raise InputError("`quadratic_seconds` needs `max_seconds`, against which it weighs long rows.")
        self.multiple = 1 if pad_to_multiple_of is None else whole("pad_to_multiple_of", pad_to_multiple_of)

    def batch_sizes(self, catalog: Catalog, columns: Sequence[Column]) -> tuple[int, ...]:
        """One size a bucket, when reading these columns."""
        count = len(catalog.buckets)
        limits = []
        if isinstance(self._rows, list) and len(self._rows) != count:
            raise InputError(
                f"{catalog.store}: `batch_size` lists {len(self._rows)} sizes, and the dataset has {count} "
                f"bucket{'s' * (count != 1)}. Give one size a bucket, shortest rows first, or a single number."
            )
        if self._rows is not None:
            limits.append(self._rows if isinstance(self._rows, list) else [self._rows] * count)
        for option, column, budget in self._budgets(catalog, columns):
            lengths = [_longest(catalog, bucket, column) for bucket in catalog.buckets]
            if padded(max(lengths), self.multiple) > budget:
                raise self._too_long(catalog, option, column, max(lengths))
            widths = [padded(max(1, length), self.multiple) for length in lengths]
            if option == "max_seconds" and self._quadratic_s and column.rate:
                widths = [width + round(width**2 / (self._quadratic_s * column.rate)) for width in widths]
            limits.append([max(1, budget // width) for width in widths])
        return tuple(min(sizes) for sizes in zip(*limits, strict=True))

    def _budgets(self, catalog: Catalog, columns: Sequence[Column]) -> Iterator[tuple[str, Column, int]]:
        """Each limited column, with the items that a batch of it may have."""
        read = {catalog.bucket_column, *(column.name for column in columns)}
        ragged = [column for column in catalog.columns if column.layout == "ragged" and column.name in read]
        if self._tokens is not None:
            fitting = [column for column in ragged if not column.rate] or ragged
            for column in _limited(catalog, fitting, "`max_tokens` needs a variable-length column"):
                yield "max_tokens", column, self._tokens
        if self._seconds is not None:
            fitting = [column for column in ragged if column.rate]
            for column in _limited(catalog, fitting, "`max_seconds` needs a column with a rate, such as audio"):
                # Rounded first, as 0.29 s at 100 a second comes to 28.999... items.
                yield "max_seconds", column, math.floor(round(self._seconds * (column.rate or 0), 6))

    def _too_long(self, catalog: Catalog, option: str, column: Column, length: int) -> InputError:
        width = padded(length, self.multiple)
        found = f"{length} items" + (f", padded to {width}" if width != length else "")
        given: float | None = self._tokens
        needed: float = width
        if option == "max_seconds" and column.rate:
            given, needed = self._seconds, math.ceil(round(width / column.rate * 1000, 6)) / 1000
        return InputError(
            f"{catalog.store}: the longest `{column.name}` in split `{catalog.split}` ({found}) does not fit "
            f"`{option}={given}`. Raise it to {needed} or more, or leave long rows out of the build."
        )


def _limited(catalog: Catalog, fitting: list[Column], need: str) -> list[Column]:
    """The bucketed column if it is of the right kind, and otherwise all that are."""
    if not fitting:
        raise InputError(f"{catalog.store}: {need}, and none is being read. Use `batch_size`.")
    return [column for column in fitting if column.name == catalog.bucket_column] or fitting


def _longest(catalog: Catalog, bucket: Bucket, column: Column) -> int:
    for shard in bucket.shards:
        if column.name not in shard.lengths:
            raise DatasetError(f"{catalog.store.place(shard.path)}: the manifest has no lengths for `{column.name}`.")
    return max((shard.lengths[column.name].max for shard in bucket.shards), default=0)
