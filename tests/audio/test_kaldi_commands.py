"""Kaldi's `flac` and `sph2pipe` entries, and SPHERE files as corpora have them."""

import io

import av
import numpy as np
import pytest
import soundfile

from etl.audio import shorten
from etl.audio.decode import decode
from etl.audio.request import BadAudio, DecodeRequest
from etl.sources.media.commands import decoded_file
from tests.audio.sounds import RATE, built, noise, rows_of, same, save


@pytest.mark.parametrize(
    ("command", "decoded"),
    [
        ("flac -c -d -s /data/a.flac |", ("/data/a.flac", None)),
        ("/usr/bin/flac -cds 'a (1).flac'|", ("a (1).flac", None)),
        (r"flac a\ b.flac --decode --stdout --silent |", ("a b.flac", None)),
        ("$KALDI_ROOT/tools/sph2pipe_v2.5/sph2pipe -f wav -p -c 2 sw.sph |", ("sw.sph", "B")),
        ("sph2pipe\t-c1 -frif  sw.sph", ("sw.sph", "A")),
        ("sph2pipe -f wav si.wv1 |", ("si.wv1", None)),
        ("flac -c a.wav |", None),
        ("flac -cd --skip=100 a.flac |", None),
        ("flac -cd a.flac b.flac |", None),
        ("flac -cd $DATA/a.flac |", None),
        ('flac -cd "$DATA/a.flac" |', None),
        ("flac -cd 'a.flac |", None),
        ("flac -cd a.flac | sox - -t wav - speed 0.9 |", None),
        ("sph2pipe -t 1:2 sw.sph |", None),
        ("sph2pipe -c 3 sw.sph |", None),
        ("true;/bin/flac -cd a.flac |", None),
        ("|", None),
    ],
)
def test_only_a_command_that_gives_a_files_own_samples_is_understood(command, decoded):
    assert decoded_file(command) == decoded


def sphere(body, frames, coding, size=1024, width=2, order="01"):
    fields = {"channel_count": 2, "sample_count": frames, "sample_rate": RATE, "sample_n_bytes": width}
    lines = ["NIST_1A", f"{size:7}", *(f"{name} -i {value}" for name, value in fields.items())]
    lines += [
        f"sample_byte_format -s{len(order)} {order}",
        *([f"sample_coding -s{len(coding)} {coding}"] * bool(coding)),
    ]
    return "\n".join([*lines, "end_head\n"]).encode().ljust(size) + body


