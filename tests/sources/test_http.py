"""Sources behind web servers of every ability, and objects that are served with `Content-Encoding: gzip`."""

import itertools
import random

import pytest

import etl
from etl.sources import http
from tests.inline import build_inline
from tests.sources.test_zip import zipped
from tests.tables import ROW, spec_for, stored, write
from tests.web import serving_files


@pytest.fixture
def server():
    with serving_files() as server:
        yield server


def csv_of(rows):
    chance = random.Random(0)
    return ("row,noise\n" + "".join(f"{row},{chance.getrandbits(60):x}z\n" for row in rows)).encode()


def rows_of(result):
    return stored(etl.Dataset(result.uri), by="row")["row"].to_pylist()


@pytest.mark.parametrize(
    "abilities",
    [
        (),
        ("ranges",),
        ("etag",),
        ("ranges", "etag"),
        ("gzip", "ranges", "etag"),
        ("no length",),
        ("no head", "ranges", "etag"),
    ],
    ids=str,
)
def test_a_file_is_read_and_a_change_of_equal_size_and_time_is_noticed(server, tmp_path, abilities):
    server.abilities, path = abilities, "/rows.csv?signature=a%2Fb%3D"
    spec = spec_for(tmp_path, ROW) | {"source": f"{server.address}/moved{path}"}
    for rows in (range(10_000, 18_000), range(20_000, 28_000)):
        server.files[path] = csv_of(rows)
        assert rows_of(build_inline(spec)) == list(rows)
        assert not build_inline(spec).built


@pytest.mark.parametrize("abilities", [(), ("ranges", "etag")], ids=str)
def test_parquet_files_are_read_by_workers(server, tmp_path, client, abilities):
    server.abilities = abilities
    for day in (0, 1):
        server.files[f"/{day}.parquet"] = write(tmp_path / "p", {"row": [2 * day, 2 * day + 1]}).read_bytes()
    spec = spec_for(tmp_path, ROW, [server.address + path for path in server.files])
    assert rows_of(etl.build(spec, client=client)) == [0, 1, 2, 3]


def test_an_absent_file_and_a_web_page_are_named(server, tmp_path):
    spec = spec_for(tmp_path, ROW) | {"source": f"{server.address}/rows.csv"}
    with pytest.raises(etl.InputError, match=r"rows.csv: no such file"):
        etl.plan(spec)
    server.files["/rows.csv"], server.abilities = b"<html>Sign in</html>\n", ("html",)
    with pytest.raises(etl.InputError, match="this is a web page"):
        etl.plan(spec)


def test_files_without_versions_are_downloaded_once_and_told_apart_by_their_queries(server, tmp_path):
    server.files = {f"/export?id={n}": csv_of([n, 10 + n]) for n in range(6)}
    spec = spec_for(tmp_path, ROW, [server.address + path for path in server.files])
    assert rows_of(build_inline(spec)) == [*range(6), *range(10, 16)]
    assert server.downloads == 6
    assert not build_inline(spec).built
    server.files["/export?id=0"] = csv_of([20, 21])
    assert rows_of(build_inline(spec)) == [*range(1, 6), *range(11, 16), 20, 21]


@pytest.mark.parametrize(
    ("served", "path", "rows"),
    [
        ("/a.zip?key=1", "/a.zip/y.csv?key=1", [3, 4]),
        ("/a.zip/content", None, [1, 2, 3, 4]),
        ("/get.php?id=7", None, [1, 2, 3, 4]),
    ],
)
def test_an_archive_is_read_whatever_its_address(server, tmp_path, served, path, rows):
    server.files[served] = zipped(None, {"x.csv": csv_of([1, 2]), "y.csv": csv_of([3, 4])})
    server.abilities = ("ranges", "etag")
    assert rows_of(build_inline(spec_for(tmp_path, ROW, [server.address + (path or served)]))) == rows
    assert server.downloads == 0


def test_a_busy_server_is_asked_again_and_a_refusal_or_a_cut_download_is_named(server, tmp_path, monkeypatch):
    monkeypatch.setattr(http, "_FIRST_WAIT_S", 0)
    server.files["/rows.csv"], spec = csv_of([1, 2]), spec_for(tmp_path, ROW, [f"{server.address}/rows.csv"])
    for status, message in [(403, "answered 403 Forbidden. Renew"), (503, "answered 503"), (200, "hung up before")]:
        server.faults = itertools.repeat(status)
        with pytest.raises(etl.EtlError, match=f"rows.csv: the server {message}"):
            etl.plan(spec)
    server.faults = iter([503, 200, 429])
    assert rows_of(build_inline(spec)) == [1, 2]


def test_a_gzip_object_in_gcs_gives_all_its_rows_or_none(server, tmp_path):
    server.files["/download/storage/v1/b/b/o/rows?alt=media"] = csv_of(range(2000))
    source = {"path": "gs://b/rows", "storage_options": {"endpoint_url": server.address, "token": "anon"}}
    spec = spec_for(tmp_path, ROW) | {"source": source}
    server.abilities = ("gzip", "inflates")
    with pytest.raises(etl.EtlError, match="Content-Encoding: gzip"):
        build_inline(spec)
    server.abilities = ("gzip", "ranges")
    assert rows_of(build_inline(spec)) == list(range(2000))
