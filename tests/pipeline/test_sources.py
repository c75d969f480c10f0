"""Several named sources in one build."""

from unittest.mock import Mock, patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import CheckError, InputError, SpecError
from etl.report.terminal.text import build_text
from etl.spec.load import load_spec
from tests.inline import build_inline
from tests.pipeline.corpora import (
    FEATURES,
    FRACTIONS,
    book_rows,
    built,
    changed,
    rows_of,
    source_of,
    two_sources,
    web_rows,
    write_csv,
    write_lines,
)
from tests.tables import ROW, rejected, shard_bytes, stored, write


def test_sources_share_one_fit_in_segments_of_their_own(tmp_path):
    result = build_inline(changed(two_sources(tmp_path), web={"weight": 0.7}, books={"weight": 0.3}))
    data = etl.Dataset(result.uri)
    table, x = stored(data, by="row"), np.r_[np.arange(200), np.arange(100)] / 10
    assert table["row"].to_pylist() == [*range(200), *range(1000, 1100)]
    np.testing.assert_allclose(table["x"], (x - x.mean()) / x.std(), atol=1e-5)
    assert data.decode("source", table["source"].to_numpy()) == ["web"] * 200 + ["books"] * 100
    assert {name: source.weight for name, source in data.manifest.sources.items()} == {"web": 0.7, "books": 0.3}
    for segment in data.manifest.segments:
        rows = pa.ipc.open_file(data.store.uri(segment.shards[0].path)).read_all()["row"].to_pylist()
        assert set(map(source_of, rows)) == {segment.source}
    assert "In `web`: The source's name hides its files' own column `source`" in build_text(result)


