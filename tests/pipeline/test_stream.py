"""`--limit`, `--stream`, and loaders that follow a build."""

import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.features.copy import CopyEncoder
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch
from etl.report.inspect.verify import verify
from etl.sources.base import BadRecord, Part, Records, Request
from etl.sources.chunks import read_file_range
from etl.sources.units import FileRange
from tests.paused import PausedBuild
from tests.reader.datasets import ids
from tests.tables import shard_bytes, spec_for, stored, write

ROWS = 1200
ID = {"id": {"type": "copy", "column": "id"}}
FEATURES = ID | {
    "x": {"type": "number", "column": "id"},
    "c": {"type": "category", "column": "c"},
    "items": {"type": "copy", "column": "items"},
}
KEYS = {"bucket": {"feature": "items", "count": 2}, "block_size": 1000}


@pytest.fixture(scope="module", autouse=True)
def small_units():
    """Segments are sized from units, in the driver: this makes the first one 100 rows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_rows=400))
        yield


def write_source(folder, kind="parquet"):
    for part in range(12):
        rows = [{"id": n, "c": n % 500, "items": [n] * (n % 7)} for n in range(100 * part, 100 * part + 100)]
        if kind == "parquet":
            write(folder / "raw" / f"{part:02}", pa.Table.from_pylist(rows))
        else:
            (folder / "raw").mkdir(exist_ok=True)
            (folder / "raw" / f"{part:02}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextmanager
def paused_build(folder, **keys):
    """A streaming build, as a function that has it commit one more segment."""
    with PausedBuild(spec_for(folder, ID, **keys), 1, stream=True) as run:
        yield lambda: run.advance(4)


@pytest.fixture(scope="module")
def streamed(tmp_path_factory, small_units):
    folder = tmp_path_factory.mktemp("streamed")
    write_source(folder)
    return etl.build(spec_for(folder, FEATURES, **KEYS), stream=True), folder


@given(st.lists(st.lists(st.booleans(), max_size=6), max_size=4), st.integers(0, 12), st.none() | st.integers(1, 12))
def test_a_stretch_counts_bad_records_with_the_good(batches, skip, take):
    class Source:
        def read(self, *_):
            numbers = iter(range(100))
            for batch in batches:
                own = [(next(numbers), good) for good in batch]
                positions = np.array([number for number, good in own if good], np.int64)
                bad = [BadRecord(number, "", "") for number, good in own if not good]
                yield Records(pa.record_batch({"n": positions}), positions, bad)

    found = list(read_file_range(Source(), FileRange(0, None, [Part(0, 1, 0)], skip, take), Request(pa.schema([]), 1)))
    assert all(records.rows["n"].to_pylist() == records.positions.tolist() for records in found)
    seen = sorted(n for records in found for n in [*records.positions, *(bad.position for bad in records.bad)])
    assert seen == list(range(sum(map(len, batches))))[skip:][:take]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_limit_reads_so_many_rows_from_across_the_source(tmp_path, kind):
    write_source(tmp_path, kind)
    for limit in (50, 1199, 5000):
        result = etl.build(spec_for(tmp_path, ID), limit=limit)
        rows = stored(etl.Dataset(result.uri))["id"].to_pylist()
        assert result.accounts.read == len(set(rows)) == min(limit, ROWS)
        assert {row // 300 for row in rows} == {0, 1, 2, 3}
    assert not etl.build(spec_for(tmp_path, ID), limit=5000).built
    assert etl.build(spec_for(tmp_path, ID)).built
    with pytest.raises(etl.InputError, match="holds a full build"):
        etl.build(spec_for(tmp_path, ID), limit=50)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_segments_grow_and_hold_every_row_once_in_the_split_that_it_would_have_anyway(tmp_path, kind):
    write_source(tmp_path, kind)
    split = {"fractions": {"train": 0.9, "test": 0.1}}
    data, plain = (
        etl.Dataset(etl.build(spec_for(tmp_path, ID, split=split, output=f"out-{stream}"), stream=stream).uri)
        for stream in (True, False)
    )
    sizes = [segment.accounts.read for segment in data.manifest.segments]
    assert sum(sizes) == ROWS
    assert sizes[0] < 150 < sizes[1] < sizes[2]
    assert all(stored(data, split, by="id").equals(stored(plain, split, by="id")) for split in data.splits)
    assert {row // 300 for row in stored(etl.Dataset(data.uri, version=1))["id"].to_pylist()} == {0, 1, 2, 3}


def test_the_fit_is_that_of_all_segments(streamed):
    result, folder = streamed
    data = etl.Dataset(result.uri)
    assert abs(data.features["x"].statistics["mean"][0] - ROWS / 2) < data.features["x"].statistics["std"][0]
    assert set(data.vocabulary("c")[3:]) == set(range(500))
    rows = stored(data, by="id")
    again = data.transform([{"id": n, "c": n % 500} for n in range(ROWS)])
    assert (again["x"].tolist(), again["c"].tolist()) == (rows["x"].to_pylist(), rows["c"].to_pylist())
    assert verify(data).ok
    assert not (folder / "out" / "_staging").exists()
    assert not etl.build(spec_for(folder, FEATURES, **KEYS), stream=True).built
    twin = etl.build(spec_for(folder, FEATURES, output="twin", **KEYS), stream=True, memory="700MiB")
    assert shard_bytes(etl.Dataset(twin.uri)) == shard_bytes(data)


def test_a_stream_keeps_a_late_class_and_its_source_can_grow(tmp_path):
    def add(part):
        rows = range(100 * part, 100 * part + 100)
        write(tmp_path / "raw" / f"{part:02}", {"id": rows, "y": ["rare" if n in (799, 1299) else "a" for n in rows]})

    spec = spec_for(tmp_path, ID | {"y": {"type": "label", "column": "y"}})
    for part in range(12):
        add(part)
    first = etl.build(spec, stream=True)
    assert (first.segments > 1, first.accounts.stored) == (True, ROWS)
    for part, stream in ((12, True), (13, False)):
        add(part)
        result = etl.build(spec, stream=stream)
        assert (result.records_read, result.changes.rows_in, result.changes.rows_out) == (100, 100, 0)
    rows = stored(etl.Dataset(result.uri), by="id")
    assert (rows["id"].to_pylist(), np.flatnonzero(rows["y"]).tolist()) == ([*range(1400)], [799, 1299])


def test_a_loader_trains_on_segments_as_they_land_in_the_order_that_a_latecomer_sees(tmp_path):
    write_source(tmp_path)
    started = threading.Event()

    def train():
        loader, seen = Batches(tmp_path / "out", batch_size=16, follow=True), []
        with pytest.raises(TypeError, match="follows a build"):
            len(loader)
        for batch in loader:
            seen.append(batch)
            started.set()
        return loader, seen

    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(train)
        with paused_build(tmp_path) as commit_one:
            assert commit_one() is None
            assert started.wait(60)
            with pytest.raises(etl.InputError, match="no version is complete yet"):
                etl.Dataset(tmp_path / "out")
            while commit_one() is None:
                pass
        loader, seen = trainer.result()
    assert sorted(ids(seen)) == list(range(ROWS))
    assert [batch.step for batch in seen] == list(range(len(seen)))
    assert ids(seen) == ids(Batches(tmp_path / "out", batch_size=16, follow=True))
    ordinary = Batches(tmp_path / "out", batch_size=16)
    ordinary.set_epoch(1)
    assert (len(loader), ids(loader)) == (len(ordinary), ids(ordinary))


def test_following_resumes_exactly_at_every_step_and_on_other_ranks(streamed):
    def loader(state=None, **options):
        made = Batches(streamed[0].uri, **{"batch_size": 64, "follow": True, **options})
        if state:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    reference = loader()
    steps = [(ids([batch]), reference.state_dict()) for batch in reference]
    second_epoch = ids(reference)
    assert {state["segment"] for _, state in steps} == {0, 1, 2, 3, None}
    for done, (_, state) in enumerate(steps[:-1], 1):
        rest = [row for rows, _ in steps[done:] for row in rows]
        assert ids(loader(state)) == rest
        if done % 4 == 0:
            ranks = [list(loader(state, batch_size=10, rank=rank, world_size=3)) for rank in range(3)]
            assert len({tuple(batch.bucket for batch in own) for own in ranks}) == 1
            assert Counter(row for own in ranks for row in ids(own)) == Counter(rest)
    assert ids(loader(steps[-1][1])) == second_epoch
    left_early = loader()
    assert ids(islice(left_early, 10)) + ids(left_early) == [row for rows, _ in steps for row in rows]
    left_early.set_epoch(0)
    assert ids(islice(left_early, 1)) == steps[0][0]
    left_early.set_epoch(1)
    assert ids(left_early) == second_epoch


def test_a_follower_reports_a_build_that_failed_died_or_was_replaced(tmp_path):
    write_source(tmp_path)

    def read(folder):
        seen = []
        with pytest.raises(etl.EtlError) as caught:
            seen.extend(Batches(tmp_path / folder, batch_size=16, follow=True, fetch=Fetch(silence_s=0.2)))
        return len(ids(seen)), str(caught.value).partition(": ")[2]

    assert read("out") == (0, "no dataset here, and no `etl build --stream` started within 0.2 s.")
    with paused_build(tmp_path) as commit_one:
        commit_one()
        # What `kill -9` leaves: a heartbeat that no longer changes.
        shutil.copytree(tmp_path / "out", tmp_path / "killed", ignore=shutil.ignore_patterns(".draft-*"))
    rows = etl.Dataset(tmp_path / "out", version=1).rows()
    assert read("out") == (rows, "the build failed after 1 segment. Its own output says why.")
    assert read("killed") == (rows, "the build has died after 1 segment: no sign of life for 0.2 s. Build again.")

    early = Batches(tmp_path / "out", batch_size=16, follow=True)
    assert etl.build(spec_for(tmp_path, ID)).version == 2
    with pytest.raises(etl.EtlError, match="another has written version 2"):
        list(early)
    assert len(Batches(tmp_path / "out", batch_size=16, follow=True)) == ROWS / 16
