import json
import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import etl
from etl.errors import InputError, SpecError
from etl.options import OptionError
from etl.text.alignment import Aligner
from etl.text.files import tokenizer_files
from etl.text.spans import SpanFinder
from etl.text.template import ChatTemplate
from etl.text.tokenizer import load_tokenizer
from tests.inline import build_inline
from tests.tables import ROW, build, rejected, stored, write
from tests.text.talks import CHATML, MARKERS, built, encode_chat, marked, random_talks, said, short, write_tokenizer

TWO = said("Q", "A", "R", "B")
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "u:Q$\na:«A$\n»u:R$\na:«B$\n»"),
        ({"train_on_eos": "none"}, "u:Q$\na:«A»$\nu:R$\na:«B»$\n"),
        ({"train_on_eos": "last"}, "u:Q$\na:«A»$\nu:R$\na:«B$\n»"),
        ({"train_on_eos": "all"}, "u:Q«$\n»a:«A$\n»u:R«$\n»a:«B$\n»"),
        ({"roles_to_train": ["human"]}, "u:«Q$\n»a:A$\nu:«R$\n»a:B$\n"),
        ({"roles_to_train": ["user", "gpt"]}, "u:«Q$\n»a:«A$\n»u:«R$\n»a:«B$\n»"),
        ({"max_length": 22, "too_long": "truncate"}, "u:Q$\na:«A$\n»"),
        ({"max_length": 22}, "too long"),
        ({"max_length": 22, "too_long": "filter"}, "filtered"),
        ({"max_length": 12, "too_long": "truncate"}, "nothing to train on"),
        ({"min_length": 100}, "filtered"),
        ({"train_on": "last_turn"}, "u:Q$\na:A$\nu:R$\na:«B$\n»"),
        ({"train_on": "last_turn", "roles_to_train": ["user", "gpt"]}, "u:Q$\na:A$\nu:«R$\n»a:«B$\n»"),
        ({"max_length": 43, "too_long": "drop_oldest"}, "u:R$\na:«B$\n»"),
        ({"max_length": 43, "too_long": "drop_oldest", "train_on": "last_turn"}, "u:R$\na:«B$\n»"),
        ({"max_length": 21, "too_long": "drop_oldest"}, "too long"),
    ],
)
def test_options_choose_what_is_trained(tokenizer, options, expected):
    assert short(marked(TWO, tokenizer=tokenizer, **options)) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (said("e", "e", "e"), "u:e$\na:«e$\n»u:e$\n"),
        (said("Q", "{{ 7*7 }}"), "u:Q$\na:«{{ 7*7 }}$\n»"),
        ({"prompt": TWO[:3], "completion": TWO[3:]}, "u:Q$\na:A$\nu:R$\na:«B$\n»"),
        ({"prompt": "Q", "completion": "A"}, "u:Q$\na:«A$\n»"),
        ({"instruction": "Q", "output": TWO[1:2]}, "u:Q$\na:«A$\n»"),
        ({"instruction": "Q", "output": TWO[:1]}, 'u:Q$\na:«[{"role":"user","content":"Q"}]$\n»'),
        ({"messages": str(TWO[:2])}, "u:Q$\na:«A$\n»"),
        ({"messages": str(np.array(said("Q" * 60, "A")))}, f"u:{'Q' * 60}$\na:«A$\n»"),
        (said("Q", ""), "u:Q$\na:«$\n»"),
        ([TWO[0], TWO[1] | {"weight": 0}, *TWO[2:]], "u:Q$\na:A$\nu:R$\na:«B$\n»"),
        ([TWO[0], TWO[1] | {"weight": "0"}, TWO[2], TWO[3] | {"weight": "1"}], "u:Q$\na:A$\nu:R$\na:«B$\n»"),
        ([TWO[0], TWO[1] | {"weight": "low"}], "malformed conversation"),
        ([TWO[0], TWO[1] | {"role": " Assistant "}], "u:Q$\na:«A$\n»"),
        ([TWO[0], {"role": "assistant", "tool_calls": [{"function": {"name": ""}}]}], "malformed conversation"),
        (said([{"type": "text", "text": "Q"}, {"type": "text", "text": "!"}], "A"), "u:Q!$\na:«A$\n»"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "A"}]}, "u:Q$\na:«A$\n»"),
        ({"instruction": "Q", "input": "I", "output": "A"}, "u:Q\n\nI$\na:«A$\n»"),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, "u:Q$\na:«A$\n»u:R$\na:«B$\n»"),
        ({"instruction": "Q", "output": "A", "system": "S"}, "system\nS$\nu:Q$\na:«A$\n»"),
        (
            [TWO[0], CALL, {"role": "tool", "content": "1"}, TWO[1]],
            'u:Q$\na:«<call>{"name": "f", "arguments": {"n": 1}}$\n»tool\n1$\na:«A$\n»',
        ),
        (said("Q"), "nothing to train on"),
        ([], "empty conversation"),
        ({"messages": None}, "empty conversation"),
        ({"messages": "hello"}, "malformed conversation"),
        ([{"role": "user"}, TWO[1]], "malformed conversation"),
        ([{"who": "user", "content": "Q"}], "malformed conversation"),
        ([TWO[0], {"role": "assistant", "tool_calls": [{"function": {}}]}], "malformed conversation"),
        (said("Q", 5), "malformed conversation"),
        ({"instruction": "Q", "output": ""}, "malformed conversation"),
        ([TWO[0], {"role": "agent", "content": "A"}, *TWO[2:]], "unknown role"),
        (said([{"type": "image_url"}], "A"), "content that is not text"),
    ],
)
def test_each_layout_is_read_or_rejected_with_its_reason(tokenizer, record, expected):
    assert short(marked(record, tokenizer=tokenizer)) == expected


