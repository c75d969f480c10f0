"""Moving a batch's tensors to a device, and to a GPU while the trainer computes."""

import copy
import ctypes
import dataclasses
import os
import time
from collections import UserDict
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from etl.errors import InputError, require
from etl.reader.batch import Batch
from etl.reader.stats import Stats

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

# The caller may be ahead of the GPU by twice this much data, or by two batches if they are larger.
_AHEAD_BYTES = 32 << 20
# CU_STREAM_CAPTURE_MODE_RELAXED
_RELAXED = 2


class _Started(NamedTuple):
    batch: Any
    copies: "list[torch.Tensor]"
    done: "torch.cuda.Event"


class CudaTransfer:
    """One pass's copies, through pinned memory on a side stream.

    Every batch gets tensors of its own from PyTorch's caching allocators. The pinned one reuses a buffer only after
    the copies from it are done, and `record_stream` makes the device's wait for the trainer's kernels.
    """

    def __init__(self, device: "torch.device", prepare: Callable[[Batch], Any], stats: Stats) -> None:
        # The current device is a setting of each thread, so a bare "cuda" is resolved here, in the caller's.
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = copy_stream(self._device)
        self._prepare, self._stats = prepare, stats
        self._thread_is_set_up = False
        # A point in the trainer's stream, and the bytes delivered since.
        self._mark: torch.cuda.Event | None = None
        self._bytes_since_mark = 0

    def start(self, batch: Batch) -> _Started:
        """Prepare a batch and start copying it to the device. This runs on the reader's thread."""
        if not self._thread_is_set_up:
            # Not in a `with`: switching back to device 0 would create a context there.
            torch.cuda.set_device(self._device)
            _allow_graph_captures()
            self._thread_is_set_up = True
        prepared, copies = self._prepare(batch), []

        def to_device(tensor: "torch.Tensor") -> "torch.Tensor":
            if tensor.is_cuda:
                # The transform put it there, with kernels that may not have run yet.
                self._stream.wait_stream(torch.cuda.default_stream(tensor.device))
            elif tensor.layout == torch.strided:
                # `pin_memory` refuses an expanded tensor.
                tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            moved = tensor.to(self._device, non_blocking=True)
            copies.extend(_dense_parts(moved))
            return moved

        with torch.cuda.stream(self._stream):
            return _Started(map_tensors(prepared, to_device), copies, self._stream.record_event())

    def receive(self, started: _Started) -> Any:
        """Make the caller's stream wait for the copies. The caller's thread waits only if the GPU is far behind."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(started.done)
        for tensor in started.copies:
            tensor.record_stream(stream)
            self._bytes_since_mark += tensor.nbytes
        if self._bytes_since_mark >= _AHEAD_BYTES:
            self._wait_for_mark()
            self._mark, self._bytes_since_mark = stream.record_event(), 0
        return started.batch

    def _wait_for_mark(self) -> None:
        """A loop that never reads a result can queue hundreds of steps, whose batches would fill the GPU's memory."""
        if self._mark is not None:
            began = time.perf_counter()
            self._mark.synchronize()
            # The loader adds the whole call to the wait for data, and this part was a wait for the GPU.
            self._stats.waited_s -= time.perf_counter() - began


@cache
def copy_stream(device: "torch.device") -> "torch.cuda.Stream":
    """The stream of all passes: memory that one stream has freed is of no use to another.

    PyTorch hands out 32 streams of each priority in turn, and captures graphs on those of the default priority.
    """
    return torch.cuda.Stream(device, priority=-1)


def _allow_graph_captures() -> None:
    """By default, a thread that allocates memory or queries an event breaks any other's capture of a CUDA graph.

    That is a setting of this thread, for which PyTorch has no Python function.
    """
    if torch.version.cuda:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        if code := driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED))):
            raise RuntimeError(f"cuThreadExchangeStreamCaptureMode failed with CUDA error {code}.")


def _dense_parts(tensor: "torch.Tensor") -> "list[torch.Tensor]":
    """The tensors that hold a tensor's memory. A sparse one has no `record_stream` of its own."""
    if tensor.layout in (torch.strided, torch.jagged):
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def checked_device(device: "torch.device | str | int | None") -> "torch.device":
    try:
        chosen = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"`device` cannot be {device!r}: {error}") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"`device` is {device!r}, and PyTorch sees {count} CUDA device{'s' * (count != 1)}. "
            "Check CUDA_VISIBLE_DEVICES and that this PyTorch was built for CUDA, or leave `device` out."
        )
    return chosen


def map_tensors(value: Any, change: "Callable[[torch.Tensor], torch.Tensor]") -> Any:
    """Apply `change` to each tensor in the dicts, lists, tuples and dataclasses that a transform may return."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict | UserDict):
        entries = {name: map_tensors(entry, change) for name, entry in value.items()}
        if isinstance(value, UserDict):  # such as what a tokenizer of transformers returns
            value = copy.copy(value)
            value.data = entries
            return value
        return value.holding(entries) if isinstance(value, Batch) else entries
    if isinstance(value, list | tuple):
        items = [item if isinstance(item, str) else map_tensors(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            # The class may be frozen.
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), change))
    return value
