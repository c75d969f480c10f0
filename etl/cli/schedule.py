"""`etl schedule`."""

import importlib
from typing import Any

from etl.cli.shared import AsJson, SpecFile, flags, reported, show
from etl.pipeline.result import ScheduleResult
from etl.report.terminal.changes import schedule_text
from etl.spec.run_options import CLUSTER_OPTIONS, RunOptions
from etl.spec.schedule_options import ScheduleOptions


@flags(ScheduleOptions)
@flags(RunOptions, "source", "output", *CLUSTER_OPTIONS)
def schedule(spec: SpecFile, *, as_json: AsJson = False, **given: Any) -> None:
    """Have the Prefect server at PREFECT_API_URL build the dataset on a schedule, or after another."""
    with reported(as_json):
        options = ScheduleOptions.checked(**{name: given.pop(name) for name in ScheduleOptions.model_fields})
        importlib.import_module("etl.flows.settings").keep_quiet()
        flows = importlib.import_module("etl.flows.schedule")
        made = flows.make_schedule(spec, RunOptions.checked(**given), options)
        shown = options.model_dump(include={"cron", "timezone", "pool", "timeout", "notify"})
        result = ScheduleResult(deployments=made.names, after=made.after, **shown)
        if options.pool:
            flows.register(made)
            show(result, schedule_text(result), as_json)
        else:
            importlib.import_module("etl.flows.serve").serve(made, lambda: show(result, schedule_text(result), as_json))
