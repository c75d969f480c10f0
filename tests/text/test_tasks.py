"""The tasks of `text`, on a small tokenizer. test_losses.py compares them with transformers, on real ones."""

import csv
import json
import random

import numpy as np
import pyarrow as pa
import pytest
import tokenizers

import etl
from etl.errors import InputError, SpecError
from etl.text.files import tokenizer_files
from etl.text.tokenizer import load_tokenizer
from tests.inline import build_inline
from tests.tables import ROW, build, rejected, spec_for, write
from tests.text.talks import MARKERS, WORDS, write_lines, write_tokenizer

WHISPER = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]


def framing(folder, single, pair="$A $B", added=()):
    """The small tokenizer, with tokens around a text as these templates of the library say."""
    path = write_tokenizer(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    size, first = len(definition["model"]["vocab"]), definition["added_tokens"][0]
    definition["added_tokens"] += [first | {"id": size + n, "content": token} for n, token in enumerate(added)]
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}

    def pieces(template):
        parts = [part.partition(":") for part in template.split()]
        kinds = {True: "Sequence", False: "SpecialToken"}
        return [{kinds[name[0] == "$"]: {"id": name.lstrip("$"), "type_id": int(n or 0)}} for name, _, n in parts]

    tokens = {token: {"id": token, "ids": [number], "tokens": [token]} for token, number in ids.items()}
    template = {"type": "TemplateProcessing", "single": pieces(single), "pair": pieces(pair), "special_tokens": tokens}
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"post_processor": template}))
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    (folder / "ctc").mkdir()
    (folder / "ctc/vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
    bare = write_tokenizer(folder / "bare")
    (folder / "bare/tokenizer_config.json").write_text("{}")
    return {
        "gpt": write_tokenizer(folder / "gpt"),
        "bare": bare,
        "llama": framing(folder / "llama", "<s> $A"),
        "t5": framing(folder / "t5", "$A </s>"),
        "bert": framing(folder / "bert", "<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "roberta": framing(folder / "roberta", "<s> $A </s>", "<s> $A </s> </s> $B </s>"),
        "whisper": framing(folder / "whisper", f"{WHISPER[0]} {WHISPER[-1]} $A </s>", added=[*WHISPER, "<|0.00|>"]),
        "nllb": framing(folder / "nllb", "$A </s> <pad>", added=["eng_Latn", "zho_Hans", "zho_Hant"]),
        "ctc": str(folder / "ctc"),
    }


@pytest.fixture
def make(tmp_path, models):
    def make(records, model, name="input_ids", keys=None, file="raw.jsonl", **options):
        if isinstance(records, list):
            write_lines(tmp_path / file, [record | {"row": row} for row, record in enumerate(records)])
        features = {name: {"type": "text", "tokenizer": models[model], **options}} | ({} if keys else ROW)
        spec = spec_for(tmp_path, features, file, f"{file}.out", max_rejected="100%", **keys or {})
        build_inline(spec)
        return etl.Dataset(spec["output"])

    return make


def batch_of(data):
    """All rows in one batch, in the order of the source."""
    [batch] = data.batches(batch_size=1000)
    return {key: entry[np.argsort(batch["row"])] for key, entry in batch.items() if key != "row"}


def spelled(data, ids, feature="input_ids"):
    """Each row's text, with special tokens between « and », and without padding or untrained labels."""
    tokens = data.vocabulary(feature)
    special = {*MARKERS, *WHISPER}
    rows = [[tokens[n] for n in row if n > 0] for row in ids]
    return ["".join(f"«{t}»" if t in special else t.replace("Ġ", " ") for t in row) for row in rows]


def causes(data):
    return [(row["row"], row["reason"], row["detail"]) for row in rejected(data)]


@pytest.mark.parametrize(
    ("model", "options", "text", "expected", "as_text"),
    [
        ("llama", {}, "<s>hi", "«<s>»hi", 0),
        ("llama", {"bos": True, "eos": True}, " <s>hi</s>\n", "«<s>»hi«</s>»", 0),
        ("llama", {"eos": True}, "<s>a</s><s>b", "«<s>»a«</s>»«<s>»b«</s>»", 0),
        ("llama", {"eos": True}, "a <s>b</s> <|end|> c", "«<s>»a <s>b</s> «<|end|>» c«</s>»", 2),
        ("llama", {"split_special_tokens": False}, "a</s>b", "«<s>»a«</s>»b", 0),
        ("llama", {"split_special_tokens": True}, "<s>a<|end|>", "«<s>»<s>a<|end|>", 2),
        ("t5", {}, "hi</s>", "hi«</s>»", 0),
        ("roberta", {}, "<s>a</s></s>b</s>", "«<s>»a«</s>»«</s>»b«</s>»", 0),
        ("roberta", {}, "a</s></s>b", "«<s>»a«</s>»«</s>»b«</s>»", 0),
        ("bare", {"eos": True}, "hi", "hi«</s>»", 0),
    ],
)
def test_a_spelled_token_is_neither_doubled_nor_a_false_end(make, model, options, text, expected, as_text):
    data = make([{"text": text}], model, **options)
    assert spelled(data, batch_of(data)["input_ids"]) == [expected]
    assert spelled(data, data.transform({"text": text})["input_ids"]) == [expected]
    assert data.manifest.accounts.counters.get("special tokens kept as text", 0) == as_text


def test_escaped_tokens_are_read_as_the_library_reads_text_and_others_stay_tokens(models):
    ours = load_tokenizer(tokenizer_files(models["gpt"], None, ".", templates=False), {})
    library, chance = tokenizers.Tokenizer.from_file(f"{models['gpt']}/tokenizer.json").compile(), random.Random(0)
    parts = [["".join(chance.choices([*WORDS, *MARKERS, "<", "|>"], k=n % 7)) for _ in "ab"] for n in range(200)]
    found = ours.encode(["<|end|>".join(ours.escape(part)[0] for part in pair) for pair in parts])
    expected = [[library.encode(part, encode_special_tokens=True).ids for part in pair] for pair in parts]
    assert found.ids.tolist() == [n for first, second in expected for n in [*first, MARKERS.index("<|end|>"), *second]]


def test_a_unigram_model_cannot_spell_an_escaped_token_itself(tmp_path):
    pieces = [*([token, 0.0] for token in MARKERS), *([letter, -1.0] for letter in "a</s>")]
    model = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
    folder = write_tokenizer(tmp_path, model=model, pre_tokenizer=None, decoder=None)
    ours = load_tokenizer(tokenizer_files(folder, None, ".", templates=False), {})
    assert [ours.tokens[n] for n in ours.encode([ours.escape("a</s>")[0] + "</s>"]).ids] == [*"a</s>", "</s>"]


@pytest.mark.parametrize("strategy", ["best_fit", "concatenate"])
@pytest.mark.parametrize(("model", "eos", "ends"), [("gpt", None, 9), ("t5", None, 9), ("gpt", False, 1)])
def test_each_packed_document_has_one_eos(make, strategy, model, eos, ends):
    records = [{"text": f"text {n}" + "</s>" * (n == 4)} for n in range(9)]
    data = make(records, model, keys={"pack": {"feature": "input_ids", "length": 16, "strategy": strategy}}, eos=eos)
    [batch] = data.batches(batch_size=9)
    assert (batch["input_ids"] == MARKERS.index("</s>")).sum() == ends
    assert (batch["input_ids"] != 0).sum() == data.manifest.accounts.counters["tokens"]


def test_a_completion_is_trained_and_its_prompt_is_not(make):
    pairs = [("Q: ", "a b"), ("x</s>y:", "z"), ("", "b"), ("Q", ""), (None, "b"), ("Q", None), ("long " * 9, "b")]
    records = [{"q": prompt, "text": text} for prompt, text in pairs]
    data = make(records, "llama", prompt="q", max_length=16, too_long="truncate")
    batch = batch_of(data)
    assert spelled(data, batch["input_ids"]) == ["«<s>»Q: a b«</s>»", "«<s>»x</s>y:z«</s>»", "«<s>»b«</s>»"]
    assert spelled(data, batch["labels"]) == [" a b«</s>»", "z«</s>»", "b«</s>»"]
    assert causes(data) == [
        (4, "empty text", "`text` has no tokens"),
        (5, "missing text", "`q` is null"),
        (6, "missing text", "`text` is null"),
        (7, "nothing to train on", "`q` fills all 16 tokens"),
    ]
    np.testing.assert_equal(data.transform(records[:3]), batch)
    assert spelled(data, data.transform({"q": "Q:"})["input_ids"]) == ["«<s>»Q:"]


@pytest.mark.parametrize("limit", [6, 11, 12, 40])
@pytest.mark.parametrize("model", ["bert", "roberta"])
def test_a_pair_is_joined_and_cut_as_the_library_does(make, models, model, limit):
    chance = random.Random(limit)
    pairs = [tuple("x" * chance.randint(1, 12) for _ in "ab") for _ in range(60)]
    records = [{"a": a, "b": b} for a, b in pairs]
    data = make([*records, {"a": "x"}], model, columns=["a", "b"], max_length=limit, too_long="truncate")
    library = tokenizers.Tokenizer.from_file(f"{models[model]}/tokenizer.json")
    library.truncation, library.padding = tokenizers.Truncation(limit), tokenizers.Padding()
    rows = library.compile().encode_batch(pairs)
    expected = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
    expected |= {"token_type_ids": [row.type_ids for row in rows]} if model == "bert" else {}
    np.testing.assert_equal(batch_of(data), expected)
    np.testing.assert_equal(data.transform(records), expected)
    assert causes(data) == [(61, "missing text", "`b` is null")]


@pytest.mark.parametrize("model", ["t5", "gpt"])
def test_a_target_is_padded_with_minus_100_and_is_not_needed_to_transform(make, model):
    records = [{"text": "ab", "y": "xyz"}, {"text": "a", "y": "x"}, {"text": "a", "y": ""}]
    data = make(records, model, target="y")
    batch = batch_of(data)
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert spelled(data, batch["labels"], "labels") == ["xyz«</s>»", "x«</s>»"]
    assert batch["labels"][1, 2:].tolist() == [-100, -100]
    assert causes(data) == [(3, "empty text", "`y` has no tokens")]
    assert data.manifest.accounts.counters == {"tokens": 5, "target tokens": 6}
    np.testing.assert_equal(data.transform(records[:2]), batch)
    assert list(data.transform({"text": "a"})) == list(data.transform({"text": "a", "y": None})) == list(batch)[:2]


def test_each_text_of_a_translation_has_the_code_of_its_language(make):
    data = make([{"text": "a", "y": "b"}], "nllb", target="y", language="eng", target_language="zho-hant")
    batch = batch_of(data)
    assert spelled(data, [*batch["input_ids"], *batch["labels"]]) == ["eng_Latna«</s>»", "zho_Hantb«</s>»"]
    np.testing.assert_equal(data.transform({"text": "a", "y": "b"}), batch)


NAMES = ["O", "B-PER", "B-LOC"]


@pytest.mark.parametrize("limit", [7, 99])
@pytest.mark.parametrize("tags", ["numbers", "names", "given names"])
def test_a_tag_is_on_the_first_token_of_its_word(make, tags, limit):
    chance, choices = random.Random(0), [word for word in WORDS if word.strip()]
    words = [["a", *chance.choices([*choices, ""], k=chance.randint(0, 6))] for _ in range(40)]
    numbers = [[chance.randrange(3) for _ in row] for row in words]
    given = numbers if tags == "numbers" else [[NAMES[n] for n in row] for row in numbers]
    records = [{"w": w, "t": t} for w, t in zip(words, given, strict=True)]
    options = {"max_length": limit, "too_long": "truncate", "tag_names": NAMES if tags == "given names" else None}
    data = make(records, "bert", words="w", tags="t", **options)
    batch, order = batch_of(data), sorted(NAMES) if tags == "names" else NAMES
    tokenizer = data.fitted_state.features["input_ids"].encoder("input_ids", data.store).tokenizer
    for ids, labels, row, own in zip(batch["input_ids"], batch["labels"], words, numbers, strict=True):
        tokens = [
            (token, -100 if place else order.index(NAMES[tag]))
            for word, tag in zip(row, own, strict=True)
            for place, token in enumerate(tokenizer.encode([word and f" {word}"]).ids)
        ]
        expected = [(1, -100), *tokens[: limit - 2], (2, -100)]
        assert list(zip(ids, labels, strict=True)) == expected + [(0, -100)] * (len(ids) - len(expected))
    np.testing.assert_equal(data.transform(records), batch)
    np.testing.assert_equal(data.transform(pa.Table.from_pylist(records)), batch)
    assert list(data.transform({"w": ["a"]})) == ["input_ids", "attention_mask"]
    assert data.decode("labels", batch["labels"][0]).split()[0] == str(given[0][0])
    if tags != "numbers":
        assert (data.vocabulary("labels"), data.features["labels"].cardinalities) == (order, [3])


def test_bad_words_and_tags_are_rejected_with_their_cause(make):
    rows = [(["a"], [0]), (["a", "b"], [0]), (["a"], [0, 1]), (["a", None], [0, 0]), (["a"], [None]), (["a"], None)]
    rows += [(["a"], [3]), (["a"], [-1]), (["a"], [-100]), ([], []), (["b", "a"], [-100, 2])]
    data = make([{"w": w, "t": t} for w, t in rows], "bert", words="w", tags="t", tag_names=NAMES)
    assert [(row, reason, detail.split(".")[0]) for row, reason, detail in causes(data)] == [
        (2, "tags do not match", "1 tags for 2 words"),
        (3, "tags do not match", "2 tags for 1 words"),
        (4, "missing word", "`w` holds a null"),
        (5, "missing tag", "`t` holds a null"),
        (6, "missing tag", "`t` is null"),
        (7, "unknown tag", "`3` is not among the 3 `tag_names`"),
        (8, "unknown tag", "`-1` is not among the 3 `tag_names`"),
        (9, "nothing to train on", "every tag that is left is -100"),
        (10, "empty text", "`w` has no tokens"),
    ]
    assert batch_of(data)["labels"].tolist() == [[-100, 0, -100, -100, -100], [-100, -100, -100, 2, -100]]


def test_a_tag_keeps_its_id_in_a_later_build_and_one_unseen_in_training_is_rejected(make, tmp_path):
    keys = {"split": {"column": "part", "values": {"train": ["train"], "test": ["test"]}}}
    write(tmp_path / "raw/1.parquet", {"w": [["a"], ["a"]], "t": [["O"], ["X"]], "part": ["train", "test"]})
    data = make(None, "bert", keys=keys, file="raw", words="w", tags="t")
    assert (data.vocabulary("labels"), data.rejected) == (["O"], {"unseen tag": 1})
    with pytest.raises(InputError, match="unseen tag"):
        data.transform({"w": ["a"], "t": ["B"]})
    write(tmp_path / "raw/2.parquet", {"w": [["a"]], "t": [["B"]], "part": ["train"]})
    assert make(None, "bert", keys=keys, file="raw", words="w", tags="t").vocabulary("labels") == ["O", "B"]


@pytest.mark.parametrize(
    "line",
    [
        '"[\'the\', \'a,b\', ""it\'s""]","[0, 2, 1]"',
        '"[\'the\' \'a,b\' ""it\'s""]",[0 2 1]',
        '"the a,b it\'s",O B-LOC B-PER',
    ],
)
def test_words_and_tags_saved_as_csv_give_what_lists_give(make, tmp_path, line):
    options = {"words": "w", "tags": "t", "tag_names": NAMES}
    clean = make([{"w": ["the", "a,b", "it's"], "t": [0, 2, 1]}], "bert", **options)
    (tmp_path / "saved.csv").write_text(f"row,w,t\n0,{line}\n")
    np.testing.assert_equal(batch_of(make(None, "bert", file="saved.csv", **options)), batch_of(clean))


def test_numbers_in_text_are_not_numbered_afresh(make):
    data = make([{"w": "a b", "t": "O O"}, {"w": "a b", "t": "[10, 2]"}], "bert", words="w", tags="t")
    assert causes(data) == [(2, "tag is a number in text", "say what 10 is with `tag_names`")]


def test_whisper_labels_name_each_language_and_have_no_start_token(make):
    rows = [("a", "de"), ("b", "English"), ("<|0.00|>c", "de-AT"), (f"{WHISPER[0]}<|en|>d", "de")]
    rows += [("e", "fr"), ("f", None), ("", "de"), ("x" * 445, "de")]
    records = [{"text": text, "lang": language} for text, language in rows]
    data = make(records, "whisper", "labels", language_column="lang", task="translate")
    batch = batch_of(data)
    assert spelled(data, batch["labels"], "labels") == [
        "«<|de|>»«<|translate|>»«<|notimestamps|>»a«</s>»",
        "«<|en|>»«<|translate|>»«<|notimestamps|>»b«</s>»",
        "«<|de|>»«<|translate|>»<|0.00|>c«</s>»",
        "«<|en|>»d«</s>»",
    ]
    assert (list(batch), batch["labels"][3, -1]) == (["labels"], -100)
    assert [reason for _, reason, _ in causes(data)] == [
        "unknown language",
        "missing language",
        "empty text",
        "too long",
    ]
    np.testing.assert_equal(data.transform(records[:4]), batch)
    assert list(data.transform({"lang": "de", "row": 0})) == ["row"]


def test_ctc_labels_come_from_a_vocabulary_of_characters(make):
    data = make([{"text": "ab <unk>B!"}, {"text": "A"}], "ctc", "labels")
    np.testing.assert_equal(batch_of(data), {"labels": [[3, 4, 2, 1, 4, 1], [3, *[-100] * 5]]})
    assert data.manifest.accounts.counters["unknown tokens"] == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("bert", {"columns": ["a"]}, "two texts of a pair"),
        ("bert", {"columns": ["a", "b"], "prompt": "text"}, "`columns` cannot go with `prompt`"),
        ("bert", {"columns": ["a", "b"], "keys": {"pack": {"feature": "input_ids", "length": 9}}}, "cannot be packed"),
        ("bert", {"tags": "w"}, "`tags` needs `words`"),
        ("bert", {"column": "w"}, "with `words`"),
        ("bert", {"words": "row"}, "not lists of words"),
        ("gpt", {"prompt": "text"}, "a second time"),
        ("gpt", {"prompt": "a", "max_length": 9, "too_long": "split"}, "cannot be split"),
        ("t5", {"target": "tex"}, "no column `tex`. Did you mean `text`"),
        ("t5", {"target": "a", "name": "labels"}, "the target itself"),
        ("t5", {"language": "de"}, "needs Whisper's tokenizer"),
        ("nllb", {}, "Give `language`, such as `eng_Latn`"),
        ("nllb", {"target": "a", "language": "eng_Latn"}, "`target_language` beside `target`"),
        ("nllb", {"language": "zho"}, "no language code `zho`. Did you mean `zho_Han"),
        ("nllb", {"target_language": "eng"}, "`target_language` needs `target`"),
        ("whisper", {"language": "germn"}, "Did you mean `german`"),
        ("whisper", {"task": "translate"}, "needs the `language`"),
        ("whisper", {"name": "labels"}, "must be trained with it too. Give `language`"),
    ],
)
def test_options_that_make_no_task_are_named(make, model, options, message):
    with pytest.raises(SpecError, match=message):
        make([{"text": "a", "a": "a", "b": "b", "w": ["a"]}], model, **options)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("reply", [" yes", " yes, it is", " yes\nit is "])
