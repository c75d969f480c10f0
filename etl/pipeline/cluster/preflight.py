"""Check that an external cluster runs the same releases, and can reach the source and the output."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from etl.errors import EtlError, listed
from etl.pipeline.cluster.connection import Connection
from etl.pipeline.cluster.executor import Check
from etl.sources.copied.format import CopiedFile
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options
from etl.storage.store import Store

# Tasks are pickled, and the last two also decide the bytes of a shard.
_ON_SCHEDULER = ("etl", "distributed")
_ON_WORKERS = (*_ON_SCHEDULER, "numpy", "pyarrow")


class WorkerPreflight:
    """Checks the workers that are there at the start, and each that joins later."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._checks: list[Check] = []
        self._passed: dict[str, int] = {}
        """How many of `_checks` each worker has passed. Its releases are checked before those."""
        found = connection.ask(partial(connection.client.run_on_scheduler, _releases(_ON_SCHEDULER)))
        if difference := _difference(_releases(_ON_SCHEDULER)(), found):
            raise EtlError(f"The Dask scheduler at {connection.address} {difference}")

    def require(self, check: Check) -> None:
        self._checks.append(check)

    def check_workers(self) -> None:
        """Raise if a worker fails a check. No request is made unless a worker or a check is new."""
        due = [worker for worker in self._connection.threads if self._passed.get(worker) != len(self._checks)]
        if new := [worker for worker in due if worker not in self._passed]:
            releases = _releases(_ON_WORKERS)
            ours = releases()
            self._refuse({worker: _difference(ours, found) for worker, found in self._ask(new, releases).items()})
        for number, check in enumerate(self._checks if due else ()):
            self._refuse(self._ask([worker for worker in due if self._passed.get(worker, 0) <= number], check))
        self._passed.update(dict.fromkeys(due, len(self._checks)))

    def _ask(self, workers: list[str], call: Callable[[], Any]) -> dict[str, Any]:
        if not workers:
            return {}
        answers = self._connection.ask(partial(self._connection.client.run, call, workers=workers, on_error="return"))
        for worker, answer in answers.items():
            # An OSError is a worker that has died since, and will take no task.
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise EtlError(f"The worker at {worker} could not be checked: {type(answer).__name__}: {answer}")
        return {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}

    def _refuse(self, findings: Mapping[str, str | None]) -> None:
        if failed := sorted(worker for worker, finding in findings.items() if finding):
            others = f"\nAlso failing: {listed(failed[1:], 3)}." if failed[1:] else ""
            raise EtlError(f"The worker at {failed[0]} {findings[failed[0]]}{others}")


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


def _difference(ours: Mapping[str, str | None], theirs: Mapping[str, str | None]) -> str | None:
    names = [name for name in ours if ours[name] != theirs[name]]
    if not names:
        return None
    there = " and ".join(f"{name} {theirs[name]}" if theirs[name] else f"no {name}" for name in names)
    here = " and ".join(f"{name} {ours[name]}" for name in names)
    return f"has {there}, and this build runs {here}. Install the same releases everywhere, and restart it."
