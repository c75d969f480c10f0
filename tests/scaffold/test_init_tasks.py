"""For each layout, `etl init` writes a spec that trains the right thing, and the sample and the report show it."""

import csv
import html
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import InputError
from etl.report.inspect.overview import overview
from etl.report.inspect.sample import sample
from etl.report.terminal.init import init_text
from etl.report.terminal.inspection import overview_text, sample_text
from etl.report.terminal.text import build_text
from etl.scaffold.init import SCHEMA_FILE, write_spec
from etl.scaffold.model import find_model
from tests.audio.sounds import noise, save
from tests.inline import build_inline
from tests.text.peers import run_there
from tests.text.talks import said, write_lines, write_tokenizer

CONFIGS = {
    "causal": {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 256},
    "encoder": {"model_type": "roberta", "max_position_embeddings": 256},
    "seq2seq": {"is_encoder_decoder": True},
}
ASK, EARLIER = "what is the sum of it?", said("hello", "an old reply")
GOOD, BAD = (said("", text)[1:] for text in ("good", "bad"))


def shared(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


REPLY = ["good<|end|>"]
PREFERRED = ["good<|end|>", "bad<|end|>"]
# A record, the kind of model, the options of `init`, and the trained stretches of its row.
LAYOUTS = {
    "messages": ({"messages": said(ASK, "good")}, "causal", {}, REPLY),
    "ShareGPT": ({"conversations": shared(ASK, "good")}, "causal", {}, REPLY),
    "Alpaca": ({"instruction": ASK, "input": "", "output": "good"}, "causal", {}, REPLY),
    "messages to complete": ({"prompt": [*EARLIER, *said(ASK)], "completion": GOOD}, "causal", {}, REPLY),
    "completion": ({"prompt": ASK, "completion": " good"}, "causal", {}, [" good</s>"]),
    "question": ({"Question": ASK, "Answer": "good", "id": 1}, "causal", {}, ["good</s>"]),
    "context": ({"instruction": ASK, "context": "1 and 2", "response": "good"}, "causal", {}, ["good</s>"]),
    "TRL pair": ({"prompt": [*EARLIER, *said(ASK)], "chosen": GOOD, "rejected": BAD}, "causal", {}, PREFERRED),
    "TRL pair of texts": ({"prompt": ASK, "chosen": "good", "rejected": "bad"}, "causal", {}, None),
    "UltraFeedback": (
        {"prompt": ASK, "chosen": said(ASK, "good"), "rejected": said(ASK, "bad"), "messages": said(ASK, "good")},
        "causal",
        {},
        PREFERRED,
    ),
    "OpenAI pair": (
        {"input": {"messages": said(ASK)}, "preferred_output": GOOD, "non_preferred_output": BAD},
        "causal",
        {},
        PREFERRED,
    ),
    "ShareGPT pair": (
        {"conversations": shared(ASK), "chosen": shared("", "good")[1], "rejected": shared("", "bad")[1]},
        "causal",
        {},
        PREFERRED,
    ),
    "TRL unpaired": ({"prompt": said(ASK), "completion": BAD, "label": False}, "causal", {}, ["bad<|end|>"]),
    "unpaired": (
        {"messages": [*EARLIER, *said(ASK, "bad")], "label": False},
        "causal",
        {"target": "label"},
        ["bad<|end|>"],
    ),
    "summary": ({"document": ASK, "summary": "good"}, "seq2seq", {}, ["good</s>"]),
    "named target": ({"body": ASK, "title": "good"}, "seq2seq", {"target": "title"}, ["good</s>"]),
    "translation": ({"translation": {"de": "gut", "en": ASK}}, "seq2seq", {}, ["gut</s>"]),
    "into English": ({"translation": {"de": ASK, "en": "good"}}, "seq2seq", {"target": "translation.en"}, ["good</s>"]),
    "Alpaca for T5": ({"instruction": ASK, "input": "1 and 2", "output": "good"}, "seq2seq", {}, ["good</s>"]),
    "tags": (
        {"tokens": ["the", "ada"], "pos": ["D", "N"], "ner_tags": ["O", "PER"]},
        "encoder",
        {},
        ["the/O", "a/PER"],
    ),
    "chosen tags": (
        {"words": ["the", "ada"], "pos": [3, 1], "tags": [0, 1]},
        "encoder",
        {"target": "pos"},
        ["the/3", "a/1"],
    ),
    "pair": ({"premise": ASK, "hypothesis": "good", "label": "neutral"}, "encoder", {}, []),
    "classes": ({"text": ASK, "label": "neutral"}, "encoder", {}, []),
    "documents": ({"text": ASK, "label": 1}, "causal", {}, ["hat is the sum of it?</s>"]),
}
QUICK = ("completion", "TRL pair", "unpaired", "summary", "tags", "pair")


def model(folder, kind):
    write_tokenizer(folder / kind)
    (folder / kind / "config.json").write_text(json.dumps(CONFIGS[kind]))
    return str(folder / kind)


def drafted(source, tokenizer, target=None, language=None):
    # Saves the time of making the schema.
    (source.parent / SCHEMA_FILE).touch()
    result = write_spec(source, source.parent / "spec.yaml", target, tokenizer, language)
    built = build_inline(result.spec)
    assert (built.accounts.rejected, built.accounts.kept > 0) == ({}, True)
    return result, etl.Dataset(built.uri)


def shown(data):
    return sample_text(sample(data, "train", 1), colour=False)


def marked(text):
    return [stretch.rstrip("\n") for stretch in re.findall("⟦(.*?)⟧", text, re.S)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in LAYOUTS]
)
def test_each_layout_trains_the_right_tokens_and_shows_them(tmp_path, name):
    record, kind, options, trained = LAYOUTS[name]
    source = write_lines(tmp_path / "t.jsonl", [record])
    with pytest.raises(InputError, match="Name it with --tokenizer"):
        etl.init(source, tmp_path / "none.yaml", **options)
    result, data = drafted(source, model(tmp_path, kind), **options)
    text, [batch] = shown(data), data.batches(batch_size=1)
    given = [part for part in (ASK, "1 and 2") if part in str(record)]
    assert (result.remarks, [part for part in given if part in text.replace("⟦", "")]) == ((), given)
    if trained is None:
        assert [stretch[:3] for stretch in marked(text)] == ["goo", "bad"]
    else:
        assert [stretch.strip() for stretch in marked(text)] == [stretch.strip() for stretch in trained]
    assert ("labels" in batch) != ("completion_mask" in batch)
    if "unpaired" in name:
        assert (batch["label"].tolist(), "label: False" in text) == ([False], True)
    if name in ("pair", "classes"):
        assert (batch["labels"].tolist(), "labels: 0 ('neutral')" in text) == ([0], True)
    page = Path(etl.write_report(data.uri, tmp_path / "r.html").file).read_text()
    in_page = re.findall("<mark>(.*?)</mark>(?:<sub>(.*?)</sub>)?", page.partition('class="example"')[2], re.S)
    in_page = [html.unescape(stretch.rstrip("\n") + f"/{tag}" * bool(tag)) for stretch, tag in in_page]
    assert in_page == ([] if name == "documents" else marked(text))


