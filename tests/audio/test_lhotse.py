"""Manifests that Lhotse writes, against the samples that Lhotse loads."""

import gzip
import json

import numpy as np
import pytest

import etl
from etl.sources.media import lhotse as lhotse_format
from tests.audio.sounds import RATE, built, noise, rejections, rows_of, save, spec_of

pytestmark = pytest.mark.slow
AUDIO, COPIES = {"column": "audio"}, ("id", "text", "speaker", "take")


@pytest.fixture(scope="module")
def lhotse():
    return pytest.importorskip("lhotse")


@pytest.fixture
def corpus(tmp_path, lhotse):
    """A mono file, a stereo file, and a recording with a file for each channel. Each has several supervisions."""
    for seed, (name, channels) in enumerate({"mono": 1, "stereo": 2, "left": 1, "right": 1}.items()):
        save(tmp_path / f"audio/{name}.flac", noise(3, seed, channels=channels))
    recordings = [lhotse.Recording.from_file(tmp_path / f"audio/{name}.flac") for name in ("mono", "stereo")]
    files = [
        lhotse.AudioSource("file", [n], str(tmp_path / f"audio/{name}.flac")) for n, name in ((3, "left"), (5, "right"))
    ]
    recordings.append(lhotse.Recording("apart", files, RATE, 3 * RATE, 3.0))
    channels = {"mono": [0, 0, 0], "stereo": [1, 0, [0, 1]], "apart": [5, 3, 5]}
    supervisions = [
        lhotse.SupervisionSegment(
            f"{name}.{n}", name, start, 0.7, channel, f"wörd {n}", speaker=name, custom={"take": n}
        )
        for name, own in channels.items()
        for n, (start, channel) in enumerate(zip((0.3, 0.9, 2.1), own, strict=True))
    ]
    return lhotse.RecordingSet.from_recordings(recordings), lhotse.SupervisionSet.from_segments(supervisions)


def loaded(cuts):
    trimmed = cuts.trim_to_supervisions(keep_overlapping=False)
    return {cut.supervisions[0].id: (cut.supervisions[0], cut.load_audio().mean(axis=0)) for cut in trimmed}


def assert_equal(data, wanted, split="train"):
    found = rows_of(data, "id", split)
    assert found.keys() == wanted.keys()
    for name, (supervision, samples) in wanted.items():
        row = found[name]
        assert (row["text"], row["speaker"], row["take"]) == (supervision.text, supervision.speaker, supervision.take)
        np.testing.assert_allclose(row["audio"], samples, rtol=0, atol=0.51 / 32768)


@pytest.mark.parametrize("layout", ["cuts", "manifests", "shar"])
def test_rows_are_lhotses_cuts_trimmed_to_their_supervisions(tmp_path, lhotse, corpus, layout, monkeypatch):
    monkeypatch.setattr(lhotse_format, "_PART_LINES", 2)
    monkeypatch.setattr(lhotse_format, "_BATCH_LINES", 2)
    (folder := tmp_path / "raw").mkdir()
    cuts = lhotse.CutSet.from_cuts(cut.truncate(offset=0.125) for cut in lhotse.CutSet.from_manifests(*corpus))
    if layout == "shar":
        cuts.to_shar(folder, {"recording": "flac"}, shard_size=2)
    else:
        lhotse.RecordingSet.from_recordings(list(corpus[0])[::-1]).to_file(folder / "x_recordings_all.jsonl.gz")
        corpus[1].to_file(folder / "x_supervisions_all.jsonl.gz")
    if layout == "cuts":
        cuts.to_file(folder / "x_cuts_all.jsonl.gz")
    data = built(folder, tmp_path / "out", AUDIO, COPIES)
    assert_equal(data, loaded(cuts))
    assert (data.manifest.accounts.read, data.manifest.spec["source"]["format"]) == (9, "lhotse")
    drafted = etl.init(folder, tmp_path / "spec.yaml")
    assert (drafted.format, list(drafted.features)) == ("lhotse", ["audio", "transcript"])
    assert etl.build(drafted.spec, limit=4).accounts.kept == 4


