"""Recognise the triples of a knowledge graph, and draft their features."""

import posixpath
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from etl.errors import InputError
from etl.scaffold.draft import Draft, quoted
from etl.scaffold.files import by_split, kind_of, other_files
from etl.scaffold.sample import Sample, spread
from etl.sources.lines.decoded import decoded_lines
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.sources.split_names import SPLIT_WORD

_ROLES = {
    "head": r"h|s|head|subj(ect)?|source|src|from|(e|entity|node)1",
    "relation": r"r|p|rel(ation(ship)?)?(type)?|pred(icate)?|property|(edge|link)type",
    "tail": r"t|o|tail|obj(ect)?|target|dst|to|(e|entity|node)2",
}
_TEXT_KINDS = ("", "txt", "tsv", "csv", "tab", "triples", "del")
_LINES, _FILES, _MAX_COLUMNS = 20_000, 8, 6
_DELIMITERS = {"tab": "\t", ";": ";", ",": ",", "whitespace": None}
# A weight, a sign, a time or NetworkX's attributes.
_NO_NAME = re.compile(r"[-+.,:\d\seETZ]*|\{.*")


def triple_columns(schema: pa.Schema) -> list[str] | None:
    """The head, the relation and the tail, by their names. A label or many other columns make it a table."""
    if len(schema) > _MAX_COLUMNS or "label" in schema.names:
        return None
    words = {
        field.name: re.sub(r"(?<=.)(id|name|label|entity)$", "", re.sub(r"[\W_]", "", field.name.lower()))
        for field in schema
        if not (pa.types.is_floating(field.type) or pa.types.is_nested(field.type))
    }
    names = {name: word for name, word in words.items() if len(word) > 1 or len(schema) == 3}
    found = [name for role in _ROLES.values() for name in [n for n in names if re.fullmatch(role, names[n])][:1]]
    return found if len(found) == 3 else None


def triple_files(path: str, files: list[SourceFile]) -> Sample | None:
    """The text files of triples without a header. Lists of the entities and the relations often lie beside them."""
    texts = [file for file in files if kind_of(file) in _TEXT_KINDS and file.size_bytes]
    texts = [file for file in texts if not re.match(r"entit|relation|type_constrain", posixpath.basename(file.name))]
    chosen = [file for file in texts if SPLIT_WORD.search(file.name)] or texts
    if 2 * sum(file.size_bytes for file in chosen) <= max(file.size_bytes for file in files):
        return None
    # OpenKE numbers everything, puts the relation last, and starts with the number of triples.
    is_numbered = all(file.name.endswith("2id.txt") for file in chosen)
    try:
        tables = [_rows(file, is_numbered) for file in spread(chosen, _FILES)]
    except InputError:
        return None
    delimiters, rows = {delimiter for delimiter, _ in tables}, [row for _, table in tables for row in table]
    if len(delimiters) > 1 or not all(table for _, table in tables):
        return None
    relation = 2 if is_numbered else _relation_column(rows, [table[0] for _, table in tables], len(chosen) > 1)
    if relation is None:
        return None
    sample, names = by_split(path, files, chosen, "csv"), ["head", "tail"]
    names.insert(relation, "relation")
    options: dict[str, Any] = {"delimiter": delimiters.pop(), "columns": names, "missing": []}
    sample.options = options | {"header": False} | ({"skip_rows": 1} if is_numbered else {})
    sample.remarks += [f"guess: each line is a triple of a knowledge graph: {', '.join(names)}"]
    sample.remarks += other_files(files, chosen)
    return sample


def draft_triples(draft: Draft, sample: Sample, columns: Sequence[str]) -> None:
    head, relation, tail = columns
    entities = {"type": "category", "shared": "entities"}
    draft.add("head", entities | {"column": head}, "an entity has one id, whether it is a head or a tail")
    draft.add("relation", {"type": "category", "column": relation}, "the kind of link")
    draft.add("tail", entities | {"column": tail}, "the same entities. `NegativeTriples` draws negatives in training")
    others = (name for name in sample.rows.column_names if name not in columns)
    draft.left_out |= dict.fromkeys(others, "no part of a triple")
    if sample.format == "csv" and "missing" not in draft.source:
        draft.source["missing"] = [], "`NA` and `null` may be names"
    draft.add_filter(" and ".join(f"{quoted(name)} is not null" for name in columns), "A triple needs all its parts")


def _rows(file: SourceFile, has_count: bool) -> tuple[str, list[list[str]]]:
    """The delimiter that cuts nearly all of the first lines in three, and those rows."""
    lines = [line.text.strip() for line in islice(decoded_lines(TextFile(file, {}), "utf-8"), _LINES)]
    lines = list(filter(None, lines[1:] if has_count and lines and lines[0].isdigit() else lines))
    for name, mark in _DELIMITERS.items():
        rows = [[cell.strip(' "') for cell in cells] for line in lines if len(cells := line.split(mark)) == 3]
        if len(rows) > 0.9 * len(lines):
            return name, rows
    return "", []


def _relation_column(rows: list[list[str]], firsts: list[list[str]], has_splits: bool) -> int | None:
    """The second or third column, if it has few values and the other two share many."""
    for place in (1, 2):
        heads, relations, tails = ({row[column] for row in rows} for column in (0, place, 3 - place))
        shared, fewest = len(heads & tails), min(len(heads), len(tails))
        if any(_NO_NAME.fullmatch(name) for name in relations):
            # A number in the third column is a weight. Between the ends, it is an id if the files are a benchmark's.
            fits = place == 1 and has_splits and all(map(str.isdigit, relations)) and 2 * shared >= fewest
        else:
            # The first lines of a large graph have few entities twice.
            enough = (200 if len(rows) >= _LINES else 4) * shared >= fewest
            fits = enough and 4 * len(relations & (heads | tails)) <= len(relations)
        if fits and shared > 2 and 1 < len(relations) <= len(rows) / 3:
            others = {cell for row in rows if row not in firsts for cell in row}
            # A header's words come nowhere else.
            return None if any(others.isdisjoint(first) for first in firsts) else place
    return None
