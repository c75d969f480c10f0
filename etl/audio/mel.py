"""Log-mel spectrograms: centred frames, a periodic Hann window, power, and Slaney's filters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WHISPER_RATE, WHISPER_SECONDS, WHISPER_FRAMES = 16_000, 30, 3000
_FLOOR = 1e-10
_BLOCK_FRAMES = 256
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@dataclass(frozen=True)
class Mel:
    rate: int
    n_mels: int
    n_fft: int
    win_length: int
    hop_length: int
    fmin: float
    fmax: float

    @classmethod
    def of_whisper(cls, n_mels: int) -> "Mel":
        return cls(WHISPER_RATE, n_mels, 400, 400, 160, 0.0, WHISPER_RATE / 2)

    @cached_property
    def filters(self) -> np.ndarray:
        """Triangles of unit area, `[frequencies, n_mels]`."""
        mels = np.linspace(_to_mel(self.fmin), _to_mel(self.fmax), self.n_mels + 2)
        corners = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
        low, middle, high = corners[:-2], corners[1:-1], corners[2:]
        frequencies = np.fft.rfftfreq(self.n_fft, 1 / self.rate)[:, None]
        sides = np.minimum((frequencies - low) / (middle - low), (high - frequencies) / (high - middle))
        return np.maximum(sides, 0) * 2 / (high - low)

    def log(self, samples: np.ndarray) -> np.ndarray:
        """The natural logarithm of the mel power, `[frames, n_mels]`. The signal counts as zero beyond its ends."""
        return np.log(self._power(np.pad(samples, self.n_fft // 2)))

    def whisper(self, samples: np.ndarray) -> np.ndarray:
        """Whisper's features of the clip padded to 30 s, `[frames, n_mels]`, up to the first frame that is all
        padding. The frames after it equal that one."""
        length = min(len(samples) + self.n_fft + self.hop_length, WHISPER_RATE * WHISPER_SECONDS)
        padded = np.pad(np.pad(samples, (0, length - len(samples))), self.n_fft // 2, "reflect")
        logs = np.log10(self._power(padded)[:WHISPER_FRAMES])
        return (np.maximum(logs, logs.max() - 8) + 4) / 4

    def _power(self, padded: np.ndarray) -> np.ndarray:
        frames = sliding_window_view(padded, self.n_fft)[:: self.hop_length]
        power = np.empty((len(frames), self.n_mels), np.float32)
        for start in range(0, len(frames), _BLOCK_FRAMES):
            spectrum = np.fft.rfft(frames[start : start + _BLOCK_FRAMES] * self._window)
            power[start : start + _BLOCK_FRAMES] = (spectrum.real**2 + spectrum.imag**2) @ self.filters
        return np.maximum(power, np.float32(_FLOOR), out=power)

    @cached_property
    def _window(self) -> np.ndarray:
        spare = self.n_fft - self.win_length
        return np.pad(np.hanning(self.win_length + 1)[:-1], (spare // 2, spare - spare // 2))


def _to_mel(hertz: float) -> float:
    return hertz / _KNEE_HZ * _KNEE_MEL if hertz < _KNEE_HZ else _KNEE_MEL + np.log(hertz / _KNEE_HZ) / _LOG_STEP