@pytest.mark.parametrize("chosen", [TWO[3:], TWO[3], TWO, "B"], ids=["list", "message", "with the prompt", "text"])
def test_an_output_after_messages_is_trained_alone_from_every_format(tmp_path, tokenizer, chosen):
    record, options = {"messages": TWO[:3], "chosen": chosen}, {"tokenizer": tokenizer, "field_output": "chosen"}
    assert short(marked(record, **options)) == "u:Q$\na:A$\nu:R$\na:«B$\n»"
    assert short(marked(record, **options, train_on="every_turn")) == "u:Q$\na:«A$\n»u:R$\na:«B$\n»"
    [(ids, trained)], _ = encode_chat([record], **options)
    as_text = {key: [value if type(value) is str else json.dumps(value)] for key, value in record.items()}
    pyarrow.csv.write_csv(pa.table(as_text), tmp_path / "raw.csv")
    for source in (tmp_path / "raw.csv", write(tmp_path / "raw.parquet", pa.Table.from_pylist([record]))):
        output = tmp_path / source.suffix[1:]
        build_inline({"source": str(source), "output": str(output), "features": {"x": {"type": "chat", **options}}})
        assert stored(etl.Dataset(output)).to_pylist() == [{"x": ids, "x_trained": trained}]


@given(st.integers(0, 99), st.integers(30, 200))
@settings(max_examples=15)
def test_the_fewest_oldest_turns_are_dropped_and_the_system_prompt_stays(tokenizer, seed, limit):
    [talk] = random_talks(1, seed, longest=4)
    system, turns = talk[: len(talk) % 2], talk[len(talk) % 2 :]
    endings, _ = encode_chat([{"messages": system + turns[n:]} for n in range(0, len(turns), 2)], tokenizer=tokenizer)
    expected = next((row for row in endings if len(row[0]) <= limit), "too long")
    [row], encoder = encode_chat([{"messages": talk}], tokenizer=tokenizer, max_length=limit, too_long="drop_oldest")
    assert row == expected
    assert encoder.counters.get("oldest turns dropped", 0) == (endings.index(row) if row in endings else 0)


