"""Parquet and WebDataset hold the rows that the reader gives."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from tests.audio.sounds import built, rows_of, same
from tests.exports import samples
from tests.exports.samples import batched_rows, by_n, samples_of
from tests.tables import build, stored
from tests.text import talks

either = pytest.mark.parametrize("to", ["parquet", "webdataset"])


def exported(data, folder, to, split="train", **options):
    etl.export(data, folder / to, to, **options)
    return pq.read_table(folder / to / split).to_pylist() if to == "parquet" else samples.tar_rows(folder / to / split)


@either
def test_a_table_comes_back_as_its_batches_in_stored_order(table, tmp_path, to):
    result = etl.export(table, tmp_path / to, to, file_size="200KB" if to == "webdataset" else "4KB")
    assert sorted(path.name for path in (tmp_path / to).iterdir()) == ["_export.json", "train", "validation"]
    for split, totals in result.splits.items():
        folder = tmp_path / to / split
        rows = pq.read_table(folder).to_pylist() if to == "parquet" else samples.tar_rows(folder)
        assert by_n(rows) == batched_rows(table, split)
        assert [row["n"] for row in rows] == stored(table, split)["n"].to_pylist()
        sizes = [path.stat().st_size for path in folder.iterdir()]
        assert (totals.rows, totals.files, totals.size_bytes) == (table.rows(split), len(sizes), sum(sizes))
        assert len(sizes) > 1
        assert to == "parquet" or 100_000 < max(sizes) < 210_000


def test_spread_columns_have_their_own_names(table, tmp_path):
    rows, expected = by_n(exported(table, tmp_path, "parquet", spread=True)), batched_rows(table, "train")
    for row in expected.values():
        row |= zip(["a", "b", "city", "size"], row.pop("dense") + row.pop("sparse"), strict=True)
        row |= {f"hot_{place}": value for place, value in enumerate(row.pop("hot"))}
    assert rows == expected
    assert [*rows[min(rows)], "steps_length"] == list(next(iter(table.frames())).columns)


def test_the_columns_of_packed_documents_are_spread(tmp_path):
    features = {"input_ids": {"type": "text", "column": "ids"}, "pair": {"type": "copy", "columns": ["n", "m"]}}
    records = [{"ids": [n] * 3, "n": n, "m": -n} for n in range(5)]
    data = talks.built(tmp_path, records, features, pack={"feature": "input_ids", "length": 8})
    rows = exported(data, tmp_path, "parquet", spread=True)
    assert sorted((row["input_ids"], row["n"], row["m"]) for row in rows) == [([n] * 3, n, -n) for n in range(5)]


def test_a_null_row_is_spread_as_nulls(tmp_path):
    source = {"n": range(3), "v": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2))}
    data = build(tmp_path, {name: {"type": "copy", "column": name} for name in source}, source)
    rows = by_n(exported(data, tmp_path, "parquet", spread=True))
    assert [(rows[n]["v_0"], rows[n]["v_1"]) for n in range(3)] == [(1, 2), (None, None), (3, 4)]


def test_a_column_that_two_features_read_is_spread_under_both_names(tmp_path):
    features = {
        "raw": {"type": "copy", "columns": ["a", "b"]},
        "ids": {"type": "category", "columns": ["a"]},
        "both": {"type": "cross", "columns": ["a", "b"]},
    }
    data = build(tmp_path, features, {"a": [7], "b": pa.array([None], pa.int64())})
    [row] = exported(data, tmp_path, "parquet", spread=True)
    assert list(row) == ["raw_a", "b", "ids_a", "both"]
    assert (row["raw_a"], row["b"], row["ids_a"]) == (7, None, 3)


def test_nulls_and_unusual_types_survive(tmp_path):
    data = samples.odd_types(tmp_path)
    etl.export(data, tmp_path / "parquet", "parquet")
    assert pq.read_table(tmp_path / "parquet/train").sort_by("n").equals(pa.table(samples.ODD))
    rows = by_n(exported(data, tmp_path, "webdataset"))
    assert np.array_equal(rows[0].pop("gaps"), [1.5, np.nan], equal_nan=True)
    assert rows[0] == {
        "n": 0,
        "when": "2023-11-14T22:13:20.123456789Z",
        "day": "2024-02-29",
        "wait": 5,
        "price": "0.10",
        "blob": b"\0\xff",
        "count": 2**62 + 1,
        "holes": [1, -(2**63)],
        "nested": {"k": "/w==", "words": ["é"]},
    }
    assert {name: value for name, value in rows[1].items() if value is not None} == {"n": 1, "gaps": [], "holes": []}


@either
def test_packed_chat_is_unpacked_into_the_rows_of_an_unpacked_build(tmp_path, to):
    plain = samples.chat(tmp_path / "plain")
    packed = samples.chat(tmp_path / "packed", pack={"feature": "input_ids", "length": 1024})
    expected = batched_rows(plain, "train")
    assert packed.rows("train") < len(expected) / 3
    assert set(expected[min(expected)]) == {"input_ids", "attention_mask", "labels", "n"}
    assert by_n(exported(packed, tmp_path / "packed", to)) == expected
    assert by_n(exported(plain, tmp_path / "plain", to)) == expected
    assert etl.export(packed, tmp_path / "packed" / to, to).splits["train"].rows == len(expected)


def test_documents_that_packing_cut_come_as_pieces_and_large_ids_keep_their_value(tmp_path):
    documents = [[2**32 - 1 - n] * (3 + n) for n in range(9)]
    features = {"input_ids": {"type": "text", "column": "ids"}, "n": {"type": "copy", "column": "n"}}
    pack = {"feature": "input_ids", "length": 8, "strategy": "concatenate"}
    data = talks.built(tmp_path, [{"ids": ids, "n": n} for n, ids in enumerate(documents)], features, pack=pack)
    rows = exported(data, tmp_path, "parquet")
    assert len(rows) > len(documents)
    assert all(row["labels"] == row["input_ids"] and set(row["attention_mask"]) == {1} for row in rows)
    assert [[i for row in rows if row["n"] == n for i in row["input_ids"]] for n in range(9)] == documents


@pytest.mark.parametrize(("storage", "audio_format"), [("pcm16", "flac"), ("flac", "flac"), ("flac", "wav")])
def test_clips_are_files_with_the_same_samples_which_build_again(tmp_path, storage, audio_format):
    data = samples.speech(tmp_path, {"storage": storage}, count=6)
    for to in ("parquet", "webdataset"):
        rows = by_n(exported(data, tmp_path, to, audio_format=audio_format))
        for n in range(6):
            file = rows[n]["audio"]["bytes"] if to == "parquet" else rows[n]["audio"]
            assert file[:4] == {"flac": b"fLaC", "wav": b"RIFF"}[audio_format]
            assert np.array_equal(samples_of(file), samples.clip(n))
            assert data.decode("transcript", rows[n]["transcript"]) == samples.said(n)
    metadata = pq.read_schema(tmp_path / "parquet/train/part-00000.parquet").metadata
    assert json.loads(metadata[b"huggingface"])["info"]["features"]["audio"]["sampling_rate"] == 16_000
    again = rows_of(built(tmp_path / "parquet/train", tmp_path / "again", {"column": "audio"}))
    assert all(same(again[n]["audio"], samples.clip(n)) for n in range(6))


@pytest.mark.parametrize("log_mel", [{"n_mels": 8}, {"preset": "whisper", "n_mels": 4}])
def test_log_mel_frames_have_the_shape_of_a_batch_row(tmp_path, log_mel):
    data = samples.speech(tmp_path, {"log_mel": log_mel}, count=3)
    for to in ("parquet", "webdataset"):
        assert by_n(exported(data, tmp_path, to)) == batched_rows(data, "train")


def test_names_that_webdataset_would_confuse_are_refused(tmp_path):
    features = {name: {"type": "number", "columns": ["a"]} for name in ("Dense", "dense")}
    with pytest.raises(etl.InputError, match="`Dense` and `dense` would be one"):
        etl.export(build(tmp_path, features, {"a": [1]}), tmp_path / "tars", "webdataset")
