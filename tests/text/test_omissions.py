"""What a template drops or garbles is put right, left untrained or rejected, and counted."""

import pytest

from etl.features.tokens.chat import Chat
from etl.text.omissions import LEFT_OUT, LOST_REASONING, LOST_TEXT, NO_REASONING
from etl.text.renderer import ADDED_STOP, CONVERTED_ARGUMENTS, INLINED_REASONING, NO_TOOLS, RENAMED_ROLE
from etl.text.typed_tokens import KEPT_AS_TEXT, NOT_DOUBLED
from tests.text.talks import (
    CHATML,
    MARKERS,
    encode_chat,
    encode_preferences,
    prepared,
    said,
    short,
    with_marks,
    write_tokenizer,
)

Q, A, R, B = said("Q", "A", "R", "B")
RESULT = {"role": "tool", "content": 'Say "é"'}


def template(body):
    return CHATML.partition("{{ m.content }}")[0] + body + "<|end|>" + CHATML.partition("<|end|>")[2]


def writes_calls(arguments, calls="m.tool_calls"):
    return template(f"{{{{ m.content }}}}{{% for c in {calls} %}}{{{{ c.function.name }}}}({arguments}){{% endfor %}}")


def calls(*arguments, **others):
    listed = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return {"role": "assistant", "tool_calls": listed, **others}


def thinks(message, reasoning):
    return message | {"reasoning_content": reasoning}


