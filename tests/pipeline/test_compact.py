import json
import shutil
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.pipeline.compact import shards
from etl.pipeline.compact.choice import PILE, choose
from etl.pipeline.compact.command import run_compact
from etl.progress import Progress
from etl.reader.batches import Batches
from etl.report.inspect.verify import verify
from etl.storage import heartbeat, running
from etl.storage.manifest import Segment
from etl.storage.records import FileRef
from etl.storage.store import Store
from tests.frozen.kinds import KINDS
from tests.frozen.reading import FOLDER, checked_out, vocabularies
from tests.inline import PicklingExecutor, build_inline
from tests.paused import PausedBuild
from tests.tables import ROW, shard_bytes, spec_for, stored, write

FEATURES = ROW | {"c": {"type": "category", "column": "c"}, "x": {"type": "number", "column": "x"}}
SPLIT = {"fractions": {"train": 0.8, "test": 0.2}}
START = datetime(2024, 1, 1)


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 0.05)
    monkeypatch.setattr(running, "WATCH_S", 1.0)


def add(folder, night, rows=50, hours=24, value=None):
    row = np.arange(rows) + night * 1000
    at = [START + timedelta(hours=hours * (night + n / rows)) for n in range(rows)]
    write(folder / "raw" / f"{night:03}", {"row": row, "c": value or row % 5 + night, "x": row % 7, "at": at})


def nights(folder, count, rows=50, hours=24, **keys):
    spec = spec_for(folder, FEATURES, **keys)
    for night in range(count):
        add(folder, night, rows, hours)
        build_inline(spec)
    return spec


def contents(uri, version=None):
    """Each split's stored rows in any order, and all else that a reader is told."""
    data = etl.Dataset(uri, version)
    assert verify(data).ok
    rows = {split: Counter(map(repr, stored(data, split).to_pylist())) for split in data.splits}
    return rows, vocabularies(data), data.manifest.accounts, sorted(data.rejected_files())


def decoded(uri):
    data = etl.Dataset(uri)
    values, counts = data.vocabulary("c"), data.frequencies("c").tolist()
    rows = {(split, row["row"], values[row["c"]]) for split in data.splits for row in stored(data, split).to_pylist()}
    return rows, {value: count for value, count in zip(values, counts, strict=True) if count}


def fresh(spec):
    shutil.rmtree(output := spec["output"] + "-fresh", ignore_errors=True)
    return decoded(build_inline(spec | {"output": output}).uri)


@pytest.mark.parametrize(
    "held_bytes", [32 << 20, pytest.param(400, marks=pytest.mark.slow)], ids=["one pass", "several"]
)
def test_rows_splits_and_ids_stay_and_every_stretch_mixes_the_nights(tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(shards, "_HELD_BYTES", held_bytes)
    out = nights(tmp_path, 5, rows=400, split=SPLIT, shard_size="8KiB", block_size="1KiB")["output"]
    shutil.rmtree(tmp_path / "raw")
    result = etl.compact(out)
    assert (result.version, result.segments_before, result.segments) == (6, 5, 1)
    assert contents(out) == contents(out, 5)
    data = etl.Dataset(out)
    assert len(data.shards("train")) > 2
    assert all(len(set(part // 1000)) == 5 for part in np.array_split(stored(data)["row"].to_numpy(), 16))
    assert etl.compact(out).version == 6
    assert not (tmp_path / "out" / "_staging").exists()


def test_later_builds_add_to_it_and_correct_it_and_an_older_state_resumes(tmp_path):
    spec = nights(tmp_path, 3, split=SPLIT)
    whole, first = (Batches(spec["output"], batch_size=8) for _ in range(2))
    head, state = next(iter(first))["row"].tolist(), first.state_dict()
    (tmp_path / "spec").write_text(json.dumps(spec))
    assert "in 1 segment, down from 3" in CliRunner().invoke(app, ["compact", str(tmp_path / "spec")]).stdout
    resumed = Batches(spec["output"], batch_size=8)
    resumed.load_state_dict(state)
    assert [head, *(batch["row"].tolist() for batch in resumed)] == [batch["row"].tolist() for batch in whole]
    assert etl.write_report(spec["output"], tmp_path / "report.html").drift.segments_new == 0

    assert not build_inline(spec).built
    add(tmp_path, 3)
    assert build_inline(spec).records_read == 50
    assert decoded(spec["output"]) == fresh(spec)
    add(tmp_path, 1, value=[99] * 50)
    assert build_inline(spec).records_read == 150
    assert decoded(spec["output"]) == fresh(spec)


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_build_merges_what_has_piled_up(tmp_path, stream):
    spec = nights(tmp_path, PILE, split=SPLIT)
    add(tmp_path, PILE)
    result = build_inline(spec, stream=stream)
    assert (result.version, result.records_read, result.segments_kept, result.segments) == (PILE + 1, 50, 1, 2)
    assert f"Compaction merged {PILE} earlier segments into 1." in result.notes
    assert decoded(spec["output"]) == fresh(spec)
    assert verify(etl.Dataset(spec["output"])).ok


@pytest.mark.slow
@pytest.mark.parametrize("most_bytes", [50, 1 << 40])
def test_over_years_segments_stay_few_and_within_their_size_and_a_row_is_seldom_rewritten(most_bytes):
    sizes, written = [], 0
    for _ in range(1000):
        ref = {"size_bytes": 0, "checksum": ""}
        listed = {n: Segment(inputs=FileRef(path=str(n), **ref), source_bytes=size) for n, size in enumerate(sizes)}
        sets = choose(None, listed, None, most_bytes, everything=False)
        merged = [sum(sizes[place] for place in places) for places in sets]
        sizes = [size for n, size in enumerate(sizes) if not any(n in places for places in sets)] + merged + [1]
        written += sum(merged)
        assert max(sizes) <= most_bytes
        assert len(sizes) <= 3 * PILE + 2 * sum(sizes) / most_bytes
    assert written <= 4 * 1000


@pytest.mark.slow
def test_segments_that_leave_or_change_their_split_at_other_times_stay_apart(tmp_path):
    keys = {"retain": "64h", "split": {"time": "at", "last": {"test": "2h"}}}
    spec = spec_for(tmp_path, FEATURES, **keys)
    for hour in range(9):
        add(tmp_path, hour, hours=1)
        if hour >= 2:
            build_inline(spec)
    etl.compact(spec)
    spans = [segment.times["retain"] for segment in etl.Dataset(spec["output"]).manifest.segments]
    assert [round((last - first) / 3.6e9) for first, last in spans] == [2, 2, 2, 1, 1, 1]
    add(tmp_path, 67, hours=1)
    build_inline(spec, allow_shrink=True)
    assert decoded(spec["output"]) == fresh(spec)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "chat", "text", "audio"])
def test_every_kind_keeps_its_rows_in_their_buckets_and_builds_on(tmp_path, kind):
    for day in (1, 2):
        spec = {"source": "raw", "output": "out", "max_rejected": "50%"} | KINDS[kind](tmp_path, day)[0]
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        out = build_inline(tmp_path / "spec.json").uri
    assert run_compact(Store(out), None, PicklingExecutor(), Progress()).segments == 1
    assert contents(out) == contents(out, 2)

    def buckets(version):
        listed = [shard for segment in etl.Dataset(out, version).manifest.segments for shard in segment.shards]
        return Counter(shard.bucket for shard in listed for _ in range(shard.rows))

    assert buckets(3) == buckets(2)
    assert sum(1 for _ in etl.Dataset(out).batches(batch_size=1)) == etl.Dataset(out, 2).rows("train")
    assert not build_inline(tmp_path / "spec.json").built


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "text", "table-stratified"])
def test_a_dataset_of_an_earlier_release_builds_on_as_if_it_had_not_been_compacted(tmp_path, kind):
    ends = []
    for name in ("plain", "compacted"):
        copy = checked_out(FOLDER / "0.2.0" / kind, tmp_path / name)
        if name == "compacted":
            assert etl.compact(copy / "dataset").segments == 1 + ("stratified" in kind)
            assert contents(copy / "dataset") == contents(copy / "dataset", 2)
            assert not build_inline(copy / "spec.json").built
        KINDS[kind.partition("-")[0]](copy, 3)
        ends.append(contents(build_inline(copy / "spec.json").uri)[:2])
    assert ends[0] == ends[1]


