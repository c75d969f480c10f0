import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import etl
from etl.errors import SpecError
from etl.text.preferences import detect_layout
from tests.inline import build_inline
from tests.tables import ROW, rejected, stored, write
from tests.text.talks import CHATML, encode_preferences, said, short, with_marks, write_lines, write_tokenizer

PROMPT = said("Q", "A", "R")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("B", "No"))
PAIR = {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]}
WHOLE = {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]}
SCORED = "u:Q$\na:A$\nu:R$\na:«B$\n» | u:Q$\na:A$\nu:R$\na:«No$\n»"
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    template = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + CHATML
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), template, post_processor=ADDS_BOS)


def shown(record, tokenizer, **options):
    [row], encoder = encode_preferences([record], tokenizer=tokenizer, **options)
    return row if isinstance(row, str) else " | ".join(short(with_marks(reply, encoder)) for reply in row)


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def build(folder, source, tokenizer, others=ROW, options=(), **keys):
    features = {"pair": {"type": "preference", "tokenizer": tokenizer, **dict(options)}, **others}
    if isinstance(source, list):
        source = write_lines(folder / "raw.jsonl", [record | {"row": row} for row, record in enumerate(source)])
    build_inline({"source": str(source), "output": str(folder / "out"), "features": features, **keys})
    return etl.Dataset(folder / "out")


