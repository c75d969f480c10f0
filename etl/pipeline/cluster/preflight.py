"""Check that an external cluster runs the same releases and code, and can reach the source and the output."""

import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from etl.errors import EtlError, listed
from etl.pipeline.cluster.connection import Connection
from etl.pipeline.cluster.executor import Check
from etl.pipeline.cluster.user_code import code_digests, has_same_code, user_modules
from etl.sources.copied.format import CopiedFile
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options
from etl.storage.store import Store

# Tasks are pickled, and the last two also decide the bytes of a shard.
_ON_SCHEDULER = ("etl", "distributed")
_ON_WORKERS = (*_ON_SCHEDULER, "numpy", "pyarrow")

Checks = dict[str, bytes]
"""Pickled checks, each under a name that is never used again."""

# In a worker: the checks that it has passed.
_passed: set[str] = set()


class WorkerPreflight:
    """Checks the workers that are there at the start, and each that joins later.

    Every task carries `checks` too, and makes those that are due first: Dask gives a new worker tasks at once.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.checks: Checks = {}
        self._asked: dict[str, str] = {}
        """By worker: the newest check that it was asked to make."""
        self._code: set[str] = set()
        found = connection.ask(partial(connection.client.run_on_scheduler, _releases(_ON_SCHEDULER)))
        if difference := _difference(_releases(_ON_SCHEDULER)(), found):
            raise EtlError(f"The Dask scheduler at {connection.address} {difference}")
        self.reset()

    def reset(self) -> None:
        """Keep only the check of releases. The others may look for files that a failed build removes."""
        self.checks, self._code = {}, set()
        self.require(partial(_has_releases, _releases(_ON_WORKERS)()))

    def require(self, check: Check) -> None:
        from distributed.protocol.pickle import dumps

        self.checks[uuid.uuid4().hex] = dumps(check)

    def require_code_of(self, task: object) -> None:
        """Require the same copy of the user's modules and plug-ins that the task refers to."""
        if modules := user_modules(task) - self._code:
            self._code |= modules
            self.require(partial(has_same_code, sorted(modules), code_digests(modules)))

    def check_workers(self) -> None:
        """Raise if a worker fails a check. No request is made unless a worker or a check is new."""
        newest = next(reversed(self.checks))
        due = {worker for worker in self._connection.threads if self._asked.get(worker) != newest}
        if new := due - self._asked.keys():
            releases = _releases(_ON_WORKERS)
            ours = releases()
            self._refuse({worker: _difference(ours, found) for worker, found in self._ask(new, releases).items()})
        if due:
            self._refuse(self._ask(due, partial(first_finding, self.checks)))
        self._asked.update(dict.fromkeys(due, newest))

    def _ask(self, workers: set[str], call: Callable[[], Any]) -> dict[str, Any]:
        answers = self._connection.ask_workers(call, workers)
        for worker, answer in answers.items():
            # An OSError is a worker that has died since, and will take no task.
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise EtlError(f"The worker at {worker} could not be checked: {type(answer).__name__}: {answer}")
        return {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}

    def _refuse(self, findings: Mapping[str, str | None]) -> None:
        if failed := sorted(worker for worker, finding in findings.items() if finding):
            others = f"\nAlso failing: {listed(failed[1:], 3)}." if failed[1:] else ""
            raise EtlError(f"The worker at {failed[0]} {findings[failed[0]]}{others}")


def first_finding(checks: Checks) -> str | None:
    """On a worker: what the first check that it fails has found."""
    for name, check in checks.items():
        try:
            if name not in _passed and (finding := pickle.loads(check)()):
                return finding
        except (ImportError, AttributeError) as error:
            return f"could not be checked: {error}. Install the same code everywhere."
        _passed.add(name)
    return None


def reaches_output(store: Store, written: str, folder: str) -> str | None:
    """Check that a worker sees `written`, a file that the driver has just made, and can write in `folder`."""
    try:
        store.size(written)
        probe = f"{folder}/reach-{uuid.uuid4().hex[:16]}"
        store.write(probe, b"", durable=False)
        store.remove(probe)
    except FileNotFoundError:
        return (
            f"does not see what the build writes to {store}. Workers share the output and nothing else: "
            "give a bucket, or a folder that is mounted at the same path everywhere."
        )
    except EtlError as error:
        return f"cannot write to the output. Check its credentials, mounts and network.\n{error}"
    return None


def reaches_source(files: Sequence[SourceFile], options: Options) -> str | None:
    # A copy lies in the output folder.
    for file in (file for file in files if not isinstance(file, CopiedFile)):
        try:
            file.read(0, 1, options)
        except FileNotFoundError:
            return (
                f"does not find the source file {file}. "
                "Put the source in a bucket, or in a folder that is mounted at the same path everywhere."
            )
        except EtlError as error:
            return f"cannot read the source. Check its credentials, mounts and network.\n{error}"
    return None


def _releases(modules: Sequence[str]) -> Callable[[], dict[str, str | None]]:
    # `releases` is nested and self-contained, so that it is pickled as code for a process that may lack this package.
    def releases():  # type: ignore[no-untyped-def]
        import importlib
        import sys

        found = {"Python": "{}.{}".format(*sys.version_info)}
        for module in modules:
            name = "shard-etl" if module == "etl" else module
            try:
                found[name] = importlib.import_module(module).__version__
            except (ImportError, AttributeError):
                found[name] = None
        return found

    return releases


def _has_releases(ours: Mapping[str, str | None]) -> str | None:
    return _difference(ours, _releases(_ON_WORKERS)())


def _difference(ours: Mapping[str, str | None], theirs: Mapping[str, str | None]) -> str | None:
    names = [name for name in ours if ours[name] != theirs[name]]
    if not names:
        return None
    there = " and ".join(f"{name} {theirs[name]}" if theirs[name] else f"no {name}" for name in names)
    here = " and ".join(f"{name} {ours[name]}" for name in names)
    return f"has {there}, and this build runs {here}. Install the same releases everywhere, and restart it."
