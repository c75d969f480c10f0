"""The events that a run sends as it ends, on which the automations of `etl schedule` trigger.

Prefect has events of its own for this, but holds them back for 15 minutes if the run was scheduled in the last five.
"""

from typing import Any

from prefect.events import emit_event

COMPLETED, FAILED = "shard-etl.run.completed", "shard-etl.run.failed"


def announce_end(flow: Any, flow_run: Any, state: Any) -> None:
    """A state hook. Its event has the labels of Prefect's own."""
    if not flow_run.deployment_id:
        return
    resource = {
        "prefect.resource.id": f"prefect.flow-run.{flow_run.id}",
        "prefect.resource.name": flow_run.name,
        "prefect.state-name": state.name,
        "prefect.state-message": (state.message or "")[:2000],
    }
    related = [("deployment", flow_run.deployment_id), *(("tag", tag) for tag in flow_run.tags)]
    emit_event(
        event=COMPLETED if state.is_completed() else FAILED,
        resource=resource,
        related=[
            {"prefect.resource.role": role, "prefect.resource.id": f"prefect.{role}.{key}"} for role, key in related
        ],
    )
