"""Folders in which each file is a record, with its text in a file of the same name."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import Part, Records, Request
from etl.sources.listing import SourceFile
from etl.sources.media.corpus import Corpus, is_named_after, stem_of
from etl.storage.arrays import from_values
from etl.storage.filesystems import Options


class OnePerFile(Corpus):
    tiny_files: ClassVar[bool] = True
    # Why a file that is named after a record's file is not read.
    beside_rule: ClassVar[str]

    @staticmethod
    @abstractmethod
    def is_record(file: SourceFile) -> bool: ...

    @abstractmethod
    def row(self, file: SourceFile, request: Request) -> dict[str, str | None]:
        """The record's columns other than `text`. The first is the file's name."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        stems = [stem_of(file.uri) for file in files if cls.is_record(file)]
        known = set(stems)
        # A file that is named after a record's belongs to it, whatever its type.
        return bool(stems) and len(stems) > sum(not is_named_after(file, known) for file in files)

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions + 1, [self.position_unit] * len(positions)

    def record_files(self, files: Sequence[SourceFile], described: str) -> list[SourceFile]:
        records = list(filter(self.is_record, files))
        if not records:
            raise InputError(f"{files[0]}: neither this file nor any other has the extension of {described}.")
        if garbled := next((file for file in records if re.search("[\udc80-\udcff]", file.uri)), None):
            raise InputError(f"{garbled.uri!a}: the file's name is not UTF-8. Rename it.")
        return records

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        stems = {stem_of(file.uri) for file in selected} if unread else set()
        return {file.uri: self.beside_rule for file in unread if is_named_after(file, stems)}

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        row, names, bad = self.row(file, request), request.schema.names, None
        if file.sidecars and "text" in names:
            text = self.text_beside(file.sidecars[0], request.storage_options)
            row["text"], bad = (text, None) if isinstance(text, str) else (None, text)
        wanted = [name for name in names if name in row] or [next(iter(row))]
        rows = pa.RecordBatch.from_arrays([from_values([row[name]], pa.string()) for name in wanted], wanted)
        yield Records(rows.slice(0, 0), np.zeros(0, np.int64), [bad]) if bad else Records(rows, np.zeros(1, np.int64))