def test_init_build_inspect_and_the_report_name_the_tokenizer_and_count_tokens(tmp_path):
    source = write_lines(tmp_path / "t.jsonl", [{"prompt": "xyz", "completion": "q" * n} for n in range(1, 121)])
    result = etl.init(source, tmp_path / "spec.yaml", tokenizer=model(tmp_path, "causal"))
    built, trained = build_inline(result.spec), sum(n + 1 for n in range(1, 121))
    assert f"Tokenizer: causal. In 120 rows tried: {trained + 360:,} tokens, {trained:,} trained" in init_text(result)
    data = etl.Dataset(built.uri)
    page = Path(etl.write_report(data.uri, tmp_path / "r.html").file).read_text()
    for text in (build_text(built), overview_text(overview(data)), page):
        assert re.search(f"{trained + 360:,} tokens by the tokenizer \\S*causal", text)
    assert 0 < built.tokens["input_ids"].splits["validation"] < trained / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["completion", "question", "TRL pair", "tags", "chosen tags", "pair", "summary", "unpaired"]
)
def test_parquet_and_csv_give_the_batch_that_json_gives(tmp_path, name):
    record, kind, options, _ = LAYOUTS[name]
    for suffix in ("jsonl", "parquet", "csv"):
        (tmp_path / suffix).mkdir()
    write_lines(tmp_path / "jsonl/t.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "parquet/t.parquet")
    with (tmp_path / "csv/t.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    tokenizer = model(tmp_path, kind)
    texts = {shown(drafted(source, tokenizer, **options)[1]) for source in sorted(tmp_path.glob("*/t.*"))}
    assert len(texts) == 1


def test_rows_marked_as_unlabelled_do_not_become_a_class(tmp_path):
    rows = [{"premise": f"it is {n}", "hypothesis": "so", "label": n % 3 if n else -1} for n in range(60)]
    _, data = drafted(write_lines(tmp_path / "t.jsonl", rows), model(tmp_path, "encoder"))
    assert (data.decode("labels", [0, 1, 2]), data.features["labels"].cardinalities) == ([0, 1, 2], [3])
    assert data.filtered == {'not ("label" is null or "label" != -1)': 1}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0.5, 4.0], [0.5, 4.0]),
        ([["x"], ["x", "y"]], [[0, 0, 1, 0], [0, 0, 1, 1]]),
        ([[0, 1], [1, 1]], [[0, 1], [1, 1]]),
    ],
)
def test_scores_keep_their_scale_and_several_classes_are_a_vector(tmp_path, labels, expected):
    rows = [{"text": ASK, "labels": label} for label in labels]
    _, data = drafted(write_lines(tmp_path / "t.jsonl", rows), model(tmp_path, "encoder"))
    [batch] = data.batches(batch_size=2)
    assert (sorted(batch["labels"].tolist()), batch["labels"].dtype) == (expected, "float32")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"question": ASK, "answer": "good"}, f"{ASK}\n⟦good</s>⟧"),
        ({"question": ASK, "answer": " good"}, f"{ASK}⟦ good</s>⟧"),
        ({"question": ASK, "context": "1, 2", "answer": "good"}, f"{ASK}\n\n1, 2\n⟦good</s>⟧"),
        ({"question": ASK, "context": "", "answer": "good"}, f"{ASK}\n⟦good</s>⟧"),
        ({"prompt": ASK, "completion": "good"}, f"{ASK}⟦good</s>⟧"),
    ],
)
def test_an_answer_does_not_run_into_its_question(tmp_path, record, expected):
    _, data = drafted(write_lines(tmp_path / "t.jsonl", [record]), model(tmp_path, "causal"))
    assert expected in shown(data)
    assert data.decode("input_ids", data.transform(record)["input_ids"][0]) == re.sub("[⟦⟧]", "", expected)


