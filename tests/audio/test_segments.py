"""A stored clip is the stretch and channel that its row describes, or the row is rejected."""

import gzip
import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import etl
from etl.audio.decode import decode
from etl.audio.request import BadAudio, DecodeRequest
from tests.audio.sounds import RATE, encoded, noise, rejections, rows_of, same, save, spec_of, write_lines
from tests.audio.test_decode import by_ffmpeg, decoded
from tests.audio.test_sources import AUDIO, tar_of, write
from tests.inline import build_inline

ID3 = b"ID3\x03\0\0\0\0\x01\x02" + bytes(130)
STEREO = noise(0.1, channels=2)
LEFT, RIGHT = STEREO.T.copy()
WAV = encoded(LEFT)


def built(source, audio=None, copies=("n",)):
    return etl.Dataset(build_inline(spec_of(source, source.parent / "out", audio, copies, max_rejected="100%")).uri)


def assert_clips(data, expected, key="n"):
    found = {name: (row["audio"] * 32768).tolist() for name, row in rows_of(data, key).items()}
    assert found == {name: samples.tolist() for name, samples in expected.items()}


def manifest(folder, rows):
    return write_lines(folder / "m.json", [{"audio_filepath": "a.wav", "n": n} | row for n, row in enumerate(rows)])


def test_each_row_gets_its_channel(tmp_path):
    three = save(tmp_path / "a.wav", noise(0.1, channels=3) // 6 * 6)
    selectors = [0, 2, [1], [0, 2], "average", None, "B", 3, -1, "left"]
    data = built(manifest(tmp_path, [{"channel_selector": value} for value in selectors]), {"channel": 1})
    first, second, third = three.T
    assert_clips(data, dict(enumerate([first, third, second, (first + third) / 2, three.mean(1), second, second])))
    assert data.rejected == {"missing channel": 1, "bad channel": 2}
    for selector in (2, "2", [2]):
        row = {"audio_filepath": tmp_path / "a.wav", "channel_selector": selector}
        assert same(data.transform(row)["audio"][0], third)


@pytest.mark.parametrize("sides", [[1, 0], [1.0, 0.0], [[1], [0]], ["b", "a"]], ids=str)
def test_a_named_channel_column(tmp_path, sides):
    pq.write_table(pa.table({"audio": [encoded(STEREO)] * 2, "side": sides, "n": [0, 1]}), tmp_path / "t.parquet")
    data = built(tmp_path / "t.parquet", AUDIO | {"channel_column": "side"})
    assert_clips(data, {0: RIGHT, 1: LEFT})
    assert same(data.transform({"audio": encoded(STEREO), "side": sides[0]})["audio"][0], RIGHT)


@pytest.mark.parametrize(
    ("tables", "rejected"),
    [
        ({"segments": "a a 0 -1 0\nb b 0 -1 1\nc c 0 -1\nd a 0 -1 0 0\n"}, {"malformed row": 1}),
        ({"segments": "a a 0 -1\nb b 0 -1\nc c 0 -1\n", "reco2file_and_channel": "a s A\nb s B\nc m B\n"}, {}),
        ({"reco2file_and_channel": "a s 1\nb s 2\nc m 2\nd s C\n"}, {"bad channel": 1}),
    ],
)
def test_kaldi_channels(tmp_path, tables, rejected):
    files = {"s.wav": encoded(STEREO), "m.wav": WAV, "wav.scp": "a s.wav\nb s.wav\nc m.wav\nd s.wav\n"}
    data = built(write(tmp_path / "in", files | tables), AUDIO, ("id",))
    assert_clips(data, {"a": LEFT, "b": RIGHT, "c": LEFT}, "id")
    assert data.rejected == rejected


def test_channels_that_cancel_give_the_loudest(tmp_path):
    even = LEFT // 20 * 20
    pairs = [(even, -even), (even // 10 * -9, even), (even, 0 * even), (0 * even, 0 * even), (even, even)]
    for n, pair in enumerate(pairs):
        save(tmp_path / f"{n}.wav", np.stack(pair, 1))
    data = built(manifest(tmp_path, [{"audio_filepath": f"{n}.wav"} for n in range(5)]))
    assert_clips(data, dict(enumerate([even, even, even // 2, 0 * even, even])))
    assert [count for name, count in data.manifest.accounts.counters.items() if "cancel" in name] == [2]


def test_a_segment_must_be_there_but_for_rounding(tmp_path):
    samples = save(tmp_path / "a.wav", noise(2.96))
    (tmp_path / "cut.wav").write_bytes(encoded(samples)[: 44 + 4 * RATE])
    spans = [
        ("a", 0, 3),
        ("a", 2.5, 0.5),
        ("cut", 1, 1),
        ("a", 2.5, 8),
        ("a", 2.9, 0.4),
        ("cut", 1, 1.1),
        ("cut", 1, None),
    ]
    data = built(manifest(tmp_path, [{"audio_filepath": f"{f}.wav", "offset": o, "duration": d} for f, o, d in spans]))
    assert_clips(data, {0: samples, 1: samples[40_000:], 2: samples[RATE : 2 * RATE]})
    assert data.rejected == {"segment past the end": 2, "truncated audio": 2}


@pytest.mark.parametrize(
    "kind", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "CAF", "FLAC", "OGG", "MP3", "webm"]
)
def test_a_truncated_file_is_rejected(kind):
    samples = (noise(3) / 32768).astype(np.float32)
    data = by_ffmpeg(samples, kind, "libopus") if kind == "webm" else encoded(samples, format=kind)
    assert len(decoded(data)) == len(samples)
    for share in (0.5, 0.87):
        with pytest.raises(BadAudio):
            decoded(data[: int(share * len(data))])


def test_a_flac_that_is_cut_between_frames_is_rejected():
    samples = noise(1)
    whole, start = encoded(samples, format="FLAC"), encoded(samples[:8192], format="FLAC")
    with pytest.raises(BadAudio, match="truncated"):
        decoded(whole[: len(start)])


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFF, len(WAV)])
def test_a_streamed_wav_is_read(size):
    data = bytearray(WAV)
    data[4:8], data[40:44] = struct.pack("<I", min(size + 36, 0xFFFF_FFFF)), struct.pack("<I", size)
    assert same(decoded(bytes(data)), LEFT)


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "FLAC"])
def test_an_id3_tag_is_skipped(kind):
    data = encoded(LEFT, format=kind)
    assert same(decoded(ID3 + data), LEFT)
    with pytest.raises(BadAudio):
        decoded(ID3 + data[: len(data) // 2])


def test_concatenated_ogg_files_are_read_to_the_end():
    data = b"".join(encoded(noise(1, seed), format="OGG") for seed in range(2))
    assert len(decoded(data)) / RATE == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [("OGG", "VORBIS", 16_000), ("OGG", "VORBIS", 44_100), ("OGG", "OPUS", 48_000), ("MP3", None, 22_050),
     ("WAV", "G721_32", 8000), ("WAV", "IMA_ADPCM", 8000), ("ogg", "flac", RATE), ("webm", "libopus", 48_000)],
)  # fmt: skip
def test_compressed_segments_equal_the_whole_file(container, codec, rate):
    samples = np.convolve(noise(4, rate=rate) / 32768, np.ones(8) / 8, "same").astype(np.float32)
    if container.islower():
        data = by_ffmpeg(samples, container, codec, rate)
        whole = decode(io.BytesIO(data), DecodeRequest(rate, None, 10**7))
    else:
        data = encoded(samples, rate, container, subtype=codec)
        whole = soundfile.read(io.BytesIO(data), len(samples), dtype="float32")[0]
    for offset_s in (0.01, 1.37, 2.2, 3.0, 3.5, 3.7, 3.8, 3.89):
        part = decode(io.BytesIO(data), DecodeRequest(rate, None, 10**7, offset_s, 0.1))
        np.testing.assert_allclose(part, whole[round(offset_s * rate) :][: round(0.1 * rate)], atol=1e-4)


@pytest.mark.parametrize("source", ["t.tar", "t.parquet"])
def test_an_embedded_clip_is_not_cut_again(tmp_path, source):
    samples = noise(1)
    spans = [(0.4, 1.0), (400.0, 1.02), (0.02, 1.0), (0.4, None), (0.5, 0.25), (0.0, 0.9), (0.5, 8.0)]
    rows = [{"offset": offset, "duration": duration, "n": n} for n, (offset, duration) in enumerate(spans)]
    members = [{f"{row['n']}.wav": encoded(samples), f"{row['n']}.json": json.dumps(row).encode()} for row in rows]
    write(tmp_path, {"t.tar": tar_of({name: data for pair in members for name, data in pair.items()})})
    pq.write_table(pa.Table.from_pylist([row | {"audio": encoded(samples)} for row in rows]), tmp_path / "t.parquet")
    data = built(tmp_path / source, AUDIO)
    assert_clips(data, dict(enumerate([*[samples] * 4, samples[8000:12_000], samples[:14_400]])))
    assert data.rejected == {"segment past the end": 1}


def test_arrays_of_integers_and_of_several_channels(tmp_path):
    def clip(array):
        return {"audio": {"array": array, "sampling_rate": RATE}}

    rows = [clip(STEREO.T.tolist()) | {"n": 0}, clip(STEREO.tolist()) | {"n": 1}, clip([[1, 2, 3], [1]]) | {"n": 2}]
    rows = [row | {"channel_selector": 1} for row in rows]
    data = built(write_lines(tmp_path / "m.json", rows), AUDIO)
    assert_clips(data, {0: RIGHT, 1: RIGHT})
    assert data.rejected == {"undecodable audio": 1}
    coarse = LEFT // 256 * 256
    forms = [
        coarse,
        coarse.tolist(),
        coarse.astype(float),
        coarse.astype(np.int32) << 16,
        np.stack([coarse / 32768] * 2),
    ]
    for array in [*forms, (coarse // 256).astype(np.int8), (coarse // 256 + 128).astype(np.uint8)]:
        assert same(data.transform(clip(array))["audio"][0], coarse)
    with pytest.raises(etl.InputError, match="does not tell their depth"):
        data.transform(clip(coarse.astype(np.int32) << 8))


def test_revision_1_transforms_as_it_stored(tmp_path):
    samples, vorbis = noise(1), encoded(noise(4), format="OGG")
    table = pa.table({"audio": [encoded(samples)], "offset": [0.0], "duration": [1.0], "n": [0]})
    pq.write_table(table, tmp_path / "t.parquet")
    built(tmp_path / "t.parquet", AUDIO).save_fitted(tmp_path / "fitted")
    path = tmp_path / "fitted/fitted.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace('"revision": 2', '"revision": 1'))
    late = soundfile.read(io.BytesIO(vorbis), start=62_400)[0]
    for row, expected in [
        ({"audio": encoded(samples), "offset": 0.5, "duration": 1.0}, samples[8000:]),
        ({"audio": encoded(samples)[: 44 + RATE]}, samples[:8000]),
        ({"audio": encoded(np.stack([samples, -samples], 1))}, 0 * samples),
        ({"audio": vorbis, "offset": 3.9}, np.rint(late * 32768)),
    ]:
        assert same(etl.Preprocessor(tmp_path / "fitted").transform(row)["audio"][0], expected)


@pytest.mark.parametrize(
    "names",
    [
        ["a.wav", "a.txt", "b.wav", "c.wav", "c.txt", "b.txt"],
        [f"{n}.{extension}" for extension in ("wav", "txt") for n in range(70)],
        ["wav/a.wav", "wav/b.wav", "txt/a.txt", "txt/b.txt"],
    ],
    ids=["unsorted", "clips first", "two folders"],
)
def test_a_tar_whose_members_are_apart_says_so(tmp_path, names):
    write(tmp_path, {"t.tar": tar_of({name: WAV if name.endswith("wav") else b"text" for name in names})})
    with pytest.raises(etl.InputError, match=r"t\.tar, sample \d+: the `text` of .* is apart from its `audio`.*--sort"):
        built(tmp_path / "t.tar", AUDIO, ("id", "text"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_member_of_a_tar_is_read_or_rejected(tmp_path, compress):
    first = {"README": b"x", "._a.wav": b"x", "a.wav": WAV, "notes": b"x", "a.txt": b"one", ".b.wav": WAV}
    first |= {"c.wav": WAV, "c.json": b"{}", "c.JSON": b"{}"}
    write(tmp_path, {"t.tar": compress(tar_of(first)) + compress(tar_of({"a.wav": encoded(RIGHT), "a.txt": b"two"}))})
    data = built(tmp_path / "t.tar", AUDIO, ("text",))
    assert_clips(data, {"one": LEFT, "two": RIGHT}, "text")
    assert sorted(row["detail"].partition(":")[0] for row in rejections(data)) == [
        ".b.wav",
        "README",
        "c.JSON",
        "notes",
    ]


def test_a_tar_that_ends_between_members_is_cut_off(tmp_path):
    whole = tar_of({"a.wav": WAV, "b.wav": WAV})
    write(tmp_path, {"t.tar": whole + whole[: tarfile.BLOCKSIZE * 8]})
    with pytest.raises(etl.InputError, match="cut off"):
        built(tmp_path / "t.tar", AUDIO, ("id",))


@pytest.mark.parametrize("lost", [{}, {"offset": None}, {"offset": float("nan")}])
def test_a_segment_that_lost_its_offset_is_not_stored_as_the_whole_recording(tmp_path, lost):
    save(tmp_path / "a.wav", samples := noise(2))
    rows = [{"offset": 1, "duration": 0.5}, lost | {"duration": 0.5}, lost | {"duration": 1.9}, lost]
    data = built(manifest(tmp_path, rows))
    assert_clips(data, {0: samples[RATE : RATE * 3 // 2], 2: samples, 3: samples})
    assert data.rejected == {"bad offset or duration": 1}
