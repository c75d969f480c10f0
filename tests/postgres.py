"""A PostgreSQL server on loopback, which asks for a password."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "CANARY-first"


def programs():
    """The folder of the server's programs, or None. Debian keeps them off the PATH."""
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in found if path), None)


@contextmanager
def postgres_server():
    """Yields the port. The user `postgres` has PASSWORD."""
    # The server refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:

        def run(program, *arguments):
            command = [programs() / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, capture_output=True)

        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        run("initdb", "--username=postgres", "--auth=md5", "--pwfile=password", "--no-sync", "--no-locale", "-EUTF8")
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        settings = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off -c timezone=Europe/Berlin"
        run("pg_ctl", "--wait", "--log=log", "-o", settings, "start")
        try:
            yield port
        finally:
            run("pg_ctl", "--mode=immediate", "stop")


def fresh_database(port):
    """The address of a new, empty database."""
    address, name = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}/", f"test_{uuid.uuid4().hex}"
    with connect(f"{address}postgres") as connection, connection.cursor() as cursor:
        cursor.execute(f"create database {name}")
    return address + name


def connect(address, autocommit=True):
    from adbc_driver_postgresql import dbapi

    return dbapi.connect(address, autocommit=autocommit)