@pytest.mark.slow
def test_a_change_in_a_joined_table_reaches_the_merged_segment(tmp_path):
    def prices(*values):
        write(tmp_path / "prices" / "all", {"c": [0, 6], "price": values})

    keys = {"tables": {"prices": str(tmp_path / "prices")}, "join": [{"table": "prices", "key": "c"}]}
    spec = spec_for(tmp_path, ROW | {"price": {"type": "copy", "column": "price"}}, **keys)
    prices(1, 2)
    for night in range(3):
        add(tmp_path, night, rows=5)
        build_inline(spec)
    assert etl.compact(spec).segments == 1
    add(tmp_path, 7, rows=5)
    assert build_inline(spec).records_read == 5
    prices(1, 3)
    assert build_inline(spec).records_read == 15
    rows = stored(etl.Dataset(spec["output"])).to_pylist()
    assert (len(rows), {row["row"]: row["price"] for row in rows if row["price"]}) == (20, {0: 1, 2004: 3})


class _Interrupted(PicklingExecutor):
    """Calls `action` once the merged shards are written."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def run(self, step, *arguments, **options):
        results = super().run(step, *arguments, **options)
        if step == "compact":
            self._action()
        return results


def test_a_kill_leaves_the_last_version_and_a_rerun_gives_the_same_bytes(tmp_path):
    out, killed = nights(tmp_path, 2)["output"], tmp_path / "killed"

    def copy():
        shutil.copytree(out, killed, ignore=shutil.ignore_patterns(".draft-*"))

    run_compact(Store(out), None, _Interrupted(copy), Progress())
    assert (etl.Dataset(killed).version, contents(killed)) == (2, contents(out, 2))
    etl.compact(killed)
    assert shard_bytes(etl.Dataset(killed)) == shard_bytes(etl.Dataset(out))
    assert not (killed / "_staging").exists()


def test_it_gives_way_to_a_build(tmp_path):
    spec, builds = nights(tmp_path, 2), []
    add(tmp_path, 2)
    with pytest.raises(etl.EtlError, match="a build has begun"):
        run_compact(Store(spec["output"]), None, _Interrupted(lambda: builds.append(PausedBuild(spec, 2))), Progress())
    with builds[0] as paused:
        with pytest.raises(etl.EtlError, match="a build is running"):
            etl.compact(spec)
        assert paused.advance(9).version == 3
    add(tmp_path, 3)
    with pytest.raises(etl.EtlError, match="version 4 was published meanwhile"):
        run_compact(Store(spec["output"]), None, _Interrupted(lambda: build_inline(spec)), Progress())
    assert decoded(spec["output"]) == fresh(spec)


def test_a_damaged_shard_is_named_and_not_copied(tmp_path):
    out = nights(tmp_path, 2)["output"]
    path = next(tmp_path.glob("out/shards/train/*"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(etl.DatasetError, match=path.name):
        etl.compact(out)
    assert etl.Dataset(out).version == 2
