"""The options of `etl schedule` that say when a build runs, and who hears of trouble."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from etl.errors import InputError
from etl.options import parse_duration
from etl.spec.run_options import CallOptions, Positive

TIME_LIMIT = "24h"


def _duration(text: str) -> str:
    parse_duration(text)
    return text


def _positive_duration(text: str) -> str:
    if parse_duration(text) <= 0:
        raise ValueError("must be more than 0")
    return text


def seconds_of(flag: str, duration: str) -> float:
    try:
        return parse_duration(_positive_duration(duration))
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


_Period = Annotated[str, AfterValidator(_positive_duration)]


class ScheduleOptions(CallOptions):
    cron: str | None = Field(None, title="RULE", description='When to build, such as "0 2 * * *".')
    timezone: str = Field("UTC", title="ZONE", description="The time zone of --cron.")
    after: list[str] | None = Field(
        None, title="URI|SPEC", description="Build after each good run of this scheduled dataset. May be repeated."
    )
    name: str | None = Field(None, title="NAME", description="By default, the dataset's name and a hash.")
    pool: str | None = Field(
        None, title="NAME", description="A Prefect work pool. Without one, this command runs the builds."
    )
    timeout: _Period = Field(TIME_LIMIT, title="TIME", description="Stop a run after so long. The next one resumes.")
    notify: str | None = Field(
        None, title="BLOCK", description="Report trouble to this Prefect block, such as slack-webhook/ops."
    )
    stale: _Period | None = Field(
        None, title="TIME", description="Report it when a run ends and the newest version is older than this."
    )
    keep: Positive | None = Field(None, title="N", description="Also clean up daily, down to so many versions.")
    grace: Annotated[str, AfterValidator(_duration)] | None = Field(
        None, title="TIME", description="Also clean up daily, with this grace period. 7d by default."
    )

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if self.cron is None and not self.after:
            raise ValueError("Say when to build, with --cron, --after or both.")
        return self
