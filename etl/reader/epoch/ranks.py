"""Which rank this process is."""

import os
import sys
from dataclasses import dataclass
from typing import Any, Literal

from etl.errors import InputError
from etl.reader.arguments import Count, Index, checked


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    origin: Literal["given", "torch.distributed", "environment", "alone"]

    def check_current(self) -> None:
        """Refuse to give every rank the whole dataset because the reader was made too early to know of them."""
        group = process_group()
        if group is None or self.origin == "given":
            return
        rank, world_size = group.get_rank(), group.get_world_size()
        if (rank, world_size) != (self.rank, self.world_size):
            raise InputError(
                f"The loader was made as rank {self.rank} of {self.world_size}, and torch.distributed now says "
                f"{rank} of {world_size}. Make it after the process group has started (with Lightning, in "
                "`train_dataloader`), or pass `rank` and `world_size`."
            )


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Take the ranks from the arguments, torch.distributed, torchrun or srun, in that order."""
    if rank is not None or world_size is not None:
        if rank is None or world_size is None:
            raise InputError("Pass `rank` and `world_size` together, or neither.")
        if checked("rank", rank, Index) >= checked("world_size", world_size, Count):
            raise InputError(f"`rank` is {rank}, and must be below `world_size`, which is {world_size}.")
        return Ranks(int(rank), int(world_size), "given")
    if group := process_group():
        return Ranks(group.get_rank(), group.get_world_size(), "torch.distributed")
    pairs = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    # An sbatch script is one process, yet has SLURM_PROCID and the job's SLURM_NTASKS. These two count only where
    # they come without the rest, as in a container that was handed just them.
    if "SLURM_JOB_ID" not in os.environ:
        pairs.append(("SLURM_PROCID", "SLURM_NTASKS"))
    for names in pairs:
        index, size = (os.environ.get(name, "") for name in names)
        if index and size:
            if not (index.isdecimal() and size.isdecimal() and int(index) < int(size)):
                raise InputError(
                    f"The environment has {names[0]}={index} and {names[1]}={size}, which is not a valid rank. "
                    "Correct it, or pass `rank` and `world_size`."
                )
            return Ranks(int(index), int(size), "environment")
    return Ranks(0, 1, "alone")


def process_group() -> Any:
    """Return torch.distributed if it is running, without importing it."""
    module: Any = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None
