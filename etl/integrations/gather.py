"""Gathering from ranks whose batches differ in size. accelerate's own `gather` needs one shape on all of them."""

from typing import Any

import torch
from accelerate.utils import gather, recursively_apply

from etl.errors import InputError


def gather_rows(data: Any, *, real: bool) -> Any:
    """Join each tensor of `data` across the ranks, a scalar as one row. A rank that is not `real` adds nothing."""

    def join(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor.detach())
        own = torch.tensor([[len(tensor) * real, *tensor.shape[1:]]], device=tensor.device)
        shapes = gather(own).cpu()
        if (shapes[:, 1:] != shapes[0, 1:]).any():
            raise InputError(
                f"The ranks' rows have the shapes {shapes[:, 1:].tolist()}, and cannot be joined. "
                "Call `accelerator.pad_across_processes(tensor, dim=1)` first."
            )
        counts = shapes[:, :1]
        padded = tensor.new_zeros((max(1, int(counts.max())), *tensor.shape[1:]))
        if real:
            padded[: len(tensor)] = tensor
        return gather(padded)[(torch.arange(len(padded)) < counts).flatten()]

    return recursively_apply(join, data, error_on_other_type=True)