def test_a_last_turn_has_its_tool_calls(tokenizer):
    talk = [*TWO[:3], CALL, {"role": "tool", "content": "1"}, TWO[3], TWO[0]]
    assert re.findall("«(.)", marked(talk, tokenizer=tokenizer, train_on="last_turn")) == ["<", "B"]


def test_plain_conversations_in_parquet_give_the_rows_that_json_does(tmp_path, tokenizer):
    talks = [*random_talks(20), said("Q", " "), said("Q", "a <|end|> b"), [], [TWO[0] | {"role": "USER"}, TWO[1]]]
    records = [{"messages": talk, "row": row} for row, talk in enumerate(talks)]
    rows, _ = encode_chat(records, tokenizer=tokenizer)
    data = build(tmp_path, {"x": {"type": "chat", "tokenizer": tokenizer}, **ROW}, pa.Table.from_pylist(records))
    found = [(row["x"], row["x_trained"]) for row in stored(data, by="row").to_pylist()]
    assert found == [row for row in rows if row != "empty conversation"]


def test_a_csv_file_from_an_old_mac_keeps_the_lines_of_a_reply(tmp_path, tokenizer):
    (tmp_path / "raw.csv").write_bytes(b'instruction,output\rQ,"A\nB"\r')
    features = {"x": {"type": "chat", "tokenizer": tokenizer}}
    build_inline({"source": str(tmp_path / "raw.csv"), "output": str(tmp_path / "out"), "features": features})
    [(ids, _)], _ = encode_chat([{"messages": said("Q", "A\nB")}], tokenizer=tokenizer)
    assert stored(etl.Dataset(tmp_path / "out"))["x"].to_pylist() == [ids]


def test_other_names_are_mapped(tokenizer):
    record = {"talk": [{"who": "me", "says": "Q"}], "chosen": {"who": "it", "says": "A"}}
    options = {
        "field_messages": "talk",
        "field_output": "chosen",
        "message_property_mappings": {"role": "who", "content": "says"},
        "roles": {"user": ["me"], "assistant": ["it"]},
    }
    assert short(marked(record, tokenizer=tokenizer, **options)) == "u:Q$\na:«A$\n»"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # The space belongs to a token of the reply.
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}", "user: Q</s>assistant:« the</s>»"),
        (
            "{% for i in range(messages | length) %}{% set m = messages[i] %}{% if m.role == 'user' %}[{{ m.content }}]"
            "{% continue %}{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}",
            "[Q]«the</s>»",
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}>{{ m.content }}{% endgeneration %}<|end|>{% endif %}{% endfor %}",
            "Q«>the<|end|>»",
        ),
        (
            "{{ strftime_now('%Y') }}{{ mood }}{% for m in messages | map('items') | map('list') %}{% endfor %}"
            + CHATML,
            "2024calm<|start|>user\nQ<|end|>\n<|start|>assistant\n«the<|end|>\n»",
        ),
    ],
)
def test_templates_of_other_builds(tokenizer, tmp_path, template, expected):
    (tmp_path / "own.jinja").write_text(template)
    options = {"template": str(tmp_path / "own.jinja"), "chat_template_kwargs": {"mood": "calm"}}
    assert marked(said("Q", "the"), tokenizer=tokenizer, **options) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}", "line 1 of the template"),
        ("{{ messages | map(attribute='content') | join }}", "cannot be found in this template"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_an_unusable_template_is_refused_before_any_row(tmp_path, template, message):
    with pytest.raises(OptionError, match=message):
        marked(TWO, tokenizer=write_tokenizer(tmp_path, template))


def test_what_a_template_drops_or_refuses_is_rejected(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role }}<s>{{ (m.content or '')[:12] }}</s>{% endfor %}"
    )
    talks = [TWO, [TWO[0], CALL], said("Q", "A reply that is cut short."), said("Q", "A", system="S")]
    rows, _ = encode_chat([{"messages": talk} for talk in talks], tokenizer=write_tokenizer(tmp_path, template))
    assert rows[1:] == ["left out by the template", "left out by the template", "refused by the template"]
    assert not isinstance(rows[0], str)