LAYOUTS = {
    "TRL": PAIR,
    "TRL, implicit prompt": WHOLE,
    "UltraFeedback": {"prompt": "Q", **WHOLE, "messages": WHOLE["chosen"]},
    "OpenAI": {"input": {"messages": PROMPT}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "ShareGPT": {"conversations": list(map(sharegpt, PROMPT)), "chosen": sharegpt(GOOD), "rejected": sharegpt(BAD)},
    "messages and texts": {"messages": PROMPT, "chosen": "B", "rejected": "No"},
    "Alpaca": {"instruction": "R", "input": "", "history": [["Q", "A"]], "chosen": "B", "rejected": "No"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_scores_the_completion_alone_from_every_format(tmp_path, tokenizer, layout):
    records = [LAYOUTS[layout] | {"row": 0}]
    assert shown(records[0], tokenizer) == SCORED
    table = pa.Table.from_pylist(records)
    assert detect_layout(dict(zip(table.column_names, table.columns, strict=True))).keys() >= {"chosen", "rejected"}
    as_json = {key: value if type(value) in (str, int) else json.dumps(value) for key, value in records[0].items()}
    pd.DataFrame([as_json]).to_csv(tmp_path / "json.csv", index=False)
    pd.DataFrame(records).to_csv(tmp_path / "printed.csv", index=False)
    sources = [write(tmp_path / "raw.parquet", table), tmp_path / "json.csv", tmp_path / "printed.csv"]
    expected = stored(build(tmp_path, records, tokenizer))
    assert len(expected) == 1
    for source in sources[: 3 if layout in ("TRL", "OpenAI") else 1]:
        assert stored(build(tmp_path / source.stem, source, tokenizer)) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "It is", "chosen": " a b", "rejected": " c</s>"}, "<s>It is« a b</s>» | <s>It is« c</s>»"),
        ({"prompt": "<s>Q", "chosen": "1", "rejected": "2"}, "<s>Q«1</s>» | <s>Q«2</s>»"),
        ({"chosen": "It is x", "rejected": "It is y"}, "<s>It is« x</s>» | <s>It is« y</s>»"),
        # The prompt's space is part of the token ` the`.
        ({"prompt": "Q ", "chosen": "the", "rejected": "x"}, "<s>Q« the</s>» | <s>Q« x</s>»"),
        ({"prompt": "Q", "chosen": '{"role": "cook"}', "rejected": "[]"}, '<s>Q«{"role": "cook"}</s>» | <s>Q«[]</s>»'),
        (
            {"system": "S", "question": "Q", "chosen": "B", "rejected": "No"},
            "system\nS$\nu:Q$\na:«B$\n» | system\nS$\nu:Q$\na:«No$\n»",
        ),
        (
            {
                "input": {"messages": PROMPT[:1], "tools": TOOLS},
                "preferred_output": [CALL],
                "non_preferred_output": [BAD],
            },
            '[f]u:Q$\na:«<call>{"name": "f", "arguments": {"n": 1}}$\n» | [f]u:Q$\na:«No$\n»',
        ),
        ({"prompt": PROMPT, "completion": [GOOD], "label": False}, SCORED.partition(" | ")[0]),
        ({"messages": WHOLE["chosen"], "label": True}, SCORED.partition(" | ")[0]),
        ({"instruction": "Q", "output": "B", "kto_tag": "true"}, "u:Q$\na:«B$\n»"),
        ({"prompt": "Q", "completion": "B", "label": 0}, "<s>Q«B</s>»"),
        (PAIR | {"rejected": [GOOD]}, "equal replies"),
        (PAIR | {"rejected": "B"}, "equal replies"),
        (PAIR | {"rejected": WHOLE["chosen"]}, "equal replies"),
        ({"prompt": "Q", "chosen": "B", "rejected": "B</s>"}, "equal replies"),
        (PAIR | {"rejected": None}, "empty reply"),
        (PAIR | {"rejected": [BAD | {"content": " "}]}, "empty reply"),
        (WHOLE | {"rejected": PROMPT}, "empty reply"),
        (PAIR | {"prompt": []}, "empty conversation"),
        (PAIR | {"rejected": []}, "malformed conversation"),
        (PAIR | {"rejected": [BAD | {"content": None}]}, "malformed conversation"),
        (PAIR | {"rejected": [BAD | {"role": None}]}, "malformed conversation"),
        (PAIR | {"rejected": {"from": "gpt", "value": 5}}, "malformed conversation"),
        (PAIR | {"prompt": [{"role": "user"}]}, "malformed conversation"),
        ({"prompt": "Q", "completion": '{"role": "user", "id": 1}', "label": 1}, '<s>Q«{"role": "user", "id": 1}</s>»'),
        (PAIR | {"prompt": None}, "empty prompt"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "empty prompt"),
        (WHOLE | {"rejected": said("Q", "A", "Other", "No")}, "prompts differ"),
        (WHOLE | {"prompt": "Other"}, "malformed conversation"),
        (PAIR | {"rejected": [BAD, PROMPT[0]]}, "malformed conversation"),
        (PAIR | {"rejected": json.dumps([BAD])[:-4]}, "malformed conversation"),
        ({"messages": WHOLE["chosen"], "label": 2}, "invalid label"),
        ({"messages": WHOLE["chosen"], "label": None}, "invalid label"),
    ],
)
def test_a_record_is_read_or_rejected_with_its_reason(tokenizer, record, expected):
    assert shown(record, tokenizer) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_length": 45}, SCORED),
        ({"max_length": 44}, "too long"),
        ({"max_length": 44, "too_long": "filter"}, "filtered"),
        ({"max_length": 44, "too_long": "drop_oldest"}, "u:R$\na:«B$\n» | u:R$\na:«No$\n»"),
        ({"max_length": 22, "too_long": "drop_oldest"}, "too long"),
        ({"max_length": 42, "too_long": "truncate"}, "u:Q$\na:A$\nu:R$\na:«B» | u:Q$\na:A$\nu:R$\na:«N»"),
        ({"max_length": 41, "too_long": "truncate"}, "nothing to train on"),
        ({"chosen": "rejected", "rejected": "chosen"}, " | ".join(reversed(SCORED.split(" | ")))),
    ],
)
def test_options_apply_to_both_replies(tokenizer, options, expected):
    assert shown(PAIR, tokenizer, **options) == expected


