"""Splits that the names of files and folders tell."""

import re
from collections.abc import Sequence
from dataclasses import replace

from etl.sources.source_file import SourceFile

SPLITS = ("train", "validation", "test")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|valid|validation|val|dev|test)(?![a-z])", re.I)


def split_in(path: str, pattern: re.Pattern[str] = SPLIT_WORD) -> str | None:
    """The split that the pattern's first group finds. Any word but `train` and `test` means `validation`."""
    word = match[1].lower() if (match := pattern.search(path)) else None
    return word if word in ("train", "test", None) else "validation"


def in_splits(files: Sequence[SourceFile], splits: Sequence[str | None]) -> list[SourceFile]:
    """Give each file its split, and put the training files first."""
    assigned = [replace(file, split=str(split)) for file, split in zip(files, splits, strict=True)]
    return sorted(assigned, key=lambda file: SPLITS.index(file.split))
