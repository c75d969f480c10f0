"""MinHash: signatures of texts, and the search for similar ones among those that share a band.

Stored signatures depend on these functions, so a change in them needs a new `VERSION`.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.compiled import kernel, read_only
from etl.curation.words import word_hashes
from etl.shuffle.keys import derived_keys
from etl.storage.arrays import to_arrow

VERSION = 1
# An estimate from so many hashes has a deviation of about 0.03. Four bits of each are kept, sixteen to a word.
HASHES = 256
SKETCH_WORDS = HASHES // 16
# The bands miss at most this share of the pairs whose similarity is `_MARGIN` above the threshold.
_MISSED, _MARGIN = 0.002, 0.1
_MOST_BANDS = 16
# A row is compared with at most so many earlier rows of a bucket, so that the work stays linear.
_COMPARED = 256


class Bands(NamedTuple):
    number: int
    rows: int


class Signatures(NamedTuple):
    present: np.ndarray
    """False for a text that is null or blank."""
    keys: np.ndarray
    """For each text, a key of each band, and last one of the whole signature, which all exact copies share."""
    sketches: np.ndarray


def bands_for(threshold: float) -> Bands:
    """Choose the longest bands that miss few enough similar pairs. Longer bands bring fewer false candidates."""
    similarity = min(threshold + _MARGIN, (1 + threshold) / 2, 0.995)

    def needed(rows: int) -> int:
        return math.ceil(math.log(_MISSED) / math.log1p(-(similarity**rows)))

    fitting = (rows for rows in range(16, 3, -1) if needed(rows) <= _MOST_BANDS)
    # Shorter bands would put unrelated texts with one phrase in common into a bucket.
    rows = next(fitting, 4)
    return Bands(needed(rows), rows)


def signatures(texts: pa.Array, threshold: float, ngram: int) -> Signatures:
    bands = bands_for(threshold)
    keys, sketches = (
        np.zeros((len(texts), bands.number + 1), np.uint64),
        np.zeros((len(texts), SKETCH_WORDS), np.uint64),
    )
    hashes, offsets = word_hashes(texts)
    _sign(hashes, offsets, ngram, *_permutations(), bands.rows, keys, sketches)
    present = np.diff(offsets) >= ngram
    if len(short := np.flatnonzero(~present)):
        # So few words are one shingle, in which punctuation counts: `2 + 2` is not `2 - 2`.
        hashes, offsets = word_hashes(texts.take(to_arrow(short)), symbols=True)
        own = keys[short], sketches[short]
        _sign(hashes, offsets, 1 << 62, *_permutations(), bands.rows, *own)
        (keys[short], sketches[short]), present[short] = own, np.diff(offsets) > 0
    return Signatures(present, keys, sketches)


class Matcher:
    """Finds, for each row of a bucket, an earlier row of it that is similar. Batches may end within a bucket."""

    def __init__(self, threshold: float) -> None:
        # Four bits of different hashes agree by chance, one time in sixteen.
        self._most_differing = math.floor(HASHES * (1 - threshold) * 15 / 16 + 1e-9)
        self._sketches, self._places = np.zeros((_COMPARED, SKETCH_WORDS), np.uint64), np.zeros(_COMPARED, np.uint64)
        self._key, self._held = np.zeros(1, np.uint64), np.zeros(1, np.int64)

    def matches(self, keys: np.ndarray, places: np.ndarray, sketches: np.ndarray) -> np.ndarray:
        """The place of each row's match, or else its own. Equal `keys` are adjacent, and their `places` rise."""
        found, held = places.copy(), (self._key, self._held, self._places, self._sketches)
        _match(read_only(keys), read_only(places), read_only(sketches), self._most_differing, *held, found)
        return found


@cache
def _permutations() -> tuple[np.ndarray, np.ndarray]:
    words = derived_keys(np.uint64(VERSION), np.arange(HASHES))
    return (words >> np.uint64(32)).astype(np.uint32), words.astype(np.uint32) | np.uint32(1)


@kernel
def _sign(
    words: np.ndarray,
    offsets: np.ndarray,
    ngram: int,
    masks: np.ndarray,
    factors: np.ndarray,
    band_rows: int,
    keys: np.ndarray,
    sketches: np.ndarray,
) -> None:
    least, odd, half = np.empty(HASHES, np.uint32), np.uint64(0xBF58476D1CE4E5B9), np.uint64(32)
    for row in range(len(offsets) - 1):
        width = min(ngram, offsets[row + 1] - offsets[row])
        least[:] = 0xFFFFFFFF
        for first in range(offsets[row], offsets[row + 1] - width + 1):
            shingle = np.uint64(0)
            for at in range(first, first + width):
                shingle = (shingle + words[at]) * odd
                shingle ^= shingle >> half
            # Both halves count, or two of some 100,000 short texts would have one signature.
            low, high = np.uint32(shingle & np.uint64(0xFFFFFFFF)), np.uint32(shingle >> half)
            for number in range(HASHES):
                least[number] = min(least[number], np.uint32(np.uint32(low ^ masks[number]) * factors[number] + high))
        whole = np.uint64(0)
        for number in range(HASHES):
            word = (np.uint64(least[number]) | np.uint64(number) << half) * odd
            word = (word ^ word >> half) * odd
            word ^= word >> half
            sketches[row, number >> 4] = sketches[row, number >> 4] << np.uint64(4) | word >> np.uint64(60)
            whole += word
            if number < band_rows * (keys.shape[1] - 1):
                band = number // band_rows
                keys[row, band] = (keys[row, band] if number % band_rows else np.uint64(0)) + word
        keys[row, -1] = whole


@kernel
def _match(
    keys: np.ndarray,
    places: np.ndarray,
    sketches: np.ndarray,
    most_differing: int,
    key: np.ndarray,
    held: np.ndarray,
    held_places: np.ndarray,
    held_sketches: np.ndarray,
    found: np.ndarray,
) -> None:
    """Once a bucket has filled the held rows, its later half takes in turn those that had no match."""
    room, ones, low = len(held_places), np.uint64(0x1111111111111111), np.uint64(0x0F0F0F0F0F0F0F0F)
    for row in range(len(keys)):
        if keys[row] != key[0]:
            key[0], held[0] = keys[row], 0
        for other in range(min(held[0], room)):
            differing = np.uint64(0)
            for number in range(SKETCH_WORDS):
                bits = sketches[row, number] ^ held_sketches[other, number]
                bits |= bits >> np.uint64(2)
                bits = (bits | bits >> np.uint64(1)) & ones
                differing += ((bits + (bits >> np.uint64(4))) & low) * np.uint64(0x0101010101010101) >> np.uint64(56)
            if np.int64(differing) <= most_differing and held_places[other] != places[row]:
                found[row] = held_places[other]
                break
        if held[0] < room or found[row] == places[row]:
            slot = held[0] if held[0] < room else room // 2 + held[0] % (room // 2)
            held_places[slot] = places[row]
            for number in range(SKETCH_WORDS):
                held_sketches[slot, number] = sketches[row, number]
            held[0] += 1
