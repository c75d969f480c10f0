"""`etl init` writes specs that keep what each row describes, and that lose no rows unasked."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from tests.audio.sounds import RATE, noise, same, save, write_lines
from tests.inline import build_inline
from tests.text.talks import said, write_tokenizer


def init_and_build(source, **options):
    result = etl.init(source, source.parent / "spec.yaml", **options)
    assert "max_rejected" not in Path(result.spec).read_text()
    return result, etl.Dataset(build_inline(result.spec).uri)


def clips_by_text(data):
    batches = data.batches(batch_size=1)
    return {data.decode("transcript", batch["transcript"][0]): batch["audio"][0] for batch in batches}


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("start,end", "0,0.5", "1.25,2"),
        ("Begin Time,duration", "0,0.5", "1.25,0.75"),
        ("start_ms,end_ms", "0,500", "1250,2000"),
        ("offset,end", "0,0.5", "1.25,2"),
        ("duration,start,stop", "0.5,0,8000", "0.75,20000,32000"),
    ],
)
def test_rows_with_times_become_segments(tmp_path, header, first, second):
    samples = save(tmp_path / "a.wav", noise(3))
    (tmp_path / "t.csv").write_text(f"path,{header},text\na.wav,{first},one\na.wav,{second},two\n")
    result, data = init_and_build(tmp_path / "t.csv")
    found = clips_by_text(data)
    assert (same(found["one"], samples[:8000]), same(found["two"], samples[20_000:32_000])) == (True, True)
    assert (result.remarks, result.left_out) == ((), {})


def test_a_column_of_channel_numbers_selects_the_channel(tmp_path):
    sides = np.stack([noise(1, seed) for seed in (1, 2)], axis=1)
    samples = save(tmp_path / "a.wav", sides)
    (tmp_path / "t.csv").write_text("path,channel,text\na.wav,0,one\na.wav,1,two\n")
    found = clips_by_text(init_and_build(tmp_path / "t.csv")[1])
    assert (same(found["one"], samples[:, 0]), same(found["two"], samples[:, 1])) == (True, True)


def test_clips_that_are_already_cut_stay_whole(tmp_path):
    clips = [save(tmp_path / f"{n}.wav", noise(1, n)) for n in range(2)]
    (tmp_path / "t.csv").write_text("path,start,end,text\n0.wav,0.2,1.2,one\n1.wav,40,41,two\n")
    found = clips_by_text(init_and_build(tmp_path / "t.csv")[1])
    assert (same(found["one"], clips[0]), same(found["two"], clips[1])) == (True, True)


def test_times_that_are_not_seconds_stop_the_build(tmp_path):
    save(tmp_path / "a.wav", noise(3))
    write_lines(tmp_path / "t.json", [{"path": "a.wav", "start": "0:01.5", "end": "0:02", "text": "one"}])
    result = etl.init(tmp_path / "t.json", tmp_path / "spec.yaml")
    assert "`start` does not hold seconds" in result.remarks[0]
    with pytest.raises(etl.SpecError, match="not seconds"):
        build_inline(result.spec)


@pytest.mark.parametrize("speakers", [2, 3, 40])
def test_speakers_are_kept_apart_and_no_split_is_empty(tmp_path, speakers):
    save(tmp_path / "a.wav", noise(0.01))
    rows = [{"audio_filepath": "a.wav", "text": f"s{n % speakers}", "speaker": f"s{n % speakers}"} for n in range(120)]
    _, data = init_and_build(write_lines(tmp_path / "m.json", rows))
    train, validation = (
        {
            data.decode("transcript", ids[:length])
            for batch in data.batches(split, batch_size=200)
            for ids, length in zip(batch["transcript"], batch["transcript_length"], strict=True)
        }
        for split in ("train", "validation")
    )
    assert (train & validation, len(train | validation)) == (set(), speakers)
    assert 1 <= len(validation) <= max(1, 0.15 * speakers)


def test_the_tokenizer_holds_and_rows_without_a_transcript_are_filtered(tmp_path):
    clip = {"array": noise(0.01).tolist(), "sampling_rate": RATE}
    pq.write_table(pa.table({"audio": [clip] * 5, "text": ["the", "", None, "the", "the"]}), tmp_path / "t.parquet")
    _, data = init_and_build(tmp_path / "t.parquet", tokenizer=write_tokenizer(tmp_path / "tokenizer"))
    [batch] = data.batches(batch_size=5)
    assert (batch["transcript_length"].tolist(), data.rejected, sum(data.filtered.values())) == ([1, 1, 1], {}, 2)


def test_rows_without_a_label_are_filtered(tmp_path):
    labels = [None if n % 3 == 0 else n % 2 for n in range(60)]
    pq.write_table(pa.table({"x": [n / 7 for n in range(60)], "end": labels}), tmp_path / "t.parquet")
    result, data = init_and_build(tmp_path / "t.parquet", target="end", tokenizer="unused/name")
    assert (data.rows(), data.rejected, sum(data.filtered.values())) == (40, {}, 20)
    assert result.remarks == ("--tokenizer is not used, since no column was taken for text.",)


def test_rows_that_would_be_rejected_are_reported_and_stop_the_build(tmp_path):
    for folder in "ab":
        save(tmp_path / f"in/{folder}/{folder}.wav", noise(0.01))
    write_lines(tmp_path / "in/a/m.json", [{"audio_filepath": "a.wav"}] * 20 + [{"audio_filepath": "gone.wav"}] * 20)
    write_lines(tmp_path / "in/b/m.json", [{"audio_filepath": "b.wav"}] * 40)
    result = etl.init(tmp_path / "in/*/m.json", tmp_path / "spec.yaml")
    [remark] = result.remarks
    assert remark.startswith("Feature `audio` rejects 4 of 16 rows tried: missing audio")
    with pytest.raises(etl.InputError, match="missing audio"):
        build_inline(result.spec)


def test_the_pack_holds_the_longest_conversation(tmp_path):
    talks = [{"messages": said("Why?", "x" * (5000 if n == 401 else 3))} for n in range(1000)]
    _, data = init_and_build(
        write_lines(tmp_path / "t.jsonl", talks), tokenizer=write_tokenizer(tmp_path / "tokenizer")
    )
    assert (data.rejected, data.manifest.spec["pack"]["length"]) == ({}, 8192)


def labelled_days(tmp_path, labels_by_day):
    (tmp_path / "raw").mkdir()
    for day, labels in enumerate(labels_by_day):
        lines = (f"{row % 7 / 3},{label}\n" for row, label in enumerate(labels))
        (tmp_path / f"raw/{day}.csv").write_text("x,y\n" + "".join(lines))
    return etl.init(tmp_path / "raw", tmp_path / "spec.yaml", target="y")


def test_a_day_without_labels_is_not_filtered_away(tmp_path):
    result = labelled_days(tmp_path, [["a", "b"] * 20] * 2 + [[""] * 40])
    assert any("most of 2.csv" in remark for remark in result.remarks)
    with pytest.raises(etl.InputError, match="missing label"):
        etl.build(result.spec)


def test_a_few_missing_labels_get_no_filter_that_would_hide_such_a_day_later(tmp_path):
    result = labelled_days(tmp_path, [["a", "b"] * 200 + [""] * 12])
    assert etl.build(result.spec).accounts.rejected == {"missing label": 12}
    (tmp_path / "raw/1.csv").write_text("x,label\n" + "0.5,a\n" * 40)
    with pytest.raises(etl.InputError, match=r"1\.csv"):
        etl.build(result.spec)
