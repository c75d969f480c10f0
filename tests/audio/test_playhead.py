"""The segments of a long recording are decoded in one pass, and are those that a new decoder gives."""

import io
from contextlib import closing

import av
import numpy as np
import pyarrow as pa
import pytest

from etl.audio import decoders, playhead
from etl.audio.decode import decode
from etl.audio.playhead import Playhead
from etl.audio.request import BadAudio, DecodeRequest
from etl.features.audio.clips import clips_of
from etl.storage import links
from tests.audio.sounds import RATE, encoded, noise
from tests.inline import Bucket

SECONDS = 20


def compressed(container, codec):
    sink = io.BytesIO()
    with av.open(sink, "w", container) as output:
        track = output.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(noise(SECONDS)[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*track.encode(frame), *track.encode(None)])
    return sink.getvalue()


@pytest.fixture(scope="module", params=[("webm", "libopus"), ("mp3", "libmp3lame")], ids=lambda pair: pair[0])
def recording(request):
    return compressed(*request.param)


def outcome(data, offset_s, shared=None):
    try:
        return decode(io.BytesIO(data), DecodeRequest(RATE, None, 1 << 30, offset_s, 0.7), shared).tobytes()
    except BadAudio as error:
        return error.reason


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["none", "cut", "hole"])
def test_any_order_gives_the_samples_of_a_new_decoder(recording, damage, monkeypatch):
    monkeypatch.setattr(playhead, "_KEPT_FRAMES", 4 * RATE)
    half = len(recording) // 2
    data = {"cut": recording[:half], "hole": recording[:half] + bytes(900) + recording[half + 900 :]}.get(
        damage, recording
    )
    with closing(Playhead()) as shared:
        for offset_s in (5, 4.2, 5.5, 9.7, 15, 14.8, 1, 19.9, 25, 12.345):
            assert outcome(data, offset_s, shared) == outcome(data, offset_s), offset_s


def segments(path, offsets):
    times = pa.array(offsets, pa.float64()), pa.array([0.5] * len(offsets))
    clips = clips_of(pa.array([str(path)] * len(offsets)), *times, None, links.Links(), "")
    return [clip.samples(DecodeRequest(RATE, None, 1 << 30)) for clip in clips]


@pytest.mark.slow
def test_consecutive_rows_decode_their_recording_once(tmp_path, recording, monkeypatch):
    decoded_s, frames_of = [], decoders.Frames
    monkeypatch.setattr(decoders, "Frames", lambda *own: decoded_s.append(own[2] / own[1]) or frames_of(*own))
    (tmp_path / "talk").write_bytes(recording)
    assert len(segments(tmp_path / "talk", np.arange(0, SECONDS - 1, 0.4))) == 48
    assert SECONDS - 2 < sum(decoded_s) <= SECONDS


def test_consecutive_rows_fetch_a_remote_recording_once(tmp_path, monkeypatch):
    fetched, cat_file, samples = [], Bucket.cat_file, noise(150)
    monkeypatch.setattr(Bucket, "cat_file", lambda *own, **span: fetched.append(cat_file(*own, **span)) or fetched[-1])
    (tmp_path / "talk").write_bytes(encoded(samples))
    found = segments(f"bucket://{tmp_path}/talk", np.arange(0, 150, 0.5))
    assert np.array_equal(np.concatenate(found), samples)
    assert sum(map(len, fetched)) < 1.1 * samples.nbytes