@pytest.mark.parametrize(
    "options", [{"type": "text", "prompt": "prompt", "column": "completion"}, {"type": "preference"}]
)
def test_a_prompt_and_its_completion_keep_the_spaces_that_a_csv_file_leaves_unquoted(
    tmp_path, options, reply, line_end
):
    rows = [
        {"label": 1, "prompt": "is it?", "completion": reply},
        {"label": 0, "prompt": "it is ", "completion": "so "},
    ]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator=line_end).writerows([rows[0], *(row.values() for row in rows)])
    feature = options | {"tokenizer": write_tokenizer(tmp_path / "model")}
    data = etl.Dataset(build_inline(spec_for(tmp_path, {"input_ids": feature}, "t.csv")).uri)
    stored = [data.decode("input_ids", batch["input_ids"][0]) for batch in data.batches(batch_size=1)]
    served = [data.decode("input_ids", data.transform(row)["input_ids"][0]) for row in rows]
    assert sorted(stored) == served == [f"is it?{reply}</s>", "it is so </s>"]


@pytest.mark.parametrize("task", [{"prompt": "a", "column": "b"}, {"column": "a", "target": "b"}])
def test_a_reply_that_could_not_end_is_refused(tmp_path, task):
    feature = {"type": "text", "tokenizer": "characters", "vocabulary": ["x", "y"], **task}
    with pytest.raises(SpecError, match="could not learn where to stop"):
        build(tmp_path, {"input_ids": feature}, {"a": ["x"], "b": ["y"]})
    assert build(tmp_path, {"input_ids": feature | {"eos": False}}).rows() == 1
