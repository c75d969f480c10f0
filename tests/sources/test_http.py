"""Sources behind web servers of every ability, and objects that are served with `Content-Encoding: gzip`."""

import gzip
import itertools
import json
import random
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import etl
from etl.sources import http
from tests.inline import build_inline
from tests.sources.test_zip import zipped
from tests.tables import ROW, spec_for, stored, write


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        server, status, headers = self.server, 200, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        body = server.files.get(self.path)
        if body is None and self.path.startswith("/storage/v1/b/b/o"):
            return self.gcs_listing()
        if self.path.startswith("/moved/"):
            return self.send(302, {"Location": self.path.removeprefix("/moved"), "Content-Length": 0}, b"")
        if "no head" in server.abilities and self.command == "HEAD":
            return self.send(403, {"Content-Length": 0}, b"")
        if self.command == "GET" and (fault := next(server.faults, None)):
            return self.send(fault, {"Content-Length": len(body) * (fault == 200)}, body[:-5] * (fault == 200))
        if body is None:
            status, body = 404, b""
        server.downloads += status == 200 and self.command == "GET" and not self.headers["Range"]
        if "gzip" in server.abilities:
            body, headers["Content-Encoding"] = gzip.compress(body, mtime=0), "gzip"
        if "etag" in server.abilities:
            headers["ETag"] = f'"{zlib.crc32(body)}"'
        if "html" in server.abilities:
            headers["Content-Type"] = "text/html"
        if "ranges" in server.abilities and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
        if "inflates" in server.abilities:
            body = gzip.decompress(body)
            del headers["Content-Encoding"]
        if "no length" not in server.abilities:
            headers["Content-Length"] = len(body)
        return self.send(status, headers, body)

    def gcs_listing(self):
        [body] = self.server.files.values()
        item = {"name": "rows", "bucket": "b", "size": len(gzip.compress(body)), "generation": "1"}
        answer = item if self.path.startswith("/storage/v1/b/b/o/") else {"kind": "storage#objects", "items": [item]}
        data = json.dumps(answer).encode()
        return self.send(200, {"Content-Type": "application/json", "Content-Length": len(data)}, data)

    def send(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.abilities, server.address = {}, (), f"http://127.0.0.1:{server.server_port}"
        server.faults, server.downloads = iter(()), 0
        server.handle_error = lambda *_: None  # a client may hang up early
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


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
