"""What keeps a flow's runs in order: one at a time on a dataset, a time limit, and marking the dead ones as crashed.

A deployment has no concurrency limit of Prefect's. The server keeps a slot in its database and the lease that frees
the slot in memory, so after a restart during a run it would cancel every later run.
"""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Crashed, Failed
from prefect.utilities.timeout import timeout

from etl.errors import EtlError
from etl.pipeline.output import absent_folders, newest_manifests, remove_empty
from etl.report.terminal.text import printable
from etl.spec.schedule_options import seconds_of
from etl.storage.store import Store, checksum
from etl.storage.turns import Turn

from .artifacts import server_errors_ignored

# How long a run that has reached its time limit may take to stop.
_STOPPING_S = 300


class TimeLimitError(TimeoutError):
    pass


def failed(error: EtlError, name: str = "Failed") -> Any:
    """A failed state with the message alone. Had the error been raised, Prefect would log its traceback."""
    error.__cause__ = error.__context__ = None
    return Failed(name=name, message=printable(str(error)), data=error)


def skipped() -> Any:
    return Cancelled(name="Skipped", message="An earlier run is waiting to do the same work.")


@contextmanager
def time_limit(limit: str | None) -> Iterator[None]:
    """Raise TimeLimitError after `limit`. A deployment's run that even then does not stop has its process ended."""
    seconds = None if limit is None else seconds_of("--timeout", limit)
    if ends_process := bool(seconds and _flow_run().deployment_id):
        faulthandler.dump_traceback_later((seconds or 0) + _STOPPING_S, exit=True, file=2)
    try:
        with timeout(seconds, TimeLimitError):
            yield
    finally:
        if ends_process:
            faulthandler.cancel_dump_traceback_later()


@contextmanager
def own_turn(store: Store) -> Iterator[Turn]:
    """Wait until no other run or build works on the dataset. Raises AlreadyQueuedError for a run that is not needed."""
    run, logger = _flow_run(), get_run_logger()
    # Nothing is written to a folder that holds something else.
    newest_manifests(store)
    new_folders = absent_folders(store)
    work = checksum(repr((run.deployment_id, sorted(run.parameters.items()))).encode()) if run.deployment_id else None
    turn = Turn(store, str(run.id), work)
    try:
        with turn.taken(
            on_wait=lambda: logger.info("Another build is running in %s. Waiting for it to end.", store),
            on_dead=lambda dead: _mark_crashed(UUID(dead), f"Its heartbeat stopped. The run {run.name} goes on."),
        ):
            yield turn
    finally:
        remove_empty(new_folders)


def mark_overdue_runs() -> None:
    """Mark this deployment's runs that are past their time limit. They ended while the server could not be told."""
    if not (deployment := _flow_run().deployment_id):
        return
    query = {"deployment_id": {"any_": [deployment]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    with server_errors_ignored(), get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(query)):
            with suppress(EtlError):
                limit_s = seconds_of("timeout", run.parameters.get("timeout") or "") + _STOPPING_S
                if run.state and (datetime.now(UTC) - run.state.timestamp).total_seconds() > limit_s:
                    _mark_crashed(run.id, "It is past its time limit, and has not reported its end.")


def _mark_crashed(run: UUID, message: str) -> None:
    # The server refuses this for a run that has ended.
    with server_errors_ignored(), get_client(sync_client=True) as client:
        client.set_flow_run_state(run, Crashed(message=message))


def _flow_run() -> Any:
    context = FlowRunContext.get()
    assert context is not None
    return context.flow_run