def test_own_rules_run_first_and_are_accounted_by_source(tmp_path):
    write_lines(tmp_path / "n.jsonl", [{"row": 2000 + n, "x": "abc"[n % 10 // 9 + (n == 9)]} for n in range(20)])
    spec = changed(
        two_sources(tmp_path, filter="source != 'books' or x >= 1", max_rejected=5),
        web={"filter": ["source = 'crawl'", "row % 4 > 0"]},
        news={"path": str(tmp_path / "n.jsonl"), "map": {"x": {"a": 1.0, "b": 2.0}}},
    )
    result = build_inline(spec)
    data = etl.Dataset(result.uri)
    accounts = {name: (own.read, own.kept, own.filtered, own.rejected) for name, own in data.source_accounts.items()}
    assert accounts == {
        "web": (200, 150, {"not row % 4 > 0": 50}, {}),
        "books": (100, 90, {"not (source != 'books' or x >= 1)": 10}, {}),
        "news": (20, 19, {}, {"unmapped value": 1}),
    }
    single = {"source": spec["sources"]["news"]["path"], "map": spec["sources"]["news"]["map"], "features": ROW}
    assert rejected(data) == rejected(built(single | {"output": str(tmp_path / "single")}))
    assert ["web", "200", "150", "0", "50"] in [line.split() for line in build_text(result).splitlines()]


def test_an_id_has_one_split_in_all_sources_and_its_own_place_in_the_shuffle(tmp_path):
    for name, first in (("web", 0), ("books", 1000)):
        write(tmp_path / name / "part-0.parquet", {"id": range(400), "row": range(first, first + 400)})
    spec = {"sources": {name: str(tmp_path / name) for name in ("web", "books")}, "features": ROW}
    data = built(spec | {"output": str(tmp_path / "out"), "split": {"fractions": FRACTIONS}})
    held_out = set(rows_of(data, "validation"))
    assert {n for n in held_out if n < 1000} == {n - 1000 for n in held_out if n >= 1000} != set()
    order = stored(data)["row"].to_numpy()
    both = set(order[order < 1000]) & set(order[order >= 1000] - 1000)
    assert [n for n in order if n in both] != [n - 1000 for n in order if n - 1000 in both]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"dedup": {"columns": ["text"]}}])
def test_an_equal_text_has_one_split_in_all_sources(tmp_path, keys):
    texts = [f"This is document number {n}, which is in both of the corpora." for n in range(60)]
    sources = {
        "web": {"path": str(write(tmp_path / "web.parquet", {"text": texts, "row": range(60)}))},
        "books": {"path": str(write(tmp_path / "b.parquet", {"body": texts, "row": range(60)}))},
    }
    sources["books"] |= {"derive": {"text": "body"}}
    spec = {"features": ROW, "split": {"fractions": FRACTIONS}, **keys}
    web, books = (built(spec | {"sources": {n: sources[n]}, "output": str(tmp_path / n)}) for n in sources)
    assert rows_of(web, "validation") == rows_of(books, "validation") != []


def test_two_sources_may_filter_one_folder_and_agree_on_splits(tmp_path):
    spec = two_sources(tmp_path, split={"fractions": FRACTIONS})
    web = spec["sources"]["web"]
    data = built(spec := spec | {"sources": {"all": web, "even": web | {"filter": "row % 2 = 0"}}})
    train, validation = rows_of(data), rows_of(data, "validation")
    assert sorted(train + validation) == sorted([*range(200), *range(0, 200, 2)])
    assert set(train).isdisjoint(validation)
    assert not build_inline(spec).built


def test_a_source_may_have_only_held_out_files(tmp_path):
    spec = two_sources(tmp_path)
    data = built(changed(spec, books={"path": {"test": spec["sources"]["books"]["path"]}}))
    assert (rows_of(data), rows_of(data, "test")) == ([*range(200)], [*range(1000, 1100)])


def test_source_decides_splits(tmp_path):
    data = built(two_sources(tmp_path, split={"column": "source", "values": {"train": "books", "test": "web"}}))
    assert (rows_of(data), rows_of(data, "test")) == ([*range(1000, 1100)], [*range(200)])
    data = built(two_sources(tmp_path, split={"fractions": FRACTIONS, "stratify": "source"}))
    assert np.bincount(np.array(rows_of(data, "validation")) // 1000).tolist() == [60, 30]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"features": {"c": {"type": "number", "column": "cents"}}}, "`web` has no column `cents`, which feature `c`"),
        ({"features": {"n": {"type": "number", "columns": ["x", "c*"]}}}, "`web` has no column `cents`"),
        ({"filter": "cents > 0"}, "`web` has no column `cents`, which the spec reads"),
        ({"split": {"fractions": FRACTIONS, "by": "number"}}, "`web` has no column `number`"),
    ],
)
def test_a_source_that_lacks_a_column_is_refused(tmp_path, keys, message):
    with pytest.raises(SpecError, match=message):
        build_inline(two_sources(tmp_path, **keys))
    assert not (tmp_path / "out").exists()


def test_no_pattern_takes_the_name_of_the_source(tmp_path):
    spec = two_sources(tmp_path, features={"all": {"type": "number", "columns": ["*"]}})
    spec = changed(spec, books=None, news={"path": write_lines(tmp_path / "n.jsonl", [{"id": 1, "row": 2, "x": 3}])})
    assert built(spec).features["all"].columns == ["id", "row", "x"]


def test_a_column_may_be_declared_empty(tmp_path):
    spec = two_sources(tmp_path, features=ROW | {"c": {"type": "number", "column": "cents"}})
    data = built(changed(spec, web={"derive": {"cents": "null"}}))
    assert [segment.missing for segment in data.manifest.segments] == [{"cents": 200}, {}]


