import socket
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS")


@pytest.fixture(scope="package", autouse=True)
def _alone_on_loopback():
    """The tests may themselves be run under srun, and gloo would listen on the machine's own address."""
    with pytest.MonkeyPatch.context() as patch:
        for name in _RANK_VARIABLES:
            patch.delenv(name, raising=False)
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        yield


@pytest.fixture
def allocated_bytes():
    """A function that gives the bytes in Arrow's and NumPy's arrays. Blocks may be in either."""

    def allocated():
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        return pa.total_allocated_bytes() + sum(trace.size for trace in arrays.traces)

    tracemalloc.start()
    yield allocated
    tracemalloc.stop()
