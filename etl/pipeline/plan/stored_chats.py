"""Whether a `chat` feature that an earlier release stored may hold other rows than it would now."""

import re

from etl.features.state import FeatureState
from etl.features.tokens.chat import ChatEncoder
from etl.storage.store import Store
from etl.text.probes import AGAIN, ASK, LAST, REPLY, SYSTEM, probe

# In JSON: a tool call, reasoning, a rare role, a weight as text, an output that is messages, or an escape that may hide
# a special token.
_SIGNS = (
    r'"(tool_calls|function_call|functions|reasoning_content|reasoning|thinking)\\?"|</think>'
    r'|"(?i:developer|tool|function|function_response|observation|ipython)\\?"'
    r'|"weight\\?"\s*:\s*\\?"|"output"\s*:\s*"?[\[{]|<\\/|\\u003[cC]|\\u[fF]{2}5[cC]'
)


def signs_of_faults(name: str, feature: FeatureState, store: Store) -> re.Pattern[bytes] | None:
    """A pattern that a JSON file with an affected record matches. None if any record may be affected."""
    encoder = feature.encoder(name, store)
    assert isinstance(encoder, ChatEncoder)
    finder = encoder.renderer(tools=False).finder
    if feature.options.get("field_output") or not finder.marks_ends:
        return None
    renamed = [*feature.options.get("message_property_mappings", {}).items(), *feature.options.get("roles", {}).items()]
    if any(ours not in ("role", "content", "user", "assistant") for ours, _ in renamed):
        return None
    signs = [_SIGNS, encoder.tokenizer.control_pattern.pattern]
    if probe(finder.template, [SYSTEM, ASK, REPLY, SYSTEM, AGAIN, LAST]).count(SYSTEM["content"]) < 2:
        if "system" in encoder.fields:
            return None
        signs.append(r'"(?i:system)\\?"')
    return re.compile("|".join(signs).encode())
