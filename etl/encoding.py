"""Detect the encoding of a text file, for every text format and the spec."""

import charset_normalizer

# With more candidates than these, small files are often misread.
_CANDIDATES = ["utf_8", "utf_16", "cp1252"]


def detect_encoding(data: bytes) -> str | None:
    """Python's name for the encoding of a small file, or of a large file's first block that is not ASCII.

    None means that no candidate fits. UTF-8 with a few damaged bytes is `utf_8`, so decoding it can still fail.
    """
    # Whatever its arguments, the library takes some valid UTF-8, and all with one stray byte, for Windows-1252.
    if _is_mostly_utf8(data):
        return "utf_8"
    match = charset_normalizer.from_bytes(data, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    return match.encoding if match else None


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether the valid characters beyond ASCII are at least as many as the invalid ones."""
    valid = data.decode(errors="ignore")
    return len(valid) - len(valid.encode("ascii", "ignore")) >= len(data.decode(errors="replace")) - len(valid)