def shortened(values, kind, shifts=(0,), block=256):
    """A Shorten stream that takes each predictor in turn. `values` are frames by channels, already shifted."""

    def unsigned(value, width):
        return "0" * (value >> width) + bin(1 << width | value % (1 << width))[2:]

    def signed(value, width):
        return unsigned(2 * value if value >= 0 else -2 * value - 1, width + 1)

    def number(value):
        return unsigned(value.bit_length(), 2) + unsigned(value, value.bit_length())

    bits = [number(value) for value in (kind, values.shape[1], block, 3, 4, 0)]
    past, means = [[0] * 3 for _ in values.T], [[0] * 4 for _ in values.T]
    for turn, first in enumerate(range(0, len(values), block)):
        shift, command, rows = shifts[turn % len(shifts)], (0, 1, 2, 3, 7)[turn % 5], values[first : first + block]
        bits += [
            unsigned(6, 2),
            unsigned(shift, 2),
            *([unsigned(5, 2), number(len(rows))] if len(rows) < block else []),
        ]
        for seen, recent, samples in zip(past, means, rows.T.tolist(), strict=True):
            mean = int((sum(recent[-4:]) + 2) / 4) >> shift
            bits.append(unsigned(command, 2) + unsigned(12, 3) if any(samples) else unsigned(8, 2))
            bits += [unsigned(2, 2), signed(20, 5), signed(-7, 5)] if command == 7 and any(samples) else []
            for sample in samples:
                c, b, a = seen[-3:]
                linear = (32 + 20 * (a - mean) - 7 * (b - mean) >> 5) + mean
                guess = {0: mean, 1: a, 2: 2 * a - b, 3: 3 * (a - b) + c, 7: linear}[command]
                bits += [signed(sample - guess, 12)] if any(samples) else []
                seen.append(sample)
            recent.append(int((sum(samples) + len(samples) // 2) / len(samples)) << shift)
    text = "".join([*bits, unsigned(4, 2)])
    return b"ajkg\2" + int(text := text + "0" * (-len(text) % 32), 2).to_bytes(len(text) // 8, "big")


def channel_of(data, channel=1, offset_s=0.0):
    samples = decode(io.BytesIO(data), DecodeRequest(RATE, channel, 1 << 30, offset_s))
    return samples if samples.dtype == np.int16 else samples * 32768


def test_shorten_of_16_bits_is_what_ffmpeg_decodes(monkeypatch):
    monkeypatch.setattr(shorten, "_READ_BYTES", 3000)
    values = noise(0.5, channels=2) // 4 + 300
    values[512:768, 0] = 0
    data = sphere(shortened(values, 5, (0, 2, 1)), len(values), "pcm,embedded-shorten-v2.00")
    with av.open(io.BytesIO(data)) as container:
        wanted = np.concatenate([frame.to_ndarray() for frame in container.decode()], axis=1)
    assert np.array_equal(wanted[:, :256], values[:256].T)
    assert np.array_equal([channel_of(data, 0), channel_of(data, 1)], wanted)
    assert np.array_equal(channel_of(data, 1, 0.3), wanted[1, 4800:])
    with pytest.raises(BadAudio, match="truncated audio"):
        channel_of(data[:-2000])
    random = np.random.default_rng(0)
    for place in [*range(1029, 1040), *random.integers(1040, len(data), 60)]:
        try:
            assert len(channel_of(data[:place] + random.bytes(3) + data[place + 3 :], 0))
        except BadAudio as error:
            assert error.reason in ("truncated audio", "undecodable audio", "empty audio")  # noqa: PT017


def test_mu_law_with_and_without_shorten():
    steps = np.random.default_rng(0).integers(-128, 128, (2000, 2))
    codes = np.where(steps < 0, 128 + steps, 255 - steps).astype(np.uint8)
    raw = {"format": "RAW", "subtype": "ULAW", "samplerate": RATE, "channels": 2, "dtype": "int16"}
    wanted = soundfile.read(io.BytesIO(codes.tobytes()), **raw)[0][:, 1]
    for body, coding in ((codes.tobytes(), "ulaw"), (shortened(steps, 8), "ulaw,embedded-shorten-v2.00")):
        assert np.array_equal(channel_of(sphere(body, 2000, coding, width=1, order="1")), wanted)
    # A quiet block is stored with a shift, here of every fourth level.
    quiet = shortened(np.array([[0, 1], [0, -3], [0, 3]]), 8, shifts=(2,))
    assert channel_of(sphere(quiet, 3, "ulaw,embedded-shorten-v2.00", width=1)).tolist() == [32, -64, 96]


@pytest.mark.parametrize(("order", "coding", "size"), [("01", "", 1024), ("10", "pcm", 1024), ("01", "pcm", 2048)])
def test_plain_sphere_headers(order, coding, size):
    samples = noise(0.1, channels=2)
    body = samples.astype("<i2" if order == "01" else ">i2").tobytes()
    assert np.array_equal(channel_of(sphere(body, len(samples), coding, size, order=order)), samples[:, 1])


@pytest.mark.slow
def test_a_recipes_directory(tmp_path):
    book, call = save(tmp_path / "in/a b.flac", noise(1)), noise(1, 1, channels=2)
    (tmp_path / "in/call.sph").write_bytes(sphere(shortened(call, 5), RATE, "pcm,embedded-shorten-v2.00"))
    tables = {
        "wav.scp": "book flac -c -d -s 'a b.flac' |\n"
        + "".join(f"call-{side} sph2pipe -f wav -p -c {n} call.sph |\n" for n, side in ((1, "A"), (2, "B"))),
        "segments": "u1 book 0.5 1\nu2 call-A 0.25 0.5\nu3 call-B 0.5 0.75\nu4 call-B 0 0.25\n",
    }
    for name, text in tables.items():
        (tmp_path / "in" / name).write_text(text)
    rows = rows_of(built(tmp_path / "in", tmp_path / "out", {"column": "audio"}, ("id",)), "id")
    wanted = {"u1": book[8000:], "u2": call[4000:8000, 0], "u3": call[8000:12_000, 1], "u4": call[:4000, 1]}
    assert {name: same(row["audio"], wanted[name]) for name, row in rows.items()} == dict.fromkeys(wanted, True)
