"""What each release wrote, this one opens, resumes and builds on. `make.py` tells how the files came to be."""

import json
from collections import Counter

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.report.inspect.verify import verify
from etl.storage.file_names import WRITTEN
from tests.frozen.kinds import KINDS
from tests.frozen.later_kinds import LATER_KINDS
from tests.frozen.reading import RELEASES, STAMP_NS, checked_out, nearly, plain, read_all, transformed, vocabularies
from tests.pipeline.histories import splits_of
from tests.tables import shard_bytes, stored


def frozen(*kinds, releases=RELEASES, stratified=True):
    names = [*kinds, *(f"{kind}-stratified" for kind in kinds if stratified)]
    folders = [release / name for release in releases for name in names if (release / name).exists()]
    return pytest.mark.parametrize("folder", folders, ids=[f"{own.parent.name}-{own.name}" for own in folders])


# Only a build looks at how the rows were split.
EVERY_KIND = frozen(*KINDS, *LATER_KINDS, stratified=False)
FORMAT_1, FORMAT_2 = RELEASES[:2], RELEASES[2:]


def expected(folder):
    correct = with_flac_lengths if folder.parts[-2:] == ("0.1.0", "audio") else None
    return json.loads((folder / "expected.json").read_text(), object_hook=correct)


def with_flac_lengths(entry):
    """0.1.0 left out the lengths of a FLAC column beside another ragged one. `audio` holds the same clips."""
    return entry | {"flac_length": entry["audio_length"]} if "audio_length" in entry else entry


@EVERY_KIND
def test_it_reads_as_it_did(folder):
    found, then = read_all(etl.Dataset(folder / "dataset")), expected(folder)
    assert found == {key: then[key] for key in found}
    assert all(found["rows"].values())


@pytest.mark.slow
@EVERY_KIND
def test_it_verifies_and_can_be_inspected(folder):
    verdict = json.loads(CliRunner().invoke(app, ["verify", str(folder / "dataset"), "--json"]).stdout)
    assert (verdict["problems"], verdict["rows"]) == ([], sum(expected(folder)["rows"].values()))
    shown = CliRunner().invoke(app, ["inspect", str(folder / "dataset"), "--sample", "--batch-size", "4"])
    assert (shown.exit_code, "== Row 3" in shown.stdout) == (0, True)


@frozen(*sorted({*KINDS, *LATER_KINDS} - {"graph", "links"}), stratified=False)
def test_the_dataset_and_its_saved_state_encode_new_rows_as_they_did(folder):
    then = expected(folder)
    for fitted in (etl.Dataset(folder / "dataset"), etl.Preprocessor(folder / "fitted")):
        assert transformed(fitted, then["new_rows"], folder) == nearly(then["transformed"])


def test_clean_knows_the_name_of_every_file():
    datasets = [folder for release in RELEASES for folder in release.glob("*/dataset")]
    paths = [path.relative_to(own).as_posix() for own in datasets for path in own.glob("[!m]*/**/*.*")]
    assert len(paths) > 100
    assert [path for path in paths if not WRITTEN.fullmatch(path)] == []


@EVERY_KIND
def test_the_saved_state_has_its_vocabularies(folder):
    fitted, then = etl.Preprocessor(folder / "fitted"), expected(folder)
    assert (fitted.version, vocabularies(fitted)) == (then["version"], then["vocabularies"])


@EVERY_KIND
def test_a_saved_loader_state_resumes(folder):
    from etl.torch import Loader

    then = expected(folder)
    batches = etl.Dataset(folder / "dataset").batches("train", batch_size=2)
    batches.load_state_dict(then["state"])
    assert [plain(batch) for batch in batches] == then["resumed"] != []

    loader = Loader(folder / "dataset", "train", batch_size=2)
    loader.load_state_dict(then["state"])
    assert [plain({key: batch[key].numpy() for key in then["resumed"][0]}) for batch in loader] == then["resumed"]


@pytest.mark.slow
@frozen(*KINDS)
def test_its_source_and_spec_still_give_these_rows(folder, tmp_path):
    # Only the first version: a later one of those releases could hold "unknown" for a value that had an id.
    copy = checked_out(folder, tmp_path, STAMP_NS + 1)
    for path in [*copy.glob("raw/day-2.*"), *copy.glob("dataset/manifests/*2.json")]:
        path.unlink()
    (copy / "spec.json").write_text(json.dumps(json.loads((copy / "spec.json").read_text()) | {"update": "refit"}))
    assert etl.build(copy / "spec.json").segments_kept == 0
    then = read_all(etl.Dataset(folder / "dataset", 1)) | {"version": 2}
    assert read_all(etl.Dataset(copy / "dataset")) == nearly(then)


# Not audio: its list of clips names them where they were.
@frozen("table", "csv", "chat", "text", "graph", releases=FORMAT_1)
def test_a_build_finds_it_up_to_date(folder, tmp_path):
    result = etl.build(checked_out(folder, tmp_path) / "spec.json")
    assert (result.built, result.version) == (False, expected(folder)["version"])


