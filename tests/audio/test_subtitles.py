"""Recordings with subtitles, as editors, YouTube and Whisper write them."""

import pytest

import etl
from etl.sources.base import Request
from etl.sources.listing import list_files
from etl.sources.media.subtitles import Subtitles
from tests.audio.sounds import RATE, built, noise, rejections, rows_of, same, save, spec_of, write_lines

SRT = """1
00:00:00,500 --> 00:00:01,250
Grüß dich,
Zoë!

2
00:00:01,250 --> 00:00:02,000
42

3
00:00:02,500 --> 00:00:03,000
No.

4
00:00:03,000 --> 00:00:03,750
No.
"""
CUES = [(0.5, 0.75, "Grüß dich, Zoë!"), (1.25, 0.75, "42"), (2.5, 0.5, "No."), (3.0, 0.75, "No.")]
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE checked
by nobody

greeting
00:00.500 --> 00:01.250 align:start position:0%
<v.loud Ann><c.yellow>Gr&uuml;ß</c> <i>dich</i>,<br/><ruby>Zoë<rt>zo-ee</rt></ruby>!</v>

00:01.250 --> 00:02.000
&lrm;<00:00:01.500>42&nbsp;

NOTE no cue

00:02.500 --> 00:03.000
No.

00:03.000 --> 00:03.750
No.
"""


def cues_of(folder, content, suffix=".srt"):
    """The rows' times and texts, and the lines and reasons of the rejected."""
    (folder / "talk.wav").touch()
    (folder / f"talk{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
    [file] = (source := Subtitles()).select(list_files({"train": [str(folder)]}, {}, "/nowhere"), {})
    probe = source.probe(file, 1 << 20, {})
    chunks = list(source.read(file, probe.parts, Request(probe.schema, 1 << 20))) if probe.parts else []
    rows = [(row["offset"], row["duration"], row["text"]) for chunk in chunks for row in chunk.rows.to_pylist()]
    bad = [record[:2] for chunk in chunks for record in chunk.bad]
    assert sum(part.rows for part in probe.parts) == len(rows) + len(bad)
    return rows, bad


def timed(*cues):
    return "WEBVTT\n\n" + "".join(f"00:{start:06.3f} --> 00:{end:06.3f}\n{text}\n\n" for start, end, text in cues)


SAVED = {
    "clean": SRT,
    "webvtt": VTT,
    "windows": SRT.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
    "utf-16": SRT.encode("utf-16"),
    "cp1252": SRT.encode("cp1252"),
    "old mac": SRT.replace("\n", "\r"),
    "double spaced": SRT.replace("\n", "\n\n"),
    "no blank lines": SRT.replace("\n\n", "\n"),
    "no numbers": SRT[2:].replace("\n\n2\n", "\n\n").replace("\n\n3\n", "\n\n").replace("\n\n4\n", "\n\n"),
    "joined": SRT.replace("\n\n3", "\n\n\ufeff1"),
    "typed": SRT.replace("00:00:0", "0:0:").replace(",500", ".5").replace(" --> ", "->").replace("\n", " \n"),
    "styled": SRT.replace("Zoë", '{\\an8}<font color="#fff"><B>Zoë</B></font>').replace(",250\n", ",250  X1:40\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_subtitles_as_they_are_saved(tmp_path, form):
    assert cues_of(tmp_path, SAVED[form]) == (CUES, [])


def test_text_that_only_looks_like_markup_stays(tmp_path):
    text = "<unk> a < b > c &copy R&D {x} [Music] 10:30 - 11:00"
    assert cues_of(tmp_path, timed((0, 1, text)))[0] == [(0, 1, text)]


@pytest.mark.parametrize(
    "timing", ["00:00:02,500 --> 00:00:02,400\n", "00:00:02,500 --> 00:00\n", "00:00:02,500 00:00:03,000\n", ""]
)
def test_a_damaged_cue_is_rejected_and_joins_no_other(tmp_path, timing):
    rows, bad = cues_of(tmp_path, SRT.replace("00:00:02,500 --> 00:00:03,000\n", timing))
    assert (rows, bad) == ([*CUES[:2], CUES[3]], [(11 if timing else 10, "malformed cue")])


ROLLING = {
    "youtube": [
        (0, 1.99, " \nwe<00:00:00.5><c> said</c>"),
        (1.99, 2, "we said\n "),
        (2, 2.99, "we said\nno"),
        (2.99, 3, "no\n "),
        (3, 4, "no\nno"),
    ],
    "roll-up": [(0, 2, "we said"), (2, 3, "we said\nno"), (3, 4, "we said\nno\nno")],
    "word by word": [(0, 1, "we"), (1, 2, "we said"), (2, 3, "we said\nno"), (3, 4, "no\nno")],
    "staying": [(0, 3, "we said"), (2, 4, "no"), (3, 4, "no")],
}


@pytest.mark.parametrize("form", ROLLING)
def test_rolling_captions_give_each_word_once_in_its_time(tmp_path, form):
    assert cues_of(tmp_path, timed(*ROLLING[form]), ".vtt") == ([(0, 2, "we said"), (2, 1, "no"), (3, 1, "no")], [])


def test_highlighted_words_are_one_cue_and_a_chant_is_several(tmp_path):
    lit = timed((0, 1, "<u>a</u> b c"), (1, 2, "a <u>b</u> c"), (2, 3, "a b <u>c</u>"), (3, 4, "<u>d</u>"))
    assert cues_of(tmp_path, lit)[0] == [(0, 3, "a b c"), (3, 1, "d")]
    assert cues_of(tmp_path, timed(*((n, n + 1, "hey") for n in range(4))))[0] == [(n, 1, "hey") for n in range(4)]


@pytest.mark.slow
def test_init_plan_and_later_builds(tmp_path):
    raw = tmp_path / "raw"
    talk, other = save(raw / "talk.v2.wav", noise(4)), save(raw / "more/other.flac", noise(4, 1))
    (raw / "talk.v2.srt").write_text(SRT)
    (raw / "talk.v2.vtt").write_text(VTT)
    (raw / "talk.v2.jpg").write_bytes(b"a thumbnail")
    (raw / "talk.v2.info.json").write_text("{}")
    drafted = etl.init(raw, tmp_path / "spec.yaml")
    assert (drafted.format, list(drafted.features)) == ("subtitles", ["audio", "transcript"])
    assert etl.build(drafted.spec).accounts.kept == 4

    options = ({"column": "audio"}, ("id", "text", "speaker"))
    first = built(raw, tmp_path / "out", *options)
    assert [row["speaker"] for _, row in sorted(rows_of(first, "id").items())] == ["Ann", None, None, None]
    (raw / "more/other.en.srt").write_text(SRT + "\n5\n00:00:03,900 --> 00:00:09,000\npast the end\n")
    assert etl.plan(spec_of(raw, tmp_path / "out", *options)).files_to_read == 1
    later = built(raw, tmp_path / "out", *options, max_rejected=1)
    assert later.manifest.segments[0].shards == first.manifest.segments[0].shards
    assert [(row["row"], row["reason"]) for row in rejections(later)] == [(19, "segment past the end")]
    found = rows_of(later, "id")
    assert len(found) == 8
    for name, samples in (("talk.v2", talk), ("more/other", other)):
        for start, length, text in CUES:
            row = found[f"{name}-{round(start * 1000):08}-{round((start + length) * 1000):08}"]
            assert row["text"] == text
            assert same(row["audio"], samples[round(start * RATE) :][: round(length * RATE)])


@pytest.mark.slow
def test_subtitles_lhotse_and_kaldi_in_one_dataset(tmp_path):
    samples = {name: save(tmp_path / name / "talk.flac", noise(4, n)) for n, name in enumerate(("srt", "cuts", "scp"))}
    (tmp_path / "srt/talk.srt").write_text(SRT)
    (tmp_path / "scp/wav.scp").write_text("scp flac -cds talk.flac |\n")
    (tmp_path / "scp/text").write_text("scp all\n")
    recording = {"id": "talk", "sources": [{"type": "file", "channels": [0], "source": "talk.flac"}], "duration": 4}
    write_lines(tmp_path / "cuts/recordings.jsonl", [recording])
    supervision = {"id": "cuts", "recording_id": "talk", "start": 1, "duration": 2, "text": "some"}
    write_lines(tmp_path / "cuts/supervisions.jsonl", [supervision])
    spec = spec_of("", tmp_path / "out", {"column": "audio"}, ("id", "text"))
    del spec["source"]
    etl.build(spec | {"sources": {name: {"path": str(tmp_path / name)} for name in samples}})
    rows = rows_of(etl.Dataset(tmp_path / "out"), "id")
    wanted = {
        "scp": samples["scp"],
        "cuts": samples["cuts"][RATE:-RATE],
        "talk-00002500-00003000": samples["srt"][40_000:48_000],
    }
    assert len(rows) == 6
    assert all(same(rows[name]["audio"], own) for name, own in wanted.items())


@pytest.mark.slow
def test_several_languages_need_a_choice_and_clips_stay_clips(tmp_path):
    save(tmp_path / "raw/talk.wav", noise(4))
    (tmp_path / "raw/talk.de.srt").write_text(SRT)
    (tmp_path / "raw/talk.en-GB.srt").write_text(SRT.replace("No.", "Nay.").replace("42", "[Music]"))
    options = (tmp_path / "out", {"column": "audio"}, ("id", "text", "language"))
    with pytest.raises(etl.InputError, match="subtitles in `de`, `en-GB`"):
        built(tmp_path / "raw", *options)
    rows = rows_of(
        built({"path": str(tmp_path / "raw"), "language": "en-GB"}, *options, filter="text not like '[%]'"), "id"
    )
    assert sorted((row["text"], row["language"]) for row in rows.values())[1:] == [("Nay.", "en-GB")] * 2
    (tmp_path / "raw/talk.txt").write_text("all of it")
    assert etl.init(tmp_path / "raw", tmp_path / "spec.yaml").format == "clips"
