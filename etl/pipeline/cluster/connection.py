"""Calls to a Dask scheduler, with timeouts. Dask itself waits for ever on one that is silent or has no workers."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from etl.errors import EtlError
from etl.pipeline.cluster.stalls import Patience
from etl.pipeline.cluster.survey import Survey, survey
from etl.storage.filesystems import without_secrets

if TYPE_CHECKING:
    import distributed

T = TypeVar("T")

SILENCE_S = 120.0
WORKERLESS_S = 600.0
POLL_S = 0.2
_PING_INTERVAL_S = 2.0


class ClusterLostError(EtlError):
    """The scheduler went away, or has had no workers for too long."""


class Connection:
    """Wraps a client so that every call ends, with an answer or with `ClusterLostError`."""

    def __init__(self, client: "distributed.Client", patience: Patience, workerless_s: float = WORKERLESS_S) -> None:
        self.client, self.patience, self._workerless_s = client, patience, workerless_s
        self.topic = f"etl-{uuid.uuid4().hex[:12]}"
        """Under which tasks report. A scheduler never forgets a topic, so the steps share one."""
        self.address = without_secrets(client.scheduler.address) if client.scheduler else "the Dask client"
        self.threads: dict[str, int] = {}
        """Each worker's thread count, as of the scheduler's last answer."""
        self._ping: futures.Future[dict[str, int]] | None = None
        self._pinged_at = float("-inf")
        self._workerless_since: float | None = None
        self._lost: ClusterLostError | None = None

    def start(self, call: Callable[[], Awaitable[T]]) -> futures.Future[T]:
        """Make a call on the client's event loop, where its methods are coroutines."""

        async def called() -> T:
            return await call()

        self._check_open()
        return asyncio.run_coroutine_threadsafe(called(), self.client.loop.asyncio_loop)  # type: ignore[union-attr]

    def ask(self, call: Callable[[], Awaitable[T]], limit_s: float = float("inf")) -> T:
        """Raises TimeoutError after `limit_s`."""
        pending, deadline = self.start(call), time.monotonic() + limit_s
        try:
            while not futures.wait([pending], POLL_S).done:
                self.check()
                if time.monotonic() > deadline:
                    raise TimeoutError
        finally:
            pending.cancel()
        try:
            return pending.result()
        except (OSError, futures.CancelledError) as error:
            raise self.lost(str(error) or "the connection is closed") from None

    def survey(self, keys: Sequence[Any] = ()) -> Survey:
        return self.ask(partial(self.client.run_on_scheduler, survey, keys))

    def ask_workers(self, call: Callable[..., Any], among: Collection[str] | None = None) -> dict[str, Any]:
        """Each worker's answer or error. A silent worker is left out, and all are if one falls silent meanwhile."""
        limit_s = self.patience.silence_s
        heard = [name for name, worker in self.survey().workers.items() if worker.silent_s < limit_s]
        with suppress(TimeoutError):
            if workers := [name for name in heard if among is None or name in among]:
                return self.ask(partial(self.client.run, call, workers=workers, on_error="return"), limit_s)
        return {}

    def compute(self, graph: Any, keys: Any, **options: Any) -> Any:
        """A scheduler for `dask.compute`. The client's own would wait for ever, or fail with Dask's errors."""
        results = self.client.get(graph, keys, sync=False, **options)

        async def gathered() -> tuple[Any, Exception | None]:
            try:
                return await self.client.gather(results, asynchronous=True), None
            except Exception as error:  # a task's own OSError is no lost connection
                return None, error

        values, error = self.ask(gathered)
        if error:
            self._check_open()
            raise error
        return values

    def count_workers(self) -> int:
        self._record_workers(self.ask(self.client.nthreads))
        return len(self.threads)

    def check(self) -> None:
        """Raise if the cluster is lost. `check` never blocks, so call it often."""
        self._check_open()
        now = time.monotonic()
        if self._ping is None:
            if now - self._pinged_at >= _PING_INTERVAL_S:
                self._ping, self._pinged_at = self.start(self.client.nthreads), now
        elif self._ping.done():
            answer, self._ping = self._ping, None
            try:
                self._record_workers(answer.result())
            except (OSError, futures.CancelledError) as error:
                raise self.lost(str(error)) from None
        elif now - self._pinged_at > SILENCE_S:
            raise self.lost(f"it has not answered for {SILENCE_S:g} s")

    def lost(self, finding: str) -> ClusterLostError:
        """The error for a scheduler that is gone. Later calls fail with it at once."""
        self._lost = self._lost or ClusterLostError(
            f"{self.address}: the Dask scheduler was lost ({finding}). Build again once it is back."
        )
        return self._lost

    def _check_open(self) -> None:
        if self._lost:
            raise self._lost
        if self.client.status != "running":
            raise self.lost("the connection is closed")

    def _record_workers(self, threads: dict[str, int]) -> None:
        self.threads, now = threads, time.monotonic()
        if threads:
            self._workerless_since = None
        elif self._workerless_since is None:
            self._workerless_since = now
        elif now - self._workerless_since > self._workerless_s:
            raise ClusterLostError(
                f"{self.address}: the Dask cluster has had no workers for {self._workerless_s:g} s. "
                "Look at their logs, or at the queue that they wait in. A spec's `cluster` waits as long as its `wait`."
            )
