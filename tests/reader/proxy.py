"""An HTTP proxy on loopback that delays, fails or damages requests on their way to a test server.

`python -m tests.reader.proxy ENDPOINT DELAY_S` runs one that only delays.
"""

import http.client
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.servers import announce_and_wait


class Proxy(ThreadingHTTPServer):
    """`fault(path, range)` decides each request's fate: None, a status code, "stall", "flip", "cut", "short" or "gzip".

    An answer that is "cut" ends before its length. A "short" one gives no length, so that its end looks right.
    "gzip" adds the header of an object that was stored with that encoding.
    """

    request_queue_size = 256

    def __init__(self, endpoint, delay_s=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.delay_s = delay_s
        self.fault = lambda path, span: None
        self.shard_bytes = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        proxy = self.server
        time.sleep(proxy.delay_s)
        fate = proxy.fault(self.path, self.headers["Range"])
        if fate == "stall":
            proxy.closing.wait()
            self.close_connection = True
            return
        if isinstance(fate, int):
            self._answer(fate, [("Content-Length", "0")], b"")
            return
        with closing(http.client.HTTPConnection(proxy.upstream)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            response = connection.getresponse()
            body = response.read()
        if self.headers["Range"]:
            with proxy.lock:
                proxy.shard_bytes += len(body)
        if fate == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        elif fate in ("cut", "short"):
            body, self.close_connection = body[: len(body) // 2], True
        dropped = ("connection", "content-length", "x-amz-checksum") if fate == "short" else "connection"
        headers = [item for item in response.getheaders() if not item[0].lower().startswith(dropped)]
        added = {"short": [("Connection", "close")], "gzip": [("Content-Encoding", "gzip")]}.get(fate, [])
        self._answer(response.status, headers + added, body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _answer(self, status, headers, body):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


if __name__ == "__main__":
    announce_and_wait(Proxy(sys.argv[1], float(sys.argv[2])).server_port)
