"""A Prefect server and worker, a Dask cluster and a scheduled build, all on loopback, until Ctrl-C."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from etl.flows.settings import keep_quiet
from etl.pipeline.budget import available_cores, available_memory

HOST, POOL = "127.0.0.1", "etl"
_START_S, _STOP_S = 300, 20


class Services:
    def __init__(self, stack: ExitStack, logs: Path) -> None:
        self._stack, self._logs = stack, logs
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *arguments: object) -> None:
        log = self._stack.enter_context((self._logs / f"{name}.log").open("w"))
        command = [sys.executable, "-m", *map(str, arguments)]
        self._running[name] = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self._stack.callback(_stop, self._running[name])

    def wait_until(self, ready: Callable[[], object], timeout_s: float = _START_S) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            for name, process in self._running.items():
                if process.poll() is not None:
                    sys.exit(f"The {name} has stopped. See {self._logs / name}.log.")
            with suppress(OSError, httpx.TransportError):
                if ready():
                    return
            time.sleep(0.5)
        sys.exit(f"The services did not start within {timeout_s} s. See {self._logs}.")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stop `process` and its children, which share its process group."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_STOP_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec")
    parser.add_argument("--cron", default="0 2 * * *")
    parser.add_argument("--workers", type=int, default=available_cores())
    parser.add_argument("--prefect-port", type=int, default=4200)
    parser.add_argument("--dask-port", type=int, default=8786)
    parser.add_argument("--logs", type=Path, default=Path("out/logs"))
    options = parser.parse_args()
    for port in filter(_listens, (options.prefect_port, options.dask_port)):
        sys.exit(f"Port {port} is in use. Choose another with --prefect-port or --dask-port.")
    keep_quiet()
    site, scheduler = f"http://{HOST}:{options.prefect_port}", f"tcp://{HOST}:{options.dask_port}"
    os.environ |= {"PREFECT_API_URL": f"{site}/api", "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False"}
    options.logs.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        services, api = Services(stack, options.logs), httpx.Client(base_url=f"{site}/api", trust_env=False)
        local = ["--host", HOST, "--dashboard-address", f"{HOST}:0", "--no-dashboard"]
        services.start("prefect-server", "prefect", "server", "start", "--host", HOST, "--port", options.prefect_port)
        services.start("dask-scheduler", "dask", "scheduler", "--port", options.dask_port, *local)
        sizes = [
            "--nworkers",
            options.workers,
            "--nthreads",
            1,
            "--memory-limit",
            available_memory() // 2 // options.workers,
        ]
        services.start("dask-workers", "dask", "worker", scheduler, *sizes, *local)
        services.wait_until(lambda: api.get("/health").is_success and _listens(options.dask_port))
        services.start(
            "prefect-worker", "prefect", "worker", "start", "--pool", POOL, "--type", "process", "--limit", 5
        )
        services.wait_until(lambda: api.get(f"/work_pools/{POOL}").is_success)
        schedule = ["schedule", options.spec, "--cron", options.cron, "--pool", POOL, "--scheduler", scheduler]
        if status := subprocess.call([sys.executable, "-m", "etl", *schedule, "--keep", "3"]):
            sys.exit(status)
        print(f"\nPrefect is at {site}, for PREFECT_API_URL={site}/api, and Dask at {scheduler}.")
        print(f"Their logs are in {options.logs}. Ctrl-C stops it all.", flush=True)
        services.wait_until(lambda: False, float("inf"))


if __name__ == "__main__":
    main()
