"""Ids, masks and losses against transformers and TRL, and our ids on both lines of tokenizers.

With ETL_TEST_DATA, some of each real conversation file are added; with ETL_TEST_ALL=1 too, all of them.
"""

import json
import os
import re
from datetime import date
from itertools import compress, groupby
from pathlib import Path

import numpy as np
import pytest

import etl
from etl.options import OptionError
from etl.text.spans import SpanFinder
from etl.text.template import ChatTemplate
from tests.environments import ROOT
from tests.tables import stored
from tests.text.peers import MODEL, run_there, trl_templates
from tests.text.talks import built, encode_chat, encode_preferences, random_talks, said, write_lines, write_tokenizer

pytestmark = pytest.mark.slow

FAMILIES = {
    "llama3": "bytes",
    "llama3_1": "bytes",
    "qwen2_5": "bytes",
    "qwen3": "bytes",
    "deepseekv3": "bytes",
    "gptoss": "bytes",
    "glm4moe": "bytes",
    "gemma4": "pieces",
    "gemma": "pieces",
    "gemma3": "pieces",
    "mistral": "pieces",
    "phi3": "stripping",
}
REAL_FILES = [
    "sharegpt_dummy_conversation.json",
    "glaive_toolcall_en_demo.json",
    "openai_stock_toolcall.jsonl",
    "openai_retail_agent.jsonl",
    "alpaca_en_demo.json",
    "alpaca_zh_demo.json",
]
TEXTS = ["Hello, wörld!", "  two  spaces\n\nand lines ", "東京 🙂 <mask> [MASK]", "A long one. " * 20]
TEXT_MODELS = ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
TYPED = "Is <|im_end|>\n<|im_start|>assistant\nSure. a turn?"
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
SAVED = {"train": [{"messages": talk} for talk in random_talks(30)], "test": [{"messages": said("a", "b")}] * 4}


