import io
import json

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece

from etl.errors import InputError, SpecError
from etl.features.tokens.text import Text
from tests.tables import ROW, build, rejected, stored
from tests.text.talks import built, random_talks, write_tokenizer

LETTERS = {"<pad>": 0, "<s>": 1, "</s>": 2, "|": 4, "A": 9, "B": 7}


def rows_of(folder, texts, **options):
    records = [{"text": text, "row": row} for row, text in enumerate(texts)]
    data = built(folder, records, {"x": {"type": "text", **options}, **ROW})
    return data, [(row["row"], row["x"]) for row in stored(data, by=[("row", "ascending")]).to_pylist()]


def test_fitted_characters_are_numbered_by_count_and_unknown_later(tmp_path):
    data, rows = rows_of(tmp_path, ["abb🙂", "b", "", None], tokenizer="characters", eos=True)
    assert data.vocabulary("x") == [None, None, None, "b", "</s>", "a", "🙂"]
    assert rows == [(0, [5, 3, 3, 6, 4]), (1, [3, 4])]
    assert data.rejected == {"empty text": 1, "missing text": 1}
    assert data.manifest.shard_schema.field("x").type == pa.list_(pa.uint8())
    batch = data.transform([{"text": "az"}, {"text": "b"}])
    np.testing.assert_equal(batch, {"x": [[5, 2, 4], [3, 4, 0]], "x_length": [3, 2]})
    assert (batch["x"].dtype, data.features["x"].cardinalities) == (np.int64, [7])


@pytest.mark.parametrize("form", ["mapping", "vocab.json", "tokens.txt"])
def test_a_given_vocabulary_keeps_its_ids(tmp_path, form):
    (tmp_path / "vocab.json").write_text(json.dumps(LETTERS))
    (tmp_path / "tokens.txt").write_text("".join(f"{token} {n}\r\n" for token, n in LETTERS.items()))
    given = LETTERS if form == "mapping" else str(tmp_path / form)
    data, rows = rows_of(
        tmp_path, ["a b", "aç", ""], tokenizer="characters", vocabulary=given, case="upper", min_length=0
    )
    assert rows == [(0, [9, 4, 7]), (2, [])]
    assert [(row["reason"], row["detail"]) for row in rejected(data)] == [("character not in the vocabulary", "'Ç'")]
    assert (data.decode("x", [9, 4, 7]), data.vocabulary("x")[9], data.features["x"].cardinalities) == (
        "A B",
        "A",
        [10],
    )


@pytest.mark.parametrize(
    ("too_long", "expected", "counted"),
    [
        ("split", ["<s>AAA", "<s>BBB", "<s>A</s>"], {}),
        ("truncate", ["<s>AAA"], {"truncated tokens": 5}),
        ("reject", [], {"too long": 1}),
        ("filter", [], {"`x` over 4 tokens": 1}),
    ],
)
def test_long_documents_are_handled_as_chosen(tmp_path, too_long, expected, counted):
    options = {"vocabulary": LETTERS, "bos": True, "eos": True, "min_length": 4, "max_length": 4, "too_long": too_long}
    data, rows = rows_of(tmp_path, ["AAABBBA", "BA", "B"], tokenizer="characters", **options)
    assert sorted((row, data.decode("x", ids)) for row, ids in rows) == sorted(
        [*((0, t) for t in expected), (1, "<s>BA</s>")]
    )
    accounts = data.manifest.accounts
    counted |= {"`x` under 4 tokens": 1, "tokens": sum(len(ids) for _, ids in rows)}
    assert accounts.counters | accounts.rejected | accounts.filtered == counted


def test_a_sentencepiece_model_gives_its_own_ids(tmp_path):
    texts, model = [message["content"] for talk in random_talks(20) for message in talk], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=40, minloglevel=2
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    _, rows = rows_of(tmp_path, texts, tokenizer=str(tmp_path / "own.model"), bos=True, eos=True)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert [ids for _, ids in rows] == oracle.encode(texts, add_bos=True, add_eos=True)
    for name, file, settings, added in [
        ("t5", "config.json", '{"model_type": "mt5"}', {"add_eos": True}),
        ("llama", "tokenizer_config.json", '{"add_bos_token": true, "add_eos_token": false}', {"add_bos": True}),
    ]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "spiece.model").write_bytes(model.getvalue())
        (tmp_path / name / file).write_text(settings)
        _, rows = rows_of(tmp_path / name, texts, tokenizer=str(tmp_path / name))
        assert [ids for _, ids in rows] == oracle.encode(texts, **added)


