"""The steps of curation that look at one row at a time. They run among the rules, and `transform` skips them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from etl.curation.words import as_text
from etl.features.ledger import Ledger
from etl.rows.transforms import Columns

_QUOTED = 240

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
    files: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The features whose clips or images `dedup` compares, each with the columns that lead to them."""

    def __call__(self, columns: Columns, ledger: Ledger) -> Columns:
        if self.text:
            ledger.text_of = partial(_excerpt, columns[self.text])
        for step in self.steps:
            columns = step(columns, ledger)
        return columns


def _excerpt(values: pa.Array, row: int) -> str:
    text = (as_text(values.slice(row, 1)).cast(pa.binary())[0].as_py() or b"")[: 4 * _QUOTED].decode(errors="replace")
    return text if len(text) < _QUOTED else f"{text[: _QUOTED - 1]}…"
