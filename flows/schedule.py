"""`etl schedule`: deployments of the flows for one spec, made from the installed package."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from etl.errors import EtlError, InputError, require

require("prefect", "prefect")

import httpx  # noqa: E402
import prefect  # noqa: E402
from prefect._vendor.croniter import croniter  # noqa: E402
from prefect.deployments.runner import DeploymentApplyError  # noqa: E402
from prefect.exceptions import ObjectNotFound  # noqa: E402
from prefect.schedules import Cron  # noqa: E402
from prefect.settings import get_current_settings  # noqa: E402
from prefect.types.entrypoint import EntrypointType  # noqa: E402

from etl.masking import has_secrets  # noqa: E402
from etl.pipeline.cluster.dask_executor import open_executor  # noqa: E402
from etl.spec.load import load_spec, read_spec  # noqa: E402
from etl.spec.output import dataset_uri, has_unset_variables  # noqa: E402
from etl.spec.run_options import RunOptions  # noqa: E402
from etl.spec.schedule_options import ScheduleOptions, seconds_of  # noqa: E402
from etl.spec.sources import named_path  # noqa: E402
from etl.storage.filesystems import absolute, without_secrets  # noqa: E402

from . import automations, lookups  # noqa: E402
from .artifacts import dataset_key  # noqa: E402
from .build import build_dataset  # noqa: E402
from .clean import clean_dataset  # noqa: E402

_CLEAN_CRON = "0 14 * * *"


@dataclass(frozen=True)
class Schedule:
    uri: str
    options: ScheduleOptions
    deployments: list[Any]
    """The build's deployment, and with `keep` or `grace` that of a daily clean-up."""
    longest_gaps_s: list[float | None]
    """For each deployment, the longest time between two runs."""
    after: list[str]
    """The datasets that it follows."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(deployment.full_name for deployment in self.deployments)


def make_schedule(spec: str, run: RunOptions, options: ScheduleOptions) -> Schedule:
    parameters = _parameters(spec, run)
    # A pool's workers may have secrets that this machine lacks.
    if options.pool and has_unset_variables(spec):
        output = absolute(run.output) if run.output else dataset_uri(spec)
    else:
        output = load_spec(spec, source=run.source, output=run.output).spec.output
    # This starts nothing, and refuses options that do not go together.
    open_executor(run)
    after = [without_secrets(dataset_uri(dataset)) for dataset in options.after or ()]
    limits = options.model_dump(include={"timeout", "stale"}, exclude_none=True)
    runs = [(build_dataset, options.cron, parameters | limits, lookups.tags_for(output, after))]
    if cleaning := options.model_dump(include={"keep", "grace"}, exclude_none=True):
        paths = {key: parameters[key] for key in ("spec", "output") if key in parameters}
        runs.append((clean_dataset, _CLEAN_CRON, paths | cleaning | {"timeout": options.timeout}, []))
    try:
        deployments = [
            flow.to_deployment(
                options.name or dataset_key(output),
                # With a slug, a schedule that is sent again keeps its id, by which Prefect tells a tick's run.
                schedules=[] if rule is None else [Cron(rule, timezone=options.timezone, slug="etl")],
                parameters=arguments,
                tags=tags,
                work_pool_name=options.pool,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            for flow, rule, arguments, tags in runs
        ]
        gaps = [None if rule is None else _longest_gap_s(rule) for _, rule, *_ in runs]
    except ValueError as error:
        first = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
        raise InputError(f"--cron, --timezone or --name: {first.removeprefix('Value error, ')}") from None
    return Schedule(without_secrets(output), options, deployments, gaps, after)


def register(schedule: Schedule, send: Callable[[Any], Any] = lambda deployment: deployment.apply()) -> None:
    """Give the Prefect server the deployments and their automations, in place of any of the same names."""
    if not (url := get_current_settings().api.url):
        raise InputError(
            "No Prefect server is configured. Start one with `prefect server start`, and set PREFECT_API_URL."
        )
    options = schedule.options
    try:
        with prefect.get_client(sync_client=True) as client:
            lookups.check_pool(client, options.pool)
            lookups.check_followed(client, schedule.uri, schedule.after)
            block = None if options.notify is None else lookups.find_block(client, options.notify)
            for deployment, gap_s in zip(schedule.deployments, schedule.longest_gaps_s, strict=True):
                made, stale = send(deployment), deployment.parameters.get("stale")
                wanted = automations.upkeep(made, gap_s)
                if deployment is schedule.deployments[0]:
                    wanted |= automations.following(made, list(map(lookups.tag_of, schedule.after)))
                if block:
                    wanted |= automations.notifications(made, schedule.uri, block, stale and seconds_of("", stale))
                automations.put_automations(client, deployment.full_name, wanted)
                for old in client.read_deployment_schedules(made) if gap_s is None else ():
                    client.delete_deployment_schedule(made, old.id)
    except (httpx.HTTPError, DeploymentApplyError, ObjectNotFound, RuntimeError) as error:
        raise EtlError(
            f"{without_secrets(url)}: Prefect did not take the schedule: {without_secrets(str(error), url)}"
        ) from None


def _parameters(spec: str, run: RunOptions) -> dict[str, Any]:
    parameters = {"spec": spec, **run.model_dump(exclude_defaults=True)}
    for key in parameters.keys() & {"spec", "source", "output", "scheduler"}:
        if has_secrets(parameters[key]):
            place = without_secrets(parameters[key])
            raise InputError(f"{place}: Prefect shows a run's parameters, so they cannot hold a password or signature.")
        parameters[key] = absolute(parameters[key]) if key in ("spec", "output") else parameters[key]
    if run.source is not None:
        sources = read_spec(spec).content.get("sources")
        name, path = named_path(run.source, sources if isinstance(sources, dict) else ())
        parameters["source"] = f"{name}={absolute(path)}" if name else absolute(path)
    return parameters


def _longest_gap_s(rule: str) -> float:
    ticks = croniter(rule, datetime(2000, 1, 1, tzinfo=UTC))
    times = [ticks.get_next(float)]
    # A year holds all but the rarest gaps, and a rule with more ticks than these repeats within a week or so.
    while len(times) < 3 or (len(times) < 5000 and times[-1] - times[0] < 366 * 86_400):
        times.append(ticks.get_next(float))
    return max(later - earlier for earlier, later in pairwise(times))
