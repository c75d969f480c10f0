"""Find on the Prefect server what a schedule names: its work pool, its block, and the builds that it follows."""

import re
from typing import Any

from prefect.client.schemas.filters import DeploymentFilter
from prefect.exceptions import ObjectNotFound

from etl.errors import InputError

from .artifacts import dataset_key
from .automations import Block

_BUILDS, _FOLLOWS = "builds:", "follows:"


def tag_of(uri: str) -> str:
    """The tag of the deployments that build a dataset, and of their runs."""
    return _BUILDS + dataset_key(uri)


def tags_for(uri: str, after: list[str]) -> list[str]:
    return [tag_of(uri), *(_FOLLOWS + dataset_key(followed) for followed in after)]


def check_pool(client: Any, pool: str | None) -> None:
    try:
        if pool:
            client.read_work_pool(pool)
    except ObjectNotFound:
        raise InputError(
            f"Prefect has no work pool `{pool}`. `prefect worker start --type process --pool NAME` makes one."
        ) from None


def check_followed(client: Any, uri: str, after: list[str]) -> None:
    """Refuse to follow a dataset that nothing builds, or one that follows `uri`."""
    for followed in after:
        waiting, seen = [tag_of(followed)], set()
        while waiting:
            if (tag := waiting.pop()) == tag_of(uri):
                raise InputError(f"--after: {followed} is this dataset or follows it, so the builds would never end.")
            seen.add(tag)
            found = client.read_deployments(
                deployment_filter=DeploymentFilter.model_validate({"tags": {"all_": [tag]}})
            )
            if not found and tag == tag_of(followed):
                raise InputError(f"--after: no deployment builds {followed}. Run `etl schedule` for it first.")
            tags = {own for deployment in found for own in deployment.tags if own.startswith(_FOLLOWS)}
            waiting += {_BUILDS + own.removeprefix(_FOLLOWS) for own in tags} - seen


def find_block(client: Any, name: str) -> Block:
    if not (match := re.fullmatch(r"([a-z0-9-]+)/([a-z0-9-]+)", name.strip())):
        # It may be a webhook's address, all of which is a secret.
        raise InputError(
            "--notify: give a block as TYPE/NAME, such as slack-webhook/ops. `prefect block ls` lists them."
        )
    try:
        document = client.read_block_document_by_name(match[2], match[1], include_secrets=False)
    except ObjectNotFound:
        raise InputError(f"--notify: Prefect has no block `{match[0]}`. `prefect block ls` lists them.") from None
    if match[1] != "webhook" and "notify" not in document.block_schema.capabilities:
        raise InputError(f"--notify: `{match[0]}` sends no messages. Give a webhook or a notification block.")
    return Block(document.id, match[1] == "webhook")
