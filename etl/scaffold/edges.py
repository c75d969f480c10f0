"""Telling a list of edges from a table of two or three columns."""

import re
from collections.abc import Sequence
from itertools import takewhile

from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import Parquet

_ENDS = re.compile(
    r"(source|src|from|head|u|node_?1|id_?1)(_?node)?(_?id)? "
    r"(target|dst|dest|to|tail|v|node_?2|id_?2)(_?node)?(_?id)?( (weight|w))?"
)
_BYTES = 1 << 20


def looks_like_edges(file: SourceFile) -> bool:
    """By its name, by its columns' names, or by two columns of ids of which many occur in both."""
    if suffix_of(file) in ("edgelist", "edges", "edg", "cites"):
        return True
    if file.read(0, 4, {}) == b"PAR1":
        schema = Parquet().probe(file, _BYTES, {}).schema
        return _names_ends(schema.names)
    text = TextFile(file, {})
    if "\0" in text.head or text.head.lstrip().startswith(("{", "[")):
        return False
    first_lines = takewhile(lambda block: block.offsets[0] < _BYTES, text.lines(_BYTES))
    lines = [line.decode(errors="replace").strip() for block in first_lines for line in block.texts]
    rows = [re.split(r"\s*[,;]\s*|\s+", line) for line in lines if line and line[0] not in "#%"]
    if len(rows) < 3 or {len(row) for row in rows} not in ({2}, {3}):
        return False
    if _names_ends(rows[0]):
        return True
    if not all(end.isdigit() for row in rows for end in row[:2]):
        return False
    first, second = ({row[place] for row in rows} for place in (0, 1))
    # A list of nodes with their classes has each node once, and few classes.
    labelled = len(first) == len(rows) and 4 * len(second) < len(rows)
    return not labelled and 4 * len(first & second) >= min(len(first), len(second)) > 2


def _names_ends(names: Sequence[str]) -> bool:
    return bool(_ENDS.fullmatch(" ".join(name.strip('"').lower() for name in names)))