def test_whole_cuts_splits_and_a_later_build(tmp_path, lhotse, corpus):
    (folder := tmp_path / "raw").mkdir()
    mono, stereo, _ = lhotse.CutSet.from_manifests(*corpus)
    bare = mono.truncate(offset=2.9).with_id("bare")
    lhotse.CutSet([mono.resample(8000)]).to_file(folder / "cuts_train-clean.jsonl")
    lhotse.CutSet([stereo]).to_file(folder / "cuts_dev.jsonl.gz")
    options = ({"path": str(folder), "record": "cut"}, tmp_path / "out", AUDIO, ("id", "text"))
    first = built(*options)
    lhotse.CutSet([bare]).to_file(folder / "cuts_train-other.jsonl")
    assert etl.plan(spec_of(*options)).files_to_read == 1
    later = built(*options)
    assert later.manifest.segments[0].shards == first.manifest.segments[0].shards
    rows = rows_of(later, "id") | rows_of(later, "id", "validation")
    assert (later.rows(), rows["bare"]["text"], rows[stereo.id]["text"]) == (2, None, "wörd 0 wörd 1 wörd 2")
    for cut in (mono, stereo, bare):
        np.testing.assert_allclose(rows[cut.id]["audio"], cut.load_audio().mean(axis=0), rtol=0, atol=0.51 / 32768)


def test_what_only_lhotse_can_load_is_rejected_by_name(tmp_path, lhotse, corpus):
    whole, _, apart = lhotse.CutSet.from_manifests(*corpus)
    cut = whole.trim_to_supervisions(keep_overlapping=False)[0]
    cuts = [cut, cut.mix(whole), cut.perturb_speed(0.9), cut.perturb_volume(2), apart.drop_supervisions()]
    lines = [own.to_dict() for own in [*cuts, whole.truncate(offset=2.5)]]
    for command in (f"flac -cds {tmp_path}/audio/mono.flac", f"touch {tmp_path}/ran"):
        source = {"type": "command", "channels": [0], "source": command}
        lines.append(lines[0] | {"recording": lines[0]["recording"] | {"sources": [source]}})
    lines += [lines[0] | {"start": "soon"}, {"id": "x"}, [1]]
    (path := tmp_path / "all.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '\n{"id": "cut o')
    data = built(path, tmp_path / "out", AUDIO, ("id",), max_rejected=20)
    assert sorted((row["row"], row["reason"]) for row in rejections(data)) == [
        (2, "Lhotse MixedCut"),
        (3, "Lhotse effect Speed"),
        (4, "Lhotse effect Volume"),
        (5, "channels in several files"),
        (6, "supervision outside its cut"),
        (8, "shell command"),
        (9, "malformed row"),
        (10, "missing audio"),
        (11, "malformed row"),
        (13, "malformed row"),
    ]
    assert data.rows() == 2
    assert not (tmp_path / "ran").exists()


def test_shar_whose_files_disagree_stops_the_build(tmp_path, lhotse, corpus):
    (folder := tmp_path / "raw").mkdir()
    lhotse.CutSet.from_manifests(*corpus).to_shar(folder, {"recording": "wav"}, shard_size=9)
    cuts = folder / "cuts.000000.jsonl.gz"
    with pytest.raises(etl.InputError, match="lacks their `recording` tar"):
        built(cuts, tmp_path / "out", AUDIO, COPIES)
    cuts.write_bytes(gzip.compress(gzip.decompress(cuts.read_bytes()).split(b"\n", 1)[1]))
    with pytest.raises(etl.InputError, match=r"line 1: .* has `mono-0` in its place"):
        built(folder, tmp_path / "out", AUDIO, COPIES)
