"""Later builds of several named sources."""

import pyarrow as pa
import pytest

import etl
from etl.errors import InputError
from tests.inline import build_inline
from tests.pipeline.corpora import (
    FEATURES,
    FRACTIONS,
    book_rows,
    built,
    changed,
    rows_of,
    shards_by_source,
    source_of,
    two_sources,
    web_rows,
    write_csv,
    write_lines,
)
from tests.tables import ROW, write


@pytest.fixture
def spec(tmp_path):
    return two_sources(tmp_path, split={"fractions": FRACTIONS})


def splits_of(data):
    return {row: split for split in data.splits for row in rows_of(data, split)}


def test_adding_changing_and_removing_a_source_builds_only_that_one(tmp_path, spec):
    first = built(spec)
    news = {"path": write_lines(tmp_path / "n.jsonl", [{"id": n, "row": 2000 + n, "x": n} for n in range(20)])}
    for entries, read in (({"news": news}, 20), ({"books": {"filter": "cents > 90"}}, 100), ({"books": None}, 0)):
        spec = changed(spec, **entries)
        planned = [(segment.source, segment.action) for segment in etl.plan(spec).segments if segment.action != "keep"]
        assert planned == [(*entries, {20: "add", 100: "rebuild", 0: "drop"}[read])]
        result = build_inline(spec)
        data = etl.Dataset(result.uri)
        assert (result.records_read, result.changes.refitted) == (read, {})
        assert shards_by_source(data)["web"] == shards_by_source(first)["web"]
        assert splits_of(data) == splits_of(built(spec | {"output": str(tmp_path / f"fresh-{read}")}))
        assert list(data.manifest.sources) == list(data.fitted_state.sources) == list(spec["sources"])
    assert not build_inline(spec).built


@pytest.mark.parametrize("update", ["extend", "refit"])
def test_a_changed_weight_is_a_version_with_the_same_shards(spec, update):
    first = built(spec := changed(spec | {"update": update}, web={"weight": 1}, books={"weight": 1}))
    spec = changed(spec, web={"weight": 3})
    assert (etl.plan(spec).version, etl.plan(spec).up_to_date, etl.plan(spec).files_to_read) == (2, False, 0)
    result = build_inline(spec)
    data = etl.Dataset(result.uri)
    assert (result.built, result.records_read, data.version, data.manifest.sources["web"].weight) == (True, 0, 2, 3)
    assert data.manifest.segments == first.manifest.segments
    assert not build_inline(spec).built


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "stratify"), [(["id", "row", "x"], None), (["row", "x"], None), (["x"], "odd")])
def test_naming_and_renaming_a_source_moves_no_row(tmp_path, spec, columns, stratify):
    """The rows are told apart by an id, by their content, and by their number among equal rows."""
    table = pa.table({"id": range(200), "row": range(200), "x": [n % 3 / 2 for n in range(200)]})
    write(tmp_path / "web" / "part-0.parquet", table.select(columns).append_column("index", table["row"]))
    spec |= {"derive": {"row": "index", "odd": "index % 2"}, "features": ROW | {"x": FEATURES["x"]}}
    spec = changed(spec, books={"derive": {"index": "number", "x": "cents / 1000"}})
    spec["split"] = {"fractions": FRACTIONS, "stratify": stratify}
    web, books = spec["sources"].values()
    single = {key: value for key, value in spec.items() if key != "sources"} | {"source": web}
    before = splits_of(built(single))
    for later in (spec | {"sources": {"books": books, "web": web}}, spec | {"sources": {"crawl": web}}, single):
        data = built(later)
        assert {row: split for row, split in splits_of(data).items() if row < 1000} == before
        assert data.manifest.changes.refitted == {}
        assert not build_inline(later).built


