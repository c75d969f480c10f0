"""Changes to one clip that make a speech model more robust: speed, added noise, and SpecAugment's masks."""

import numpy as np

from etl.errors import require


def resampled(samples: np.ndarray, from_rate: float, to_rate: float) -> np.ndarray:
    if from_rate == to_rate:
        return samples
    return require("soxr", "audio").resample(samples, from_rate, to_rate)


def at_speed(samples: np.ndarray, speed: float) -> np.ndarray:
    """Play the clip faster or slower, which changes its pitch too, as Kaldi and sox's `speed` do."""
    changed = resampled(samples, speed, 1)
    return changed if len(changed) else samples


def with_noise(samples: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Add noise of the same length, scaled so that the clip has `snr_db` more power. Silence is not scaled up."""
    power, noise_power = (float(np.square(signal, dtype=np.float64).sum()) for signal in (samples, noise))
    if not noise_power:
        return samples
    return samples + noise * np.float32(np.sqrt(power / noise_power) * 10 ** (-snr_db / 20))


def mask_rows(frames: np.ndarray, count: int, widest: int, value: float, random: np.random.Generator) -> None:
    """Set `count` runs along the first axis to `value`. Each has a width from 0 to `widest`, and any place."""
    for width in random.integers(0, min(widest, len(frames)), count, endpoint=True).tolist():
        start = random.integers(0, len(frames) - width, endpoint=True)
        frames[start : start + width] = value
