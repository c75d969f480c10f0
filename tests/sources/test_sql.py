"""Queries, in SQLite and in a real PostgreSQL, against what the driver's own scan gives."""

import random
import sqlite3
import traceback
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.pipeline.build import run_build
from etl.pipeline.cluster import dispatch
from etl.report.inspect.verify import verify
from etl.sources.sql import query, ranges
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor, build_inline
from tests.postgres import PASSWORD, connect
from tests.tables import shard_bytes, snapshot, stored

SPLIT = {"fractions": {"train": 0.7, "test": 0.3}}


class Database:
    def __init__(self, address, folder):
        self.address, self.folder, self.is_postgres = address, folder, address.startswith("postgres")

    def run(self, *statements):
        with closing(self.connect()) as connection:
            for statement in statements:
                with closing(connection.cursor()) as cursor:
                    cursor.execute(statement)

    def scan(self, sql):
        with closing(self.connect()) as connection, closing(connection.cursor()) as cursor:
            cursor.execute(sql)
            return [dict(zip([c[0] for c in cursor.description], row, strict=True)) for row in cursor.fetchall()]

    def connect(self):
        return connect(self.address) if self.is_postgres else sqlite3.connect(self.address, isolation_level=None)

    def fill(self, ids, at=lambda n: n // 10):
        values = ", ".join(f"({n}, {at(n)}, 'w{n % 7}')" for n in ids).replace("None", "null")
        self.run("create table if not exists t (id bigint, at bigint, word text)", f"insert into t values {values}")

    def spec(self, sql="select * from t", names=("id", "at", "word"), output="out", cursor=None, **keys):
        source = {"sql": sql, "connection": self.address} | ({"cursor": cursor} if cursor else {})
        features = {name: {"type": "copy", "column": name} for name in names}
        return {"source": source, "output": str(self.folder / output), "features": features, **keys}


@pytest.fixture
def sqlite(tmp_path):
    return Database(str(tmp_path / "my shop?.db"), tmp_path)


@pytest.fixture
def pg(postgres, tmp_path):
    return Database(postgres, tmp_path)


@pytest.fixture(params=["sqlite", pytest.param("pg", marks=pytest.mark.slow)])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def transferred(monkeypatch):
    """The number of rows in each batch that the driver has given."""
    counts, run = [], query.run
    monkeypatch.setattr(query, "run", lambda *given: (counts.append(len(rows)) or rows for rows in run(*given)))
    return counts


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "PIECE_BYTES", 500)


def built(spec, **options):
    return etl.Dataset(build_inline(spec, **options).uri)


def all_rows(data):
    return pa.concat_tables(stored(data, split) for split in data.splits).sort_by("id").to_pylist()


def by_split(data):
    return {split: stored(data, split, by="id").to_pylist() for split in data.splits}


def fetched(data):
    return data.manifest.snapshots["source"]["fetched"]


def failure_of(spec, kind=etl.SpecError):
    with pytest.raises(kind) as caught:
        build_inline(spec)
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