def test_replies_that_differ_only_past_the_cut_are_equal(tokenizer):
    record = {"prompt": "Q", "chosen": "same1", "rejected": "same2"}
    assert shown(record, tokenizer, max_length=6, too_long="truncate") == "equal replies"
    assert shown(record, tokenizer, use_template=True) == "u:Q$\na:«same1$\n» | u:Q$\na:«same2$\n»"


def test_a_paired_batch_has_the_chosen_rows_first(tmp_path, tokenizer):
    records = [PAIR, {"prompt": said("Z"), "chosen": "Yes!", "rejected": "x"}, PAIR | {"rejected": [GOOD]}]
    data = build(tmp_path, records, tokenizer)
    assert [(row["row"], row["reason"]) for row in rejected(data)] == [(3, "equal replies")]
    [batch] = data.batches(batch_size=2)
    assert list(batch) == ["input_ids", "attention_mask", "completion_mask", "row"]
    assert batch["input_ids"].shape == (4, 45)
    replies = np.where(batch["completion_mask"], batch["input_ids"], -100)
    expected = np.array([["B", "Yes!"], ["No", "x"]])[:, batch["row"]].ravel()
    assert [data.decode("pair", row) for row in replies] == [f"{text}<|end|>\n" for text in expected]
    np.testing.assert_equal(data.transform([records[row] | {"row": row} for row in batch["row"]]), dict(batch))
    assert data.manifest.accounts.counters["trained tokens"] == batch["completion_mask"].sum()


def test_an_unpaired_batch_has_a_label(tmp_path, tokenizer):
    data = build(tmp_path, [{"messages": said("Q", "AB"[n]), "label": bool(n)} for n in (1, 0)], tokenizer)
    [batch] = data.batches(batch_size=2)
    assert list(batch) == ["input_ids", "attention_mask", "completion_mask", "label", "row"]
    np.testing.assert_array_equal(batch["label"], batch["row"] == 0, strict=True)
    assert batch["completion_mask"].sum(axis=1).tolist() == [3, 3]


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["a"], "label": [True]},
        {"messages": ["Hello"], "label": [True]},
        {"messages": [PROMPT], "label": [4]},
        {"messages": [PROMPT]},
        {"prompt": ["a"], "completion": ["b"]},
        {"chosen": [1], "rejected": [0]},
    ],
)
def test_other_data_is_not_taken_for_preferences(columns):
    assert detect_layout({name: pa.array(values) for name, values in columns.items()}) is None


def test_conversations_with_a_label_are_preferences():
    columns = {"messages": pa.array([json.dumps(PROMPT)]), "label": pa.array([False])}
    assert detect_layout(columns) == {"completion": "messages", "label": "label"}


@pytest.mark.parametrize(
    ("record", "changes", "message"),
    [
        ({"prompt": "Q", "chosen": "B", "rejectd": "C"}, {}, "column for `rejected`.*Did you mean `rejectd`"),
        (PAIR, {"options": {"chosen": "row"}}, "holds int64"),
        (PAIR, {"options": {"chosen": "chosen", "label": "row"}}, "give either"),
        (PAIR, {"pack": {"feature": "pair", "length": 99}}, "Use `bucket`"),
        (PAIR, {"others": {"input_ids": ROW["row"]}}, "needs the name `input_ids`"),
    ],
)
def test_faulty_options_are_named(tmp_path, tokenizer, record, changes, message):
    with pytest.raises(SpecError, match=message):
        build(tmp_path, [record], tokenizer, **changes)


def test_plain_text_needs_no_template_and_messages_do(tmp_path):
    tokenizer = write_tokenizer(tmp_path, None)
    assert shown({"prompt": "Q", "chosen": "1", "rejected": "2"}, tokenizer) == "Q«1</s>» | Q«2</s>»"
    with pytest.raises(etl.InputError, match="has no chat template"):
        shown(PAIR, tokenizer)