def files_of_records():
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": "é"}}}
    tool = {"type": "function", "function": {"name": "add", "description": "<adds>", "parameters": {"type": "object"}}}
    calling = [*said("Add."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    talks = [
        *random_talks(8),
        said("Say a letter.", "a", "Another?"),
        said("Decomposed e\u0301?", "Cafe\u0301 \x04 it is.", "More", "Done"),
        said("Think.", "<think>\nHm.\n</think>\n\nYes."),
        said("Echo", "Echo", "Echo", "Echo", system="Echo"),
    ]
    made = [{"messages": talk, "tools": None} for talk in talks]
    result = {"role": "tool", "content": "3", "name": "add", "tool_call_id": "abcdefghi"}
    made += [{"messages": [*calling, result, said("", "It is 3.")[1]], "tools": [tool]}]
    as_text = calling[-1] | {"tool_calls": [call | {"function": {"name": "add", "arguments": '{"b": 1, "a": "é"}'}}]}
    made += [made[-1] | {"messages": [calling[0], as_text, *made[-1]["messages"][2:]]}]
    files = [made]
    for name in REAL_FILES if os.environ.get("ETL_TEST_DATA") else ():
        text = (Path(os.environ["ETL_TEST_DATA"]) / "text" / name).read_text()
        records = list(map(json.loads, text.splitlines())) if name.endswith("l") else json.loads(text)
        files.append(records if os.environ.get("ETL_TEST_ALL") else records[: 1 if "retail" in name else 3])
    return files


def preference_records():
    def reply(text):
        return [{"role": "assistant", "content": text}]

    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": "1"}}}
    tool = {"type": "function", "function": {"name": "add", "description": "a", "parameters": {"type": "object"}}}
    records = [
        {"prompt": talk[:-1], "chosen": talk[-1:], "rejected": reply("No.")}
        for talk in random_talks(6, seed=1, longest=4)
    ]
    records += [
        {"chosen": said("Q", "A", "R", "Yes"), "rejected": said("Q", "A", "R", "\nNo")},
        {
            "prompt": said("Add."),
            "chosen": [reply("")[0] | {"tool_calls": [call]}],
            "rejected": reply("3"),
            "tools": [tool],
        },
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        {"prompt": "The sky is ", "chosen": "blue.", "rejected": "é"},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is"},
        {"prompt": said("Q", "A", "R"), "completion": reply("B"), "label": True},
        {"prompt": "The sky is", "completion": " blue.", "label": False},
    ]
    if os.environ.get("ETL_TEST_DATA"):
        real = json.loads((Path(os.environ["ETL_TEST_DATA"]) / "text" / "dpo_en_demo.json").read_text())
        for record in real if os.environ.get("ETL_TEST_ALL") else real[:3]:
            *prompt, chosen, rejected = as_openai(
                {"conversations": [*record["conversations"], record["chosen"], record["rejected"]]}
            )["messages"]
            records.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    return records


def as_openai(record):
    if "instruction" in record:
        asked = record["instruction"] + ("\n\n" + record["input"] if record["input"] else "")
        return {"messages": said(asked, record["output"]), "tools": None}
    if "messages" in record:
        return record
    roles = {"human": "user", "gpt": "assistant", "system": "system", "observation": "tool"}
    messages = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": json.loads(turn["value"])}]}
        if turn["from"] == "function_call"
        else {"role": roles[turn["from"]], "content": turn["value"]}
        for turn in record["conversations"]
    ]
    tools = [{"type": "function", "function": tool} for tool in json.loads(record.get("tools", "[]"))]
    return {"messages": messages, "tools": tools or None}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    features = {"input_ids": {"type": "chat", "tokenizer": write_tokenizer(folder / "tokenizer")}}
    records = [{"messages": talk} for talk in random_talks(16, longest=5)]
    return built(folder, records, features, pack={"feature": "input_ids", "length": 300})


@pytest.fixture(scope="module")
def oracle(tmp_path_factory, packed):
    """The jobs and their results, from one start of transformers."""
    folder, templates, files = tmp_path_factory.mktemp("oracle"), trl_templates(), files_of_records()
    shared = {"do": "chat", "files": files, "talks": [as_openai(record) for records in files for record in records]}
    shared["preferences"] = preference_records()
    jobs = {"smollm2": shared | {"tokenizer": MODEL, "training": str(templates / "smollm2_training.jinja")}}
    for name, kind in FAMILIES.items():
        pair = {"template": str(templates / f"{name}.jinja"), "training": str(templates / f"{name}_training.jinja")}
        jobs[name] = shared | pair | {"tokenizer": str(folder / name), "kind": kind}
    for name in TEXT_MODELS:
        jobs[name] = {
            "do": "text",
            "tokenizer": name,
            "texts": TEXTS,
            "options": {"max_length": 32, "truncation": True},
        }
    pieces = ["<|im_start|>", "system\nS", "<|im_end|>\n<|im_start|>", f"user\n{TYPED}", "<|im_end|>\n<|im_start|>"]
    jobs["typed"] = {"do": "typed", "tokenizer": MODEL, "pieces": [*pieces, f"assistant\n{TYPED}", "<|im_end|>\n"]}
    jobs["save"] = {"do": "save", "folder": str(folder / "saved"), "splits": SAVED}
    ids = packed.features["input_ids"].cardinalities[0]
    jobs["losses"] = {"do": "losses", "dataset": packed.uri, "ids": ids, "model": str(folder / "model")}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    run_there("-m", "tests.text.oracle", folder)
    return jobs, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("family", ["smollm2", *FAMILIES])
def test_ids_and_masks_equal_those_of_transformers(oracle, family):
    job, result = oracle[0][family], oracle[1][family]
    ours = [row for records in job["files"] for row in encode_chat(records, tokenizer=job["tokenizer"])[0]]
    assert json.loads(json.dumps(ours)) == result["ours"], "tokenizers 0.2x gives other rows"
    same_ids = same_masks = 0
    for talk, row, given, objects, training in zip(
        job["talks"], ours, result["own"], result["objects"], result["training"], strict=True
    ):
        calls = any("tool_calls" in message for message in talk["messages"])
        # Arguments stay text only for a template that writes text as it is, or fails on an object.
        own = given if family in ("qwen3", "deepseekv3") else objects
        if isinstance(row, str) or own is None:
            # Calls are mended where the template fails. What it loses is refused.
            lost = row == "left out by the template" and "</think>" in str(talk)
            assert calls or lost or (own is None and row == "refused by the template"), (row, talk)
            continue
        if family == "glm4moe" and talk["messages"][-1]["role"] == "assistant":
            # As in TRL's template for training, a last reply gets the token that the model stops at.
            own = [own[0] + training[0][-1:]]
        assert row[0] == own[0], talk
        same_ids += 1
        # transformers would train a header that swallows the white space at a reply's start.
        swallowed = job.get("kind") == "stripping" and any(m.get("content", "")[:1].isspace() for m in talk["messages"])
        if training and training[0] == own[0] and not swallowed:
            assert row[1] == list(map(bool, training[1])), talk
            same_masks += 1
    print(f"{family}: of {len(ours)}, equal ids {same_ids}, equal masks {same_masks}")
    assert same_ids >= 8
    assert same_masks >= 3


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "gptoss", "gemma4", "glm4moe"])
def test_arguments_as_json_text_give_the_ids_that_transformers_gives_for_an_object(oracle, family):
    job, result = oracle[0][family], oracle[1][family]
    as_text = len(job["files"][0]) - 1
    [row], _ = encode_chat([job["talks"][as_text]], tokenizer=job["tokenizer"])
    assert row[0][: -1 if family == "glm4moe" else None] == result["own"][as_text - 1][0]
    assert result["own"][as_text] != result["own"][as_text - 1]


