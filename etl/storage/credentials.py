"""Keeping credentials out of messages that others wrote: a driver's error may quote an address or an option."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|credential|signature|auth|key$|connection_string|cookie", re.I
)
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "PREFECT_API_KEY")
_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):([^/\s]*)@")
_QUERY = re.compile(r"(\b[A-Za-z][\w+.-]*://[^\s?'\"]*)\?([^\s/?='\"]+=[^\s'\"]*)")
# Masking a shorter value would garble the message, and give the value away by its gaps.
_SHORTEST = 6


def redacted(text: str, uri: str = "", options: Mapping[str, Any] | None = None) -> str:
    """The text less the password and query of any address in it, and the secrets of `uri` and `options`."""
    text = _QUERY.sub(r"\1", _PASSWORD.sub(r"\1@", text))
    secrets = {*_in_address(uri), *_in_options(options or {}), *(os.getenv(name, "") for name in _SECRET_VARIABLES)}
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _SHORTEST:
            text = text.replace(form, MASK)
    return text


def has_secrets(uri: str) -> bool:
    """Whether an address holds a password or a query, which is where a signature goes."""
    return any(_in_address(uri))


def _in_address(uri: str) -> Iterator[str]:
    yield from (match[2] for match in _PASSWORD.finditer(uri))
    for match in _QUERY.finditer(uri):
        yield from (pair.partition("=")[2] for pair in match[2].split("&"))


def _in_options(value: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _in_options(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _in_options(inner, secret)
    elif isinstance(value, str):
        yield from _in_address(value)
        # Such as a job script's `export API_TOKEN=...`.
        yield from (given for name, given in re.findall(r"(\w+)=['\"]?([^\s'\"]+)", value) if _SECRET_NAME.search(name))
        if secret:
            yield value
