"""Defaults for Prefect's settings. Prefect reads them on import, so set them before importing it."""

import os

_QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_API_HOST": "127.0.0.1",
}
_EMBEDDED = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    # The temporary server can take longer to start than Prefect waits by default.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
}


def keep_quiet(*, embedded: bool = False) -> None:
    """No analytics, and loopback only. With `embedded`, a temporary server starts if none is configured."""
    for name, value in (_QUIET | _EMBEDDED if embedded else _QUIET).items():
        os.environ.setdefault(name, value)
