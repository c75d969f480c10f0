"""Skip the chat template for conversations that have the same sequence of roles.

Many templates only trim a message's text and put it in place. To learn whether this one does, for given roles, it is
run on placeholders that allow just that and raise on anything else. If it succeeds, no text could have changed its
control flow, and its output can be filled in with any texts.
"""

import re
from itertools import accumulate, pairwise, zip_longest
from operator import itemgetter
from typing import Any, NoReturn

Span = tuple[int, int]

# How a placeholder is written out: private characters around its number, and one before them if it was trimmed.
_FIELD, _TRIMMED = "\ue000{}\ue001", "\ue002"
_WRITTEN = re.compile("(\ue002?)\ue000(\\d+)\ue001")


class Inspected(BaseException):
    """The template looked at a text. Not an Exception, which Jinja's tests would swallow."""


class Placeholder:
    """Replaces a message's text that is not blank, or a concatenation that holds such a text."""

    def __init__(self, written: str) -> None:
        self.written = written

    @classmethod
    def for_message(cls, number: int) -> "Placeholder":
        return cls(_FIELD.format(number))

    def __add__(self, other: Any) -> "Placeholder":
        return Placeholder(self.written + (other.written if type(other) is Placeholder else other))

    def __radd__(self, other: str) -> "Placeholder":
        return Placeholder(other + self.written)

    def __bool__(self) -> bool:
        return True

    def strip(self, characters: None = None) -> "Placeholder":
        if characters is not None or not _WRITTEN.fullmatch(self.written):
            raise Inspected
        return Placeholder(_TRIMMED + self.written.removeprefix(_TRIMMED))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `is string` holds."""
        return str

    def _refuse(self, *_: Any) -> NoReturn:
        raise Inspected

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __hash__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __str__ = __repr__ = __format__ = __int__ = __float__ = __mod__ = __mul__ = _refuse


class Skeleton:
    def __init__(self, text: str, spans: list[Span], count: int) -> None:
        """`text` and `spans` come from a rendering of `count` placeholders."""
        self._trims, self._constants = _TRIMMED in text, [""]
        # Each part of the text is a place in the list of the messages' texts, their trimmed forms and the constants.
        places, ends = [], []
        for start, end in pairwise([0, *(edge for span in spans for edge in span), len(text)]):
            pieces = _WRITTEN.split(text[start:end])
            for constant, trimmed, number in zip_longest(pieces[::3], pieces[1::3], pieces[2::3]):
                places.append(count * (1 + self._trims) + len(self._constants))
                self._constants.append(constant)
                if number is not None:
                    places.append(int(number) + count * len(trimmed))
            ends.append(len(places) - 1)
        self._parts, self._spans = (
            itemgetter(*places, -len(self._constants)),
            list(zip(ends[:-1:2], ends[1::2], strict=True)),
        )

    def fill(self, texts: list[str]) -> tuple[str, list[Span]]:
        parts = self._parts(
            [*texts, *map(str.strip, texts), *self._constants] if self._trims else texts + self._constants
        )
        ends = list(accumulate(map(len, parts)))
        return "".join(parts), [(ends[start], ends[end]) for start, end in self._spans]
