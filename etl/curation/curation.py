"""The steps of curation that look at one row at a time. They run among the rules, and `transform` skips them."""

from collections.abc import Callable
from dataclasses import dataclass

from etl.features.ledger import Ledger
from etl.rows.transforms import Columns

Step = Callable[[Columns, Ledger], Columns]
"""Drops rows in the ledger, and returns the columns, which it may have edited without changing a type. Each task is
sent a copy, so it holds references and no data."""


@dataclass(frozen=True)
class Curation:
    columns: tuple[str, ...] = ()
    """All that the steps and `dedup` read. The steps run after the last `derive` that makes one of them."""
    steps: tuple[Step, ...] = ()
    text: str | None = None
    """The column from which examples of dropped rows are quoted."""

    def __call__(self, columns: Columns, ledger: Ledger) -> Columns:
        for step in self.steps:
            columns = step(columns, ledger)
        return columns
