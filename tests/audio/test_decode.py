import io
import struct
import tracemalloc
import wave
from dataclasses import replace

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from etl.audio.decode import decode
from etl.audio.request import BadAudio, DecodeRequest, TooLong
from tests.audio.sounds import RATE, encoded, noise, tone

WHOLE = DecodeRequest(RATE, None, 600 * RATE)


def decoded(data, **changes):
    samples = decode(io.BytesIO(data), replace(WHOLE, **changes))
    return samples / np.float32(32768) if samples.dtype == np.int16 else samples


def by_ffmpeg(samples, container, codec, rate=RATE, **options):
    sink = io.BytesIO()
    with av.open(sink, "w", format=container, options=options) as output:
        track = output.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        for packet in [*track.encode(frame), *track.encode(None)]:
            output.mux(packet)
    return sink.getvalue()


def test_every_real_format_decodes(real_data):
    paths = sorted((real_data / "audio/formats").iterdir())
    assert len(paths) == 19
    for path in paths:
        with path.open("rb") as file:
            samples = decode(file, WHOLE)
        samples = samples / 32768 if samples.dtype == np.int16 else samples
        if path.suffix == ".m4a":
            with av.open(str(path)) as container:
                assert len(samples) / RATE == pytest.approx(container.duration / av.time_base, abs=0.1)
            assert samples.std() > 0.01
            continue
        frames, rate = soundfile.read(path, dtype="float32", always_2d=True)
        expected = soxr.resample(frames.mean(axis=1), rate, RATE) if rate != RATE else frames.mean(axis=1)
        np.testing.assert_allclose(samples, expected, atol=1e-4, err_msg=path.name)


@given(st.lists(st.integers(-32768, 32767), min_size=1, max_size=300), st.sampled_from(["WAV", "FLAC", "AIFF", "NIST"]))
def test_16_bit_samples_are_exact(values, kind):
    samples = np.array(values, np.int16)
    assert np.array_equal(decoded(encoded(samples, format=kind)) * 32768, samples)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_resampling_keeps_a_tone_and_the_duration(rate):
    samples = decoded(encoded(tone(7, rate=rate), rate, subtype="FLOAT"))
    assert len(samples) == 7 * RATE
    np.testing.assert_allclose(samples[500:-500], tone(7)[500:-500], atol=1e-4)


def test_resampling_does_not_alias():
    assert np.abs(decoded(encoded(tone(1, 11_000, 48_000), 48_000, subtype="FLOAT"))[500:-500]).max() < 1e-4


def test_channels_are_mixed_or_chosen():
    stereo = noise(0.1, channels=2)
    assert np.array_equal(decoded(encoded(stereo)) * 32768, stereo.mean(axis=1))
    assert np.array_equal(decoded(encoded(stereo), channel=1) * 32768, stereo[:, 1])
    with pytest.raises(BadAudio, match="it has 2 channels"):
        decoded(encoded(stereo), channel=2)


@pytest.mark.parametrize("claimed", [0, 10**9, 0xFFFFFFFF])
def test_a_wrong_wav_header_gives_the_decoded_length(claimed):
    samples = noise(0.5)
    data = bytearray(encoded(samples))
    data[40:44] = struct.pack("<I", claimed)
    assert np.array_equal(decoded(bytes(data)) * 32768, samples)


def test_a_streamed_flac_has_no_length_in_its_header():
    samples = noise(1)
    data = bytearray(encoded(samples, format="FLAC"))
    data[22:26] = bytes(4)
    assert np.array_equal(decoded(bytes(data)) * 32768, samples)


def test_an_mp3_is_read_past_the_length_that_its_start_suggests():
    loud, quiet = (by_ffmpeg(tone(2), "mp3", "mp3", write_xing="0", id3v2_version="0") for _ in range(2))
    joined = encoded(tone(2), format="MP3") + loud + quiet
    assert len(decoded(joined)) >= 6 * RATE


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [("wav", "pcm_s16le", RATE), ("flac", "flac", RATE), ("mp3", "mp3", RATE), ("mp4", "aac", RATE),
     ("adts", "aac", RATE), ("ogg", "libopus", 48_000), ("webm", "libopus", 48_000)],
)  # fmt: skip
@pytest.mark.parametrize("offset_s", [0.5, 7.25])
def test_a_segment_is_that_stretch_of_the_whole(container, codec, rate, offset_s):
    times = np.arange(10 * rate) / rate
    data = by_ffmpeg((0.5 * np.sin(2 * np.pi * (100 + 40 * times) * times)).astype(np.float32), container, codec, rate)
    wanted = DecodeRequest(rate, None, 10**7)
    whole = decode(io.BytesIO(data), wanted)
    part = decode(io.BytesIO(data), replace(wanted, offset_s=offset_s, duration_s=1.5))
    first = round(offset_s * rate)
    np.testing.assert_allclose(part, whole[first : first + round(1.5 * rate)], atol=5e-3)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty audio"),
        (encoded(noise(0)), "empty audio"),
        (b"<html>Not found</html>" * 50, "undecodable audio"),
        (b"\xff" * 5000, "undecodable audio"),
        (encoded(noise(1))[:30], "undecodable audio"),
        (encoded(noise(3), format="FLAC")[:40_000], "undecodable audio"),
        (encoded(np.array([0, np.nan], np.float32), subtype="FLOAT"), "undecodable audio"),
        (encoded(noise(0.1), 1), "undecodable audio"),
    ],
    ids=["no bytes", "no samples", "html", "ones", "cut header", "cut flac", "nan", "1 Hz"],
)
def test_bad_audio_has_a_reason(data, reason):
    with pytest.raises(BadAudio) as caught:
        decoded(data)
    assert caught.value.reason == reason


@pytest.mark.parametrize("name", ["page.au", "page.raw", "page.mp3", "page.gsm"])
def test_a_name_does_not_make_text_into_audio(tmp_path, name):
    (tmp_path / name).write_text("This is not audio. " * 500)
    with (tmp_path / name).open("rb") as file, pytest.raises(BadAudio):
        decode(file, WHOLE)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", noise(1), RATE)
    with pytest.raises(BadAudio):
        decoded(b"ffconcat version 1.0\nfile other.wav\n")


def test_a_long_clip_is_given_up_at_the_limit(tmp_path):
    with wave.open(str(tmp_path / "long.wav"), "wb") as file:
        file.setparams((2, 2, 48_000, 0, "NONE", ""))
    with (tmp_path / "long.wav").open("r+b") as file:
        # Three hours, as a sparse file.
        file.seek(40)
        file.write(struct.pack("<I", 2 << 30))
        file.truncate(44 + (2 << 30))
    tracemalloc.start()
    with (tmp_path / "long.wav").open("rb") as file, pytest.raises(TooLong):
        decode(file, replace(WHOLE, most_samples=30 * RATE))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