@pytest.mark.slow
@frozen("table", releases=FORMAT_1)
@pytest.mark.parametrize("times_kept", [True, False])
def test_a_later_build_extends_it_and_keeps_ids_and_splits(folder, tmp_path, times_kept):
    """Files with other times, as after a checkout, count as changed: their rows are built again, to the same end."""
    copy = checked_out(folder, tmp_path, STAMP_NS + (not times_kept))
    KINDS["table"](copy, 3)
    result = etl.build(copy / "spec.json")
    old, new = etl.Dataset(folder / "dataset"), etl.Dataset(copy / "dataset")
    # Those releases did not record the values of held-out rows, so the first new id has all rows encoded again.
    assert (result.version, result.segments_kept, result.records_read) == (3, 0, 130)
    assert new.features["dense"].statistics == old.features["dense"].statistics
    for key, (values, _) in vocabularies(old).items():
        assert vocabularies(new)[key][0][: len(values)] == values

    raw = {row["row"]: row for row in pq.read_table(copy / "raw").to_pylist()}
    cities = new.vocabulary("sparse", "city")
    for split in old.splits:
        before, after = ({row["row"]: row for row in stored(data, split).to_pylist()} for data in (old, new))
        assert {number for number in after if number < 90} == set(before) < set(after)
        for number, row in before.items():
            assert all(
                now == then or then == 2 for now, then in zip(after[number]["sparse"], row["sparse"], strict=True)
            )
            assert (after[number]["dense"], after[number]["label"]) == (nearly(row["dense"]), row["label"])
        assert all(cities[row["sparse"][0]] in (None, raw[number]["city"]) for number, row in after.items())

    # The counts of the frozen segments are added to the new one's.
    counts = Counter(raw[number]["city"] for number in stored(new)["row"].to_pylist())
    found = dict(zip(cities[3:], new.frequencies("sparse", "city")[3:].tolist(), strict=True))
    assert found == {city: count for city, count in counts.items() if city and count >= 2}
    assert "town-90" in found
    older = etl.Dataset(copy / "dataset", vocabulary_version=1)
    assert older.vocabulary("sparse", "city") == etl.Dataset(folder / "dataset", 1).vocabulary("sparse", "city")


@pytest.mark.slow
@frozen("table", releases=FORMAT_1)
def test_a_renamed_file_keeps_its_splits_and_one_that_loses_a_row_is_fitted_afresh(folder, tmp_path):
    copy = checked_out(folder, tmp_path)
    path = (copy / "raw/day-1.parquet").rename(copy / "raw/first.parquet")
    assert etl.build(copy / "spec.json").changes.refitted == {}
    assert splits_of(etl.Dataset(copy / "dataset")) == splits_of(etl.Dataset(folder / "dataset"))
    assert not etl.build(copy / "spec.json").built
    pq.write_table(pq.read_table(path)[1:], path)
    assert "a file has lost rows" in etl.build(copy / "spec.json").changes.refitted["sparse"]


@pytest.mark.slow
@frozen("table", releases=FORMAT_1)
def test_its_rows_keep_their_splits_as_one_of_several_sources(folder, tmp_path):
    copy = checked_out(folder, tmp_path, STAMP_NS + 1)
    etl.build(copy / "spec.json")
    spec, rows = json.loads((copy / "spec.json").read_text()), pq.read_table(copy / "raw")
    pq.write_table(rows.drop_columns("row").append_column("row", [range(900, 900 + len(rows))]), copy / "more.parquet")
    spec["sources"] = {"new": "more.parquet", "old": spec.pop("source")}
    (copy / "spec.json").write_text(json.dumps(spec))
    assert etl.build(copy / "spec.json").changes.refitted == {}
    assert splits_of(etl.Dataset(folder / "dataset")).items() < splits_of(etl.Dataset(copy / "dataset")).items()


@pytest.mark.slow
@frozen("csv", "chat", "text", "audio", "graph", releases=FORMAT_1)
def test_a_later_build_of_any_kind_adds_rows_and_moves_none(folder, tmp_path):
    copy, kind = checked_out(folder, tmp_path), folder.name.partition("-")[0]
    KINDS[kind](copy, 3)
    if folder.parts[-2:] == ("0.1.0", "audio"):  # its spec names one manifest
        with (copy / "raw/manifest.jsonl").open("a") as manifest:
            manifest.write((copy / "raw/day-3.jsonl").read_text())
    result = etl.build(copy / "spec.json")
    old, new = etl.Dataset(folder / "dataset"), etl.Dataset(copy / "dataset")
    assert (result.version, new.manifest.accounts.kept > old.manifest.accounts.kept) == (old.version + 1, True)
    # A graph is rebuilt whole, and the frozen lists of clips name them where they were.
    if kind not in ("graph", "audio"):
        assert kind == "csv" or shard_bytes(old).items() < shard_bytes(new).items()
    for split in old.splits if "row" in old.features else ():
        assert set(stored(old, split)["row"].to_pylist()) <= set(stored(new, split)["row"].to_pylist())


@pytest.mark.slow
@frozen(*KINDS, *LATER_KINDS, releases=FORMAT_2)
def test_a_later_build_keeps_its_ids_and_has_the_rows_of_a_fresh_one(folder, tmp_path):
    copy, kind = checked_out(folder, tmp_path), folder.name.partition("-")[0]
    # Clips and pictures are listed where they were, and only a local benchmark counts by its content.
    if kind not in ("audio", "images", "decontaminated"):
        assert not etl.build(copy / "spec.json").built
    (KINDS | LATER_KINDS)[kind](copy, 3)
    result = etl.build(copy / "spec.json")
    old, new = etl.Dataset(folder / "dataset"), etl.Dataset(copy / "dataset")
    fresh = etl.Dataset(etl.build(copy / "spec.json", output=tmp_path / "fresh").uri)
    assert (result.version, verify(new).ok, result.changes.rows_in > 0) == (old.version + 1, True, True)
    assert new.manifest.accounts.kept == fresh.manifest.accounts.kept
    # Nodes are numbered by their names, and target means follow the training rows.
    assert result.changes.refitted.keys() <= {"walk", "mean"}
    for key, (values, _) in vocabularies(old).items():
        assert result.changes.refitted or vocabularies(new)[key][0][: len(values)] == values
    if folder.name.endswith("stratified"):
        assert splits_of(old).items() < splits_of(new).items()
    elif "row" in new.features:
        assert splits_of(new) == splits_of(fresh)
