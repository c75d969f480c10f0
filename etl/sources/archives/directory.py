"""The list of files that ends a zip archive."""

import posixpath
import stat
import struct
import zipfile
from contextlib import suppress

from etl.errors import InputError
from etl.sources.archives.member import Member
from etl.sources.range_file import RangeFile
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options

MAGIC = b"PK\3\4"
_TAIL_BYTES = 64 << 10
_ENCRYPTED, _UTF8 = 0x1, 0x800


class _Archive(RangeFile):
    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := super().seek(offset, whence)) < 0:
            raise OSError("before the start of the file")  # as zipfile expects of a file
        return position


def members_of(archive: SourceFile, options: Options) -> tuple[dict[str, Member], set[str]]:
    """The archive's files by their paths in it, and the paths of those that are symbolic links."""
    handle = _Archive(archive, options)
    handle.view(max(0, archive.size_bytes - _TAIL_BYTES), _TAIL_BYTES)
    try:
        with zipfile.ZipFile(handle) as opened:
            entries = opened.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError, struct.error):
        finding = "this is no zip archive"
        if archive.read(0, len(MAGIC), options) == MAGIC:
            finding = "the archive is damaged or cut off. Was it still being written or copied?"
        raise InputError(f"{archive}: {finding}{'.' * (finding[-1] != '?')}") from None
    members, links = {}, set()
    for entry in entries:
        written = _name_of(entry).replace("\\", "/")
        if written.endswith("/"):
            continue
        # The leading slash keeps `..` within the archive.
        if (name := posixpath.normpath(f"/{written.lstrip('/')}")[1:]) in members:
            raise InputError(f"{archive}: the archive has two files named `{name}`. Unpack the one that you mean.")
        members[name] = Member(
            archive=archive,
            name=name,
            offset=entry.header_offset,
            stored_bytes=entry.compress_size,
            size_bytes=entry.file_size,
            method=entry.compress_type,
            crc=entry.CRC,
            is_encrypted=bool(entry.flag_bits & _ENCRYPTED),
        )
        if stat.S_ISLNK(entry.external_attr >> 16):
            links.add(name)
    return members, links


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so."""
    with suppress(UnicodeError):
        return entry.filename if entry.flag_bits & _UTF8 else entry.filename.encode("cp437").decode()
    return entry.filename
