import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.errors import InputError, SpecError
from etl.pipeline.finish.pack import best_fit
from tests.tables import ROW, build, build_cramped, shard_bytes, spec_for, stored, write
from tests.text.talks import built, random_talks, said, write_lines, write_tokenizer

IDS = {"input_ids": {"type": "text", "column": "ids", "vocabulary_size": 1000}}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return {"input_ids": {"type": "chat", "tokenizer": write_tokenizer(tmp_path_factory.mktemp("tokenizer"))}}


def documents(lengths):
    """Every token of a document is its row's number, modulo 1,000."""
    rows = np.arange(len(lengths))
    ids = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), np.repeat(rows % 1000, lengths).astype(np.int16))
    return {"ids": ids, "row": rows}


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_best_fit_fills_as_the_plain_rule_does(lengths):
    sums = []
    for length in sorted(lengths, reverse=True):
        fullest = max((total for total in sums if total + length <= 20), default=None)
        if fullest is None:
            sums.append(length)
        else:
            sums[sums.index(fullest)] += length
    layout = best_fit(np.array(lengths), 20)
    assert sorted(layout.rows) == list(range(len(lengths)))
    assert [sum(lengths[row] for row in layout.rows[a:b]) for a, b in pairwise(layout.bounds)] == sums


def test_packs_hold_whole_conversations_and_no_label_crosses_into_one(tmp_path, chat):
    records = [{"messages": talk, "row": row} for row, talk in enumerate([*random_talks(300), said("Q", "A " * 500)])]
    split = {"fractions": {"train": 0.8, "test": 0.2}}
    data = built(tmp_path, records, chat | ROW, pack={"feature": "input_ids", "length": 512}, split=split)
    assert data.rejected == {"too long": 1}
    alone, seen = data.transform(records[:-1]), []
    for batch in (b for split in data.splits for b in data.batches(split, max_tokens=2048, cu_seq_lens=True)):
        assert set(batch) == {"input_ids", "position_ids", "labels", "cu_seq_lens", "row", "row_length"}
        assert batch["input_ids"].shape[1] <= 512
        edges = batch["cu_seq_lens"]
        assert (edges.dtype, edges[-1]) == (np.int32, batch["input_ids"].size)
        assert np.array_equal(np.concatenate([np.arange(n) for n in np.diff(edges)]), batch["position_ids"].ravel())
        for place, count in enumerate(batch["row_length"]):
            at = 0
            for row in batch["row"][place, :count]:
                size = alone["attention_mask"][row].sum()
                for key in ("input_ids", "labels"):
                    assert np.array_equal(batch[key][place, at : at + size], alone[key][row, :size])
                assert batch["position_ids"][place, at] == 0
                seen, at = [*seen, row], at + size
            assert (batch["labels"][place, at:] == -100).all()
    assert sorted(seen) == list(range(300))


def test_concatenating_cuts_full_rows_and_loses_no_token(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 200, 300)
    pack = {"feature": "input_ids", "length": 64, "strategy": "concatenate"}
    data = build(tmp_path, IDS, documents(lengths), pack=pack)
    rows = stored(data)["input_ids"].to_pylist()
    assert sorted(map(len, rows))[1:] == [64] * (lengths.sum() // 64)
    assert np.array_equal(np.bincount(np.concatenate(rows)), lengths)
    for batch in data.batches(batch_size=1):
        [ids], [labels], [positions] = (batch[key] for key in ("input_ids", "labels", "position_ids"))
        starts = np.diff(ids, prepend=-1) != 0
        assert np.array_equal(positions == 0, starts)
        assert np.array_equal(labels, np.where(starts, -100, ids))


def test_several_windows_are_tight_and_shuffled_and_the_same_in_any_memory(tmp_path):
    lengths = np.minimum(np.random.default_rng(0).lognormal(5.5, 0.8, 27_000).astype(int) + 1, 2048)
    write(tmp_path / "raw" / "a.parquet", documents(lengths), row_group_size=5000)
    keys = {"pack": {"feature": "input_ids", "length": 2048}, "shard_size": "4MiB"}
    data = etl.Dataset(etl.build(spec_for(tmp_path, IDS | ROW, **keys)).uri)
    cramped = build_cramped(spec_for(tmp_path, IDS | ROW, output="cramped", **keys), 4 << 20)
    assert shard_bytes(cramped) == shard_bytes(data)
    assert lengths.sum() > 2 << 22
    assert lengths.sum() / data.rows() / 2048 > 0.995
    packs = stored(data)["row"].to_pylist()
    assert sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
    assert abs(np.corrcoef([lengths[pack].max() for pack in packs], range(len(packs)))[0, 1]) < 0.06


def test_chat_shards_are_the_same_in_any_memory(tmp_path, chat):
    write_lines(tmp_path / "raw" / "a.jsonl", [{"messages": talk} for talk in random_talks(3000)])
    keys = {"pack": {"feature": "input_ids", "length": 777}, "block_size": "30KiB"}
    built_twice = [build_cramped(spec_for(tmp_path, chat, output=str(n), **keys), n) for n in (1 << 19, 1 << 28)]
    assert shard_bytes(built_twice[0]) == shard_bytes(built_twice[1])


def test_inspect_marks_the_trained_tokens_and_spells_out_control_characters(tmp_path, chat):
    records = [{"messages": said("Q\x1b[2J", "[b]A"), "row": 7}] * 2
    data = built(tmp_path, records, chat | ROW, pack={"feature": "input_ids", "length": 100})
    shown = CliRunner().invoke(app, ["inspect", data.uri, "--sample"]).stdout
    assert shown.count("Q\\x1b[2J<|end|>\n<|start|>assistant\n⟦[b]A<|end|>\n⟧") == 2
    assert "row: [7 7]" in shown
    [row] = json.loads(CliRunner().invoke(app, ["inspect", data.uri, "--sample", "5", "--json"]).stdout)["sample"]
    assert row["documents"]["input_ids"][1]["pieces"][1] == {"text": "[b]A<|end|>\n", "trained": True, "tag": None}


@pytest.mark.parametrize(
    ("features", "pack", "message"),
    [
        (IDS, {"feature": "input_id"}, "Did you mean `input_ids`"),
        (IDS | ROW, {"feature": "row"}, "type copy cannot be packed"),
        (IDS | {"raw": {"type": "copy", "column": "ids"}}, {}, "cannot go with `pack`"),
        (IDS | {"position_ids": ROW["row"]}, {}, "needs the name `position_ids`"),
        ({"input_ids": IDS["input_ids"] | {"max_length": 11}}, {}, "above the length of a pack"),
        ({"input_ids": {"type": "chat", "tokenizer": "x"}}, {"strategy": "concatenate"}, "would cut conversations"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, features, pack, message):
    with pytest.raises(SpecError, match=message):
        build(tmp_path, features, documents([3]), pack={"feature": "input_ids", "length": 10} | pack)


def test_whispers_frames_are_refused_beside_packs(tmp_path):
    features = IDS | {"frames": {"type": "audio", "column": "clip", "log_mel": "whisper"}}
    with pytest.raises(SpecError, match="clips cannot go with `pack`"):
        build(tmp_path, features, {"ids": [[1]], "clip": ["a.wav"]}, pack={"feature": "input_ids", "length": 10})


def test_boundaries_need_packed_rows(tmp_path):
    with pytest.raises(InputError, match="needs a packed column"):
        build(tmp_path, IDS, documents([3])).batches(batch_size=1, cu_seq_lens=True)
