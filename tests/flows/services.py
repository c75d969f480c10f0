"""Servers for the tests of deployments, each a process on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from tests.servers import BUCKET, serving

PYTHON = [sys.executable, "-m"]


def eventually(probe, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if found := probe():
                return found
        time.sleep(0.5)
    raise TimeoutError


class Api(httpx.Client):
    """Prefect answers 503 while its SQLite file is locked, and expects its clients to ask again."""

    def send(self, request, **options):
        ask = super().send
        answer = eventually(lambda: (own := ask(request, **options)).status_code != 503 and own)
        assert answer.is_success or answer.status_code == 404, f"{request.url}: {answer.status_code} {answer.text}"
        return answer


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def service(command, folder, environment):
    """In a folder that is its own, for temporary files too."""
    folder.mkdir(parents=True, exist_ok=True)
    place = {"cwd": folder, "env": environment | {"TMPDIR": str(folder)}, "start_new_session": True}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **place) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def s3_server(folder):
    """The address of MinIO, or of moto where that is absent."""
    if not (minio := shutil.which("minio")):
        with serving("tests.servers", "s3", niceness=19) as endpoint:
            yield endpoint
        return
    (folder / "data" / BUCKET).mkdir(parents=True)
    address = f"127.0.0.1:{free_port()}"
    keys = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    command = [minio, "server", "data", "--address", address, "--certs-dir", "certs"]
    with service(command, folder, os.environ | keys):
        eventually(lambda: httpx.get(f"http://{address}/minio/health/cluster", trust_env=False).is_success)
        yield f"http://{address}"
