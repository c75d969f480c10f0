"""The storage options of `etl init`: used to read the data, and written to the spec with their variables."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec.config

from etl.errors import InputError
from etl.masking import has_secrets
from etl.scaffold.draft import Verbatim
from etl.spec.output import expanded_options, merged
from etl.storage.filesystems import protocol_of


def as_written(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for the spec. Refuses a secret that is given as itself."""
    written: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, Mapping):
            written[key] = as_written(value)
        elif isinstance(value, bool) or "${" in str(value) or value == "anon" or not has_secrets({key: value}):
            written[key] = Verbatim(value) if isinstance(value, str) else value
        else:
            raise InputError(f"--storage-option: a spec is no place for a secret. Name a variable: '{key}=${{NAME}}'.")
    return written


@contextmanager
def as_defaults(uri: str, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Expand the options, and make them fsspec's defaults for the address's protocol while the data is sampled."""
    expanded, protocol = expanded_options("--storage-option", options), protocol_of(uri)
    before = fsspec.config.conf.get(protocol, {})
    fsspec.config.conf[protocol] = merged(before, expanded)
    try:
        yield expanded
    finally:
        fsspec.config.conf[protocol] = before
