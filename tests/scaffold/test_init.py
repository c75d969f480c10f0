import json
import re
import subprocess
import sys
from datetime import datetime, timedelta

import jsonschema
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.scaffold.draft import Draft
from etl.spec.schema import json_schema
from etl.spec.yaml_file import read_yaml
from tests.environments import ROOT
from tests.tables import snapshot, write
from tests.text.peers import MODEL
from tests.text.talks import write_tokenizer


def content(path):
    return read_yaml(str(path), "spec")[0]


def test_columns_are_told_apart_and_the_spec_builds(tmp_path):
    chance, rows = np.random.default_rng(0), 400
    write(
        tmp_path / "shop" / "a.parquet",
        {
            "order_id": chance.permutation(10**6)[:rows],
            "token": [f"{n:x}" for n in chance.integers(2**60, size=rows)],
            "price": chance.normal(50, 5, rows),
            "views": chance.lognormal(2, 2, rows).round(),
            "store_id": chance.integers(5, size=rows),
            "colour": chance.choice(["red", "blue"], rows),
            "at": [datetime(2024, 1, 1) + timedelta(hours=n) for n in range(rows)],
            "born": [f"{n % 28 + 1:02}/03/1990" for n in range(rows)],
            "unsure": [f"{n % 12 + 1:02}/03/1990" for n in range(rows)],
            "tags": chance.choice(["a|b", "b", "c|a"], rows),
            "seen": [list(range(n % 4)) for n in range(rows)],
            "embedding": chance.normal(size=(rows, 4)).tolist(),
            "review": [f"it was as good as order {n} could be" for n in range(rows)],
            "user": [{"age": n % 70 * 1.5} for n in range(rows)],
            "empty": pa.nulls(rows),
            "same": [1] * rows,
            "bought": chance.random(rows) < 0.2,
        },
    )
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    result = etl.init(tmp_path / "shop", tmp_path / "shop.yaml", target="bought", tokenizer=tokenizer)
    types = {c: own["type"] for own in result.features.values() for c in own.get("columns") or [own["column"]]}
    assert types == {
        **dict.fromkeys(["price", "views", "user.age"], "number"),
        **dict.fromkeys(["store_id", "colour", "tags", "seen"], "category"),
        **{"at": "date", "born": "date", "embedding": "vector", "review": "text", "bought": "label"},
    }
    assert set(result.left_out) == {"order_id", "token", "unsure", "user", "empty", "same"}
    text = (tmp_path / "shop.yaml").read_text()
    assert text.count("# guess: ") == len(result.features) + 1
    assert all(f"#   {name}: {why[:20]}" in text for name, why in result.left_out.items())
    jsonschema.validate(content(tmp_path / "shop.yaml"), json.loads((tmp_path / ".shard-etl.schema.json").read_text()))
    built = etl.build(tmp_path / "shop.yaml")
    assert (built.accounts.stored, built.splits["validation"].rows) == (rows, 40)


@pytest.mark.slow
def test_two_commands_from_a_file_and_nothing_is_overwritten(tmp_path):
    def run(*arguments):
        return subprocess.run([sys.executable, "-m", "etl", *arguments], cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "sales.csv").write_text("Day;Amount;Kind\n01/02/2024;1,5;a\n02/02/2024;2,5;b\n")
    done = run("init", ".", "-o", "sales.yaml", "--target", "Kind")
    assert "Set `day_first: true`" in done.stdout
    assert json.loads(run("build", "sales.yaml", "--json", "--workers", "1").stdout)["accounts"]["stored"] == 2
    before = snapshot(tmp_path)
    again, wrong = run("init", "sales.csv"), run("init", "sales.csv", "-o", "b.yaml", "--target", "kind")
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)
    assert (wrong.returncode, "Did you mean `Kind`?" in wrong.stderr) == (2, True)
    assert snapshot(tmp_path) == before


@given(st.lists(st.text(min_size=1, max_size=150), min_size=1, max_size=5))
def test_any_column_name_stays_text_in_the_spec(tmp_path_factory, names):
    draft = Draft(source={"path": (names[0], names[-1])}, left_out=dict(zip(names, names, strict=True)))
    name = draft.add(names[0], {"type": "copy", "columns": names}, names[0])
    (path := tmp_path_factory.getbasetemp() / "names.yaml").write_text(draft.text([]))
    assert content(path) == {"source": {"path": names[0]}, "features": {name: {"type": "copy", "columns": names}}}


def test_the_schema_takes_real_specs_and_finds_slips():
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.check_schema(validator.schema)
    paths = [path for folder in ("docs", "infra/slurm") for path in (ROOT / folder).rglob("*.yaml")]
    specs = [content(path) for path in paths if path.name != "axolotl.yaml"]
    short = {"source": "raw", "output": "o", "filter": "a > 1", "shard_size": "8MiB", "max_rejected": 0.1}
    specs.append(short | {"features": {"a": {"type": "audio", "column": "a", "log_mel": True}}, "checks": {"drift": 1}})
    assert len(specs) > 4
    for spec in specs:
        validator.validate(spec)
    for slip in (
        {"featurs": {}},
        {"features": {"a": {"type": "number", "scael": 1}}},
        {"source": {"path": "p", "x": 1}},
    ):
        assert not validator.is_valid(specs[0] | slip)


REAL = {
    "csv": ["tables/adult/adult.data", "tables/adult/adult.test", "tables/criteo/*", "tables/taxi/*.csv", "csv/csvs/*"],
    "parquet": ["tables/taxi", "parquet-testing/**/*.parquet"],
    "json": ["text/*.json*", "audio/speech/an4"],
    "text": ["text/*.txt"],
    "edges": ["graphs/*", "graphs/cora/cora_edgelist.txt"],
    "clips": ["audio/fsdd", "audio/formats", "audio/speech/common_voice/clips"],
    **{name: [f"audio/speech/{name}"] for name in ("kaldi", "librispeech", "ljspeech")},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", REAL)
def test_init_then_build_works_on_real_data(tmp_path, real_data, kind):
    paths = [path for pattern in REAL[kind] for path in real_data.glob(pattern)]
    # That file has no rows.
    paths = [path for path in paths if path.name != "column_chunk_key_value_metadata.parquet"]
    assert len(paths) >= len(REAL[kind])
    for number, path in enumerate(paths):
        # The model's own template has no tool calls.
        tokenizer = write_tokenizer(tmp_path / "tools") if re.search("tool|agent", path.name) else MODEL
        result = etl.init(path, tmp_path / f"{number}.yaml", tokenizer=tokenizer if "text" in path.parts else None)
        accounts = etl.build(result.spec).accounts
        used = accounts.kept + accounts.filtered.get("duplicate edge, merged", 0)
        assert (result.format, used >= 0.98 * accounts.read > 0) == (kind, True), path


def test_clips_that_are_absent_are_a_clear_error(tmp_path, real_data):
    result = etl.init(real_data / "audio/speech/common_voice", tmp_path / "voice.yaml")
    with pytest.raises(etl.InputError, match=r"common_voice.tsv, line 2: .*\.mp3: no such file"):
        etl.build(result.spec)
