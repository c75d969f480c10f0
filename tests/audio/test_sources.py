import io
import json
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from etl.errors import InputError
from etl.sources.base import Request
from etl.sources.listing import list_files
from etl.sources.media.kaldi import Kaldi
from etl.storage.store import Store
from tests.audio.sounds import (
    RATE,
    built,
    corpus,
    encoded,
    noise,
    rejections,
    rows_of,
    same,
    save,
    spec_of,
    write_lines,
)

AUDIO = {"column": "audio"}


def layout(source, output, copies=("id", "text"), **more):
    return built(source, output, AUDIO, copies, **more)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar_of(members, mode="w"):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def test_one_file_with_three_offsets_is_three_clips(tmp_path):
    samples = save(tmp_path / "long.wav", noise(3))
    spans = [(0, 0.5), (1.25, 1.0), (2.5, None), (3.5, 1.0), (-1, 1.0)]
    rows = [
        {"audio_filepath": "long.wav", "offset": o, "duration": d, "text": f"at {o}", "n": n}
        for n, (o, d) in enumerate(spans)
    ]
    data = built(write_lines(tmp_path / "m.json", rows), tmp_path / "out", copies=("n", "text"))
    found = rows_of(data)
    assert [found[n]["text"] for n in range(3)] == ["at 0", "at 1.25", "at 2.5"]
    for n, expected in enumerate([samples[:8000], samples[20_000:36_000], samples[40_000:]]):
        assert same(found[n]["audio"], expected)
    assert data.rejected == {"empty audio": 1, "bad offset or duration": 1}


def test_a_wrong_duration_in_the_manifest_changes_nothing(tmp_path):
    samples = save(tmp_path / "a.wav", noise(1))
    rows = [{"audio_filepath": "a.wav", "duration": claimed, "n": n} for n, claimed in enumerate([0.5, 99.0])]
    found = rows_of(built(write_lines(tmp_path / "m.json", rows), tmp_path / "out"))
    assert [same(row["audio"], samples) for row in found.values()] == [True, True]


