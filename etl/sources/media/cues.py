"""Parse SRT and WebVTT subtitles into cues of plain text, each with the words that are spoken in its time."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from etl.sources.base import BadRecord
from etl.sources.lines.decoded import Line, bad_line, undecodable

_TIME = r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]?\d)(?:[,.](\d{1,9})|:(\d{3}))?"
_TIMING = re.compile(rf"{_TIME}\s*(?:-+\s?>|[–—]>|→)\s*{_TIME}(?:\s.*)?")  # noqa: RUF001
_DAMAGED_TIMING = re.compile(r".*\d\s*-->.*|-?\d+:\d+:\d+[,.]\d+\W.*")
_BESIDE_CUES = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s.*)?")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]+)>")
_BREAK = re.compile(r"<br\s*/?>|\\N", re.I)
_TAG = r"</?(?:[bcisuv]|font|lang|ruby|span|em|strong)(?:[.\s][^<>]*)?>"
_MARKUP = re.compile(rf"<rt>[^<>]*(?:</rt>)?|{_TAG}|<[\d:.]+\d>|\{{\\[^{{}}]*\}}|\{{/?[biu]\}}", re.I)
_ENTITY = re.compile(r"&#?\w+;")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\ufeff]")
# Captions that roll follow each other within this many milliseconds.
_TOUCHING_MS = 100


@dataclass(frozen=True)
class Cue:
    position: int
    start_ms: int
    end_ms: int
    marked: list[str] = field(default_factory=list)
    """The lines as they are written."""
    lines: list[str] = field(default_factory=list)
    """The same without markup."""

    @property
    def speaker(self) -> str | None:
        voices = {_plain(name) for line in self.marked for name in _VOICE.findall(line)}
        return voices.pop() if len(voices) == 1 else None


def parse_cues(lines: Iterable[Line], encoding: str) -> tuple[list[Cue], list[BadRecord]]:
    cues, bad = list[Cue](), list[BadRecord]()
    for timing, *text in _grouped(lines):
        match = _TIMING.fullmatch(timing.text.strip())
        if damaged := next((line for line in (timing, *text) if not line.valid), None):
            bad.append(undecodable(damaged, encoding))
        elif match is None:
            bad.append(bad_line(timing, "malformed cue", "expected times such as `00:01:02,500 --> 00:01:04,000`"))
        elif (start := _milliseconds(*match.groups()[:5])) >= (end := _milliseconds(*match.groups()[5:])):
            bad.append(bad_line(timing, "malformed cue", "it does not end after its start"))
        else:
            marked = [part for line in text for part in _BREAK.split(line.text.strip())]
            cues.append(Cue(timing.position, start, end, marked, list(filter(None, map(_plain, marked)))))
    return cues, bad


def spoken(cues: list[Cue]) -> list[Cue]:
    """The cues that have words of their own, without those that rolling captions still show from earlier ones."""
    pairs = list(pairwise(cues))
    rolled = sum(bool(_repeated_words(before, cue)) and before.marked != cue.marked for before, cue in pairs)
    if rolled > 1 and 3 * rolled >= len(pairs):
        cues = list(_unrolled(cues))
    cues = [cue for cue in cues if cue.lines]
    # Other captions roll by staying on the screen while the next one is spoken.
    staying = [before.start_ms < cue.start_ms < before.end_ms - _TOUCHING_MS for before, cue in pairwise(cues)]
    if sum(staying) > max(1, 0.6 * len(staying)) and len({cue.speaker for cue in cues}) == 1:
        ends = [
            after.start_ms if stays else cue.end_ms for cue, after, stays in zip(cues, cues[1:], staying, strict=False)
        ]
        cues = [*(replace(cue, end_ms=end) for cue, end in zip(cues, ends, strict=False)), cues[-1]]
    return cues


def _grouped(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Each cue's timing and its text. Lines that are in no cue are a group too, so that they are rejected."""
    group, is_vtt = list[Line](), False
    for block in _blocks(lines):
        timings = [number for number, line in enumerate(block) if _is_timing(line.text.strip())]
        first = block[0].text.strip()
        if _BESIDE_CUES.fullmatch(first) and (is_vtt := is_vtt or first.startswith("WEBVTT")):
            block, timings = (block[timings[0] :], [n - timings[0] for n in timings]) if timings else ([], [])
        elif not timings and first.isdigit() and len(group) != 1:
            # A cue's number stands alone, or the cue has lost its timing.
            if block[1:]:
                yield from [group] if group else ()
                group = block
            continue
        # One line above a block's first timing names the cue. Within a block, only a number does.
        names = {n - 1 for n in timings if n and (n == 1 or block[n - 1].text.strip().isdigit())} - {*timings}
        for number, line in enumerate(block):
            if number in timings:
                yield from [group] if group else ()
                group = [line]
            elif number not in names:
                group.append(line)
    yield from [group] if group else ()


def _blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """The lines between blank ones."""
    block: list[Line] = []
    for line in lines:
        # Files that were joined have a byte order mark within, and old ones end in Ctrl-Z.
        if text := line.text.strip().strip("\ufeff\x1a"):
            block.append(line._replace(text=text))
        elif block:
            yield block
            block = []
    yield from [block] if block else ()


def _is_timing(text: str) -> bool:
    return bool(_TIMING.fullmatch(text) or _DAMAGED_TIMING.fullmatch(text))


def _milliseconds(hours: str | None, minutes: str, seconds: str, fraction: str | None, after_colon: str | None) -> int:
    whole = (int(hours or 0) * 60 + int(minutes)) * 60 + int(seconds)
    return 1000 * whole + round(1000 * float(f"0.{fraction or after_colon or 0}"))


def _plain(text: str) -> str:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _MARKUP.sub("", text).replace("\\h", " "))
    return " ".join(_INVISIBLE.sub("", text).split())


def _repeated_words(before: Cue, cue: Cue) -> int:
    """How many of a cue's first words are the last lines of the cue just before it."""
    words = " ".join(cue.lines).split()
    if before.start_ms <= cue.start_ms <= before.end_ms + _TOUCHING_MS:
        for first in range(max(0, len(before.lines) - 4), len(before.lines)):
            if words[: len(shown := " ".join(before.lines[first:]).split())] == shown:
                return len(shown)
    return 0


def _unrolled(cues: list[Cue]) -> Iterator[Cue]:
    """A cue that adds no word, or adds words to the last line, lengthens the one before it."""
    current = cues[0]
    for before, cue in pairwise(cues):
        left, lines = (repeated := _repeated_words(before, cue)), [line.split() for line in cue.lines]
        while lines and left >= len(lines[0]):
            left -= len(lines.pop(0))
        new = [" ".join(words[left if number == 0 else 0 :]) for number, words in enumerate(lines)]
        if repeated and (left or not new):
            current = replace(current, end_ms=max(current.end_ms, cue.end_ms), lines=[*current.lines, *new])
        else:
            yield current
            current = replace(cue, lines=new)
    yield current