def test_numbers_become_text_where_another_source_has_text_but_not_in_labels(tmp_path):
    spec = two_sources(tmp_path, features=ROW | {"id": {"type": "category", "column": "id"}})
    spec = changed(spec, news={"path": write_lines(tmp_path / "n.jsonl", [{"row": 2000, "id": "7"}])})
    data = built(spec)
    assert data.frequencies("id")[data.vocabulary("id").index("7")] == 3
    assert data.transform({"id": 7}, source="web")["id"] == data.transform({"id": "7"}, source="news")["id"]
    with pytest.raises(InputError, match="`id` holds int64 in `web` and text in another source"):
        build_inline(spec | {"features": {"y": {"type": "label", "column": "id"}}, "output": str(tmp_path / "y")})


def test_limits_on_rejections_hold_for_each_source(tmp_path):
    write(tmp_path / "web" / "more.parquet", pa.Table.from_pylist(web_rows(200, 5000)))
    rows = [{"row": 2000 + n, "x": "a" if n % 4 else "b"} for n in range(60)]
    news = {"path": write_lines(tmp_path / "n.jsonl", rows), "map": {"x": {"a": 1.0}}}
    spec = changed(two_sources(tmp_path), news=news)
    for keys in ({}, {"max_rejected": "5%"}):
        with pytest.raises(InputError, match="In the source `news`: 15 of 60 records"):
            build_inline(spec | keys)
    with pytest.raises(CheckError, match="in the source `news`, rejected: 25"):
        build_inline(spec | {"max_rejected": 20, "checks": {"rejected": "5%"}})


def test_a_sample_draws_on_every_source(tmp_path):
    spec = changed(two_sources(tmp_path), news={"path": write_lines(tmp_path / "n.jsonl", [{"row": 2000, "x": 1}])})
    data = built(changed(spec, web={"filter": "row % 2 = 0"}), limit=61)
    assert {name: own.read for name, own in data.source_accounts.items()} == {"web": 30, "books": 30, "news": 1}
    assert (data.version, data.rows()) == (1, 46)


@pytest.mark.slow
def test_a_stream_begins_with_every_source_and_resumes(tmp_path):
    spec = two_sources(tmp_path, features=ROW, checks={"records": [200_300, 200_300]})
    spec |= {"split": {"column": "source", "values": {"train": "books", "test": "web"}}}
    write(tmp_path / "web" / "more.parquet", {"id": range(100_000), "row": range(5000, 105_000)})
    write_csv(tmp_path / "books" / "more.csv", book_rows(200_000, 300_000))
    dying = Mock(side_effect=[None, KeyboardInterrupt])
    with patch("etl.pipeline.build.clear_after_commit", dying), pytest.raises(KeyboardInterrupt):
        build_inline(spec, stream=True)
    assert [segment.source for segment in etl.Dataset(spec["output"], 1).manifest.segments] == ["web", "books"]
    assert (
        build_inline(spec, stream=True).records_read < 200_300 - etl.Dataset(spec["output"], 1).manifest.accounts.read
    )
    data = etl.Dataset(spec["output"])
    assert [segment.source for segment in data.manifest.segments][:4] == ["web", "books", "web", "books"]
    for split, rows in (
        ("train", [*range(1000, 1100), *range(201_000, 301_000)]),
        ("test", [*range(200), *range(5000, 105_000)]),
    ):
        followed = data.batches(split, batch_size=1 << 14, follow=True)
        assert sorted(np.concatenate([batch["row"] for batch in followed])) == rows
    assert not build_inline(spec).built


@pytest.mark.slow
def test_joins_see_the_columns_that_each_source_makes(tmp_path):
    spec = changed(
        two_sources(tmp_path),
        web={"time": "id", "derive": {"user": "id % 3"}, "filter": "id < 150"},
        books={"time": "id", "derive": {"row": "number", "user": "cents % 3"}},
    )
    write(tmp_path / "rates.parquet", {"source": ["web", "books"], "rate": [2, 5]})
    spec |= {
        "tables": {"rates": str(tmp_path / "rates.parquet")},
        "join": [{"table": "rates", "key": "source"}],
        "aggregate": [{"table": "source", "key": "user", "columns": {"before": "count(*)"}}],
        "features": {name: {"type": "copy", "column": name} for name in ("row", "rate", "before")},
    }
    rows = [(n, n, n % 3, 2) for n in range(150)] + [(1000 + n, n, 10 * n % 3, 5) for n in range(100)]
    assert stored(built(spec), by="row").to_pylist() == [
        {"row": row, "rate": rate, "before": sum(other[1] < at and other[2] == user for other in rows)}
        for row, at, user, rate in rows
    ]


