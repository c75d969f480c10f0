"""Faults that strike at a chosen operation on the store, in whichever process of a build makes it."""

import errno
import os
import signal
import threading
import uuid
from dataclasses import replace
from pathlib import Path

import fsspec

from etl.features.copy import CopyEncoder
from etl.storage import store
from etl.storage.draft import Draft
from etl.storage.filesystems import store_errors
from tests.inline import Bucket

KILLS = ["kill a worker", "kill the driver", "kill all"]
STORE_FAULTS = ["error", "outage", "cut answer", "lost acknowledgement"]
FAULTS = [None, *KILLS, *STORE_FAULTS]
FAILURE = "the store has failed on purpose"


class AtomicBucket(Bucket):
    """As in a real bucket, a writer that is killed leaves no part of an object."""

    protocol = "atomic"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("atomic://"))

    def pipe_file(self, path, value, mode="overwrite", **options):
        target = Path(self._strip_protocol(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        hidden = next(folder for folder in target.parents if folder.name == "out").with_name(uuid.uuid4().hex)
        hidden.write_bytes(value)
        try:
            (os.link if mode == "create" else os.replace)(hidden, target)
        finally:
            hidden.unlink(missing_ok=True)

    def put_file(self, source, target, **options):
        self.pipe_file(target, Path(self._strip_protocol(source)).read_bytes())

    def cp_file(self, source, target, **options):
        self.put_file(source, target)


fsspec.register_implementation("atomic", AtomicBucket, clobber=True)

_READS = {AtomicBucket: ["cat_file"]}
_WRITES = {
    AtomicBucket: ["pipe_file", "put_file", "cp_file", "rm_file"],
    Draft: ["publish", "link"],
    store.Store: ["adopt", "remove"],
}
_OTHERS = {AtomicBucket: ["find", "info"], store.Store: ["read", "size", "files", "ages"]}


class Trigger:
    """Shared by a build's processes. It has no lock, which a killed process would never release."""

    def __init__(self, context):
        self._fault, self._left, self._is_after, self._struck = (context.RawValue("q") for _ in range(4))

    def set(self, fault, operations=0, is_after=False):
        """The fault strikes the first operation that it can, once so many have passed."""
        self._left.value, self._is_after.value, self._struck.value = operations, is_after, False
        self._fault.value = FAULTS.index(fault)

    @property
    def has_struck(self):
        return bool(self._struck.value)

    @property
    def operations_over(self):
        return -self._left.value

    def install(self, patch, role):
        """In one process, which is a `worker`, a `driver`, or the `soak` itself."""
        within = threading.local()

        def wrapped(operation, kind):
            def call(owner, *arguments, **options):
                # In a bucket the faults lie below the store, where a driver's would.
                is_above = not getattr(getattr(owner, "_store", owner), "is_local", True)
                if is_above or getattr(within, "another", False):
                    return operation(owner, *arguments, **options)
                within.another = True
                try:
                    return self._strike(role, kind, lambda: operation(owner, *arguments, **options))
                finally:
                    within.another = False

            return call

        for kind, operations in {"read": _READS, "write": _WRITES, "other": _OTHERS}.items():
            for owner, names in operations.items():
                for name in names:
                    patch.setattr(owner, name, wrapped(getattr(owner, name), kind))
        # So that a few rows make several tasks of each kind.
        patch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_rows=60))
        for name in ("record.SPAN_BYTES", "signatures.SPAN_BYTES"):
            patch.setattr(f"etl.pipeline.dedup.{name}", 8000)
        # Nothing here cuts the power, and nothing runs beside `etl compact`.
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(os, "fdatasync", lambda _: None)
        patch.setattr("etl.storage.running.WATCH_S", 0)

    def _strike(self, role, kind, operation):
        self._left.value -= 1
        fault = FAULTS[self._fault.value]
        applies = {
            None: False,
            "kill a worker": role == "worker",
            "kill the driver": role == "driver",
            "kill all": role != "soak",
            "cut answer": kind == "read",
            "lost acknowledgement": kind == "write",
        }.get(fault, True)
        if not applies or self._left.value >= 0 or (self.has_struck and fault != "outage"):
            return operation()
        if fault == "cut answer":
            answer = operation()
            self._struck.value = len(answer) > 0
            return answer[: len(answer) // 2 if self._is_after.value else 0]
        self._struck.value = True
        try:
            if fault == "lost acknowledgement" or (fault in KILLS and self._is_after.value):
                operation()
        finally:
            if fault in KILLS:
                os.kill(os.getpid(), signal.SIGKILL)
        with store_errors("the store"):
            raise OSError(errno.EIO, FAILURE)
