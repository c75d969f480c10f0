"""Read audio file headers for what the decoders do not report: a leading ID3 tag, and a file that was cut short."""

import io
import re
import struct
from typing import BinaryIO, Literal

# Some writers count their own header in the size of the data.
_SLACK_BYTES = 128
_LARGEST_OGG_PAGE_BYTES = 65_307
_MAX_CHUNKS = 256


def id3_bytes(file: BinaryIO) -> int:
    """The size of the ID3 tags at the start of a file."""
    start = 0
    while len(tag := _read(file, start, 10)) == 10 and tag.startswith(b"ID3"):
        has_footer = tag[5] & 0x10
        start += (20 if has_footer else 10) + sum((byte & 0x7F) << 7 * (3 - i) for i, byte in enumerate(tag[6:]))
    return start


def is_truncated(file: BinaryIO, start: int) -> bool:
    """Whether a file has fewer bytes than its header, at `start`, declares. False if it declares no size."""
    head, size_bytes = _read(file, start, 64), file.seek(0, io.SEEK_END)
    if len(head) < 64:
        return False
    if head.startswith(b"OggS"):
        return _ends_inside_page(_ogg_tail(file))
    return start + _declared_bytes(file, start, head) > size_bytes + _SLACK_BYTES


def has_several_ogg_streams(file: BinaryIO, start: int) -> bool:
    """Whether an Ogg file ends in another stream than it starts with, as when two files were concatenated."""
    serial = _ogg_tail(file)[14:18]
    return len(serial) == 4 and serial != _read(file, start + 14, 4)


def is_shortened(file: BinaryIO, start: int) -> bool:
    """Whether the samples of a SPHERE file are compressed with Shorten."""
    return b"embedded-shorten" in _read(file, start, 1024)


def _declared_bytes(file: BinaryIO, start: int, head: bytes) -> int:
    magic = head[:4]
    if magic in (b"RIFF", b"RIFX", b"FORM"):
        order: Literal["little", "big"] = "little" if magic == b"RIFF" else "big"
        total = 8 + _unless_placeholder(int.from_bytes(head[4:8], order))
        # A file may have lost only the tags after its samples, so both sizes must be too large.
        return total if start + total <= file.seek(0, io.SEEK_END) else min(total, _end_of_samples(file, start, order))
    if magic == b"RF64":
        return int.from_bytes(head[28:36], "little")
    if magic == b"riff":  # Wave64
        return total if (total := int.from_bytes(head[16:24], "little")) < 1 << 62 else 0
    if magic == b".snd":
        return int.from_bytes(head[4:8], "big") + _unless_placeholder(int.from_bytes(head[8:12], "big"))
    if magic == b"caff":
        return _end_of_caf_samples(file, start)
    if magic == b"NIST":
        return _sphere_bytes(_read(file, start, 1024))
    if head[0] == 0xFF and (xing := re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", head, re.S)):
        # Encoders differ on whether the tags count.
        return int.from_bytes(xing[1], "big") - start
    return 0


def _unless_placeholder(size_bytes: int) -> int:
    """A writer to a pipe cannot know the size, and puts a number near 2 GiB or 4 GiB."""
    return 0 if 0x7E00_0000 <= size_bytes <= 0x8001_0000 or size_bytes >= 0xFFFF_0000 else size_bytes


def _end_of_samples(file: BinaryIO, start: int, order: Literal["little", "big"]) -> int:
    position = 12
    for _ in range(_MAX_CHUNKS):
        if len(chunk := _read(file, start + position, 8)) < 8:
            break
        size_bytes = int.from_bytes(chunk[4:], order)
        if chunk[:4] in (b"data", b"SSND"):
            return position + 8 + _unless_placeholder(size_bytes)
        position += 8 + size_bytes + size_bytes % 2
    return 0


def _end_of_caf_samples(file: BinaryIO, start: int) -> int:
    position = 8
    for _ in range(_MAX_CHUNKS):
        chunk = _read(file, start + position, 12)
        if len(chunk) < 12 or not 0 <= (size_bytes := int.from_bytes(chunk[4:], "big", signed=True)) < 1 << 48:
            break
        position += 12 + size_bytes
        if chunk.startswith(b"data"):
            return position
    return 0


def _sphere_bytes(header: bytes) -> int:
    if b"embedded-" in header:  # The samples are compressed.
        return 0
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -(?:i|s\d) (\d+)", header)}
    frame_bytes = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    return len(header) + _unless_placeholder(fields.get(b"sample_count", 0)) * frame_bytes


def _ogg_tail(file: BinaryIO) -> bytes:
    """The file from the start of its last page."""
    tail = _read(file, max(0, file.seek(0, io.SEEK_END) - _LARGEST_OGG_PAGE_BYTES), _LARGEST_OGG_PAGE_BYTES)
    return tail[found:] if (found := tail.rfind(b"OggS\0")) >= 0 else b""


def _ends_inside_page(page: bytes) -> bool:
    """A recorded stream may end without the end-of-stream flag, but it ends with a whole page."""
    if len(page) < 27:
        return bool(page)
    flags, segments = struct.unpack_from("5xB20xB", page)
    size_bytes = 27 + segments + sum(page[27 : 27 + segments])
    return len(page) < size_bytes or (len(page) > size_bytes and not flags & 4)


def _read(file: BinaryIO, position: int, size_bytes: int) -> bytes:
    file.seek(position)
    return file.read(size_bytes)