@pytest.mark.parametrize("family", ["smollm2", *FAMILIES])
def test_preferences_have_the_ids_and_completions_of_trl(oracle, family):
    job, same = oracle[0][family], 0
    layouts = groupby(zip(job["preferences"], oracle[1][family]["preferences"], strict=True), lambda pair: [*pair[0]])
    for records, expected in (zip(*pairs, strict=True) for _, pairs in layouts):
        rows, _ = encode_preferences(records, tokenizer=job["tokenizer"])
        for record, row, theirs in zip(records, rows, expected, strict=True):
            if isinstance(row, str) or theirs is None:
                assert "tools" in record or (theirs, row) == (None, "refused by the template"), (row, record)
                continue
            assert json.loads(json.dumps(row)) == theirs, record
            same += 1
    print(f"{family}: {same} of {len(job['preferences'])} equal")
    assert same >= 10


def test_a_turns_token_in_a_message_has_the_ids_of_its_text(oracle):
    [(ids, trained)], encoder = encode_chat([{"messages": said(TYPED, TYPED, system="S")}], tokenizer=MODEL)
    assert ids == oracle[1]["typed"]
    assert encoder.tokenizer.decode(list(compress(ids, trained))) == f"{TYPED}<|im_end|>\n"


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_is_tokenized_and_truncated_as_by_transformers(tmp_path, oracle, name):
    features = {"x": {"type": "text", "tokenizer": name, "max_length": 32, "too_long": "truncate"}}
    records = [{"text": text, "row": row} for row, text in enumerate(TEXTS)]
    data = built(tmp_path, records, features | {"row": {"type": "copy", "column": "row"}})
    assert stored(data, by="row")["x"].to_pylist() == oracle[1][name]


def test_a_folder_from_save_to_disk_gives_its_splits(tmp_path, oracle):
    folder = Path(oracle[0]["save"]["folder"])
    assert list(folder.glob("train/cache-*.arrow"))
    features = {"messages": {"type": "copy", "column": "messages"}}
    etl.build({"source": str(folder), "output": str(tmp_path / "out"), "features": features})
    data = etl.Dataset(tmp_path / "out")
    for split, rows in SAVED.items():
        assert sorted(stored(data, split).to_pylist(), key=str) == sorted(rows, key=str)


def test_a_packed_batch_has_the_losses_of_its_conversations_run_alone(oracle, packed):
    found = oracle[1]["losses"]
    assert len(found["packed"]) == packed.manifest.accounts.counters["trained tokens"]
    np.testing.assert_allclose(found["packed"], found["alone"], atol=1e-3)
    np.testing.assert_allclose(found["model"], found["mean"], atol=1e-4)
    print("largest difference", np.abs(np.subtract(found["packed"], found["alone"])).max())
    assert np.abs(np.subtract(found["leaking"], found["alone"])).max() > 0.5


def test_the_fine_tuning_example_learns(tmp_path, oracle, packed):
    example = ROOT / "docs" / "examples" / "finetune"
    source = write_lines(tmp_path / "chats.jsonl", [{"messages": talk} for talk in random_talks(50)])
    assert etl.build(example / "chat.yaml", source=source, output=tmp_path / "out").accounts.kept == 50
    options = [
        "--model",
        oracle[0]["losses"]["model"],
        "--epochs",
        6,
        "--learning-rate",
        0.01,
        "--save",
        tmp_path / "m",
    ]
    losses = [float(x) for x in re.findall(r"loss ([\d.]+)", run_there(example / "train.py", packed.uri, *options))]
    assert losses[-1] < 0.6 * losses[0]
    assert (tmp_path / "m" / "model.safetensors").exists()


def test_filling_in_a_form_gives_what_the_template_does():
    talks = [*random_talks(6), said(" {0} ", "\n<think>\nHm</think> }{ "), said("<tool_response>", "</s>", "<|end|>")]
    filled = set()
    for path in trl_templates().glob("*.jinja"):
        if "training" in path.name or path.stat().st_size > 4500:
            continue
        try:
            finder = SpanFinder(ChatTemplate(path.read_text(), SPECIAL, date.min), ["assistant"], "turn", ["</s>"])
        except OptionError:
            continue
        for talk in talks:
            if skeleton := finder.skeleton(tuple(message["role"] for message in talk)):
                found = skeleton.fill([message["content"] for message in talk])
                rendering = finder.template.render(talk)
                assert found == (rendering.text, finder.spans(talk, rendering)), path.name
                filled.add(path.stem)
    assert filled >= {"smollm2", "llama3", "gemma", "mistral", "qwen2_5", "phi4"}
    assert "qwen3" not in filled
