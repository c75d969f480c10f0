"""The parts of an `.xlsx` workbook: which of the archive's members hold its sheets, its texts and its styles."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple
from xml.etree import ElementTree

from etl.errors import InputError
from etl.sources.archives.member import Member
from etl.storage.filesystems import Options
from etl.storage.store import checksum

BOOK = "xl/workbook.xml"
_RELATIONS = "xl/_rels/workbook.xml.rels"
_LARGEST_PART_BYTES, _LARGEST_EMPTY_BYTES = 32 << 20, 64 << 10
_VALUE = re.compile(rb"<(\w+:)?(v|is|f)[ >]")


class Workbook(NamedTuple):
    sheets: list[Member]
    hidden: set[str]
    strings: Member | None
    styles: Member | None
    is_uncalculated: bool
    """Its writer asks Excel to compute the formulas on opening it."""

    def stamp(self, book: Member, sheet: Member) -> str:
        parts = (book, sheet, self.strings, self.styles)
        return checksum(repr([(part.crc, part.size_bytes) for part in parts if part]).encode())


def workbook_of(members: Mapping[str, Member], options: Options) -> Workbook:
    book = parsed(members[BOOK], options)
    relations = parsed(members[_RELATIONS], options) if _RELATIONS in members else ()
    parts = {
        (link.get("Id"), posixpath.basename(link.get("Type", ""))): members.get(
            posixpath.normpath(posixpath.join("/xl", link.get("Target", "")))[1:]
        )
        for link in relations
    }
    by_kind, sheets, hidden = {kind: part for (_, kind), part in parts.items()}, [], set()
    for sheet in book.iterfind("{*}sheets/{*}sheet"):
        link, name = next((value for key, value in sheet.items() if key.endswith("}id")), None), sheet.get("name", "")
        if part := parts.get((link, "worksheet")):
            sheets.append(replace(part, sheet=name))
        elif not any(link == other and kind != "worksheet" for other, kind in parts):  # such as a chart
            raise members[BOOK].damaged(f"names the sheet `{name}`, which is not there")
        if sheet.get("state", "visible") != "visible":
            hidden.add(name)
    uncalculated = any(node.get("fullCalcOnLoad") in ("1", "true") for node in book.iterfind("{*}calcPr"))
    return Workbook(sheets, hidden, by_kind.get("sharedStrings"), by_kind.get("styles"), uncalculated)


def is_empty(sheet: Member, options: Options) -> bool:
    return sheet.size_bytes <= _LARGEST_EMPTY_BYTES and not _VALUE.search(sheet.read(0, sheet.size_bytes, options))


def parsed(part: Member, options: Options) -> ElementTree.Element:
    if part.size_bytes > _LARGEST_PART_BYTES:
        raise InputError(f"{part.archive}: `{part.name}` has over {_LARGEST_PART_BYTES >> 20} MiB. Save it as CSV.")
    try:
        return ElementTree.fromstring(part.read(0, part.size_bytes, options))
    except ElementTree.ParseError:
        raise part.damaged("is not XML") from None
