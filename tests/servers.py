"""S3 (moto) and GCS servers on loopback, each in a process of its own, and fresh places to store a dataset.

`python -m tests.servers KIND` runs one, prints its port, and ends when its standard input closes.
"""

import logging
import os
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from http.server import HTTPServer

import tests.loopback  # noqa: F401
from etl.storage.store import Store
from tests.environments import ROOT

BUCKET = "etl-tests"


@dataclass(frozen=True)
class Root:
    """An empty prefix, and the storage options that reach it from any process."""

    kind: str
    uri: str
    options: dict = field(default_factory=dict)

    def child(self, name):
        return Root(self.kind, f"{self.uri}/{name}", self.options)

    def through(self, endpoint):
        """The same place, reached at another address."""
        return Root(self.kind, self.uri, {**self.options, "endpoint_url": endpoint})

    @property
    def store(self):
        return Store(self.uri, self.options)


def fresh_root(kind, endpoint):
    name = f"{BUCKET}/{uuid.uuid4().hex}"
    if kind == "s3":
        return Root(kind, f"s3://{name}", {"endpoint_url": endpoint, "key": "testing", "secret": "testing-secret"})
    return Root(kind, f"gs://{name}", {"endpoint_url": endpoint, "token": "anon"})


@contextmanager
def serving(module, *arguments, niceness=0):
    """Run a module that prints a port and lives as long as its standard input. Yields its address."""
    command = ["nice", f"-n{niceness}", sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def announce_and_wait(port):
    print(port, flush=True)
    sys.stdin.read()
    os._exit(0)


def _start_s3():
    import urllib.request

    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def one_writer(environ, respond):
        # moto checks If-None-Match and then stores, with no lock between the two.
        if "HTTP_IF_NONE_MATCH" not in environ:
            return application(environ, respond)
        with lock:
            return application(environ, respond)

    server = make_server("127.0.0.1", 0, one_writer, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    create = urllib.request.Request(f"http://127.0.0.1:{server.port}/{BUCKET}", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(create).close()
    return server.port


def _start_gcs():
    from gcp_storage_emulator.handlers import buckets, objects
    from gcp_storage_emulator.server import HANDLERS, RequestHandler
    from gcp_storage_emulator.storage import NotFound, Storage

    def insert_if_allowed(request, response, storage):
        """The emulator ignores `ifGenerationMatch=0`, with which GCS creates an object only if it is absent."""
        if request.query.get("ifGenerationMatch") == ["0"]:
            data = request.data
            name = request.query["name"][0] if "name" in request.query else data.get("meta", data)["name"]
            try:
                storage.get_file_obj(request.params["bucket_name"], name)
            except NotFound:
                pass
            else:
                response.status = HTTPStatus.PRECONDITION_FAILED
                response.json({"error": {"code": 412, "message": "Precondition Failed"}})
                return
        objects.insert(request, response, storage)

    for _, methods in HANDLERS:
        if methods.get("POST") is objects.insert:
            methods["POST"] = insert_if_allowed
    storage = Storage(use_memory_fs=True)
    buckets.create_bucket(BUCKET, storage)
    # One request at a time, as the emulator's storage has no locks; the others queue.
    HTTPServer.request_queue_size = 256
    server = HTTPServer(("127.0.0.1", 0), partial(RequestHandler, storage))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    announce_and_wait({"s3": _start_s3, "gcs": _start_gcs}[sys.argv[1]]())
