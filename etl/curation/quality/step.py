"""Apply the spec's `quality` to a chunk of rows."""

from dataclasses import dataclass
from importlib import import_module

import numpy as np
import pyarrow as pa

from etl.curation.quality.options import Quality, Thresholds
from etl.curation.quality.verdict import Verdict
from etl.features.copy import reject_invalid
from etl.features.ledger import Ledger
from etl.rows.transforms import Columns
from etl.storage.arrays import to_arrow


@dataclass(frozen=True)
class QualityStep:
    """Each set of rules sees the rows that those before it have kept, with their edits. A null is an empty text."""

    options: Quality

    def __call__(self, columns: Columns, ledger: Ledger) -> Columns:
        # A chunk's rows are of one source.
        if self.options.sources and set(columns["source"][:1].to_pylist()).isdisjoint(self.options.sources):
            return columns
        given = columns[self.options.column]
        texts = given.cast(pa.string())
        reject_invalid(self.options.column, texts, ledger)
        for name, thresholds in (entry.named for entry in self.options.rules):
            if not ledger.kept.any():
                break
            rows = np.flatnonzero(ledger.kept)
            verdict = judge(name, texts if len(rows) == len(texts) else texts.take(to_arrow(rows)), thresholds)
            for reason, failed in verdict.failed.items():
                ledger.filter(rows[failed], f"{name}: {reason}")
            for reason, lines in verdict.removed_lines.items():
                if lines.any():
                    ledger.count(f"{name}: removed lines {reason}", _scattered(lines, rows, len(texts)))
            if verdict.edited is not None:
                # The rows that this has just dropped keep their text, from which the report quotes.
                places = np.arange(len(texts))
                places[ledger.kept] = len(texts) + np.flatnonzero(ledger.kept[rows])
                texts = pa.concat_arrays([texts, verdict.edited]).take(to_arrow(places))
        return columns | {self.options.column: texts if texts.type == given.type else given}


def judge(name: str, texts: pa.Array, thresholds: Thresholds) -> Verdict:
    """Each set of rules is a module of its name. Importing one loads numba, which a build's driver does without."""
    return import_module(f"etl.curation.quality.{name}").judge(texts, thresholds)


def _scattered(values: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    whole = np.zeros(size, values.dtype)
    whole[rows] = values
    return whole
