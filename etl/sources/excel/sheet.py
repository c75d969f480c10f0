"""Write a sheet as CSV, with a line for each row, and with every digit that its cells hold."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, require
from etl.options import format_size
from etl.sources.archives.directory import members_of
from etl.sources.archives.workbook import Workbook, parsed, workbook_of
from etl.sources.excel.markup import Markup, Merge, formats_of, markup_of
from etl.sources.source_file import LONGEST_LINE_BYTES, SourceFile
from etl.storage.filesystems import Options

# What stands for a line break within a cell. XML cannot hold these two.
BREAKS = {"\n": "\uffff", "\r": "\ufffe"}
# The library keeps every cell between the first value and the last, empty or not. This is as much as a cell's XML.
_CELL_BYTES = 32
_WRITTEN_ROWS = 1 << 14
_PLAIN_NUMBER, _LONG_NUMBER = r"^-?\d+(\.\d+)?$", r"^-?\d{19,}$"
_MOMENT, _MIDNIGHT = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d", r"^(\d{4}-\d\d-\d\d)[ T]00:00:00$"


def write_csv(sheet: SourceFile, decimal: str | None, options: Options, sink: IO[bytes]) -> None:
    """Write a sheet to `sink`. Numbers get the `decimal` mark that the spec gives for those in text."""
    assert sheet.member is not None
    workbook = sheet.member.archive
    book = workbook_of(members_of(workbook, options)[0], options)
    _check_size(sheet, max(workbook.size_bytes, sheet.size_bytes + (book.strings.size_bytes if book.strings else 0)))
    markup = markup_of(sheet.member, formats_of(parsed(book.styles, options)) if book.styles else {}, options)
    extent = f", for cells as far as row {markup.rows:,} and column {markup.columns:,}"
    _check_size(sheet, markup.rows * markup.columns * _CELL_BYTES, extent)
    _check_formulas(sheet, book, markup)
    fastexcel = require("fastexcel", "excel")
    try:
        reader = fastexcel.read_excel(workbook.read(0, workbook.size_bytes, options))
        columns = _columns(reader, sheet.member.sheet, decimal)
    except fastexcel.FastExcelError as error:
        raise InputError(f"{sheet}: the sheet cannot be read: {str(error).splitlines()[0]}. Save it as CSV.") from None
    for index, texts in markup.texts.items():
        columns[index] = _with_texts(columns[index], texts)
    for index, texts in _merged_texts(columns, markup.merges).items():
        columns[index] = _with_texts(columns[index], texts)
    cells = list(map(_without_midnights, columns.values()))
    for first in range(0, len(cells[0]) if cells else 0, _WRITTEN_ROWS):
        quoted = [_quoted(column.slice(first, _WRITTEN_ROWS)) for column in cells]
        sink.write("".join(f"{line}\n" for line in pc.binary_join_element_wise(*quoted, ",").to_pylist()).encode())


def _check_size(sheet: SourceFile, size_bytes: int, cause: str = "") -> None:
    """A sheet is held whole, and takes about four times the size of its XML."""
    if size_bytes > (most := 2 * sheet.longest_line_bytes):
        remedy = ", or raise --memory or lower --workers" if sheet.longest_line_bytes < LONGEST_LINE_BYTES else ""
        raise InputError(
            f"{sheet}: unpacked, this takes {format_size(size_bytes)}{cause}, and the limit is {format_size(most)}. "
            f"Save it as CSV{remedy}."
        )


def _check_formulas(sheet: SourceFile, book: Workbook, markup: Markup) -> None:
    """openpyxl stores no result with a formula, and XlsxWriter stores 0."""
    zeros = book.is_uncalculated and not markup.has_result
    if cell := markup.without_value or (zeros and markup.first_formula):
        raise InputError(
            f"{sheet}: {cell} has a formula that was never computed, as when a program writes one. Open the workbook "
            "in Excel, and save it."
        )


def _columns(reader: Any, name: str, decimal: str | None) -> dict[int, pa.Array]:
    """The cells as text, by the index of their column."""

    def load(kind: str) -> dict[int, pa.Array]:
        sheet = reader.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind)
        indexes = [column.absolute_index for column in sheet.selected_columns]
        return dict(zip(indexes, sheet.to_arrow().columns, strict=True))

    columns = load("string")
    columns_of_floats = load("float")
    # The library writes 5.97e24 with all its digits, like an id in text. It makes a boolean only of a number.
    has_long = any(pc.match_substring_regex(cells, _LONG_NUMBER).true_count for cells in columns.values())
    flags = load("boolean") if has_long or decimal == "," else {}
    for index, floats in columns_of_floats.items():
        # As text, the library rounds a number to nine decimals. A cell of text equals its own number.
        plain = pc.if_else(pc.match_substring_regex(columns[index], _PLAIN_NUMBER), columns[index], None)
        rounded = pc.not_equal(plain.cast(pa.float64()), floats).fill_null(False)
        columns[index] = pc.if_else(rounded, floats.cast(pa.string()), columns[index])
        if flags:
            cells, is_long = columns[index], pc.match_substring_regex(columns[index], _LONG_NUMBER)
            numbers = pc.replace_substring(pc.if_else(is_long, floats.cast(pa.string()), cells), ".", decimal or ".")
            columns[index] = pc.if_else(flags[index].is_valid(), numbers, cells)
    return columns


def _with_texts(column: pa.Array, texts: dict[int, str]) -> pa.Array:
    rows = sorted(row for row in texts if row < len(column))
    mask = np.zeros(len(column), np.bool_)
    mask[rows] = True
    return pc.replace_with_mask(column, pa.array(mask), pa.array([texts[row] for row in rows], pa.string()))


def _merged_texts(columns: dict[int, pa.Array], merges: Sequence[Merge]) -> dict[int, dict[int, str]]:
    """A cell that is merged downwards has its value in each row. In a header of two rows, one that is merged across
    has it in each column, so that the header is known for what it is. A title stays one cell."""
    if not merges or not columns:
        return {}
    filled = np.sum([column.is_valid().to_numpy(zero_copy_only=False) for column in columns.values()], axis=0)
    top, height, texts = int(np.argmax(filled > 1)), len(filled), dict[int, dict[int, str]]()
    grouped = any(first[0] == top == last[0] and first[1] < last[1] for first, last in merges)
    for (row, index), (last_row, last_index) in merges:
        if row < top or row >= height or index not in columns or (text := columns[index][row].as_py()) is None:
            continue
        if row == top and grouped:
            for other in columns.keys() & range(index + 1, last_index + 1):
                texts.setdefault(other, {})[row] = text
        elif row > top or filled[top + 1 : top + 2].any():  # or else the header is just two rows high
            texts.setdefault(index, {}).update(dict.fromkeys(range(row + 1, min(last_row + 1, height)), text))
    return texts


def _without_midnights(column: pa.Array) -> pa.Array:
    """Turn a column in which all times are midnight into dates. A workbook has no type for dates."""
    moments = pc.match_substring_regex(column, _MOMENT).true_count
    is_dates = moments and moments == pc.match_substring_regex(column, _MIDNIGHT).true_count
    return pc.replace_substring_regex(column, _MIDNIGHT, r"\1") if is_dates else column


def _quoted(cells: pa.Array) -> pa.Array:
    cells = cells.fill_null("")
    if not (special := pc.match_substring_regex(cells, '[",\r\n]')).true_count:
        return cells
    for mark, stand_in in {**BREAKS, '"': '""'}.items():
        cells = pc.replace_substring(cells, mark, stand_in)
    return pc.if_else(special, pc.binary_join_element_wise('"', cells, '"', ""), cells)
