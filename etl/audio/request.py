"""The segment and channel that a row asks of an audio file, and the ways in which decoding it can fail."""

import math
from dataclasses import dataclass

import numpy as np

from etl.errors import RowRejected

# A damaged header can claim any rate, and the resampler's memory follows the ratio.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000

# Frames by channels, and their rate.
Block = tuple[np.ndarray, int]
BLOCK_VALUES = 1 << 18
# Decoders need some of what comes before a sample. Opus, which needs the most, has long settled after this.
LEAD_S = 1.0
TRUNCATED = "truncated audio", "the file is cut off before the end that it declares"


class BadAudio(RowRejected):
    """A clip that cannot be used."""


class TooLong(Exception):
    """Decoding stopped at `DecodeRequest.most_samples`."""


class ChannelsCancel(Exception):
    """The channels are out of phase, so their mean is nearly silent."""

    def __init__(self, loudest: int) -> None:
        super().__init__(loudest)
        self.loudest = loudest


@dataclass(frozen=True)
class DecodeRequest:
    rate: int
    channel: int | tuple[int, ...] | None
    """One channel, or the mean of several. None is the mean of all."""
    most_samples: int
    offset_s: float = 0.0
    duration_s: float | None = None
    mono_matches: bool = False
    """A mono file counts as `channel`, as when each side of a call was saved by itself."""
    legacy: bool = False
    """Decode as revision 1 did, which kept truncated clips and cancelled channels, and let libsndfile seek in Ogg."""
    among_many: bool = False
    """Enough clips are decoded for a compiled decoder to be worth loading. The samples are the same."""

    def frames(self, rate: int) -> tuple[int, float]:
        """The first wanted frame of a file with this sample rate, and the number of frames."""
        return round(self.offset_s * rate), math.inf if self.duration_s is None else round(self.duration_s * rate)


def rounding_s(duration_s: float) -> float:
    """How far a duration in a manifest may be from the audio's length, and still count as rounded."""
    return min(0.5, max(0.05, duration_s / 4))


def check_rate(rate: int) -> None:
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise BadAudio("undecodable audio", f"its sample rate is {rate} Hz")
