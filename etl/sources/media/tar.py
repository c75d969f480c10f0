"""Read a tar file as a stream, and notice when it is damaged or cut off."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from etl.sources.listing import SourceFile
from etl.sources.range_file import RangeFile
from etl.storage.filesystems import Options

LARGEST_MEMBER_BYTES = 256 << 20
TAR_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError)
# tarfile's own decompression stops after the first of several concatenated streams.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def open_tar(file: SourceFile, options: Options) -> tarfile.TarFile:
    stream = io.BufferedReader(RangeFile(file, options, read_ahead=True), 64 << 10)
    head = stream.peek(512)
    for magic, decompressor in _DECOMPRESSORS.items():
        if head.startswith(magic) and head[257:262] != b"ustar":
            stream = decompressor(stream)
    # With `ignore_zeros`, a tar that was concatenated to this one is read too.
    return tarfile.open(
        fileobj=stream, mode="r|*", bufsize=64 << 10, tarinfo=_Header, errors="replace", ignore_zeros=True
    )


def members_of(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while (member := archive.next()) is not None:
        # tarfile keeps every header that it has read.
        archive.members.clear()  # type: ignore[attr-defined]
        yield member


class _Header(tarfile.TarInfo):
    """tarfile takes a damaged or absent header for the archive's end, which would silently lose the rest."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        after_end_marker, archive.after_end_marker = getattr(archive, "after_end_marker", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            archive.after_end_marker = kind == "EOFHeaderError"
            if archive.after_end_marker or (after_end_marker and kind != "InvalidHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None
