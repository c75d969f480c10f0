"""The rows that a table has deleted from a data file without rewriting it. They are loaded a data file at a time."""

import base64
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.sources.base import Request
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import Parquet
from etl.storage.arrays import to_numpy
from etl.storage.filesystems import Options

if TYPE_CHECKING:
    from pyroaring import BitMap64

# Delta Lake and Iceberg store a deletion vector alike: its length, this number, a 64-bit Roaring bitmap, and a CRC.
_MAGIC = (1681511377).to_bytes(4, "little")
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_BASE85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_POSITIONS = pa.schema({"file_path": pa.string(), "pos": pa.int64()})
_CHUNK_BYTES = 4 << 20


class Deletes(Protocol):
    @property
    def file(self) -> SourceFile: ...

    def positions(self, options: Options) -> Iterator["BitMap64"]:
        """Rows of the data file, counted from 0."""


@dataclass(frozen=True)
class DeletionVector:
    """A deletion vector of Delta Lake: a range of `file`, or else bytes that are in the table's log."""

    file: SourceFile
    offset: int
    size_bytes: int
    inline: bytes | None = None

    def positions(self, options: Options) -> Iterator["BitMap64"]:
        yield _bitmap(self.file, self.inline or _unframed(self.file, self.offset, self.size_bytes + 8, options))


@dataclass(frozen=True)
class PuffinVectors:
    """Iceberg's deletion vectors, for one data file or for several."""

    file: SourceFile
    data_path: str

    def positions(self, options: Options) -> Iterator["BitMap64"]:
        end = self.file.size_bytes - 12
        tail = self.file.read(end, end + 12, options)
        if tail[4:] != b"\0\0\0\0PFA1":
            raise InputError(f"{self.file}: this Puffin file is damaged, or its footer is compressed.")
        for blob in json.loads(self.file.read(end - int.from_bytes(tail[:4], "little"), end, options))["blobs"]:
            if blob.get("properties", {}).get("referenced-data-file") == self.data_path:
                yield _bitmap(self.file, _unframed(self.file, blob["offset"], blob["length"], options))


@dataclass(frozen=True)
class PositionDeletes:
    """Iceberg's Parquet file of paths and positions."""

    file: SourceFile
    data_path: str

    def positions(self, options: Options) -> Iterator["BitMap64"]:
        from pyroaring import BitMap64

        parts = Parquet().probe(self.file, 0, options).parts
        request = Request(_POSITIONS, _CHUNK_BYTES, storage_options=options)
        for records in Parquet().read(self.file, parts, request) if parts else ():
            positions = records.rows["pos"].filter(pc.equal(records.rows["file_path"], self.data_path))
            yield BitMap64(to_numpy(positions).tolist())


def from_z85(text: str) -> bytes:
    return base64.b85decode(text.encode().translate(bytes.maketrans(_Z85, _BASE85)))


def _unframed(file: SourceFile, offset: int, size_bytes: int, options: Options) -> bytes:
    data = file.read(offset, offset + size_bytes, options)
    if len(data) != size_bytes or zlib.crc32(data[4:-4]) != int.from_bytes(data[-4:], "big"):
        raise InputError(f"{file}: the deletion vector is damaged (its checksum differs).")
    return data[4:-4]


def _bitmap(file: SourceFile, data: bytes) -> "BitMap64":
    from pyroaring import BitMap64

    if not data.startswith(_MAGIC):
        raise InputError(f"{file}: its deletion vector is not in the portable format, and cannot be read.")
    return BitMap64.deserialize(data[len(_MAGIC) :])