@pytest.mark.slow
def test_neither_driver_nor_worker_spends_time_on_importing_pandas(tmp_path):
    spec = spec_of(corpus(tmp_path, [0.1, 0.2, 0.3])[0], tmp_path / "out", bucket={"feature": "audio", "count": 2})
    spec["features"]["text"] = {"type": "text", "column": "text", "tokenizer": "characters"}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    command = [sys.executable, "-X", "importtime", "-m", "etl", "build", tmp_path / "spec.yaml", "--workers", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = [line.rpartition("|")[2].strip() for line in lines]
    # Only the worker decodes, so its imports are among these.
    assert "_soundfile" in imported
    assert "pandas" not in imported


def test_paths_start_at_each_rows_own_manifest(tmp_path):
    deep = "/".join(["x" * 100] * 3)
    clips = []
    for n, folder in enumerate(["s1", "s2"]):
        clips.append(save(tmp_path / "in" / folder / deep / "u.wav", noise(0.1, n)))
        write_lines(tmp_path / "in" / folder / "m.json", [{"audio_filepath": f"{deep}/u.wav", "n": n}])
    data = built(tmp_path / "in/*/m.json", tmp_path / "out", copies=("n", "audio_filepath"))
    found = rows_of(data)
    assert [same(found[n]["audio"], clips[n]) for n in (0, 1)] == [True, True]
    assert found[0]["audio_filepath"] == f"{deep}/u.wav"


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_any_table_with_a_path_column(tmp_path, kind):
    clips = [save(tmp_path / f"sound/{n}, a.flac", noise(0.1, n)) for n in range(3)]
    table = tmp_path / "tables" / f"t.{kind}"
    write(tmp_path, {"tables/t.csv": "file,n\n" + "".join(f'"{n}, a.flac",{n}\n' for n in range(3))})
    pq.write_table(pa.table({"file": [f"{n}, a.flac" for n in range(3)], "n": range(3)}), table.with_suffix(".parquet"))
    found = rows_of(built(table, tmp_path / "out", {"column": "file", "prefix": "../sound"}))
    assert all(same(found[n]["audio"], clip) for n, clip in enumerate(clips))


def test_parquet_with_embedded_audio(tmp_path):
    clips = [noise(0.2, 0), save(tmp_path / "beside.wav", noise(0.1, 1))]
    cells = [{"bytes": encoded(clips[0], format="FLAC"), "path": "gone.flac"}, {"bytes": None, "path": "beside.wav"}]
    cells += [None, {"bytes": b"junk", "path": "junk.wav"}]
    pq.write_table(pa.table({"audio": cells, "n": range(4)}), tmp_path / "t.parquet")
    data = built(tmp_path / "t.parquet", tmp_path / "out", AUDIO)
    assert [same(row["audio"], clips[n]) for n, row in rows_of(data).items()] == [True, True]
    assert [(row["reason"], row["detail"][:9]) for row in rejections(data)] == [
        ("missing audio", "the row h"),
        ("undecodable audio", "junk.wav:"),
    ]


def test_a_folder_of_clips_with_transcripts(tmp_path):
    clips = {name: save(tmp_path / f"in/{name}.WAV", noise(0.1, n)) for n, name in enumerate(["s1/u", "s2/u", "s2/~v"])}
    write(tmp_path / "in", {"s1/u.txt": "two\r\nlines\r\n", "s2/u.lab": "café".encode("cp1252"), "notes.md": "x"})
    source = {"path": str(tmp_path / "in"), "name_pattern": r"s(?P<speaker>\d)/u"}
    found = rows_of(layout(source, tmp_path / "out", ("id", "text", "folder", "name", "speaker")), "id")
    assert all(same(found[name]["audio"], clip) for name, clip in clips.items())
    assert [[found[name][key] for key in ("text", "folder", "name", "speaker")] for name in clips] == [
        ["two lines", "s1", "u", "1"],
        ["café", "s2", "u", "2"],
        [None, "s2", "~v", None],
    ]
    write(tmp_path / "in", {"s1/u.txt": "corrected"})
    again = layout(source, tmp_path / "out", ("id", "text", "folder", "name", "speaker"))
    assert rows_of(again, "id")["s1/u"]["text"] == "corrected"


@pytest.mark.parametrize(
    ("folders", "options", "splits"),
    [
        (["train-clean", "dev-other", "test"], {}, ["train", "validation", "test"]),
        (["train", "test"], {"assign_splits": False}, ["train"]),
        (["train", "car", "test"], {}, ["train"]),
    ],
)
def test_folders_name_the_splits(tmp_path, folders, options, splits):
    for folder in folders:
        save(tmp_path / f"in/{folder}/a.wav", noise(0.1))
    data = layout({"path": str(tmp_path / "in"), **options}, tmp_path / "out", ("id",))
    assert data.splits == splits
    assert f"{folders[0]}/a" in rows_of(data, "id")


def test_ljspeech_keeps_bare_quotes(tmp_path):
    clips = [save(tmp_path / f"in/wavs/LJ{n}.wav", noise(0.1, n)) for n in range(2)]
    write(tmp_path / "in", {"metadata.csv": 'LJ0|"In 1465|"In fourteen sixty-five\nLJ1|he said"|\nno bars\n'})
    data = layout(tmp_path / "in", tmp_path / "out", ("id", "text", "original_text"))
    found = rows_of(data, "id")
    assert [found[key]["text"] for key in ("LJ0", "LJ1")] == ['"In fourteen sixty-five', 'he said"']
    assert found["LJ0"]["original_text"] == '"In 1465'
    assert same(found["LJ1"]["audio"], clips[1])
    assert [(row["row"], row["reason"]) for row in rejections(data)] == [(3, "malformed row")]


def test_common_voice_reads_each_clip_once(tmp_path):
    def table(*numbers):
        return "client_id\tpath\tsentence\tup_votes\n" + "".join(f'c\t{n}.mp3\t"Say {n}\t2\n' for n in numbers)

    files = {f"clips/{n}.mp3": encoded(noise(0.3, n), format="MP3") for n in range(4)}
    files |= {"train.tsv": table(0, 1), "dev.tsv": table(2), "test.tsv": table(3), "validated.tsv": table(0, 1, 2, 3)}
    write(tmp_path / "in", files | {"clip_durations.tsv": "clip\tduration[ms]\n0.mp3\t300\n"})
    data = layout(tmp_path / "in", tmp_path / "out", ("text", "up_votes"))
    assert {split: sorted(rows_of(data, "text", split)) for split in data.splits} == {
        "train": ['"Say 0', '"Say 1'],
        "validation": ['"Say 2'],
        "test": ['"Say 3'],
    }
    assert built(tmp_path / "in/validated.tsv", tmp_path / "all", {"column": "path"}, ()).rows() == 4


def test_kaldi_segments_and_a_command_that_is_never_run(tmp_path):
    samples = save(tmp_path / "in/a b.wav", noise(2))
    files = {
        "wav.scp": f"r1 a b.wav\nr2 touch {tmp_path}/ran |\nr3 feats.ark:12\n",
        "segments": "u1 r1 0.5 1.0\nu2 r1 1.5 -1\nu3 r2 0 1\nu4 r3 0 1\nu5 r9 0 1\nu6 r1 2 1\n",
        "text": "u2\tsecond  one\nu1 first\n",
        "utt2spk": "u1 ann\nu2 bo\n",
        "split2/1/wav.scp": "r1 a b.wav\n",
    }
    data = layout(write(tmp_path / "in", files), tmp_path / "out", ("id", "text", "speaker"))
    found = rows_of(data, "id")
    assert {key: (row["text"], row["speaker"]) for key, row in found.items()} == {
        "u1": ("first", "ann"),
        "u2": ("second  one", "bo"),
    }
    assert same(found["u1"]["audio"], samples[8000:RATE])
    assert same(found["u2"]["audio"], samples[24_000:])
    assert data.rejected == {"shell command": 1, "Kaldi archive": 1, "missing audio": 1, "malformed row": 1}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("step", [1, -1])
def test_large_kaldi_tables_are_joined_sorted_or_not(tmp_path, step):
    keys = [f"u{n:05}" for n in range(3000)]
    files = {
        "wav.scp": "".join(f"{key} some/long/folder/name/{key}.wav\n" for key in keys),
        "text": "".join(f"{key} {key * 30}\n" for key in keys[::step]),
    }
    source = Kaldi()
    [file] = source.select(list_files({"train": [str(write(tmp_path, files))]}, {}, "/nowhere"), {})
    probe = source.probe(file, 1 << 20, {})
    request = Request(pa.schema(dict.fromkeys(("id", "text"), pa.string())), 1 << 20)
    rows = [
        row
        for part in probe.parts
        for records in source.read(file, [part], request)
        for row in records.rows.to_pylist()
    ]
    assert len(probe.parts) > 3
    assert [(row["id"], row["text"]) for row in rows] == [(key, key * 30) for key in keys]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_webdataset_tars(tmp_path, mode):
    clips = {name: noise(0.1, n) for n, name in enumerate(["s1/u", "s2/u", "y" * 300])}
    members = {}
    for n, (name, clip) in enumerate(clips.items()):
        members[f"{name}.{'flac' if n else 'wav'}"] = encoded(clip, format="FLAC" if n else "WAV")
        members |= {f"{name}.txt": f"text {n}\n".encode(), f"{name}.json": json.dumps({"speaker": n}).encode()}
    members |= {"bad.wav": encoded(noise(0.1)), "bad.json": b"{", "mute.txt": b"no clip"}
    write(tmp_path / "in", {"shard-0.tar": tar_of(members, mode), "sizes.json": "{}"})
    data = layout(tmp_path / "in", tmp_path / "out", ("id", "text", "speaker"))
    found = rows_of(data, "id")
    for n, (name, clip) in enumerate(clips.items()):
        assert (found[name]["text"], found[name]["speaker"], same(found[name]["audio"], clip)) == (f"text {n}", n, True)
    assert data.rejected == {"malformed sample": 1, "missing audio": 1}


@pytest.mark.parametrize("kept", [4096, 5000, 4096 * 2 + 100])
def test_a_cut_off_tar_is_an_error(tmp_path, kept):
    whole = tar_of({f"{n}.wav": encoded(noise(0.1, n)) for n in range(4)})
    with pytest.raises(InputError, match=r"a\.tar.*cut off"):
        layout(write(tmp_path / "in", {"a.tar": whole[:kept]}), tmp_path / "out", ("id",))


def test_clips_in_any_store(tmp_path, store_root):
    manifest, clips = corpus(tmp_path, [0.1, 0.2, 0.3])
    # Larger than what is fetched ahead, so that it is read by ranges.
    long = noise(120, 9)
    rows = [json.loads(line) | {"offset": None} for line in manifest.read_text().splitlines()]
    rows += [
        {"audio_filepath": "long.wav", "offset": 100, "duration": 2, "n": 3},
        {"audio_filepath": "gone.wav", "n": 4},
    ]
    rows = [row | {"audio_filepath": f"../{row['audio_filepath']}"} for row in rows]
    store = Store(store_root.uri, store_root.options)
    store.write("lists/m.json", write_lines(manifest, rows).read_bytes())
    store.write("long.wav", encoded(long))
    for n, clip in enumerate(clips):
        store.write(f"clips/{n}.wav", encoded(clip))
        store.write(f"clips/{n}.txt", f"text {n}".encode())
    source = {"path": store.uri("lists/m.json"), "storage_options": store_root.options}

    data = built(source, tmp_path / "out")
    assert all(same(rows_of(data)[n]["audio"], clip) for n, clip in enumerate([*clips, long[100 * RATE : 102 * RATE]]))
    assert [row["detail"] for row in rejections(data)] == [f"{store.place('gone.wav')}: no such file"]
    assert built(source, tmp_path / "out").version == 1
    store.write("clips/0.wav", encoded(clips[0][::-1]))
    assert same(rows_of(built(source, tmp_path / "out"))[0]["audio"], clips[0][::-1])

    found = rows_of(layout(source | {"path": store.uri("clips")}, tmp_path / "folder"), "id")
    assert (found["2"]["text"], same(found["2"]["audio"], clips[2])) == ("text 2", True)


@pytest.mark.parametrize(
    ("path", "column", "format", "count", "seconds", "text"),
    [
        ("librispeech", "audio", "librispeech", 43, 199.5, "MARIE SIGHED"),
        ("ljspeech", "audio", "ljspeech", 8, 50.3, "in being comparatively modern."),
        ("an4/test_manifest.json", "audio_filepath", "json", 20, 59.3, "erase c q q f seven"),
        ("kaldi", "audio", "kaldi", 2, 13.0, "广州市房地产中介协会分析"),
        ("common_voice/clips", "audio", "clips", 4, 14.8, "fire fox"),
    ],
)
def test_real_corpora(tmp_path, real_data, path, column, format, count, seconds, text):
    data = built(real_data / "audio/speech" / path, tmp_path / "out", {"column": column}, ("text",))
    [batch] = data.batches(batch_size=64)
    assert (data.manifest.spec["source"]["format"], len(batch["text"]), data.rejected) == (format, count, {})
    assert batch["audio_length"].sum() / RATE == pytest.approx(seconds, abs=0.06)
    assert text.lower() in [own.lower() for own in batch["text"]]
    if format == "librispeech":
        samples, _ = soundfile.read(
            real_data / "audio/speech/librispeech/237/134500/237-134500-0001.flac", dtype="int16"
        )
        assert same(rows_of(data, "text")[text]["audio"], samples)


def test_common_voice_without_its_clips_is_a_clear_error(tmp_path, real_data):
    with pytest.raises(
        InputError, match=r"5 rejected: missing audio .*line 2: .*clips/common_voice_en_\d+.mp3: no such"
    ):
        layout(real_data / "audio/speech/common_voice", tmp_path / "out", ("text",))
