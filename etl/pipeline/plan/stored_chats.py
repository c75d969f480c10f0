"""Whether a `chat` feature that an earlier release stored may hold other rows than it would now."""

import re

from etl.features.state import FeatureState
from etl.features.tokens.chat import ChatEncoder
from etl.storage.store import Store

# In JSON: a tool call, reasoning, a rare role, an output that is messages, or an escape that may hide a special token.
_SIGNS = (
    r'(tool_calls|function_call|reasoning_content|reasoning|thinking|developer|function|ipython)\\?"|</think>'
    r'|"output"\s*:\s*"?[\[{]|<\\/|\\u003[cC]|\\u[fF]{2}5[cC]'
)


def signs_of_faults(name: str, feature: FeatureState, store: Store) -> re.Pattern[bytes] | None:
    """A pattern that a JSON file with an affected record matches. None if any record may be affected."""
    encoder = feature.encoder(name, store)
    assert isinstance(encoder, ChatEncoder)
    if feature.options.get("field_output") or not encoder.renderer(tools=False).finder.marks_ends:
        return None
    renamed = [*feature.options.get("message_property_mappings", {}).items(), *feature.options.get("roles", {}).items()]
    if any(ours not in ("role", "content", "user", "assistant", "system") for ours, _ in renamed):
        return None
    return re.compile(f"{_SIGNS}|{encoder.tokenizer.control_pattern.pattern}".encode())
