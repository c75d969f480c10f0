import socket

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
