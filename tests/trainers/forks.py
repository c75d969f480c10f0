"""Real gloo ranks on loopback, forked from a process that has done the imports and nothing else."""

import faulthandler
import gc
import json
import multiprocessing
import os
import socket
import tempfile
import traceback
from pathlib import Path

TIMEOUT_S = 600
# Freeing a gloo group just after a collective can deadlock with its threads. A forked rank ends without freeing these.
KEPT = []


def on_ranks(count, jobs):
    """Run the jobs, a dict of functions, one after another on `count` ranks. Gives each one's results by rank."""
    # Trainers collect garbage often, and each time would walk, and so copy, all that was imported.
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{rank}.json") for rank in range(count)]
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=_rank, args=(rank, count, port, jobs, file)) for rank, file in enumerate(files)]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join()
                assert process.exitcode == 0, f"a rank of {count} ended with {process.exitcode}"
        finally:
            for process in ranks:
                process.kill()
        results = [json.loads(file.read_text()) for file in files]
    return {name: [own[name] for own in results] for name in jobs}


def _rank(rank, count, port, jobs, file):
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = job()
        except Exception:
            if count > 1:  # the others would wait for this rank
                raise
            results[name] = {"failure": traceback.format_exc()}
    file.write_text(json.dumps(results))