def test_tool_arguments_take_the_form_that_is_asked_for(tokenizer):
    as_text = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]}
    assert r'"{\"n\": 1}"' in marked([TWO[0], as_text], tokenizer=tokenizer, tool_arguments="given")
    assert '"arguments": {"n": 1}' in marked([TWO[0], as_text], tokenizer=tokenizer)
    assert '"arguments": {"n": 1}' in marked([TWO[0], as_text], tokenizer=tokenizer, tool_arguments="object")
    assert r'"{\"n\": 1}"' in marked([TWO[0], CALL], tokenizer=tokenizer, tool_arguments="string")


def test_a_long_conversation_is_rendered_once(monkeypatch):
    finder = SpanFinder(ChatTemplate(CHATML, {}, date.min), ["assistant"], "turn", MARKERS)
    lengths, render = [], finder.template.render
    monkeypatch.setattr(
        finder.template, "render", lambda *given, prompt: lengths.append(len(given[0])) or render(*given)
    )
    assert len(finder.spans(*finder.render(said(*"qa" * 2000), None))) == 2000
    assert lengths == [4000]


@given(st.data())
def test_walking_and_counting_mark_the_tokens_that_overlap_a_span(tokenizer, data):
    own = load_tokenizer(tokenizer_files(tokenizer, None, ".", templates=False), {})
    parts = data.draw(
        st.lists(st.sampled_from(["the", " ", "a", "é", "東", "\n", "<s>", "is."]), min_size=2, max_size=12)
    )
    text, places = "".join(parts), np.cumsum([0, *map(len, parts)]).tolist()
    start, end = sorted(data.draw(st.lists(st.sampled_from(places), min_size=2, max_size=2, unique=True)))
    rows, unaligned = Aligner(own).encode([text], [[(start, end)]])
    edges = np.cumsum([0, *(len(own.token_bytes()[number]) for number in rows.ids)])
    expected = (edges[1:] > len(text[:start].encode())) & (edges[:-1] < len(text[:end].encode()))
    assert (rows.trained.tolist(), unaligned.tolist()) == (expected.tolist(), [False])
    counted = Aligner(own).by_counting(text, [(start, end)], rows.ids)
    assert counted is None or counted.tolist() == expected.tolist()


def test_a_normalizer_that_changes_the_text_does_not_move_the_mask(tmp_path):
    folder = write_tokenizer(tmp_path, normalizer={"type": "NFKC"})
    assert (
        short(marked(said("ﬁ…e\u0301", "½ ﬁ", "…", "e\u0301"), tokenizer=folder))
        == "u:fi...é$\na:«1\u20442 fi$\n»u:...$\na:«é$\n»"
    )


def test_parquet_and_json_and_transform_give_the_same_rows(tmp_path, tokenizer):
    other = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "g", "arguments": {"m": 2}}}],
    }
    records = [{"messages": talk, "row": row} for row, talk in enumerate([[TWO[0], CALL], [TWO[0], other], TWO])]
    features = {"input_ids": {"type": "chat", "tokenizer": tokenizer}, **ROW}
    from_json = built(tmp_path / "json", records, features)
    from_parquet = build(tmp_path, features, pa.Table.from_pylist(records))
    assert stored(from_json, by="row") == stored(from_parquet, by="row")
    [batch] = from_json.batches(batch_size=3)
    order = batch["row"].argsort()
    for data, rows in ((from_json, records), (from_parquet, records), (from_json, pa.Table.from_pylist(records))):
        np.testing.assert_equal(data.transform(rows), {key: values[order] for key, values in batch.items()})
    with pytest.raises(InputError, match="Row 0 would be rejected by a build: nothing to train on"):
        from_json.transform({"messages": said("Q")})


