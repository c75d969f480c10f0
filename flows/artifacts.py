"""A run's Prefect artifacts and events: its progress, its summaries, and whether the data is new or stale."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from typing import Any

import httpx
from prefect.artifacts import Artifact, create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.events import emit_event
from prefect.exceptions import PrefectException
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from etl.dataset import Dataset
from etl.errors import EtlError
from etl.pipeline.result import BuildResult
from etl.progress import LineProgress
from etl.report.findings import findings
from etl.report.inspect.overview import overview
from etl.report.summary import summarize
from etl.report.terminal.inspection import overview_text
from etl.report.terminal.text import paragraphs, printable
from etl.spec.schedule_options import seconds_of
from etl.storage.filesystems import without_secrets
from etl.storage.store import checksum

PUBLISHED = "shard-etl.dataset.published"
STALE = "shard-etl.dataset.stale"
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
        self._send(1.0, is_last=True)

    def _send(self, share: float, *, is_last: bool = False) -> None:
        """The bar stays where it is during a stage that comes again, or that has no part of it."""
        end, self._sent_at = _STAGE_ENDS.get(self._stage, 0.0), time.monotonic()
        start = max((other for other in _STAGE_ENDS.values() if other < end), default=0.0)
        self._percent = max(self._percent, start + share * (end - start))
        if self._artifact:
            # With retries, a server that is away would hold the build up for a minute each time.
            with temporary_settings({} if is_last else {PREFECT_CLIENT_MAX_RETRIES: 0}):
                _try_call(update_progress_artifact, self._artifact, self._percent, description=self._stage)


def post_summary(uri: str, kind: str, text: str, description: str | None = None) -> None:
    """Post `text` as an artifact, in a code block that nothing in it can close, so that it is never rendered."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    block = f"{fence}text\n{printable(text)}\n{fence}"
    _try_call(create_markdown_artifact, block, key=f"{dataset_key(uri)}-{kind}", description=description)


def post_report(result: BuildResult, data: Dataset) -> None:
    """Post the report's summary, and announce a version that the server has not heard of."""
    key, description = f"{dataset_key(result.uri)}-report", f"Version {data.version}, built {data.manifest.created}"
    last = _try_call(Artifact.get, key)
    if last and last.description == description:
        # The report samples rows, so it is made once for each version.
        _try_call(create_markdown_artifact, last.data, key=key, description=description)
        return
    # A run may have died, or lost the server, between its commit and here.
    if result.built or (last and not str(last.description).startswith(description)):
        rows = {name: split.rows for name, split in result.splits.items()}
        _emit(PUBLISHED, result, rows=rows)
    try:
        report = summarize(data, 0)
        text = paragraphs([f"Note: {note}" for note in findings(report)], [overview_text(overview(data))])
    except EtlError as error:
        text, description = f"The report could not be made.\n\n{error}", f"{description}, unread"
    post_summary(result.uri, "report", text, description)


def report_if_stale(result: BuildResult, data: Dataset, stale: str, logger: Any) -> None:
    created = data.manifest.created
    if (datetime.now(UTC) - datetime.fromisoformat(created)).total_seconds() > seconds_of("--stale", stale):
        text = f"no new version for over {stale}. Version {data.version} was built {created}."
        logger.warning("%s: %s", printable(result.uri), text)
        _emit(STALE, result, created=created, text=text)


def server_errors_ignored() -> AbstractContextManager[None]:
    """What a run only tells the server must not fail its build."""
    return suppress(httpx.HTTPError, PrefectException)


def _emit(event: str, result: BuildResult, **payload: Any) -> None:
    resource = {
        "prefect.resource.id": f"shard-etl.dataset.{dataset_key(result.uri)}",
        "prefect.resource.name": result.uri,
    }
    emit_event(event=event, resource=resource, payload={"uri": result.uri, "version": result.version, **payload})


def _try_call(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with server_errors_ignored():
        # Prefect would give a coroutine on a thread that has an event loop, as the one that reports progress has.
        return call(*arguments, **options, _sync=True)
    return None
