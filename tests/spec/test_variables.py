import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.spec.load import load_spec
from etl.spec.problems import Problems
from etl.spec.variables import Variables, escaped
from tests.tables import write

SPEC = """\
source: ${DATA}/raw
output: ${OUT:-out}
seed: ${SEED}
max_rejected: ${SEED}
storage_options: {secret: "${STORE_SECRET}"}
filter: town = '${TOWN}'
features:
  x: {type: copy, column: x}
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    write(tmp_path / "raw" / "rows.parquet", {"x": [1, 2, 3, 4], "town": ["O'Hare", "Oslo", "Oslo", "${TOWN}"]})
    for name, value in {"DATA": str(tmp_path), "SEED": "7", "STORE_SECRET": "CANARY-1", "TOWN": "O'Hare"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def values(result):
    return sorted(x for batch in etl.Dataset(result.uri).batches(batch_size=9) for x in batch["x"].tolist())


def test_a_new_secret_rebuilds_nothing_and_a_new_value_of_a_rule_does(spec, monkeypatch):
    first = etl.build(spec)
    assert (values(first), first.uri) == ([1], str(spec.parent / "out"))
    assert etl.Dataset(first.uri).manifest.spec["seed"] == 7
    monkeypatch.setenv("STORE_SECRET", "CANARY-2")
    assert not etl.build(spec).built
    monkeypatch.setenv("TOWN", "Oslo")
    assert values(etl.build(spec)) == [2, 3]
    assert not [path for path in (spec.parent / "out").rglob("*") if path.is_file() and b"CANARY" in path.read_bytes()]


def test_a_doubled_dollar_is_the_text_itself(spec):
    spec.write_text(SPEC.replace("${TOWN}", "$${TOWN}"))
    assert values(etl.build(spec)) == [4]


def test_each_unset_or_empty_name_is_an_error_at_its_line(spec, monkeypatch):
    monkeypatch.delenv("TOWN")
    monkeypatch.setenv("DATA", "")
    with pytest.raises(etl.SpecError) as caught:
        load_spec(spec)
    first, second = str(caught.value).splitlines()
    assert "spec.yaml:1: the environment variable `DATA` is empty" in first
    assert "spec.yaml:6: the environment variable `TOWN` is not set" in second
    assert "`$${TOWN}`" in second


def test_an_argument_replaces_a_variable_and_names_none(spec, monkeypatch):
    monkeypatch.delenv("DATA")
    assert load_spec(spec, source="/a/${B}").spec.source.path == {"train": ("/a/${B}",)}


@pytest.mark.parametrize("place", ["${TOWN}", "${SEED}", "${OUT:-out}", "${DATA}"])
def test_a_secret_is_refused_where_it_would_be_stored(spec, place):
    spec.write_text(SPEC.replace(place, "${STORE_SECRET}"))
    with pytest.raises(etl.SpecError, match=r"spec.yaml:\d: `STORE_SECRET` has the name of a secret") as caught:
        load_spec(spec)
    assert "CANARY" not in str(caught.value)


def test_a_secret_may_be_in_a_login_and_a_tokenizer_is_no_secret(spec, monkeypatch):
    monkeypatch.setenv("TOKENIZER", "a")
    monkeypatch.setenv("EOS_TOKEN", "b")
    text = SPEC.replace("${DATA}", "http://me:${STORE_SECRET}@127.0.0.1").replace("${TOWN}", "${TOKENIZER}${EOS_TOKEN}")
    spec.write_text(text)
    loaded = load_spec(spec).spec
    assert (loaded.source.path, loaded.filter) == ({"train": ("http://me:CANARY-1@127.0.0.1/raw",)}, ("town = 'ab'",))


def test_a_bare_variable_in_braces_gets_a_hint(spec):
    spec.write_text(SPEC.replace('"${STORE_SECRET}"', "${STORE_SECRET}"))
    with pytest.raises(etl.SpecError, match=r"spec.yaml:5: .* put a variable in quotes"):
        load_spec(spec)


def test_a_job_script_keeps_its_own_variables(spec):
    spec.write_text(SPEC + "cluster: {class: dask_jobqueue.SLURMCluster, options: {local_directory: '${SEED}/${JOB}'}}")
    assert load_spec(spec).spec.cluster.options == {"local_directory": "${SEED}/${JOB}"}


def test_init_escapes_what_only_looks_like_a_variable(tmp_path):
    write(tmp_path / "${raw}" / "rows.parquet", {"${price}": [n / 7 for n in range(50)]})
    result = etl.build(etl.init(tmp_path / "${raw}", tmp_path / "spec.yaml").spec)
    assert sum(split.rows for split in result.splits.values()) == 50


@given(st.text("${}:-a1 "))
def test_escaped_text_expands_to_itself(text):
    assert Variables(Problems("spec", {}), {}).expanded(escaped(text), ("output",)) == text


@given(st.text("'\"\\-/*;$ \na{}", min_size=1))
def test_a_value_within_a_query_s_quotes_stays_text(value):
    query = "select 'it''s ${V}' /* ' ${UNSET} */ as \"${V}\" -- ${UNSET}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("V", value)
        cursor = sqlite3.connect(":memory:").execute(
            Variables(problems := Problems("spec", {}), {}).expanded(query, ("source", "sql"))
        )
    assert (cursor.fetchall(), cursor.description[0][0], bool(problems)) == ([(f"it's {value}",)], value, False)