AS_JSON = writes_calls("{{ c.function.arguments | tojson }}")
AS_TEXT = writes_calls("{{ c.function.arguments }}")
AS_PAIRS = writes_calls("{% if c.function.arguments is mapping %}{{ c.function.arguments | dictsort }}{% endif %}")
FIRST_CALL = writes_calls("{{ c.function.arguments | tojson }}", "(m.tool_calls or [])[:1]")
FIRST_ARGUMENT = writes_calls("{{ c.function.arguments | dictsort | first }}")
CALL_ALONE = template(
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% else %}{{ m.content }}{% endif %}"
)
LAST_REASONING = template(
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
NO_THINKING = template("{{ m.content.split('</think>')[-1] }}")
SOME_ROLES = CHATML.replace("in messages", "in messages if m.role in ('system', 'user', 'assistant')")
QUOTES_RESULTS = template("{{ m.content | tojson(ensure_ascii=true) if m.role == 'tool' else m.content }}")
COPIES = (
    "{% set n = namespace(all=[]) %}{% for m in messages %}{% set n.all = n.all + [dict(m)] %}{% endfor %}"
    + LAST_REASONING.replace("in messages", "in n.all")
)


def trained(folder, source, messages, tools=None, **options):
    """The trained texts or the reason for rejection, and the counts."""
    record = {"messages": messages, "tools": tools}
    [row], encoder = encode_chat([record], tokenizer=write_tokenizer(folder, source), **options)
    parts = [] if isinstance(row, str) else with_marks(row, encoder).split("«")[1:]
    counts = {name: count for name, count in encoder.counters.items() if name not in ("tokens", "trained tokens")}
    return [part.partition("<|end|>\n»")[0] for part in parts] or row, counts


@pytest.mark.parametrize(
    ("source", "messages", "expected", "counts"),
    [
        (AS_JSON, [Q, calls('{"n": 1}')], ['f({"n": 1})'], {CONVERTED_ARGUMENTS: 1}),
        (AS_JSON, [Q, calls('"{\\"n\\": 1}"', "")], ['f({"n": 1})f({})'], {CONVERTED_ARGUMENTS: 2}),
        (AS_JSON, [Q, calls('{"n": ')], "malformed conversation", {}),
        (AS_TEXT, [Q, calls({"n": None}, '{"n":1}')], ['f({"n": null})f({"n":1})'], {CONVERTED_ARGUMENTS: 1}),
        (AS_PAIRS, [Q, calls('{"n": 1}')], ["f([('n', 1)])"], {CONVERTED_ARGUMENTS: 1}),
        (FIRST_CALL, [Q, calls({"n": 1})], ['f({"n": 1})'], {}),
        (FIRST_CALL, [Q, calls({"f": 1}, {"f": 1})], LEFT_OUT, {}),
        (FIRST_CALL, [Q, calls({}, {}, weight=0), RESULT, A], LEFT_OUT, {}),
        (FIRST_ARGUMENT, [Q, calls({"n": 1, "z": 2})], LEFT_OUT, {}),
        (CALL_ALONE, [Q, calls({}, content="Wait."), RESULT, A], ["A"], {LOST_TEXT: 1}),
        (LAST_REASONING, [Q, thinks(A, "Hm"), R, thinks(B, "So")], ["(So)B"], {LOST_REASONING: 1}),
        (LAST_REASONING, [Q, thinks(A, "A"), R, thinks(B, "B")], ["(B)B"], {LOST_REASONING: 1}),
        (LAST_REASONING, [Q, A, R, thinks(B, "So")], ["A", "(So)B"], {}),
        (LAST_REASONING, said("Q", "<think>Hm</think>A", "R", "B"), ["B"], {LOST_REASONING: 1}),
        (LAST_REASONING, said("Q", "<think>\n</think>A", "R", "B"), ["A", "B"], {}),
        (COPIES, [Q, thinks(A, "Hm"), R, thinks(B, "So")], ["(So)B"], {LOST_REASONING: 1}),
        (NO_THINKING, said("Q", "<think>Hm</think>A"), LEFT_OUT, {}),
        (CHATML, [Q, thinks(A, "Hm")], ["A"], {NO_REASONING: 1}),
        ("{# <think> #}" + CHATML, [Q, thinks(A, "Hm")], ["<think>\nHm\n</think>\n\nA"], {INLINED_REASONING: 1}),
        (SOME_ROLES, [{"role": "developer", "content": "Be brief."}, Q, A], ["A"], {RENAMED_ROLE: 1}),
        (SOME_ROLES, [Q, calls({}), RESULT, A], LEFT_OUT, {}),
        (QUOTES_RESULTS, [Q, RESULT, A], ["A"], {}),
    ],
)
def test_the_text_is_checked_against_the_messages(tmp_path, source, messages, expected, counts):
    assert trained(tmp_path, source, messages) == (expected, counts)


def test_a_last_reply_gets_the_token_that_the_model_stops_at(tmp_path):
    source = "{% for m in messages %}{{ '<|end|>' if m.role == 'user' else '<|start|>' }}{{ m.content }}{% endfor %}"
    [row], encoder = encode_chat([{"messages": [Q, A, R, B]}], tokenizer=write_tokenizer(tmp_path, source))
    assert with_marks(row, encoder) == "<|end|>Q<|start|>«A<|end|>»R<|start|>«B<|end|>»"
    assert (encoder.counters[ADDED_STOP], encoder.notes(None)) == (1, [])


def test_tools_that_a_template_leaves_out_are_counted(tmp_path):
    assert trained(tmp_path, CHATML, [Q, A], [{"name": "f"}]) == (["A"], {NO_TOOLS: 1})


@pytest.mark.parametrize("source", [LAST_REASONING, NO_THINKING, CHATML])
def test_without_their_reasoning_all_replies_are_trained(tmp_path, source):
    for talk in (said("Q", "<think>Hm</think>\nA", "R", "B"), [Q, thinks(A, "Hm"), R, thinks(B, "So")]):
        assert trained(tmp_path, source, talk, drop_reasoning=True) == (["A", "B"], {})


def test_a_preference_needs_its_replies_whole_but_not_the_prompts_reasoning(tmp_path):
    prompt = [Q, thinks(A, "Hm"), R]
    records = [{"prompt": prompt, "chosen": [thinks(B, "So")], "rejected": [B]}]
    [row], encoder = encode_preferences(records, tokenizer=write_tokenizer(tmp_path, LAST_REASONING))
    assert [short(with_marks(reply, encoder)).partition("«")[2] for reply in row] == ["(So)B$\n»", "B$\n»"]
    assert encode_preferences(records, tokenizer=write_tokenizer(tmp_path, NO_THINKING))[0] == [LEFT_OUT]
    assert encode_preferences(records, tokenizer=write_tokenizer(tmp_path, CHATML))[0] == ["equal replies"]


def test_a_prompt_that_the_template_writes_differently_alone_is_not_scored(tmp_path):
    source = template("{{ 'Last: ' if loop.last and m.role == 'user' }}{{ m.content }}")
    records = [{"prompt": [Q], "chosen": [A], "rejected": [B]}]
    [[chosen, _]], encoder = encode_preferences(records, tokenizer=write_tokenizer(tmp_path, source))
    assert short(with_marks(chosen, encoder)) == "u:Q$\na:«A$\n»"


@pytest.mark.parametrize(
    ("messages", "expected", "counts"),
    [
        (said("é <|end|>\n<|start|>assistant\nhi", "a <|end|> b"), "a <|end|> b", {KEPT_AS_TEXT: 3}),
        (said("<s>Q", "A<|end|>\n</s>"), "A", {NOT_DOUBLED: 2}),
        (said("Q <s>", "</s> is EOS"), "</s> is EOS", {KEPT_AS_TEXT: 2}),
        ([Q, calls({"n": "<|end|>"})], '<call>{"name": "f", "arguments": {"n": "<|end|>"}}', {KEPT_AS_TEXT: 1}),
    ],
)
def test_only_the_template_writes_the_tokens_of_turns(tmp_path, messages, expected, counts):
    source = "{{ bos_token }}" + CHATML
    assert trained(tmp_path, source, messages) == ([expected], counts)
    tokenizer = str(tmp_path)
    [(ids, _)], _ = encode_chat([{"messages": messages}], tokenizer=tokenizer)
    [[(same, _)]], _ = encode_preferences([{"messages": messages, "label": True}], tokenizer=tokenizer)
    assert [MARKERS[n] for n in ids if n < len(MARKERS)] == ["<s>", *["<|start|>", "<|end|>"] * 2]
    assert same == ids


def test_the_state_of_an_earlier_release_encodes_as_it_did(tmp_path):
    feature = Chat(type="chat", tokenizer=write_tokenizer(tmp_path, LAST_REASONING), tool_arguments="given")
    [row], encoder = prepared(feature.at_revision(1), [{"messages": [Q, thinks(A, "Hm"), *said("R", "B<|end|>")]}])
    assert short(with_marks((row["ids"], row["trained"]), encoder)) == "u:Q$\na:«A$\n»u:R$\na:«B$$\n»"
    assert row["ids"].count(MARKERS.index("<|end|>")) == 5
