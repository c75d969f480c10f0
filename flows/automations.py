"""The Prefect automations that look after a deployment. They run on the server, so they outlive a dead runner."""

import json
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import UUID

from prefect.events.schemas.automations import AutomationCore

from etl.storage.store import checksum

from .artifacts import STALE
from .ending import COMPLETED, FAILED

# A run sends Prefect a heartbeat every three minutes.
SILENCE_S = 600.0
LEAST_WAIT_S = 60.0
_PURPOSES = ("dead run", "missed run", "follow", "notify of failure", "notify of no runner", "notify of stale data")


class Block(NamedTuple):
    id: UUID
    is_webhook: bool


def _events(*states: str) -> list[str]:
    return [f"prefect.flow-run.{state}" for state in states]


_STARTED = _events("Pending", "Running")
_ENDED = [COMPLETED, FAILED, *_events("Completed", "Failed", "Crashed", "TimedOut", "Cancelled", "Skipped")]


def upkeep(deployment: UUID, longest_gap_s: float | None) -> dict[str, dict[str, Any]]:
    """By purpose: end the runs that have died, and those that a later run has replaced before they started."""

    def ending(after: list[str], expect: list[str], within_s: float, state: str, message: str) -> dict[str, Any]:
        trigger = _absence(deployment, after, expect, within_s) | {"for_each": ["prefect.resource.id"]}
        return {"trigger": trigger, "actions": [{"type": "change-flow-run-state", "state": state, "message": message}]}

    beat = _events("heartbeat")
    automations = {"dead run": ending(beat, [*beat, *_ENDED], SILENCE_S, "CRASHED", "Its heartbeat stopped.")}
    if longest_gap_s is not None:
        # Cancel runs that were never started, or a runner that comes back would start them all at once.
        replaced = "No runner took it before the next run was due."
        automations["missed run"] = ending(
            _events("Late"), [*_STARTED, *_ENDED], max(longest_gap_s, LEAST_WAIT_S), "CANCELLED", replaced
        )
    return automations


def following(deployment: UUID, tags: list[str]) -> dict[str, dict[str, Any]]:
    """The automation that starts a build after each good run with one of `tags`.

    A run that publishes nothing counts too, which makes up for an event that was lost.
    """
    related = {"prefect.resource.role": "tag", "prefect.resource.id": [f"prefect.tag.{tag}" for tag in tags]}
    trigger = {"type": "event", "expect": [COMPLETED], "match_related": related}
    action = {"type": "run-deployment", "source": "selected", "deployment_id": str(deployment)}
    return {"follow": {"trigger": trigger, "actions": [action]}} if tags else {}


def notifications(deployment: UUID, uri: str, block: Block, stale_s: float | None) -> dict[str, dict[str, Any]]:
    def notifying(trigger: dict[str, Any], problem: str, detail: str) -> dict[str, Any]:
        """`problem` and `detail` are Jinja expressions. The address goes in as a literal, so it stays text."""
        dataset = json.dumps(uri, ensure_ascii=False)
        text = f"({dataset} ~ ': ' ~ {detail})"
        if block.is_webhook:
            fields = f"{{'dataset': {dataset}, 'problem': {problem}, 'text': {text} }}"
            action = {"type": "call-webhook", "payload": f"{{{{ {fields} | tojson }}}}"}
        else:
            subject = f"shard-etl: {{{{ {problem} }}}}"
            action = {"type": "send-notification", "subject": subject, "body": f"{{{{ {text} }}}}"}
        return {"trigger": trigger, "actions": [action | {"block_document_id": str(block.id)}]}

    state, message = (f"event.resource['prefect.{label}']" for label in ("state-name", "state-message"))
    ended = f"'the run ' ~ event.resource.name ~ ' ended as ' ~ {state} ~ '. ' ~ {message}"
    # Without `for_each`, Prefect would not wait for a late run, and would fire in every quiet period.
    each = {"for_each": ["related:deployment:prefect.resource.id"]}
    late = _absence(deployment, _events("Late"), _STARTED, SILENCE_S) | each
    automations = {
        "notify of failure": notifying(_trigger(deployment, [FAILED, *_events("Crashed")]), state, ended),
        "notify of no runner": notifying(late, "'Late'", "'a run is due, and nothing runs it.'"),
    }
    if stale_s is not None:
        # `within` holds it to one message in each such period.
        stale = _trigger(deployment, [STALE]) | {"within": timedelta(seconds=stale_s)}
        automations["notify of stale data"] = notifying(stale, "'Stale'", "event.payload.text")
    return automations


def put_automations(client: Any, deployment_name: str, wanted: dict[str, dict[str, Any]]) -> None:
    """Make the server have these and no others. One that is unchanged stays, and with it what it is waiting for."""
    for purpose in _PURPOSES:
        name, fields = f"{deployment_name}: {purpose}", wanted.get(purpose)
        description = f"Made by `etl schedule` ({checksum(repr(fields).encode())})."
        found = client.read_automations_by_name(name)
        kept = next((automation for automation in found if automation.description == description), None)
        for automation in found:
            if automation is not kept:
                client.delete_automation(automation.id)
        if fields and not kept:
            client.create_automation(AutomationCore(name=name, description=description, **fields))


def _trigger(deployment: UUID, expect: list[str]) -> dict[str, Any]:
    related = {"prefect.resource.role": "deployment", "prefect.resource.id": f"prefect.deployment.{deployment}"}
    return {"type": "event", "expect": expect, "match_related": related}


def _absence(deployment: UUID, after: list[str], expect: list[str], within_s: float) -> dict[str, Any]:
    """A trigger for when one of `after` is followed by none of `expect`."""
    return _trigger(deployment, expect) | {
        "after": after,
        "posture": "Proactive",
        "within": timedelta(seconds=within_s),
    }
