"""A run's Prefect artifacts and events: its progress, a summary, and an event when it publishes."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.events import emit_event
from prefect.exceptions import PrefectException

from etl.pipeline.result import BuildResult
from etl.progress import LineProgress
from etl.report.terminal.text import printable
from etl.storage.filesystems import without_secrets
from etl.storage.store import checksum

PUBLISHED = "shard-etl.dataset.published"
_STAGE_ENDS = {"plan": 5.0, "join": 25.0, "prepare": 60.0, "fit": 70.0, "finish": 95.0, "commit": 100.0}


def dataset_key(uri: str) -> str:
    """A name for the dataset that is unique, and valid as a Prefect key."""
    place = without_secrets(uri)
    stem = re.sub(r"[^a-z0-9]+", "-", place.rpartition("/")[2].lower()).strip("-")[:40]
    return f"{stem or 'dataset'}-{checksum(place.encode(errors='surrogateescape'))[:8]}"


class RunProgress(LineProgress):
    """Lines in the run's log, and one progress artifact that goes through the stages."""

    def __init__(self, uri: str, logger: Any) -> None:
        super().__init__(lambda text: self.logger.info("%s", printable(text)))
        self.logger = logger
        self._artifact = _try_call(create_progress_artifact, 0.0, key=f"{dataset_key(uri)}-progress")
        self._stage, self._sent_at, self._percent = "plan", 0.0, 0.0

    def enter(self, stage: str, logger: Any) -> None:
        self._stage, self.logger = stage, logger
        self._send(0.0)

    def advance(self, done: int) -> None:
        super().advance(done)
        # Other steps are short, and would make the bar go back.
        if self._step == self._stage and time.monotonic() - self._sent_at >= self.interval_s:
            self._send(done / max(self._total, 1))

    def complete(self) -> None:
        self._stage = "commit"
        self._send(1.0)

    def _send(self, share: float) -> None:
        """The bar stays where it is during a stage that comes again, or that has no part of it."""
        end, self._sent_at = _STAGE_ENDS.get(self._stage, 0.0), time.monotonic()
        start = max((other for other in _STAGE_ENDS.values() if other < end), default=0.0)
        self._percent = max(self._percent, start + share * (end - start))
        if self._artifact:
            _try_call(update_progress_artifact, self._artifact, self._percent, description=self._stage)


def post_summary(uri: str, kind: str, text: str) -> None:
    """Post `text` as an artifact, in a code block that nothing in it can close, so that it is never rendered."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    _try_call(create_markdown_artifact, f"{fence}text\n{printable(text)}\n{fence}", key=f"{dataset_key(uri)}-{kind}")


def announce(result: BuildResult) -> None:
    emit_event(
        event=PUBLISHED,
        resource={
            "prefect.resource.id": f"shard-etl.dataset.{dataset_key(result.uri)}",
            "prefect.resource.name": result.uri,
        },
        payload={
            "uri": result.uri,
            "version": result.version,
            "rows": {name: split.rows for name, split in result.splits.items()},
        },
    )


def _try_call(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call Prefect synchronously and ignore its errors: a lost artifact must not fail a build."""
    with suppress(httpx.HTTPError, PrefectException):
        # Prefect would give a coroutine on a thread that has an event loop, as the one that reports progress has.
        return call(*arguments, **options, _sync=True)
    return None
