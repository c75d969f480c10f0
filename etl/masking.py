"""Removing secrets from addresses and from messages, before they are stored or shown."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"

# One slash also matches, which is what remains of an address that was taken for a local path.
_SCHEME = re.compile(r"(?<![A-Za-z0-9+.-])([A-Za-z0-9+.-]{2,}://|(?:https?|s3a?|gcs|gs|s?ftp):/)")
_QUERY = re.compile(r"(?:https?://[^?\n]*(?=\?\S)|://[^\n]*?(?=\?[^\s/?=]+=))(\?\S*)", re.I)
_FRAGMENT = re.compile(r"https?://[^#\s]*(#[^\s/=]+=\S*)", re.I)
_USER = re.compile(r"[^/:?\s\[]*:(?!\s)")
_PORT = re.compile(r"[^/:]*:\d+(?:/|\?\w+=|[:.,)`'\"]*(?:\s|$))")
_HOST = re.compile(r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\w:.]+\]|[\w-]+(?=:\d))(?::\d+)?(?![^/?\s]*@)")
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs")
# In these schemes the user name is an account or a container, so it is kept. In others it may be a token.
_ACCOUNT_SCHEMES = ("ssh", "sftp", "ftp", "smb", "hdfs", "webhdfs", "abfs", "abfss", "az", "wasb", "wasbs", "oci")
# `me:12/ab@host/` is a login whose password has a slash, or else a host, a port and a path with an `@`.
_LOGIN_OR_PORT = re.compile(r"(?<=://)[^/:?\s\[]*:\d+/\S*@(?=[\w.:\[\]-]+/)")
_UNMISTAKABLE = re.compile(r"\w://\w[\w.@-]*:[^\s/@]*\w[^\s/@]*@\w|[?&](?:sig|[\w-]*signature|access_token)=%?\w", re.I)

_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|credential|signature|auth|key$|connection_string|cookie", re.I
)
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "PREFECT_API_KEY")
# Masking a shorter value would garble the message, and give the value away by its gaps.
_SHORTEST = 6


def without_secrets(text: str, *given: Any) -> str:
    """An address or a message, less the login and the query of every address in it.

    `given` are the addresses and options that the message's author was handed. Their secrets, and those of the
    environment, are masked wherever they appear, since a driver may quote a part of an address or an option alone.
    """
    if ":/" in text:
        text = _split_secrets(text)[0]
    if given:
        secrets = {*_secrets_in(given), *(os.getenv(name, "") for name in _SECRET_VARIABLES)}
        forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret, safe=""))}
        for form in sorted(forms, key=len, reverse=True):
            if len(form) >= _SHORTEST:
                text = text.replace(form, MASK)
    return text


def masked_message(text: str) -> str:
    """`without_secrets`, and also what only may be a login. A stored address keeps that, as it identifies a file."""
    return _LOGIN_OR_PORT.sub(f"{MASK}@", without_secrets(text))


def has_secrets(given: Any) -> bool:
    """Whether an address has a login or a query, which is where a signature goes, or options hold a credential."""
    return any(_secrets_in(given))


def has_password_or_signature(text: str) -> bool:
    """A narrower test than `has_secrets`, for text that may be data: `http://a/b?x=1` passes it."""
    return bool(_UNMISTAKABLE.search(text))


def _split_secrets(text: str) -> tuple[str, list[str]]:
    """The text without logins and queries, and what was taken out."""
    secrets: list[str] = []
    parts = _SCHEME.split(text)
    for index in range(1, len(parts), 2):
        scheme, _, slashes = parts[index].lower().partition(":")
        rest = parts[index + 1]
        login = rest[: _login_length(scheme, rest)]
        user, colon, password = login.removesuffix("@").partition(":")
        keeps_user = scheme in _ACCOUNT_SCHEMES
        if colon or (login and slashes == "//" and not keeps_user):
            secrets += [password] if keeps_user else [user, password, *re.split("[/?#@]", password)]
            parts[index + 1] = f"{user}@" * keeps_user + rest[len(login) :]

    def without_query(match: re.Match[str]) -> str:
        query, address = match[1], match[0].removesuffix(match[1])
        # In a message, the punctuation after an address is not a part of it.
        bare = query.rstrip(":.,;)`'\"") if re.search(r"[\s`'\"]", match.string) else query
        secrets.extend(pair.partition("=")[2] or pair for pair in bare[1:].split("&"))
        return address + query[len(bare) :]

    return _FRAGMENT.sub(without_query, _QUERY.sub(without_query, "".join(parts))), secrets


def _login_length(scheme: str, rest: str) -> int:
    """How much of what follows `scheme://` is a login, with its `@`.

    People paste passwords without escaping `/`, `?`, `#` or `@`, so a URL parser would take a part of one for the host.
    """
    by_standard = re.split(r"[/?\s]", rest, maxsplit=1)[0].rfind("@") + 1
    has_password = _USER.match(rest) and (scheme in _BUCKET_SCHEMES or not _PORT.match(rest))
    address = re.match(r"[^@\n]*@\S*", rest)
    if not (has_password and address) or (by_standard and scheme in _ACCOUNT_SCHEMES):
        return by_standard
    ends = [at.end() for at in re.finditer("@", address[0])]
    return next((end for end in ends if scheme not in _BUCKET_SCHEMES and _HOST.match(rest, end)), ends[-1])


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if inner is None:  # In YAML, a value that has lost its key becomes a key without a value.
                yield str(name)
            yield from _secrets_in(inner, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets_in(inner, is_secret)
    elif isinstance(value, str):
        yield from _split_secrets(value)[1]
        if ":/" not in value.partition(" ")[0]:
            # Such as a job script's `export API_TOKEN=...`.
            pairs = re.findall(r"\b(\w+)=['\"]?([^\s'\"]+)", value)
            yield from (given for name, given in pairs if _SECRET_NAME.search(name))
        if is_secret:
            yield value
    elif is_secret and type(value) in (int, float):
        yield str(value)