def test_alpaca_trains_a_model_that_has_no_chat_template(tmp_path):
    source = write_lines(tmp_path / "t.jsonl", [{"instruction": ASK, "input": "1, 2", "output": "good"}])
    result, data = drafted(source, write_tokenizer(tmp_path / "base", template=None))
    assert f"{ASK}\n\n1, 2\n⟦good</s>⟧" in shown(data)
    assert "'\\n'" in Path(result.spec).read_text()


def test_a_tokenizer_that_is_not_there_and_a_language_that_is_not_given_are_named(tmp_path):
    source, folder = write_lines(tmp_path / "t.jsonl", [LAYOUTS["summary"][0]]), model(tmp_path, "seq2seq")
    with pytest.raises(InputError, match="--tokenizer: there is no file or folder"):
        drafted(source, f"{folder}/absent")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "NllbTokenizer"}))
    with pytest.raises(InputError, match="Name their codes with --language"):
        drafted(source, folder)


def test_sequence_to_sequence_is_bucketed_on_both_lengths(tmp_path):
    rows = [{"source": f"it is so {'x' * n}", "target": "y" * (1 + n % 7)} for n in range(90)]
    _, data = drafted(write_lines(tmp_path / "t.jsonl", rows), model(tmp_path, "seq2seq"))
    assert (data.manifest.buckets.columns, data.manifest.buckets.count) == (("input_ids", "labels"), 4)