@pytest.mark.slow
def test_a_changed_rule_for_the_column_of_the_split_fits_afresh(spec):
    spec |= {"split": {"fractions": FRACTIONS, "by": "id"}}
    build_inline(spec)
    assert not build_inline(changed(spec, web={"derive": {"x": "x * 1.01"}})).changes.refitted
    refitted = build_inline(changed(spec, web={"derive": {"id": "id + 1"}})).changes.refitted
    assert refitted["x"] == "the rules of the source `web` for the split's columns have changed"


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "id"])
def test_a_file_that_moves_to_another_source_keeps_its_splits_or_fits_afresh(tmp_path, spec, by):
    """Each source's own rules make a group's column, so only an identity that both share is sure to stay."""
    spec["split"] |= {"by": by} if by else {}
    write(tmp_path / "web" / "more.parquet", pa.Table.from_pylist(web_rows(200, 250)))
    write(tmp_path / "news" / "part-0.parquet", pa.Table.from_pylist(web_rows(2000, 2050)))
    before = splits_of(built(spec := changed(spec, news={"path": str(tmp_path / "news")})))
    (tmp_path / "web" / "more.parquet").rename(tmp_path / "news" / "more.parquet")
    refitted = build_inline(spec).changes.refitted
    assert "more.parquet was trained on, and is in another source now" in refitted["x"] if by else not refitted
    assert splits_of(etl.Dataset(spec["output"])) == before


@pytest.mark.slow
def test_numbers_are_numbers_again_once_no_source_has_text(tmp_path, spec):
    spec |= {"features": {"id": {"type": "copy", "column": "id"}}}
    for entries, kind in (({"derive": {"id": "'b' || id"}}, pa.string()), ({"derive": {}}, pa.int64())):
        assert built(changed(spec, books=entries)).manifest.shard_schema.types == [kind]


@pytest.mark.slow
def test_a_wider_type_rebuilds_the_source_whose_rules_read_it(tmp_path, spec):
    first = built(spec)
    write_csv(tmp_path / "books" / "part-1.csv", [{"id": 100, "number": 1100, "cents": 0.5}])
    result = build_inline(spec)
    assert (result.records_read, result.changes.rebuilt) == (101, {"column `cents` of `books` holds double now": 1})
    assert shards_by_source(etl.Dataset(result.uri))["web"] == shards_by_source(first)["web"]


@pytest.mark.slow
def test_one_source_must_not_shrink_unnoticed(tmp_path, spec):
    build_inline(spec)
    write_csv(tmp_path / "books" / "part-0.csv", book_rows(0, 10))
    with pytest.raises(InputError, match="The source `books` would shrink from 100 records in version 1 to 10"):
        build_inline(spec)
    assert build_inline(spec, allow_shrink=True).sources["books"].read == 10


@pytest.mark.slow
def test_a_source_whose_files_have_lost_a_column_is_refused(tmp_path, spec):
    build_inline(spec)
    write(tmp_path / "web" / "part-0.parquet", pa.Table.from_pylist(web_rows()).drop_columns("x"))
    with pytest.raises(InputError, match="the source `web` has no column `x`"):
        build_inline(spec)


@pytest.mark.slow
def test_compaction_stays_within_a_source(tmp_path, spec):
    for day in range(3):
        write(tmp_path / "web" / f"{day}.parquet", pa.Table.from_pylist(web_rows(200 + day, 201 + day)))
        write_csv(tmp_path / "books" / f"{day}.csv", book_rows(100 + day, 101 + day))
        before = built(spec)
    assert etl.compact(spec["output"]).segments_before == 6
    data = etl.Dataset(spec["output"])
    assert (splits_of(data), data.source_accounts) == (splits_of(before), before.source_accounts)
    for source, paths in shards_by_source(data).items():
        rows = [row for path in paths for row in pa.ipc.open_file(data.store.uri(path)).read_all()["row"].to_pylist()]
        assert set(map(source_of, rows)) == {source}
    assert [segment.source for segment in data.manifest.segments] == ["web", "books"]
    assert not build_inline(spec).built
