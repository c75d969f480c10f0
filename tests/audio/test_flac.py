"""The compiled FLAC decoder, against libsndfile and the samples that were encoded."""

import io
import re

import av
import numpy as np
import pytest

from etl.audio import flac
from etl.audio.decode import decode
from etl.audio.request import BadAudio, DecodeRequest
from tests.audio.sounds import RATE, encoded, noise, tone


def signal(seconds=1.7):
    """Parts that an encoder stores as predicted, constant and verbatim, and a click with a long Rice code."""
    voice = sum(tone(seconds, hertz, level=0.1) for hertz in (130, 410, 900, 2100, 3300, 5000)) * 32767
    click = noise(0.4) // 4000
    click[999] = 30_001
    loud = np.random.default_rng(0).integers(-32768, 32768, 9000)
    return np.concatenate([voice + noise(seconds) // 300, np.zeros(9000), loud, click]).astype(np.int16)


def by_ffmpeg(samples, **options):
    sink = io.BytesIO()
    with av.open(sink, "w", format="flac") as container:
        track = container.add_stream("flac", RATE, layout="mono", options=options)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate = RATE
        container.mux([*track.encode(frame), *track.encode(None)])
    return sink.getvalue()


def outcome(content, among_many, **options):
    wanted = DecodeRequest(**{"rate": RATE, "channel": None, "most_samples": 10**7, "among_many": among_many} | options)
    try:
        samples = decode(io.BytesIO(content), wanted)
    except BadAudio as error:
        return error.reason
    return samples.dtype, samples.tobytes()


def compiled(content):
    blocks = flac.flac_blocks(io.BytesIO(content), DecodeRequest(RATE, None, 10**7))
    return blocks and next(blocks)[0][:, 0]


@pytest.mark.parametrize("level", [0, 3, 5, 8])
def test_the_files_of_two_encoders_give_their_samples(level):
    samples = signal()
    assert np.array_equal(compiled(encoded(samples, format="FLAC", compression_level=level / 8)), samples)
    # Small frames are so many that their numbers take two bytes.
    assert np.array_equal(compiled(by_ffmpeg(samples, compression_level=str(level), frame_size="201")), samples)


@pytest.mark.parametrize("options", [{}, {"rate": 8000}, {"duration_s": 2.5}, {"offset_s": 1}, {"channel": 1}], ids=str)
def test_every_request_and_kind_of_file_gives_what_libsndfile_does(options):
    samples = signal()
    files = [encoded(own, format="FLAC") for own in (samples, samples[:1], samples << 4, noise(0.1, channels=2))]
    files += [encoded(signal(17), 11_025, "FLAC"), encoded(samples, format="FLAC", subtype="PCM_24")]
    for content in files:
        assert outcome(content, True, **options) == outcome(content, False, **options)


def test_a_damaged_or_cut_frame_is_left_to_the_other_decoders():
    content, random = encoded(signal(0.3), format="FLAC"), np.random.default_rng(0)
    first = content.index(b"\xff\xf8", 42)
    for at in [*range(first, first + 60), *random.integers(first, len(content), 300).tolist()]:
        flipped = content[:at] + bytes([content[at] ^ 1 << random.integers(8)]) + content[at + 1 :]
        for damaged in (flipped, content[:at], content[:at] + bytes(500), content[:at] + random.bytes(500)):
            assert compiled(damaged) is None
    assert outcome(content[:-100], True) == outcome(content[:-100], False) != outcome(content, True)


@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\0\x0a" + bytes(10)], ids=["plain", "tagged"])
def test_a_flipped_bit_in_any_frame_rejects_the_clip(tag):
    """A tagged file is FFmpeg's alone, and any other comes to it once libsndfile has failed."""
    samples, random = signal(0.3), np.random.default_rng(0)
    content = encoded(samples, format="FLAC")
    whole = decode(io.BytesIO(tag + content + b"TAG" + bytes(125)), DecodeRequest(RATE, None, 10**7))
    assert np.array_equal(whole * (1 if whole.dtype == np.int16 else 32768), samples)
    headers = [found.start() + 2 for found in re.finditer(b"\xff\xf8", content)]
    for at in [*headers, *random.integers(headers[0], len(content), 40).tolist()]:
        flipped = tag + content[:at] + bytes([content[at] ^ 1 << random.integers(8)]) + content[at + 1 :]
        assert outcome(flipped, False) in ("undecodable audio", "truncated audio"), at
