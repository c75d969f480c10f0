"""Run a schedule's flows from this process, through any outage of the server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefect.exceptions import TerminationSignal
from prefect.logging import get_logger
from prefect.runner import Runner

from etl.errors import EtlError, InputError

from .schedule import Schedule, register

_RETRY_S = 5


class _Runner(Runner):
    async def __aexit__(self, *raised: Any) -> None:
        """When it has lost the server, let the running builds end. Prefect's runner would kill them."""
        await super().__aexit__(*((None, None, None) if isinstance(raised[1], Exception) else raised))


def serve(schedule: Schedule, on_start: Callable[[], None]) -> None:
    """Register the schedule, call `on_start`, and run the flows until this process is interrupted."""
    runner: Runner | None = _registered(schedule)
    on_start()
    with suppress(KeyboardInterrupt, TerminationSignal):
        while True:
            try:
                runner = runner or _registered(schedule)
                return asyncio.run(runner.start())
            except InputError:
                raise
            except EtlError:
                pass
            except Exception as error:  # Prefect gives up after three failed requests, with errors of several types
                get_logger("runner").warning("Lost the server (%s). Waiting for it.", type(error).__name__)
            runner = None
            time.sleep(_RETRY_S)


def _registered(schedule: Schedule) -> Runner:
    # The schedule stays active while no runner is up, so a run that falls due during a restart is not lost.
    runner = _Runner(pause_on_shutdown=False)
    # Each is sent once. Sent twice, a deployment may get two runs for one tick.
    register(schedule, runner.add_deployment)
    return runner