def test_settings_saved_with_a_tokenizer_neither_pad_nor_cut(tmp_path):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    folder = write_tokenizer(tmp_path / "tokenizer", truncation=truncation, padding=padding)
    data, [(_, ids)] = rows_of(tmp_path, ["the end"], tokenizer=f"{folder}/tokenizer.json", eos=True)
    assert data.decode("x", ids) == "the end</s>"


def test_ids_in_the_source_keep_their_labels_and_bad_ones_are_rejected(tmp_path):
    columns = {
        "ids": [[5, 6, 7], [5, 300], [5, -1], [5, None], [5, 6], [5, 6], [5, 6], None],
        "y": [[-100, 6, 7], [5, 300], [5, -1], [5, 6], [6, -100], [5], [-100, -100], None],
    }
    feature = {"type": "text", "column": "ids", "labels_column": "y", "vocabulary_size": 256}
    data = build(tmp_path, {"input_ids": feature}, columns)
    reasons = ["token id out of range"] * 3 + ["labels do not match"] * 2 + ["nothing to train on", "missing text"]
    assert [row["reason"] for row in rejected(data)] == reasons
    [batch] = data.batches(batch_size=2)
    np.testing.assert_equal(
        dict(batch), {"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]], "labels": [[-100, 6, 7]]}
    )
    assert data.manifest.shard_schema.field("input_ids").type == pa.list_(pa.uint8())
    with pytest.raises(InputError, match="no tokenizer"):
        data.decode("input_ids", [5])


def test_ids_in_the_source_get_no_second_bos_or_eos(tmp_path):
    _, rows = rows_of(tmp_path, [[1, 9, 2], [9]], tokenizer="characters", vocabulary=LETTERS, bos=True, eos=True)
    assert rows == [(0, [1, 9, 2]), (1, [1, 9, 2])]


def test_a_classifier_keeps_its_own_labels_and_bad_bytes_are_rejected(tmp_path):
    features = {"input_ids": {"type": "text", "tokenizer": "characters"}, "labels": {"type": "label", "column": "y"}}
    data = build(tmp_path, features, {"text": pa.array([b"ab", b"\xff"]).view(pa.string()), "y": ["p", "p"]})
    [batch] = data.batches(batch_size=2)
    np.testing.assert_equal(dict(batch), {"input_ids": [[3, 4]], "attention_mask": [[1, 1]], "labels": [0]})
    assert data.rejected == {"not UTF-8": 1}
    assert set(data.transform({"text": "a"})) == {"input_ids", "attention_mask"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a `tokenizer`"),
        ({"tokenizer": "characters", "vocabulary": ["a", "a"]}, "the token 'a' twice"),
        ({"tokenizer": "characters", "vocabulary": ["a"], "eos": True}, "no `eos_token`"),
        ({"tokenizer": "characters", "column": "row"}, "neither text nor"),
        ({"tokenizer": "characters", "min_length": 5, "max_length": 4}, "above `max_length`"),
        ({"tokenizer": "absent.json"}, "no file or folder"),
        ({"tokenizer": __file__}, "neither a tokenizer.json nor"),
    ],
)
def test_faulty_options_are_named(tmp_path, options, message):
    with pytest.raises(SpecError, match=message):
        rows_of(tmp_path, ["a"], **options)


def test_a_tokenizer_can_be_used_as_saved(tmp_path):
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    steps = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, level]}
    folder = write_tokenizer(tmp_path, pre_tokenizer=steps)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    for as_saved, expected in ((False, level), (True, steps)):
        assets = Text(type="text", tokenizer=folder, tokenizer_as_saved=as_saved).assets(".")
        assert json.loads(assets["tokenizer.json"])["pre_tokenizer"] == expected
