"""The package at the lowest release of each dependency that pyproject.toml allows. Trainers pin old ones."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import etl
from tests.audio.sounds import built, corpus
from tests.benchmarks.clicks_data import clicks_table, spec_of
from tests.environments import ROOT, all_extras, lowest
from tests.floors_job import digest, reading
from tests.floors_sources import specs_by_extra
from tests.flows.services import s3_server
from tests.hub import serving_hub
from tests.inline import build_inline
from tests.oracles import LOWEST_EXTRAS, python_of
from tests.servers import fresh_root
from tests.soak.workloads import TABLE, rows_of
from tests.sources.copied_kinds import add_postgres
from tests.tables import spec_for, stored, write
from tests.text.talks import write_tokenizer
from tests.trainers.language import build_chats
from tests.web import serving_files

pytestmark = pytest.mark.slow
FEATURES = {
    "id": {"type": "copy", "column": "id"},
    "name": {"type": "copy", "column": "town"},
    "dense": {"type": "number", "columns": ["a", "id"], "indicator": True},
    "sparse": {"type": "category", "column": "town"},
    "hot": {"type": "category", "column": "town", "encoding": "one_hot"},
    "label": {"type": "label", "column": "odd"},
}


@pytest.fixture(scope="module")
def there():
    python = python_of("lowest")

    def run(*arguments, **variables):
        variables = os.environ | variables | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, env=variables)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("table"), np.arange(300)
    columns = {"id": ids, "a": np.where(ids % 9, ids / 7, np.nan), "town": [f"t{n % 5}" for n in ids], "odd": ids % 2}
    write(folder / "raw" / "rows.parquet", columns)
    etl.build(spec_for(folder, FEATURES, block_size=1000))
    return etl.Dataset(folder / "out")


def job(there, name, arguments, **variables):
    return json.loads(there("-m", "tests.floors_job", name, json.dumps(arguments), **variables))


def all_rows(uri):
    """As they are read, since an encoded clip names the release of its library."""
    data = etl.Dataset(uri)
    return {split: digest(data.batches(split, batch_size=16)) for split in data.splits}, data.manifest.accounts


def assert_same_builds(there, specs, folder, **variables):
    old = [[spec | {"output": str(folder / "old" / name)}] for name, spec in specs.items()]
    assert job(there, "building", old, **variables) == [1] * len(specs)
    for name, spec in specs.items():
        new = build_inline(spec | {"output": str(folder / "new" / name)})
        assert new.accounts.stored, name
        assert all_rows(folder / "old" / name) == all_rows(new.uri), name


def test_every_dependency_has_a_floor():
    assert [line for line in lowest(*all_extras()) if line.count("==") != 1 or "," in line] == []


def test_old_releases_read_the_same_batches_from_each_store(there, table, s3_endpoint, gcs_endpoint, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    chats = build_chats(tmp_path / "chats", tokenizer, 90, pack={"feature": "input_ids", "length": 128})
    manifest, _ = corpus(tmp_path / "clips", [0.1 + n / 100 for n in range(12)])
    speech = built(manifest, tmp_path / "speech", {"storage": "flac"})
    places = [[data.uri, {}] for data in (table, chats, speech)]
    for root in (fresh_root("s3", s3_endpoint), fresh_root("gcs", gcs_endpoint)):
        for path in (path for path in Path(table.uri).rglob("*") if path.is_file()):
            root.store.write(path.relative_to(table.uri).as_posix(), path.read_bytes())
        places.append([root.uri, root.options])
    assert job(there, "reading", places) == [reading(*place) for place in places]


def test_of_two_creates_under_old_releases_only_the_first_succeeds(there, gcs_endpoint, tmp_path):
    """Under an older botocore, s3fs drops the condition without a word."""
    with s3_server(tmp_path) as endpoint:
        places = [[root.uri, root.options] for root in (fresh_root("s3", endpoint), fresh_root("gcs", gcs_endpoint))]
        assert job(there, "creating", places) == [[True, False, "first"]] * 2
        write(tmp_path / "raw" / "rows.parquet", rows_of(0))
        specs = [spec_for(tmp_path, TABLE) | {"output": f"{uri}-out", "storage_options": own} for uri, own in places]
        assert job(there, "building", [[spec] for spec in specs]) == [1, 1]
        assert [etl.Dataset(own["output"], storage_options=own["storage_options"]).rows() for own in specs] == [60, 60]


@pytest.mark.install
def test_old_releases_decode_a_large_row_group_on_workers_that_compile_or_load_their_kernels(there, tmp_path):
    for number in range(2):
        write(tmp_path / "raw" / f"{number}.parquet", clicks_table(40_000 * number, 40_000 * (number + 1)))
    (path := tmp_path / "spec.yaml").write_text(json.dumps(spec_of(tmp_path / "raw", tmp_path / "new")))
    expected = all_rows(build_inline(path).uri)
    for run in ("first", "second"):
        there(
            "-m",
            "etl",
            "build",
            path,
            "--output",
            tmp_path / run,
            "--workers",
            2,
            NUMBA_CACHE_DIR=str(tmp_path / "cache"),
        )
        assert all_rows(tmp_path / run) == expected


@pytest.mark.install
def test_old_releases_of_each_extra_build_the_same_rows(there, tmp_path):
    with serving_files() as web, serving_hub() as hub:
        by_extra = specs_by_extra(tmp_path, web, hub)
        assert {*by_extra, "s3", "gcs"} == {"", *LOWEST_EXTRAS}
        specs = {f"{extra}{number}": spec for extra, own in by_extra.items() for number, spec in enumerate(own)}
        assert_same_builds(there, specs, tmp_path, HF_ENDPOINT=hub.endpoint)


@pytest.mark.install
def test_the_oldest_driver_reads_postgresql(there, postgres, tmp_path):
    spec = {"source": add_postgres(postgres, tmp_path, rows_of(0), cursor="row"), "features": TABLE}
    assert_same_builds(there, {"postgres": spec}, tmp_path)


def test_old_releases_pass_the_reader_s_own_tests(there, tmp_path):
    files = [f"tests/reader/test_{name}.py" for name in ("collate", "order", "state")]
    assert " passed" in there("-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", *files)


def test_old_releases_build_and_serve_the_same_rows(there, table, tmp_path):
    spec = spec_for(Path(table.uri).parent, FEATURES, output=tmp_path / "out", block_size=1000)
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    there("-m", "etl", "build", tmp_path / "spec.yaml", "--workers=1", "--memory=2GiB")
    assert stored(etl.Dataset(tmp_path / "out")) == stored(table)
    assert "dense" in there("-m", "etl", "inspect", tmp_path / "out")
    assert "--memory" in there("-m", "etl", "build", "--help")
    script = "import etl, sys; print(etl.Dataset(sys.argv[1]).transform({'a': 2, 'town': 't3'})['dense'].tolist())"
    assert json.loads(there("-c", script, table.uri)) == table.transform({"a": 2, "town": "t3"})["dense"].tolist()
