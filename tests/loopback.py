"""Switches that keep every library on loopback. Import this before them, in tests and in benchmarks."""

import os

SWITCHES = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_API_HOST": "127.0.0.1",
    "AWS_EC2_METADATA_DISABLED": "true",
    # The discard port, until a fixture starts a server.
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_BROWSER": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}

# A child process inherits the addresses of its parent's servers, and must keep them.
if not os.environ.get("ETL_LOOPBACK"):
    os.environ.update(SWITCHES, ETL_LOOPBACK="1")
    # Without cached bytecode, every child would compile its imports, and a peer with many would be timed unfairly.
    for name in ("PYTHONDONTWRITEBYTECODE", "PREFECT_API_URL", "PREFECT_API_KEY", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
        os.environ.pop(name, None)