def test_batches_have_the_keys_of_hugging_face_and_a_filler_has_no_labels(tmp_path):
    folder = tmp_path / "tokenizer"
    features = {"input_ids": {"type": "chat", "tokenizer": write_tokenizer(folder)}}
    data = built(tmp_path, [{"messages": said("Q", "A")}, {"messages": TWO}], features)
    # The dataset has its own copy.
    (folder / "tokenizer.json").unlink()
    [batch] = data.batches(batch_size=2)
    assert {key: values.dtype for key, values in batch.items()} == dict.fromkeys(
        ["input_ids", "attention_mask", "labels"], np.int64
    )
    assert sorted(batch["attention_mask"].sum(axis=1)) == [22, 44]
    assert (batch["input_ids"][batch["attention_mask"] == 0] == MARKERS.index("<pad>")).all()
    assert sorted(short(data.decode("input_ids", row)) for row in batch["labels"]) == ["A$\n", "A$\nB$\n"]
    batches = [next(iter(data.batches(batch_size=1, rank=rank, world_size=3))) for rank in range(3)]
    assert sorted((each.filler, (each["labels"] == -100).all()) for each in batches) == [(0, 0), (0, 0), (1, 1)]
    assert data.manifest.shard_schema.types == [pa.list_(pa.uint16()), pa.list_(pa.bool_())]


def test_without_pack_buckets_group_conversations_by_length(tmp_path, tokenizer):
    records = [{"messages": talk} for talk in [*random_talks(200), said("Q " * 400, "A")]]
    features = {"talk": {"type": "chat", "tokenizer": tokenizer, "max_length": 500, "too_long": "truncate"}}
    data = built(tmp_path, records, features, bucket={"feature": "talk", "count": 5})
    assert [(row["row"], row["reason"]) for row in rejected(data)] == [(201, "nothing to train on")]
    edges = [0, *data.manifest.buckets.edges, 500]
    for batch in data.batches(max_tokens=2000):
        assert set(batch) == {"talk", "talk_length", "talk_labels"}
        assert edges[batch.bucket] < batch["talk_length"].min() <= batch["talk_length"].max() <= edges[batch.bucket + 1]
        assert batch["talk"].size <= 2000


def test_openais_older_functions_are_tools(tmp_path):
    folder = write_tokenizer(tmp_path, "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + CHATML)
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"n": 1}'}}
    found = marked({"messages": [TWO[0], call], "functions": [{"name": "f"}]}, tokenizer=folder)
    assert short(found) == '[f]u:Q$\na:«<call>{"name": "f", "arguments": {"n": 1}}$\n»'


def test_tools_that_first_appear_late_in_a_file_are_rendered(tmp_path, tokenizer):
    records = [{"messages": TWO} for _ in range(9000)]
    records[4000]["tools"] = [{"name": "f"}]
    (tmp_path / "t.jinja").write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML)
    chat = {"type": "chat", "tokenizer": tokenizer, "template": str(tmp_path / "t.jinja")}
    [batch] = built(tmp_path, records, {"input_ids": chat}).batches(batch_size=9000)
    lengths = batch["attention_mask"].sum(axis=1)
    assert (lengths > lengths.min()).sum() == 1


@pytest.mark.parametrize(
    ("options", "others", "message"),
    [
        ({"tokenizer": "./absent"}, {}, "no file or folder"),
        ({"roles_to_train": ["asistant"]}, {}, "Did you mean `assistant`"),
        ({"field_tools": "functions"}, {}, "no column `functions`"),
        ({"too_long": "truncate"}, {}, "needs a `max_length`"),
        ({"special_tokens": {"eos_token": "<nope>"}}, {}, "not in the vocabulary"),
        ({"column": "row"}, {}, "holds int64"),
        ({}, {"labels": {"type": "copy", "column": "row"}}, "needs the name `labels`"),
    ],
)
def test_faulty_options_are_named(tmp_path, tokenizer, options, others, message):
    features = {"input_ids": {"type": "chat", "tokenizer": tokenizer, **options}, **others}
    with pytest.raises(SpecError, match=message):
        built(tmp_path, [{"messages": TWO, "row": 1}], features)
