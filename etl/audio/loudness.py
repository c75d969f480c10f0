"""Integrated loudness of a mono signal, as ITU-R BS.1770 defines it."""

import math

import numpy as np

from etl.compiled import kernel

_OFFSET_DB, _ABSOLUTE_GATE_LUFS, _RELATIVE_GATE_DB = -0.691, -70.0, -10.0
# Blocks of 400 ms begin every 100 ms.
_STEP_S, _STEPS_PER_BLOCK = 0.1, 4


def loudness(samples: np.ndarray, rate: int) -> float | None:
    """The loudness in LUFS, or None for silence. A clip shorter than one block is measured as one block."""
    step = round(rate * _STEP_S)
    energies = step_energies(samples, k_weighting(rate), step)
    if (whole := len(samples) // step) < _STEPS_PER_BLOCK:
        powers = np.array([energies.sum() / len(samples)])
    else:
        powers = np.convolve(energies[:whole], np.ones(_STEPS_PER_BLOCK), "valid") / (_STEPS_PER_BLOCK * step)
    powers = powers[powers > 10 ** ((_ABSOLUTE_GATE_LUFS - _OFFSET_DB) / 10)]
    if not len(powers):
        return None
    return _OFFSET_DB + 10 * math.log10(powers[powers > powers.mean() * 10 ** (_RELATIVE_GATE_DB / 10)].mean())


def k_weighting(rate: int) -> np.ndarray:
    """A shelf and a high-pass, each as b0, b1, b2, a1, a2. At 48 kHz they are the standard's own coefficients."""

    def poles(frequency: float, quality: float) -> tuple[float, float, list[float]]:
        k = math.tan(math.pi * frequency / rate)
        a0 = 1 + k / quality + k * k
        return k, a0, [2 * (k * k - 1) / a0, (1 - k / quality + k * k) / a0]

    quality, high = 0.7071752369554196, 10 ** (3.999843853973347 / 20)
    k, a0, shelf = poles(1681.974450955533, quality)
    middle = high**0.4996667741545416 * k / quality
    zeros = [(high + middle + k * k) / a0, 2 * (k * k - high) / a0, (high - middle + k * k) / a0]
    return np.array([zeros + shelf, [1.0, -2.0, 1.0, *poles(38.13547087602444, 0.5003270373238773)[2]]])


@kernel
def step_energies(samples: np.ndarray, filters: np.ndarray, step: int) -> np.ndarray:
    """The sum of squares of the filtered signal, for each `step` samples."""
    energies = np.zeros((len(samples) + step - 1) // step)
    state = np.zeros((len(filters), 2))
    for i in range(len(samples)):
        value = float(samples[i])
        for j in range(len(filters)):
            out = filters[j, 0] * value + state[j, 0]
            state[j, 0] = filters[j, 1] * value - filters[j, 3] * out + state[j, 1]
            state[j, 1] = filters[j, 2] * value - filters[j, 4] * out
            value = out
        energies[i // step] += value * value
    return energies
