"""A relay on loopback that holds each HTTP request back, and counts requests and bytes. It parses next to nothing,
so that gigabytes cost it little of the time that is being measured."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress

_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


class Relay:
    def __init__(self, endpoint, delay_s):
        host, port = endpoint.removeprefix("http://").split(":")
        self._upstream, self.delay_s = (host, int(port)), delay_s
        self._server = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._server.getsockname()[1]}"
        self.counts, self._lock = Counter(), threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near, far = self._server.accept()[0], socket.create_connection(self._upstream)
            for source, target, way in ((near, far, "bytes sent"), (far, near, "bytes fetched")):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass_on, args=(source, target, way), daemon=True).start()

    def _pass_on(self, source, target, way):
        buffer = bytearray(1 << 20)
        with suppress(OSError):
            while size := source.recv_into(buffer):
                begins = way == "bytes sent" and buffer.startswith(_METHODS, 0, size)
                with self._lock:
                    self.counts.update({way: size} | ({buffer[: buffer.index(b" ")].decode(): 1} if begins else {}))
                if begins:
                    time.sleep(self.delay_s)
                target.sendall(memoryview(buffer)[:size])
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()
