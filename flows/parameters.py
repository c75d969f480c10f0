"""Flows whose runs are recorded without the secrets in their parameters."""

from collections.abc import Callable
from typing import Any

from prefect import Flow

from etl.masking import without_secrets

from .ending import announce_end


class _MaskedFlow(Flow[..., Any]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores and shows of a call. The flow itself gets the parameters as they were given."""
        stored = super().serialize_parameters(parameters)
        return {key: without_secrets(value) if isinstance(value, str) else value for key, value in stored.items()}


def masked_flow(name: str) -> Callable[[Callable[..., Any]], Flow[..., Any]]:
    return lambda function: _MaskedFlow(
        function, name=name, persist_result=False, on_completion=[announce_end], on_failure=[announce_end]
    )
