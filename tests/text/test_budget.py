"""A chat template cannot run for ever or fill the memory, and its file may be saved in any usual encoding."""

import pytest

import etl
from tests.text.talks import CHATML, encode_chat, marked, said, write_lines, write_tokenizer

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def repeated(start, step):
    return f"{{% set n = namespace(v={start}) %}}{{% for i in range(99) %}}{step}{{% endfor %}}{{{{ n.v }}}}"


UNBOUNDED = [
    LOOP,
    "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% for i in range(99999) %}{{ range(99999) | max }}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for i in [1, 2] recursive %}{% if loop.depth < 60 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
    *(
        f"{{{{ {expression} }}}}"
        for expression in (
            "'ab' * 999999999999",
            "999999999999 * [1]",
            "9 ** (9 ** 99)",
            "'a' | center(999999999999)",
            "'a'.ljust(999999999999)",
            "'a\nb' | indent(999999999999)",
            "[1] | tojson(indent=999999999999)",
            "[1] | batch(999999999999, 0) | list",
            "[1] | slice(999999999999) | list",
            "1 | round(-999999999999)",
            "'%999999999999s' % 'a'",
            "'%*s' | format(999999999999, 'a')",
            "'{:>999999999999}'.format('a')",
            "'{:{}}'.format('a', 999999999999)",
            "strftime_now('%999999999999Y')",
            "('a' * 400000).replace('a', 'a' * 400000)",
            "('a' * 400000).join('a' * 400000)",
            "range(99999) | join('a' * 400000)",
        )
    ),
    *(repeated("'ab'", f"{{% set n.v = {value} %}}") for value in ("n.v + n.v", "n.v ~ n.v", "[n.v, n.v]")),
    repeated("'ab'", "{% set n.v = dict(a=n.v, b=n.v) %}"),
    repeated("'ab'", "{% set n.v %}{{ n.v }}{{ n.v }}{% endset %}"),
    repeated("9", "{% set n.v = n.v * n.v %}"),
]


@pytest.mark.parametrize("code", UNBOUNDED)
def test_an_unbounded_template_is_refused(tmp_path, code):
    with pytest.raises(ValueError, match="far beyond"):
        encode_chat([{"messages": said("a", "b")}], tokenizer=write_tokenizer(tmp_path, code + CHATML))


def test_a_template_that_loops_on_some_text_stops_a_build_and_transform(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "t", f"{{% if messages[0].content == 'hello' %}}{LOOP}{{% endif %}}{CHATML}")
    source = write_lines(tmp_path / "raw.jsonl", [{"messages": said("a", "b")}])
    spec = {"source": source, "output": tmp_path / "out", "features": {"ids": {"type": "chat", "tokenizer": tokenizer}}}
    etl.build(spec)
    with pytest.raises(etl.InputError, match="Feature `ids`: the chat template loops"):
        etl.Dataset(tmp_path / "out").transform({"messages": said("hello", "b")})
    write_lines(source, [{"messages": said("hello", "b")}])
    with pytest.raises(etl.InputError, match="Feature `ids`: the chat template loops"):
        etl.build(spec)


def test_a_long_conversation_has_room_for_a_loop_within_a_loop(tmp_path):
    costly = (
        "{% set n = namespace(text='') %}{% for m in messages %}{% set n.text = n.text + m.content %}"
        "{% for other in messages %}{% if other.role == 'tool' %}{% endif %}{% endfor %}{% endfor %}"
    )
    talk = said(*(f"message {number} " * 10 for number in range(600)))
    plain = marked(talk, tokenizer=write_tokenizer(tmp_path / "a"))
    assert "«message 599" in plain
    assert marked(talk, tokenizer=write_tokenizer(tmp_path / "b", costly + CHATML)) == plain


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_template_file_is_read_as_it_was_saved(tmp_path, encoding):
    (tmp_path / "own.jinja").write_text(f"Schöne Grüße {CHATML}", encoding=encoding)
    text = marked(said("a", "b"), tokenizer=write_tokenizer(tmp_path), template=str(tmp_path / "own.jinja"))
    assert text.startswith("Schöne Grüße <|start|>")
