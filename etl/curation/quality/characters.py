"""What the quality rules need to know of a character, as bits."""

import re
import string
import unicodedata
from functools import cache

import numpy as np

(
    KNOWN,
    SPACE,
    LINE_BREAK,
    CONTENT,  # neither punctuation nor white space
    LETTER,  # or a mark that combines with one
    LOWER,  # not a capital, as in scripts that have none
    UPPER,
    CASELESS,
    NOT_ASCII,  # of letters only
    UNSPACED,  # a letter of a script that puts no spaces between words
    WIDE,  # Han and kana
    UNPUNCTUATED,  # Thai and Lao, where a space ends a sentence
    DIGIT,
    QUOTE,
    HYPHEN,
    CURRENCY,
    ICON,  # a word by itself wherever it stands
    DETACHED,  # a word by itself at either end of another
    TERMINAL,  # ends a sentence
    INTRICATE,  # needs more than cutting at white space
) = (1 << bit for bit in range(20))
CODE_POINTS = 0x110000
ASCII_LETTER = KNOWN | CONTENT | LETTER

_WIDE = ((0x3005, 0x3007), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0xFF66, 0xFF9F), (0x20000, 0x3FFFF))
_THAI_AND_LAO, _TIBETAN_AND_MYANMAR, _KHMER = (0xE00, 0xEFF), (0xF00, 0x109F), (0x1780, 0x17FF)
_TIBETAN_SYLLABLE_MARK, _EMOJI_SELECTORS = "\u0f0b", "\ufe0e\ufe0f\u20e3"
_FULL_STOP = re.compile(r"(?!INVERTED).*(FULL STOP|QUESTION MARK|EXCLAMATION MARK|DANDA|SHAD|KHAN|SIGN SECTION)$")


def describe(points: np.ndarray) -> None:
    """Enter these code points in the table. Describing all of Unicode would take seconds."""
    kinds = kinds_by_point()
    for point in np.unique(points[kinds[points] == 0]).tolist():
        kinds[point] = kind_of(chr(point))


@cache
def kinds_by_point() -> np.ndarray:
    kinds = np.zeros(CODE_POINTS, np.int32)
    kinds[:128] = [kind_of(chr(point)) for point in range(128)]
    return kinds


def kind_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace():
        return KNOWN | SPACE | LINE_BREAK * (character.splitlines() == [""])
    if (category[0] in "LM" and character not in _EMOJI_SELECTORS) or character == _TIBETAN_SYLLABLE_MARK:
        return _kind_of_letter(character)
    is_ascii = character.isascii()
    is_quote = category in ("Pi", "Pf") or character in "'\"`´„‚"  # noqa: RUF001
    punctuation = category[0] == "P" or category == "Cc" or character in string.punctuation
    traits = {
        CONTENT: not punctuation,
        DIGIT: character in string.digits,
        QUOTE: is_quote,
        HYPHEN: character in "-–—~",  # noqa: RUF001
        CURRENCY: category == "Sc",
        ICON: category == "So" or character == "…",
        DETACHED: is_quote or (character in ",:;!?()[]{}<>_#*&" if is_ascii else punctuation),
        TERMINAL: category == "Po" and bool(_FULL_STOP.match(unicodedata.name(character, ""))),
    }
    return KNOWN | INTRICATE | sum(bit for bit, holds in traits.items() if holds)


def _kind_of_letter(character: str) -> int:
    def within(*ranges: tuple[int, int]) -> bool:
        return any(low <= ord(character) <= high for low, high in ranges)

    unspaced = within(*_WIDE, _THAI_AND_LAO, _TIBETAN_AND_MYANMAR, _KHMER)
    traits = {
        UPPER if character.isupper() else LOWER: True,
        CASELESS: unicodedata.category(character) == "Lo" or unspaced,
        NOT_ASCII: character.isalpha() and not character.isascii(),
        UNSPACED | INTRICATE: unspaced,
        WIDE: within(*_WIDE),
        UNPUNCTUATED: within(_THAI_AND_LAO),
    }
    return KNOWN | CONTENT | LETTER | sum(bit for bit, holds in traits.items() if holds)