@pytest.mark.slow
def test_duplicates_across_sources_are_listed_in_the_terms_of_each_format(tmp_path):
    news = {"path": write_lines(tmp_path / "n.jsonl", [{"row": 2000 + n, "x": 1, "id": n} for n in (500, 5)])}
    data = built(changed(two_sources(tmp_path, dedup={"columns": ["id"]}), web={"filter": "id > 9"}, news=news))
    assert rows_of(data) == [*range(10, 200), *range(1000, 1010), 2500]
    listed = pq.read_table(data.duplicate_files()).to_pylist()
    places = [(row["unit"], row["row"], row["survivor_unit"], row["survivor_row"]) for row in listed]
    assert (places[0], places[-1]) == (("line", 12, "row", 10), ("line", 2, "line", 7))


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes_on_a_cluster(tmp_path, client):
    spec = changed(
        two_sources(tmp_path, split={"fractions": FRACTIONS}), web={"function": lambda rows: {"x": rows["id"]}}
    )
    etl.build(spec, client=client)
    assert shard_bytes(etl.Dataset(spec["output"])) == shard_bytes(built(spec | {"output": str(tmp_path / "again")}))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"web": {"weight": 1}}, "`web` has a `weight`, and `books` has none"),
        ({"web": {"weight": -1}, "books": {"weight": 1}}, "greater than or equal to 0"),
        ({"web": {"weight": 0}, "books": {"weight": 0}}, "every `weight` is 0"),
        ({"web": {"weight": 1}, "books": {"weight": 1, "path": {"test": "b"}}}, "its `weight` must be 0"),
        ({"web": {"path": {"dev": "a"}}, "books": {"path": {"test": "b"}}}, "a split named `train`"),
        ({"web": {"time": "id"}}, "all sources need the same `time`"),
        ({"web": {"wieght": 1}}, "unknown option `wieght` in `web`. Did you mean `weight`"),
        ({"web": {"downsample": {"keep": 0.5}}}, "it applies to all sources"),
        ({"web": {"derive": {"source": "'a'"}}}, "holds the source's name"),
        ({"web": {"derive": {"x": "y + 1"}}}, r"sources.web.derive.x: .*`y`"),
        ({"web": {"delimiter": ";"}}, "unknown option `delimiter` for the format parquet"),
        ({"web": {"filter": "url = 'https://a:hunter2@b.c/'"}}, "cannot hold a password"),
        ({"a/b": {"path": "a"}}, "use only letters"),
        ({"source": {"path": "a"}}, "Name the source differently"),
    ],
)
def test_faulty_entries_are_refused(tmp_path, entries, message):
    with pytest.raises(SpecError, match=message):
        build_inline(changed(two_sources(tmp_path), **entries))


def test_what_cannot_work_is_refused_while_planning(tmp_path):
    spec = two_sources(tmp_path)
    (tmp_path / "g.edgelist").write_text("a b\nb c\n")
    for faulty, message in (
        (spec | {"source": "raw"}, "give `source` or `sources`, not both"),
        (spec | {"sources": {}}, "`sources` is empty"),
        (changed(spec, g={"path": str(tmp_path / "g.edgelist"), "format": "edges"}), "Build it by itself"),
        (changed(spec, other={"path": {"test": str(tmp_path / "web")}}), "is in `train` of the source `web`"),
    ):
        with pytest.raises(InputError, match=message):
            build_inline(faulty)


