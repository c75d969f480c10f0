"""Telling the encoding of a text file, for every text format and the spec."""

import charset_normalizer

# With more candidates than these, small files are often misread.
_CANDIDATES = ["utf_8", "utf_16", "cp1252"]


def detect_encoding(data: bytes) -> str | None:
    """Python's name for the encoding of a small file, or of a large file's first block that is not ASCII.

    Call it once a file: one stray byte would turn a block of UTF-8 into Windows-1252. None means that none fits.
    """
    match = charset_normalizer.from_bytes(data, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
    return match.encoding if match else None
