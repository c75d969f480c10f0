"""A loopback web server with whichever abilities and faults a test gives it."""

import gzip
import json
import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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


@contextmanager
def serving_files():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.abilities, server.address = {}, (), f"http://127.0.0.1:{server.server_port}"
        server.faults, server.downloads = iter(()), 0
        server.handle_error = lambda *_: None  # a client may hang up early
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