def test_a_table_needs_no_tokenizer_whatever_its_columns_are_called(tmp_path):
    rows = [{"source": "web", "target": "abc"[n % 3], "x": n / 3, "note": f"a note on row {n} here"} for n in range(9)]
    rows = [row | {"chosen": "tea", "rejected": "milk"} for row in rows]
    result, data = drafted(write_lines(tmp_path / "t.jsonl", rows), None, target="target")
    assert (list(data.features), result.tokenizer) == (["numbers", "categories", "label"], None)
    assert "--tokenizer" in result.left_out["note"]


def test_a_model_that_cannot_learn_the_task_is_named(tmp_path):
    source = write_lines(tmp_path / "t.jsonl", [LAYOUTS["question"][0]])
    with pytest.raises(InputError, match="which train a causal language model, and `encoder` is an encoder"):
        drafted(source, model(tmp_path, "encoder"))
    assert not (tmp_path / "spec.yaml").exists()


def test_an_exported_pair_has_its_prompt_and_both_replies(tmp_path):
    rows = [{"prompt": said("x" * n), "chosen": said("", "c" * n)[1:], "rejected": BAD} for n in range(1, 50)]
    _, data = drafted(write_lines(tmp_path / "t.jsonl", rows), model(tmp_path, "causal"))
    etl.export(data, tmp_path / "plain", "parquet")
    exported = pq.read_table(list((tmp_path / "plain").rglob("*.parquet"))).to_pylist()
    found = sorted(
        [data.decode("pair", row[f"{part}_ids"]) for part in ("chosen", "rejected", "prompt")] for row in exported
    )
    prompts = (f"<|start|>user\n{'x' * n}<|end|>\n<|start|>assistant\n" for n in range(1, 50))
    assert found == [["c" * n + "<|end|>\n", "bad<|end|>\n", prompt] for n, prompt in enumerate(prompts, 1)]
    buckets = overview(data).buckets
    assert (len(buckets), buckets[0].max_length < buckets[1].min_length) == (2, True)


def clips(folder, **columns):
    save(folder / "a.wav", noise(0.1))
    return write_lines(folder / "m.json", [{"audio_filepath": "a.wav", "text": "Ab ba", **columns}])


