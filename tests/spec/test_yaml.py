"""Odd YAML is a spec error with its line, and no message quotes a secret."""

import traceback

import pytest

import etl
from etl.spec.load import load_spec

SPEC = "source: raw\noutput: out\nfeatures: {x: {type: number, column: x}}\n"


def refusal(tmp_path, text):
    (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(etl.InputError) as caught:
        load_spec(tmp_path / "a.yaml")
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("? [[x]]\n: 1", "a list cannot be a key"),
        ("[a, b]: 1", "a list cannot be a key"),
        ("{a: {b: c}}: 1", "a mapping cannot be a key"),
        ("seed: {{ seed }}", "a mapping cannot be a key"),
        *((f"map: {value}", "YAML tags") for value in ("!!set {a}", "!!binary aGk=", "!!omap [a: 1]", "!x {a: 1}")),
        ("!x seed: 1", "YAML tags"),
        ("seed: !!int [1]", "YAML tags"),
        ("seed: !!bool maybe", "`seed`: expected"),
        ("map: {a:\xa0b}", "there is a no-break space"),
        ("seed: =", "`seed`: expected"),
        ("map: {<<: 1}", "`<<` merges a mapping"),
        ("map: &a [*a]", "the spec is nested"),
        ("map: &a {<<: *a}", "the spec is nested"),
        ("map: {c: {1: a, '1': b}}", "found duplicate key"),
        ("seed: \x07", "remove the control character U+0007"),
        (f"filter: [&a {'x' * 10_000}{', *a' * 300}]", "aliases repeat"),
        (
            "filter: [&a0 " + "lol" * 30 + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]",
            "aliases repeat",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_odd_yaml_is_refused_with_its_line(tmp_path, line, message):
    assert f"a.yaml:4: {message}" in refusal(tmp_path, f"{SPEC}{line}\n")


@pytest.mark.parametrize(
    "slip",
    [
        *(
            f"storage_options: {{key: k, {option}}}"
            for option in (
                "secret:CANARY",
                "secret=CANARY",
                "secret CANARY",
                "secret: *CANARY",
                "secret: !CANARY x",
                "secret: !CANARY!a x",
                "secret: !!CANARY x",
                "secret: @CANARY",
                'secret: "\\qCANARY"',
                "secret:CANARY, secret:CANARY",
                "secret: CANARY, secret: CANARY",
                "client_kwargs: {aws_secret_access_key:CANARY}",
            )
        ),
        "storage_options:\n  secret:CANARY",
        "storage_options: [CANARY]",
        "storage_options:{secret:CANARY}: 1",
        "cluster: {class: a.B, options: {token:CANARY}}",
        "split: {secret:CANARY}",
        f"seed: https://me:CANARY{'x' * 90}@host/a",
        "update: https://host/a?sig=CANARY",
        "shard_size: s3://key:a/CANARY@bucket",
        "filter: url = 'https://me:CANARY@host/a'",
        "derive: {path: \"file || '?sv=1&sig=CANARY'\"}",
        "map: {x: {a: 'https://me:CANARY@host/a'}}",
        "map: {x: {'https://me:CANARY@host/a': a}}",
    ],
)
def test_a_slip_does_not_show_a_secret(tmp_path, slip):
    message = refusal(tmp_path, f"{SPEC}{slip}\n")
    assert "a.yaml:" in message
    assert "CANARY" not in message


def test_merges_keep_the_first_value_of_a_key(tmp_path):
    (tmp_path / "a.yaml").write_text(SPEC + "map: {a: &a {p: 1, q: 1}, b: &b {q: 2, r: 2}, c: {<<: [*a, *b], p: 3}}")
    assert load_spec(tmp_path / "a.yaml").spec.map["c"] == {"p": 3, "q": 1, "r": 2}


@pytest.mark.parametrize("data", [SPEC.encode("utf-16-le"), f"# größe\n{SPEC}".encode() + b"# \xe9"])
def test_an_unclear_encoding_is_refused(tmp_path, data):
    assert "UTF-8" in refusal(tmp_path, data)