def test_the_source_option_replaces_the_path_of_a_named_source(tmp_path):
    spec = two_sources(tmp_path)
    sources = load_spec(spec, source=f"books={tmp_path}/day=1").spec.sources
    assert (sources["books"].path, list(sources["books"].derive)) == ({"train": (f"{tmp_path}/day=1",)}, ["row", "x"])
    assert load_spec(changed(spec, books=None), source="/day=1").spec.sources["web"].path == {"train": ("/day=1",)}
    with pytest.raises(InputError, match=r"--source NAME=PATH. The names are `web`, `books`"):
        load_spec(spec, source="raw")


class TestTransform:
    @pytest.fixture
    def data(self, tmp_path):
        (tmp_path / "n.csv").write_text("Row;price\n2000;1,5\n2001;NA\n2002;2,25\n")
        news = {"path": str(tmp_path / "n.csv"), "derive": {"x": "2 * price"}}
        spec = two_sources(
            tmp_path, derive={"z": "x + 1"}, features=FEATURES | {"z": {"type": "number", "column": "z"}}
        )
        return built(changed(spec, news=news))

    def test_raw_rows_of_each_source_give_the_stored_ones(self, data, tmp_path):
        news = [{"Row": "2000", "price": "1.5"}, {"Row": "2001", "price": "NA"}, {"Row": 2002, "price": 2.25}]
        data.save_fitted(tmp_path / "fitted")
        fitted, table = etl.Preprocessor(tmp_path / "fitted"), stored(data, by="row")
        for name, rows, first in (("web", web_rows(), 0), ("books", book_rows(), 200), ("news", news, 300)):
            expected = {key: table[key].to_numpy()[first : first + len(rows)] for key in table.column_names}
            np.testing.assert_equal(fitted.transform(rows, source=name), expected)
            np.testing.assert_equal(fitted.transform(rows[0], source=name), {k: v[:1] for k, v in expected.items()})

    def test_rows_may_have_the_common_columns(self, data):
        expected = data.transform(book_rows(3, 4), source="books")
        np.testing.assert_equal(data.transform({"row": 1003, "x": 0.3, "source": "books"}), expected)
        np.testing.assert_equal(data.transform({"row": 1003, "x": 0.3}, source="books"), expected)

    def test_rows_that_need_their_source_are_refused_without_it(self, data):
        with pytest.raises(InputError, match=r"lack the column `row`.*source='books'"):
            data.transform(book_rows(3, 4))
        with pytest.raises(InputError, match="lack the column `source`"):
            data.transform({"row": 1, "x": 0.3})
        with pytest.raises(InputError, match=r"no source `book`. Did you mean `books`"):
            data.transform(book_rows(3, 4), source="book")
        with pytest.raises(InputError, match="the key `cent`, and lacks the column `cents`"):
            data.transform({"number": 1, "cent": 1}, source="books")

    def test_a_label_that_is_made_of_an_absent_column_is_left_out(self, tmp_path):
        spec = two_sources(tmp_path, features=ROW | {"y": {"type": "label", "column": "y"}})
        label = {"row": "id", "y": "case when cents > 50 then 1 else 0 end"}
        data = built(changed(spec, web={"derive": {"y": "id % 2"}}, books={"derive": label}))
        assert list(data.transform({"id": 3}, source="books")) == ["row"]
        assert data.decode("y", data.transform({"id": 3, "cents": 60}, source="books")["y"]) == [1]

    def test_a_function_of_a_source_must_be_passed(self, tmp_path):
        def halved(rows):
            return {"x": pa.compute.divide(rows["x"], 2.0)}

        data = built(changed(two_sources(tmp_path), web={"function": halved}))
        assert (
            data.transform(web_rows(9, 10), source="web", function=halved)["x"]
            == stored(data, by="row")["x"][9].as_py()
        )
        with pytest.raises(InputError, match="The source `web` was built with the function"):
            data.transform(web_rows(9, 10), source="web")