def ctc_model(folder, **extractor):
    files = {
        "vocab.json": {"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4},
        "tokenizer_config.json": {"pad_token": "<pad>", "unk_token": "<unk>", "word_delimiter_token": "|"},
        "config.json": {"model_type": "wav2vec2", "conv_stride": [5]},
        "preprocessor_config.json": extractor,
    }
    (folder / "ctc").mkdir()
    for name, content in files.items():
        (folder / "ctc" / name).write_text(json.dumps(content))
    return str(folder / "ctc")


def test_wav2vec2_gets_its_extractors_samples_and_the_case_of_its_letters(tmp_path):
    _, data = drafted(clips(tmp_path), ctc_model(tmp_path, do_normalize=True, sampling_rate=8000))
    [batch] = data.batches(batch_size=1)
    assert list(batch) == ["input_values", "attention_mask", "labels"]
    assert (batch["labels"].tolist(), batch["input_values"].shape) == ([[3, 4, 2, 4, 3]], (1, 800))
    assert (batch["input_values"].std(), marked(shown(data))) == (pytest.approx(1, abs=1e-4), ["AB BA"])


def test_characters_that_a_ctc_model_lacks_are_told(tmp_path):
    result, _ = drafted(clips(tmp_path, text="ab, 2"), ctc_model(tmp_path))
    assert result.remarks[0].startswith("2 characters of the rows tried are not among the model's")


def test_clips_with_a_target_train_that_and_no_transcript(tmp_path):
    _, data = drafted(clips(tmp_path, mood="glad"), ctc_model(tmp_path), target="mood")
    [batch] = data.batches(batch_size=1)
    assert (list(batch), data.decode("labels", batch["labels"])) == (
        ["input_values", "attention_mask", "labels"],
        ["glad"],
    )


@pytest.mark.slow
def test_whisper_is_trained_on_the_language_of_a_column_or_of_the_option(tmp_path):
    with pytest.raises(InputError, match="--language"):
        drafted(clips(tmp_path / "none"), "openai/whisper-tiny")
    for code, columns, language in (("sv", {"locale": "sv-SE"}, None), ("no", {}, "no")):
        _, data = drafted(clips(tmp_path / code, **columns), "openai/whisper-tiny", language=language)
        [batch] = data.batches(batch_size=1)
        assert (list(batch), batch["input_features"].shape) == (["input_features", "labels"], (1, 80, 3000))
        assert marked(shown(data)) == [f"<|{code}|><|transcribe|><|notimestamps|>Ab ba<|endoftext|>"]


_CTC_LOSSES = """
import sys, soundfile, torch, transformers as T
from etl.torch import Loader
name, folder = sys.argv[1:]
processor = T.AutoProcessor.from_pretrained(name)
small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "conv_dim": [8] * 7}
model = T.Wav2Vec2ForCTC(T.AutoConfig.from_pretrained(name, **small)).eval()
clips = [processor(soundfile.read(f"{folder}/{n}.wav")[0], sampling_rate=16000).input_values[0] for n in (1, 2)]
theirs = processor.feature_extractor.pad({"input_values": clips}, return_tensors="pt")
texts = processor.tokenizer(["AB " * n + "C" for n in (1, 2)], padding=True, return_tensors="pt")
theirs["labels"] = texts.input_ids.masked_fill(texts.attention_mask == 0, -100)
print(*(model(**batch).loss.item() for batch in (theirs, *Loader(f"{folder}/datasets/spec", batch_size=2))))
"""


@pytest.mark.slow
def test_the_spec_for_a_model_without_a_mask_gives_its_processors_loss(tmp_path):
    for n in (1, 2):
        save(tmp_path / f"{n}.wav", noise(n / 2, n))
    rows = [{"audio_filepath": f"{n}.wav", "text": "ab " * n + "c"} for n in (1, 2)]
    drafted(write_lines(tmp_path / "m.json", rows), "facebook/wav2vec2-base-960h")
    theirs, ours = map(float, run_there("-c", _CTC_LOSSES, "facebook/wav2vec2-base-960h", tmp_path).split())
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "context"),
    [
        ("openai-community/gpt2", "causal", 1024),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "causal", 8192),
        ("google-bert/bert-base-cased", "encoder", 512),
        ("FacebookAI/roberta-base", "encoder", 512),
        ("sentence-transformers/all-mpnet-base-v2", "encoder", 512),
        ("google-t5/t5-small", "seq2seq", 512),
        ("facebook/bart-large-cnn", "seq2seq", 1024),
        ("facebook/wav2vec2-base-960h", "ctc", None),
    ],
)
def test_real_models_are_told_apart(name, kind, context):
    found = find_model(name, ".")
    assert (found.kind, found.context) == (kind, context)
