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
from etl.pipeline.cluster.executor import Executor  # noqa: E402
from etl.pipeline.result import ScheduleResult  # noqa: E402
from etl.reader.arguments import whole  # noqa: E402
from etl.spec.load import load_spec  # noqa: E402
from etl.storage.filesystems import absolute, without_secrets  # noqa: E402

from .build import build_dataset  # noqa: E402
from .clean import clean_dataset  # noqa: E402
from .news import dataset_key  # noqa: E402

_CLEAN_CRON = "0 14 * * *"


class Schedule:
    """`given` are further parameters of the build. Scheduling the same dataset again replaces its deployments."""

    def __init__(
        self,
        spec: str,
        cron: str,
        timezone: str,
        name: str | None,
        pool: str | None,
        keep: int | None,
        given: dict[str, Any],
    ) -> None:
        parameters = {"spec": spec, **{key: value for key, value in given.items() if value is not None}}
        for key in parameters.keys() & {"spec", "source", "output", "scheduler"}:
            if has_secrets(parameters[key]):
                place = without_secrets(parameters[key])
                raise InputError(
                    f"{place}: Prefect shows a run's parameters, so they cannot hold a password or signature."
                )
            parameters[key] = parameters[key] if key == "scheduler" else absolute(parameters[key])
        output = load_spec(spec, source=given.get("source"), output=given.get("output")).spec.output
        # It starts nothing, and refuses options that do not go together.
        Executor(**{key: given.get(key) for key in ("workers", "memory", "scheduler")})
        self._cron, self._timezone, self._pool = cron, timezone, pool
        self._name = name or dataset_key(output)
        self._deployments = [self._deployment(build_dataset, cron, parameters)]
        if keep is not None:
            own = {key: parameters[key] for key in ("spec", "output") if key in parameters}
            self._deployments.append(
                self._deployment(clean_dataset, _CLEAN_CRON, own | {"keep": whole("--keep", keep)})
            )

    def register(self) -> ScheduleResult:
        if not (url := get_current_settings().api.url):
            raise InputError(
                "No Prefect server is configured. Start one with `prefect server start`, and set PREFECT_API_URL."
            )
        try:
            with prefect.get_client(sync_client=True) as client:
                if self._pool:
                    client.read_work_pool(self._pool)
            for deployment in self._deployments:
                deployment.apply()
        except ObjectNotFound:
            raise InputError(
                f"Prefect has no work pool `{self._pool}`. `prefect worker start --type process --pool NAME` makes one."
            ) from None
        except (httpx.HTTPError, DeploymentApplyError, RuntimeError) as error:
            raise EtlError(
                f"{without_secrets(url)}: Prefect did not take the schedule: {without_secrets(str(error), url)}"
            ) from None
        names = tuple(f"{own.flow_name}/{own.name}" for own in self._deployments)
        return ScheduleResult(deployments=names, cron=self._cron, timezone=self._timezone, pool=self._pool)

    def serve(self) -> None:
        """Run the deployments' flows from this process, until it is interrupted."""
        prefect.serve(*self._deployments, print_starting_message=False)

    def _deployment(self, flow: Any, cron: str, parameters: dict[str, Any]) -> Any:
        # A run that is due while the last still goes on is cancelled: the next one catches up.
        limit = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
        try:
            return flow.to_deployment(
                self._name,
                schedules=[CronSchedule(cron=cron, timezone=self._timezone)],
                parameters=parameters,
                concurrency_limit=limit,
                work_pool_name=self._pool,
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except ValueError as error:
            first = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
            raise InputError(f"--cron, --timezone or --name: {first.removeprefix('Value error, ')}") from None
