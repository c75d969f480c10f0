"""What a reader has done, for telling whether data is the bottleneck."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Stats:
    """This rank's totals since the reader was made."""

    batches: int = 0
    # Stand-in rows are not counted.
    rows: int = 0
    # Time that the caller spent waiting for a batch, and time from the start of each pass to its latest batch.
    waited_s: float = 0.0
    elapsed_s: float = 0.0
    # Bytes from the store, and from the disk cache. Both include what was read ahead.
    fetched_bytes: int = 0
    cached_bytes: int = 0
    # Retries that the store's driver makes on its own are not seen here.
    requests: int = 0
    retries: int = 0
    # Items of variable-length columns: real ones, and padding.
    items: int = 0
    padding_items: int = 0
    # Under weights: each source's rows, and its length in the unit of the weights.
    source_rows: Counter[str] = field(default_factory=Counter)
    source_lengths: Counter[str] = field(default_factory=Counter)

    def add_batch(self, rows: int, items: int, padding_items: int, waited_s: float, elapsed_s: float) -> None:
        self.batches += 1
        self.rows += rows
        self.items += items
        self.padding_items += padding_items
        self.waited_s += waited_s
        self.elapsed_s += elapsed_s

    def add_sources(self, rows: Mapping[str, int], lengths: Mapping[str, int]) -> None:
        self.source_rows.update(rows)
        self.source_lengths.update(lengths)

    @property
    def waiting(self) -> float:
        """The share of the time that the caller spent waiting."""
        return self.waited_s / self.elapsed_s if self.elapsed_s else 0.0

    @property
    def padding(self) -> float:
        """The share of the variable-length columns that was padding."""
        return self.padding_items / (self.items + self.padding_items) if self.padding_items else 0.0

    @property
    def shares(self) -> dict[str, float]:
        """Under weights: the share that each source got."""
        total = self.source_lengths.total() or 1
        return {name: length / total for name, length in self.source_lengths.items()}

    def __str__(self) -> str:
        shares = ", ".join(f"{name} {share:.1%}" for name, share in self.shares.items() if name)
        return (
            f"{self.batches:,} batches, {self.rows:,} rows; waited {self.waited_s:.2f} s ({self.waiting:.1%}); "
            f"fetched {self.fetched_bytes / 1e6:,.1f} MB, {self.cached_bytes / 1e6:,.1f} MB from the cache; "
            f"padding {self.padding:.1%}{shares and f'; {shares}'}"
        )
