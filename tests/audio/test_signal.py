import json
import os
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest

from etl.audio.loudness import k_weighting, loudness, step_energies
from etl.audio.mel import Mel
from tests.audio.sounds import RATE, noise, tone

# Importing librosa compiles functions for half a minute, none of which a spectrogram uses.
LIBROSA = """
import json, sys, numba, numpy
numba.guvectorize = numba.vectorize = lambda *arguments, **options: lambda function: function
import librosa
for number, options in enumerate(json.loads(sys.argv[1])):
    power = librosa.feature.melspectrogram(y=numpy.load("in.npy"), sr=options.pop("rate"), **options)
    numpy.save(f"{number}.npy", power)
"""


def speech_like(seconds, rate=RATE):
    swell = np.sin(np.arange(round(seconds * rate)) * 4 / rate) ** 4
    return ((tone(seconds, 220, rate, 0.3) + noise(seconds, rate=rate) / 2e5) * swell).astype(np.float32)


@pytest.mark.slow
def test_log_mel_agrees_with_librosa(tmp_path):
    mels = [Mel(16_000, 80, 512, 400, 160, 0, 8000), Mel(22_050, 64, 1024, 1024, 256, 50, 7600)]
    samples = speech_like(3.01)
    np.save(tmp_path / "in.npy", samples)
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", LIBROSA, json.dumps(list(map(asdict, mels)))]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for number, mel in enumerate(mels):
        expected = np.log(np.maximum(np.load(tmp_path / f"{number}.npy"), 1e-10))
        np.testing.assert_allclose(mel.log(samples), expected.T, atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 16_000, 48_000])
def test_loudness_agrees_with_pyloudnorm(rate):
    import pyloudnorm

    samples = np.concatenate([speech_like(3, rate), np.zeros(2 * rate, np.float32), 0.1 * speech_like(2, rate)])
    expected = pyloudnorm.Meter(rate, filter_class="DeMan").integrated_loudness(samples)
    assert loudness(samples, rate) == pytest.approx(expected, abs=0.05)


def test_a_full_scale_tone_has_the_standards_loudness():
    assert loudness(tone(2, 997, 48_000, 1.0), 48_000) == pytest.approx(-3.01, abs=0.01)
    assert loudness(tone(0.2, 997, 48_000, 1.0), 48_000) == pytest.approx(-3.01, abs=0.05)
    assert loudness(np.zeros(RATE, np.float32), RATE) is None


def test_the_filter_kernel_equals_its_plain_twin():
    from scipy.signal import lfilter

    samples = filtered = speech_like(0.35)
    for row in k_weighting(RATE):
        filtered = lfilter(row[:3], [1, *row[3:]], filtered)
    expected = np.add.reduceat(filtered**2, np.arange(0, len(samples), 1600))
    np.testing.assert_allclose(step_energies(samples, k_weighting(RATE), 1600), expected, rtol=1e-9)