POSTGRES_VALUES = {
    "'-12345678901234567890.123456789'::numeric": Decimal("-12345678901234567890.123456789"),
    "1e40::numeric + 0.5": Decimal("1" + "0" * 40 + ".5"),
    "0.00001::numeric(12, 5)": Decimal("0.00001"),
    "'NaN'::numeric": None,
    "'-Infinity'::numeric": float("-inf"),
    "array[1.25, null, 'NaN']::numeric[]": [Decimal("1.25"), None, None],
    "12.5::money": Decimal("12.5"),
    "2.5::price": Decimal("2.5"),
    "array[2.5::price]": [Decimal("2.5")],
    "'2024-03-31 02:59:59.999999+05:30'::timestamptz": datetime(2024, 3, 30, 21, 29, 59, 999999, UTC),
    "'2024-06-01 00:00'::timestamptz": datetime(2024, 5, 31, 22, tzinfo=UTC),
    "'0001-01-01 00:00:00.000001'::timestamp": datetime(1, 1, 1, 0, 0, 0, 1),
    "'infinity'::timestamptz": None,
    "array['-infinity', '1969-12-31']::date[]": [None, date(1969, 12, 31)],
    "'12:34:56.789'::time": time(12, 34, 56, 789000),
    "'-1 day 2 hours 0.000001 seconds'::interval": timedelta(days=-1, hours=2, microseconds=1),
    """'{"b": 1, "a": [null, "é"]}'::json""": '{"b": 1, "a": [null, "é"]}',
    """'{"b":1,"a":2}'::jsonb""": '{"a": 2, "b": 1}',
    "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "array['A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid]": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "array['a,b', null, '']": ["a,b", None, ""],
    "'{}'::int[]": [],
    "'glad'::mood": "glad",
    "'ab'::char(5)": "ab",
    "'192.0.2.1'::inet": "192.0.2.1",
    "4000000000::oid": 4000000000,
    "point(1, 2)": "(1,2)",
    "int4range(1, 5)": "[1,5)",
}


def test_postgres_gives_each_type_exactly_and_its_null(pg):
    pg.run("create type mood as enum ('sad', 'glad')", "create domain price as numeric(6, 2)")
    columns = ", ".join(f"case when id = 0 then {value} end as c{n}" for n, value in enumerate(POSTGRES_VALUES))
    names = [f"c{n}" for n in range(len(POSTGRES_VALUES))]
    values, nulls = all_rows(built(pg.spec(f"select {columns}, id from generate_series(0, 1) id", [*names, "id"])))
    assert dict(zip(POSTGRES_VALUES, map(values.get, names), strict=True)) == POSTGRES_VALUES
    assert nulls == dict.fromkeys(names) | {"id": 1}


def test_postgres_refuses_to_flatten_a_matrix(pg):
    assert "`m` holds an array of several dimensions" in failure_of(pg.spec("select array[[1, 2], [3, 4]] as m", ["m"]))


def test_later_decimals_with_more_digits_stay_exact(pg):
    pg.run("create table t (id int, x numeric)", "insert into t values (1, 1.5)")
    spec = pg.spec(names=["id", "x"], cursor="id")
    built(spec)
    pg.run("insert into t values (2, 123456.0001)")
    assert [row["x"] for row in all_rows(built(spec))] == [Decimal("1.5"), Decimal("123456.0001")]


def test_sqlite_finds_a_type_that_holds_every_value(sqlite, monkeypatch):
    monkeypatch.setattr("etl.sources.sql.sqlite.BATCH_BYTES", 50_000)
    sqlite.run(
        "create table t (id integer, whole integer, large, worded real, raw, never text, late text)",
        "with recursive n(i) as (select 0 union all select i + 1 from n where i < 3000) "
        "insert into t select i, i, 9007199254740993, 0.1 + 0.2, 'a', null, null from n",
        "insert into t values (3001, 0.5, 0.5, 'unknown', x'ff00', null, 'a' || char(0) || 'b')",
    )
    rows = all_rows(built(sqlite.spec(names=["id", "whole", "large", "worded", "raw", "late"])))
    assert len(rows) == 3002
    assert list(rows[7].values()) == [7, 7.0, "9007199254740993", "0.30000000000000004", b"a", None]
    assert list(rows[-1].values()) == [3001, 0.5, "0.5", "unknown", b"\xff\x00", "a\0b"]


@pytest.mark.slow
def test_sqlite_s_times_and_a_stray_word_among_numbers_are_read_as_in_a_csv_file(sqlite):
    values = ", ".join(
        f"({n}, '2024-01-{n % 28 + 1:02} 10:00:00', {n if n > 1 else repr('oops' * n)})" for n in range(280)
    )
    sqlite.run("create table t (id integer, at datetime, x real)", f"insert into t values {values}")
    spec = sqlite.spec(names=["id"], split={"time": "at", "cutoffs": {"test": "2024-01-28"}})
    spec["features"] |= {"x": {"type": "number", "column": "x"}, "day": {"type": "date", "column": "at"}}
    assert "column `x` holds text such as `oops`" in failure_of(spec)
    data = built(spec | {"map": {"x": {"oops": None}}})
    assert stored(data, "test", by="id")["id"].to_pylist() == list(range(27, 280, 28))
    assert data.manifest.accounts.kept == 280


def test_the_order_of_the_rows_changes_no_byte_and_makes_no_version(db):
    db.fill(range(300))
    sql = "select word, at % 2 as at, 1 as a, 1 as b, id from t order by {} limit 999; -- shuffled"
    first = built(db.spec(sql.format("random()"), split=SPLIT))
    assert not build_inline(db.spec(sql.format("id desc"), split=SPLIT)).built
    assert shard_bytes(built(db.spec(sql.format("random()"), output="again", split=SPLIT))) == shard_bytes(first)
    assert sorted(path.name for path in (db.folder / "out").iterdir()) == ["fitted", "inputs", "manifests", "shards"]
    assert not list((db.folder / "out").rglob("rows-*.parquet"))


def test_a_query_cannot_write(db):
    db.fill(range(3))
    statements = ["delete from t returning *", "select * from t; delete from t"]
    if db.is_postgres:
        db.run("create function wipe() returns int as 'delete from t; select 1' language sql")
        statements.append("select *, wipe() from t")
    for sql in statements:
        assert "spec.source.sql: `sql`: the database says" in failure_of(db.spec(sql))
    assert len(db.scan("select * from t")) == 3
    assert not (db.folder / "out").exists()


@pytest.mark.slow
def test_a_source_and_its_tables_are_read_at_one_moment(db, monkeypatch):
    db.run(*([] if db.is_postgres else ["pragma journal_mode = wal"]))
    db.fill(range(5))
    before, write = db.scan("select * from t order by id"), ranges.write_pieces
    monkeypatch.setattr(ranges, "write_pieces", lambda *given: (write(*given), db.run("update t set word = 'x'"))[0])
    table = {"sql": "select id, word from t", "connection": db.address}
    spec = db.spec("select id, at from t", tables={"words": table}, join=[{"table": "words", "key": "id"}])
    assert all_rows(built(spec)) == before != db.scan("select * from t order by id")


@pytest.mark.slow
def test_names_and_values_stay_text_in_the_queries_that_a_cursor_makes(db, monkeypatch):
    name, words = 'it\'s "a" -- name', ["a", "b'); --", "c\\", "d\\' or 1=1", "O'Hare"]
    db.run("""create table t (id int, "it's ""a"" -- name" text)""")
    monkeypatch.setenv("WORD", words[-1])
    spec = db.spec("""select * from t where "it's ""a"" -- name" <> '${WORD}'""", ["id"], cursor=name)
    for number, word in enumerate(words):
        db.run(f"insert into t values ({number}, '{word.replace(chr(39), chr(39) * 2)}')")
        data = built(spec)
        assert fetched(data) == 1
    assert (data.version, all_rows(data)) == (4, [{"id": n} for n in range(4)])


def test_a_cursor_fetches_little_and_loses_nothing(db, small_ranges):
    most_fetched = {
        "insert into t values (900, 19, 'equal to the last')": 31,
        "insert into t values (901, 99, 'new')": 1,
        "insert into t values (902, -5, 'before the first'), (903, null, 'no cursor')": 34,
        "update t set word = 'changed' where id = 77": 30,
        "update t set at = 100 where id = 77": 30,
        "delete from t where id = 127": 29,
    }
    db.fill(range(200), lambda n: None if n % 100 == 3 else n // 10)
    built(spec := db.spec(cursor="at"))
    for change, most in most_fetched.items():
        db.run(change)
        assert all_rows(data := built(spec)) == db.scan("select * from t order by id")
        assert 0 < fetched(data) <= most, change


def test_a_fetch_that_was_interrupted_goes_on_and_a_stream_reads_its_ranges(sqlite, small_ranges, monkeypatch):
    def two_ranges(*given):
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(write(*given))
        return written[-1]

    sqlite.fill(range(200))
    spec, written, write = sqlite.spec(cursor="at"), [], ranges.write_pieces
    with monkeypatch.context() as patch:
        patch.setattr(ranges, "write_pieces", two_ranges)
        with pytest.raises(KeyboardInterrupt):
            build_inline(spec)
    assert all_rows(data := built(spec, stream=True)) == sqlite.scan("select * from t order by id")
    assert fetched(data) == 200 - sum(piece.groups[0][0] for (piece,) in written)


def test_a_transaction_that_commits_late_is_not_lost(pg, transferred):
    pg.fill(range(3000))
    with connect(pg.address, autocommit=False) as slow, slow.cursor() as cursor:
        built(spec := pg.spec(cursor="id"))
        cursor.execute("insert into t values (3001, 0, 'late')")
        pg.fill([3000, 3002])
        assert len(all_rows(built(spec))) == 3002
        slow.commit()
    transferred.clear()
    assert all_rows(built(spec)) == pg.scan("select * from t order by id")
    assert sum(transferred) < 20


@pytest.mark.slow
def test_any_history_with_a_cursor_equals_a_fresh_build_without(db, small_ranges):
    draw, spec = random.Random(db.is_postgres), db.spec(cursor="at", split=SPLIT)
    db.fill(range(80))
    for step in range(1, 6):
        db.fill(range(100 * step, 100 * step + 9), lambda n: draw.choice([None, n // 10, draw.randrange(n // 10)]))
        at = draw.randrange(10 * step)
        db.run(
            draw.choice(["delete from t", "update t set at = at + 7", "update t set word = id"])
            + f" where at / 3 = {at // 3}"
        )
        data = built(spec)
        assert all_rows(data) == db.scan("select * from t order by id")
    assert by_split(data) == by_split(built(db.spec(output="fresh", split=SPLIT)))


@pytest.mark.slow
def test_stored_rows_are_encoded_again_from_the_copy_which_clean_keeps(db):
    db.fill(range(50))
    spec = db.spec(names=["id"], cursor="id")
    spec["features"]["at"] = {"type": "number", "column": "at"}
    built(spec)
    db.run("update t set at = at + 1")
    built(spec)
    etl.clean(spec["output"], keep=1, grace=0)
    [piece] = (db.folder / "out" / "inputs").glob("rows-*")
    assert pq.read_table(piece).to_pylist() == db.scan("select id, at from t order by id")
    # So far from the others that the scaler is fitted afresh, which shows only once the new rows are read.
    db.fill(range(50, 100), lambda n: 1000 + n)
    data = built(spec)
    assert (fetched(data), len(data.manifest.changes.refitted)) == (50, 1)
    expected = data.transform(db.scan("select * from t order by id"))["at"].tolist()
    assert [row["at"] for row in all_rows(data)] == expected
    assert verify(data).ok
    piece.unlink()
    assert not verify(data).ok
    assert fetched(built(db.spec(names=["id", "at"], cursor="id"))) == 50


def kept_columns(folder):
    return {tuple(pq.read_schema(path).names) for path in folder.rglob("rows-*.parquet")}


@pytest.mark.slow
@pytest.mark.parametrize("block", ["source", "sources", "tables"])
def test_a_cursor_keeps_only_the_columns_that_are_read(sqlite, small_ranges, block):
    def spec(*names):
        plain = sqlite.spec("select *, id || '@example.org' as email from t", names, cursor="at", split=SPLIT)
        query = plain.pop("source")
        if block != "tables":
            return plain | {block: query if block == "source" else {"shop": query}}
        join = [{"table": "shop", "key": "id", "unmatched": "filter"}]
        return plain | {"source": pa.table({"id": range(99)}), "tables": {"shop": query}, "join": join}

    def fetched_for(*names):
        etl.plan(spec(*names))
        data = built(spec(*names))
        assert all_rows(data) == sqlite.scan(f"select {', '.join(names)} from t order by id")
        etl.clean(data.uri, keep=1, grace=0)
        assert verify(data).ok
        return sum(read_at.get("fetched", 0) for read_at in data.manifest.snapshots.values())

    sqlite.fill(range(60))
    assert (fetched_for("id"), kept_columns(sqlite.folder)) == (60, {("id", "at")})
    sqlite.fill(range(60, 70))
    assert (fetched_for("id"), kept_columns(sqlite.folder)) == (10, {("id", "at")})
    assert (fetched_for("id", "word"), kept_columns(sqlite.folder)) == (70, {("id", "at", "word")})
    assert (fetched_for("id", "at"), kept_columns(sqlite.folder)) == (0, {("id", "at")})


@pytest.mark.slow
def test_a_cursor_keeps_what_splits_and_histories_read(sqlite):
    sqlite.fill(range(60))
    aggregate = [{"table": "source", "key": "one", "columns": {"words": "count(distinct word)"}}]
    spec = sqlite.spec("select *, 1 as one, 'x' as email from t", ["words"], cursor="at", split=SPLIT)
    spec |= {"source": spec["source"] | {"time": "at"}, "aggregate": aggregate}
    built(spec)
    sqlite.fill(range(60, 70))
    assert (fetched(built(spec)), kept_columns(sqlite.folder)) == (10, {("id", "at", "word", "one")})


def test_a_build_that_failed_resumes_without_fetching_again(db):
    class Failing(PicklingExecutor):
        def run(self, step, *arguments, **options):
            if step == "finish":
                raise etl.StoreError("the store is away")
            return super().run(step, *arguments, **options)

    db.fill(range(50))
    with pytest.raises(etl.StoreError, match="away"):
        run_build(load_spec(spec := db.spec(cursor="id" if db.is_postgres else None)), Failing())
    result = build_inline(spec)
    assert fetched(data := etl.Dataset(result.uri)) == 0
    assert "An earlier attempt had prepared 1 of 1 units." in result.notes
    assert all_rows(data) == db.scan("select * from t order by id")
    assert not (db.folder / "out" / "_staging").exists()


@pytest.mark.parametrize("cursor", [None, "id"])
def test_plan_fetches_a_sample_and_writes_nothing(db, monkeypatch, transferred, cursor):
    monkeypatch.setattr(ranges, "SAMPLE_ROWS", 20)
    db.fill(range(500))
    planned = etl.plan(spec := db.spec(cursor=cursor, split=SPLIT))
    assert [(segment.action, segment.records) for segment in planned.segments] == [("add", 500)]
    assert sum(transferred) < 50
    assert "Only a sample of `source` was read" in planned.notes[-1]
    assert not (db.folder / "out").exists()
    built(spec)
    before = snapshot(db.folder / "out")
    assert etl.plan(spec).up_to_date
    db.fill(range(500, 530))
    expected = [("keep", 500), ("add", 30)] if cursor else [("rebuild", 530)]
    assert [(segment.action, segment.records) for segment in etl.plan(spec).segments] == expected
    assert snapshot(db.folder / "out") == before


@pytest.mark.slow
def test_plan_fetches_few_wide_rows_and_follows_a_split_by_time(sqlite, monkeypatch, transferred):
    monkeypatch.setattr(ranges, "SAMPLE_BYTES", 20_000)
    sqlite.fill(range(500))
    split = {"time": "at", "last": {"test": 5}}
    spec = sqlite.spec("select *, hex(zeroblob(500)) as wide from t", cursor="at", split=split, retain=30)
    assert etl.plan(spec).segments[0].action == "add"
    assert sum(transferred) < 50
    built(spec)
    sqlite.fill(range(500, 600))
    assert not etl.plan(spec).up_to_date
    assert by_split(built(spec)) == by_split(built(spec | {"output": str(sqlite.folder / "fresh")}))


def test_a_sample_build_fetches_only_its_rows(pg):
    pg.fill(range(1000))
    data = built(pg.spec(), limit=50)
    ids = [row["id"] for row in all_rows(data)]
    assert (fetched(data), len(ids)) == (50, 50)
    assert ids[0] < 200 < 800 < ids[-1]


@pytest.mark.slow
def test_a_result_that_shrinks_stops_the_build_unless_the_query_has_changed(sqlite):
    sqlite.fill(range(50))
    built(sqlite.spec())
    sqlite.run("delete from t where id > 9")
    assert "would shrink from 50" in failure_of(sqlite.spec(), etl.InputError)
    assert len(all_rows(built(sqlite.spec("select * from t where true")))) == 10


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"sql": "select nope from t"}, "`sql`: the database says: no such column: nope."),
        ({"cursor": "idd"}, "`cursor`: the result has no column `idd`. Did you mean `id`?"),
        ({"connection": "absent.db"}, "neither a `postgresql://` address nor"),
        ({"connection": "mysql://me:CANARY@127.0.0.1/shop"}, "neither a `postgresql://` address nor"),
        ({"connection": None}, "a query needs `connection`"),
        ({"path": "raw"}, "a query takes no `path`"),
        ({"delimiter": ";"}, "unknown option `delimiter`"),
        ({"sql": "select cast(x'ff' as text) as id"}, "`id` holds text that is not UTF-8"),
    ],
)
def test_a_mistake_is_named(sqlite, source, message):
    sqlite.fill(range(3))
    spec = sqlite.spec()
    failure = failure_of(spec | {"source": spec["source"] | source})
    assert message in failure
    assert "CANARY" not in failure


def test_a_database_given_as_a_path_gets_advice(sqlite):
    sqlite.fill(range(3))
    assert "Give it as `connection`" in failure_of(sqlite.spec() | {"source": sqlite.address}, etl.InputError)


def test_secrets_reach_no_file_worker_or_page_and_a_new_password_rebuilds_nothing(pg, client, monkeypatch):
    pg.fill(range(50))
    role, sent, dumps = pg.address.rpartition("/")[2], [], dispatch.dumps
    pg.run(f"create role {role} login password '{PASSWORD}'", f"grant select on t to {role}")
    monkeypatch.setenv("SHOP_DB", pg.address.replace("postgres:", f"{role}:"))
    monkeypatch.setenv("PEPPER", "CANARY-pepper")
    monkeypatch.setattr(dispatch, "dumps", lambda task: sent.append(dumps(task)) or sent[-1])
    block = {"sql": "select id, md5(word || '${PEPPER}') as word from t", "connection": "${SHOP_DB}", "cursor": "id"}
    spec = pg.spec(tables={"words": block}, join=[{"table": "words", "key": "id"}])
    spec["source"] = {"sql": "select id, at from t", "connection": pg.address}
    result = etl.build(spec, client=client)
    assert len(all_rows(etl.Dataset(result.uri))) == 50
    etl.write_report(result.uri, pg.folder / "report.html")
    files = [path.read_bytes() for path in pg.folder.rglob("*") if path.is_file()]
    assert sent
    assert not [data for data in [*files, *sent, repr(load_spec(spec)).encode()] if b"CANARY" in data]

    pg.run(f"alter role {role} password 'CANARY-second'")
    assert "CANARY" not in (failure := failure_of(spec, etl.StoreError))
    assert "password authentication failed" in failure
    monkeypatch.setenv("SHOP_DB", pg.address.replace(f"postgres:{PASSWORD}", f"{role}:CANARY-second"))
    assert not build_inline(spec).built
    monkeypatch.setenv("PEPPER", "CANARY-other")
    assert build_inline(spec).built


def test_no_error_quotes_a_secret(pg, monkeypatch):
    monkeypatch.setenv("API_KEY", "CANARY-key")
    failure = failure_of(pg.spec("select '${API_KEY}'::int as id"))
    assert 'invalid input syntax for type integer: "${API_KEY}"' in failure
    assert "CANARY" not in failure
    # libpq refuses each of these before it connects.
    for address in ("postgresql://me:CAN%zzARY@127.0.0.1/a", "host=127.0.0.1 password=my CAN ARY"):
        spec = pg.spec() | {"source": {"sql": "select 1", "connection": address}}
        assert "CAN" not in failure_of(spec, etl.StoreError)


def test_a_failure_in_mid_result_publishes_nothing(pg):
    assert "division by zero" in failure_of(
        pg.spec("select 1 / (9999 - n) as id from generate_series(1, 9999) n", ["id"])
    )
    assert "two columns named `id`" in failure_of(pg.spec("select 1 as id, 2 as id", ["id"]))
    assert not (pg.folder / "out").exists()


def test_a_connection_that_breaks_in_mid_result_publishes_nothing(pg, monkeypatch):
    def after_a_batch(batches, store):
        next(batches)
        pg.run(
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where datname = current_database() and pid <> pg_backend_pid()"
        )
        return write(batches, store)

    write = ranges.write_pieces
    monkeypatch.setattr(ranges, "write_pieces", after_a_batch)
    spec = pg.spec("select id, repeat('x', 9999) as word from generate_series(1, 3000) id", ["id"])
    assert "The database of `source` failed" in failure_of(spec, etl.StoreError)
    assert not (pg.folder / "out").exists()


@pytest.mark.slow
def test_init_writes_a_spec_that_builds_and_holds_no_password(db, monkeypatch):
    db.fill(range(200))
    monkeypatch.chdir(db.folder)
    monkeypatch.setenv("SHOP_DB", db.address)
    connection = "${SHOP_DB}" if db.is_postgres else db.address
    result = CliRunner().invoke(app, ["init", connection, "--sql", "select *\nfrom t", "-o", "specs/shop.yaml"])
    assert result.exit_code == 0, result.output
    assert "CANARY" not in (db.folder / "specs" / "shop.yaml").read_text()
    assert built("specs/shop.yaml").manifest.accounts.read == 200
    with pytest.raises(etl.InputError, match="no place for a password"):
        etl.init("postgresql://me:CANARY@127.0.0.1/shop", sql="select 1")


@pytest.mark.slow
def test_a_bucket_holds_the_copy(sqlite, store_root):
    sqlite.fill(range(20))
    spec = sqlite.spec(cursor="id") | {"output": store_root.uri, "storage_options": store_root.options}
    build_inline(spec)
    sqlite.fill(range(20, 25))
    build_inline(spec)
    data = etl.Dataset(store_root.uri, storage_options=store_root.options)
    assert (fetched(data), store_root.store.files("_staging")) == (5, [])
    assert sorted(n for batch in data.batches(batch_size=9) for n in batch["id"].tolist()) == list(range(25))


@pytest.mark.slow
def test_queries_and_frames_serve_as_sources_and_as_benchmarks(sqlite):
    sqlite.fill(range(14))
    query = {"sql": "select id, word from t", "connection": sqlite.address, "cursor": "id"}
    spec = {key: value for key, value in sqlite.spec(names=["id", "source"]).items() if key != "source"}
    spec["sources"] = {"shop": query, "notes": pa.table({"id": [20, 21], "word": ["w0", "w1"]})}
    against = [query | {"sql": "select 0 as id, 'w0' as item"}, pa.table({"item": ["w2"]})]
    spec["decontaminate"] = {"column": "word", "against": against}
    expected = [{"id": n, "source": "shop"} for n in range(14) if n % 7 not in (0, 2)] + [{"id": 21, "source": "notes"}]
    assert all_rows(built(spec)) == expected
    assert etl.plan(spec).up_to_date
    assert not build_inline(spec).built
    sqlite.fill([22])
    assert [segment.action for segment in etl.plan(spec).segments] == ["keep", "keep", "add"]
    assert all_rows(data := built(spec)) == [*expected, {"id": 22, "source": "shop"}]
    assert data.manifest.snapshots["sources.shop"]["fetched"] == 1
