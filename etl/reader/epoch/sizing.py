"""How many rows of each bucket one rank's batch may hold, and how wide they are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from etl.errors import DatasetError, InputError
from etl.reader.arguments import Count, Counts, Seconds, check_fields
from etl.reader.catalog import Bucket, Catalog
from etl.reader.collate import padded
from etl.reader.tokens import helper_columns
from etl.storage.columns import Column


class Shape(NamedTuple):
    """A bucket's batches on one rank."""

    # The most rows or, if `fixed`, the rows of every batch.
    rows: int
    multiple: int
    fixed: bool
    # If `fixed`, the width of each ragged column.
    widths: Mapping[str, int]
    # If `fixed`, whether stand-ins fill up a batch that has fewer rows.
    filled: bool = True


@dataclass(frozen=True)
class Sizing:
    """Limits on a batch. Every limit that is given applies, and is met from the manifest's lengths alone."""

    batch_size: Counts | None = None
    max_tokens: Count | None = None
    max_seconds: Seconds | None = None
    pad_to_multiple_of: Count | None = None
    quadratic_seconds: Seconds | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.batch_size is None and self.max_tokens is None and self.max_seconds is None:
            raise InputError("Say how large a batch is: pass `batch_size`, `max_tokens` or `max_seconds`.")
        if self.quadratic_seconds is not None and self.max_seconds is None:
            raise InputError("`quadratic_seconds` needs `max_seconds`, against which it weighs long rows.")

    @property
    def multiple(self) -> int:
        return self.pad_to_multiple_of or 1

    def shapes(self, catalog: Catalog, columns: Sequence[Column], *, fixed: bool) -> tuple[Shape, ...]:
        """The shape of each bucket's batches, when reading these columns."""
        ragged = [column for column in columns if fixed and column.layout == "ragged"]
        return tuple(
            Shape(
                rows,
                self.multiple,
                fixed,
                {column.name: padded(_longest(catalog, bucket, column), self.multiple) for column in ragged},
            )
            for rows, bucket in zip(self.batch_sizes(catalog, columns), catalog.buckets, strict=True)
        )

    def batch_sizes(self, catalog: Catalog, columns: Sequence[Column]) -> tuple[int, ...]:
        """The most rows in a batch of each bucket, when reading these columns."""
        count = len(catalog.buckets)
        limits = []
        if self.batch_size is not None:
            sizes = [self.batch_size] * count if isinstance(self.batch_size, int) else self.batch_size
            if len(sizes) != count:
                raise InputError(
                    f"{catalog.store}: `batch_size` lists {len(sizes)} sizes, and the dataset has {count} "
                    f"bucket{'s' * (count != 1)}. Give one size a bucket, shortest rows first, or a single number."
                )
            limits.append(sizes)
        for option, column, budget in self._budgets(catalog, columns):
            lengths = [_longest(catalog, bucket, column) for bucket in catalog.buckets]
            if _rows_each(column) * padded(max(lengths), self.multiple) > budget:
                raise self._too_long(catalog, option, column, max(lengths))
            widths = [_rows_each(column) * padded(max(1, length), self.multiple) for length in lengths]
            if option == "max_seconds" and self.quadratic_seconds and column.rate:
                widths = [width + round(width**2 / (self.quadratic_seconds * column.rate)) for width in widths]
            limits.append([max(1, budget // width) for width in widths])
        return tuple(min(sizes) for sizes in zip(*limits, strict=True))

    def _budgets(self, catalog: Catalog, columns: Sequence[Column]) -> Iterator[tuple[str, Column, int]]:
        """Yield each option with a column that it limits, and the most items of that column in a batch."""
        read = {*catalog.bucket_columns, *(column.name for column in columns)}
        read -= helper_columns(catalog.columns)
        ragged = [column for column in catalog.columns if column.layout == "ragged" and column.name in read]
        if self.max_tokens is not None:
            candidates = [column for column in ragged if not column.rate] or ragged
            for column in _columns_to_limit(catalog, candidates, "`max_tokens` needs a variable-length column"):
                yield "max_tokens", column, self.max_tokens
        if self.max_seconds is not None:
            candidates = [column for column in ragged if column.rate]
            for column in _columns_to_limit(
                catalog, candidates, "`max_seconds` needs a column with a rate, such as audio"
            ):
                # Rounded first, as 0.29 s at 100 a second comes to 28.999... items.
                yield "max_seconds", column, math.floor(round(self.max_seconds * (column.rate or 0), 6))

    def _too_long(self, catalog: Catalog, option: str, column: Column, length: int) -> InputError:
        width = padded(length, self.multiple)
        found = f"{length} items" + (f", padded to {width}" if width != length else "")
        found += ", in each row of a pair" if column.below else ""
        given: float | None = self.max_tokens
        needed: float = _rows_each(column) * width
        if option == "max_seconds" and column.rate:
            given, needed = self.max_seconds, math.ceil(round(width / column.rate * 1000, 6)) / 1000
        return InputError(
            f"{catalog.store}: the longest `{column.name}` in split `{catalog.split}` ({found}) does not fit "
            f"`{option}={given}`. Raise it to {needed} or more, or leave long rows out of the build."
        )


def _columns_to_limit(catalog: Catalog, candidates: list[Column], need: str) -> list[Column]:
    """The bucketed columns among `candidates`, or all of them if there is none."""
    if not candidates:
        raise InputError(f"{catalog.store}: {need}, and none is being read. Use `batch_size`.")
    return [column for column in candidates if column.name in catalog.bucket_columns] or candidates


def _rows_each(column: Column) -> int:
    """The rows of a batch that one stored row gives."""
    return 2 if column.below else 1


def _longest(catalog: Catalog, bucket: Bucket, column: Column) -> int:
    """The most items in a row of the column, or of the one below it."""
    longest = 0
    for shard in bucket.shards:
        for name in filter(None, (column.name, column.below)):
            if name not in shard.lengths:
                raise DatasetError(f"{catalog.store.place(shard.path)}: the manifest has no lengths for `{name}`.")
            longest = max(longest, shard.lengths[name].max)
    return longest
