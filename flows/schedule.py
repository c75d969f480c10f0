"""`etl schedule`: deployments of the flows for one spec, made from the installed package."""

from typing import Any

from etl.errors import EtlError, InputError, require

require("prefect", "prefect")

import httpx  # noqa: E402
import prefect  # noqa: E402
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy  # noqa: E402
from prefect.client.schemas.schedules import CronSchedule  # noqa: E402
from prefect.deployments.runner import DeploymentApplyError  # noqa: E402
from prefect.exceptions import ObjectNotFound  # noqa: E402
from prefect.settings import get_current_settings  # noqa: E402
from prefect.types.entrypoint import EntrypointType  # noqa: E402

from etl.masking import has_secrets  # noqa: E402
from etl.pipeline.clean import grace_seconds  # noqa: E402
from etl.pipeline.cluster.dask_executor import open_executor  # noqa: E402
from etl.reader.arguments import Count, checked  # noqa: E402
from etl.spec.load import load_spec  # noqa: E402
from etl.spec.run_options import RunOptions  # noqa: E402
from etl.spec.sources import named_path  # noqa: E402
from etl.storage.filesystems import absolute, without_secrets  # noqa: E402

from .artifacts import dataset_key  # noqa: E402
from .build import build_dataset  # noqa: E402
from .clean import clean_dataset  # noqa: E402

_CLEAN_CRON = "0 14 * * *"


def make_deployments(
    spec: str,
    options: RunOptions,
    cron: str,
    timezone: str,
    name: str | None,
    pool: str | None,
    keep: int | None,
    grace: str | None = None,
) -> list[Any]:
    """The build's deployment, and with `keep` or `grace` a daily clean-up. Scheduling it again replaces them."""
    parameters = {"spec": spec, **options.model_dump(exclude_defaults=True)}
    for key in parameters.keys() & {"spec", "source", "output", "scheduler"}:
        if has_secrets(parameters[key]):
            place = without_secrets(parameters[key])
            raise InputError(f"{place}: Prefect shows a run's parameters, so they cannot hold a password or signature.")
        parameters[key] = absolute(parameters[key]) if key in ("spec", "output") else parameters[key]
    loaded = load_spec(spec, source=options.source, output=options.output).spec
    output = loaded.output
    if options.source is not None:
        source, path = named_path(options.source, loaded.sources)
        parameters["source"] = f"{source}={absolute(path)}" if source else absolute(path)
    # This starts nothing, and refuses options that do not go together.
    open_executor(options)
    runs = [(build_dataset, cron, parameters)]
    cleaning: dict[str, Any] = {} if keep is None else {"keep": checked("--keep", keep, Count)}
    if grace is not None:
        grace_seconds(grace)
        cleaning["grace"] = grace
    if cleaning:
        paths = {key: parameters[key] for key in ("spec", "output") if key in parameters}
        runs.append((clean_dataset, _CLEAN_CRON, paths | cleaning))
    # A run that is due while the last one is still running is cancelled: the next one catches up.
    limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    try:
        return [
            flow.to_deployment(
                name or dataset_key(output),
                schedules=[CronSchedule(cron=rule, timezone=timezone)],
                parameters=arguments,
                concurrency_limit=limit,
                work_pool_name=pool,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
            for flow, rule, arguments in runs
        ]
    except ValueError as error:
        first = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
        raise InputError(f"--cron, --timezone or --name: {first.removeprefix('Value error, ')}") from None


def register(deployments: list[Any], pool: str | None) -> tuple[str, ...]:
    """Send the deployments to the Prefect server, and return their names."""
    if not (url := get_current_settings().api.url):
        raise InputError(
            "No Prefect server is configured. Start one with `prefect server start`, and set PREFECT_API_URL."
        )
    try:
        with prefect.get_client(sync_client=True) as client:
            if pool:
                client.read_work_pool(pool)
        for deployment in deployments:
            deployment.apply()
    except ObjectNotFound:
        raise InputError(
            f"Prefect has no work pool `{pool}`. `prefect worker start --type process --pool NAME` makes one."
        ) from None
    except (httpx.HTTPError, DeploymentApplyError, RuntimeError) as error:
        raise EtlError(
            f"{without_secrets(url)}: Prefect did not take the schedule: {without_secrets(str(error), url)}"
        ) from None
    return tuple(f"{deployment.flow_name}/{deployment.name}" for deployment in deployments)


def serve(deployments: list[Any]) -> None:
    """Run the deployments' flows from this process, until it is interrupted."""
    prefect.serve(*deployments, print_starting_message=False)
