"""Device buffers: filling them without waiting for the device, and keeping their streams in order."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InvalidInputError
from attnmux.private_torch import current_raw_stream

_KEPT_ELEMENTS = 2**21


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """CUDA if there is one, whatever torch's default; always with an index, so that devices compare equal."""
    try:
        result = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInputError(f"device={device!r}: {error}") from None
    if result.type == "cpu":
        return torch.device("cpu")
    if result.type != "cuda" or (result.index or 0) >= torch.cuda.device_count():
        raise InvalidInputError(f"device must be the CPU or a CUDA device of this machine, got {device!r}")
    return torch.device("cuda", torch.cuda.current_device()) if result.index is None else result


def allocate(shape: int | Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros that outlive a step. One made in inference mode could never be written outside it."""
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device)


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Uploader:
    """Sends integer arrays to the device in one copy. Arrays of the same sizes as last time land where those did.

    Each copy leaves from a new pinned tensor. Torch's host allocator recycles one only after its copy has finished,
    so the host may run ahead of the GPU by any number of steps.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.int32) -> None:
        self._device = device
        self._dtype = dtype
        self._sizes: list[int] | None = None

    def __call__(self, *arrays: NDArray[Any]) -> list[torch.Tensor]:
        sizes = [len(array) for array in arrays]
        if sizes != self._sizes:
            self._lay_out(sizes)
        pinned = self._device.type == "cuda"
        staging = torch.empty(self._starts[-1], dtype=self._dtype, device="cpu", pin_memory=pinned)
        host = staging.numpy()
        for start, size, array in zip(self._starts, sizes, arrays, strict=False):
            host[start : start + size] = array
        self._buffer.copy_(staging, non_blocking=True)
        return self._views

    def _lay_out(self, sizes: list[int]) -> None:
        self._sizes = None  # until the allocation has succeeded
        self._starts = [0, *accumulate((size + 3) & ~3 for size in sizes)]  # kernels want 16-byte alignment
        with torch.inference_mode(False):
            self._buffer = torch.empty(self._starts[-1], dtype=self._dtype, device=self._device)
            self._views = [self._buffer[start : start + size] for start, size in zip(self._starts, sizes, strict=False)]
        self._sizes = sizes


class Scratch:
    """A tensor that each layer of a step fills and uses up. Allocating takes microseconds, so a small one is kept."""

    def __init__(self, dtype: torch.dtype, device: torch.device, keep: bool) -> None:
        self._dtype, self._device, self._keep = dtype, device, keep
        self._shape: tuple[int, ...] = ()
        self._kept: torch.Tensor | None = None

    def resize(self, *shape: int) -> None:
        if shape != self._shape:
            self._shape, self._kept = shape, None
            if self._keep and prod(shape) <= _KEPT_ELEMENTS:
                with torch.inference_mode(False):
                    self._kept = self.get()

    def get(self) -> torch.Tensor:
        return torch.empty(*self._shape, dtype=self._dtype, device=self._device) if self._kept is None else self._kept


class StreamOrder:
    """Keeps the work on one cache in the order that the host issued it, across CUDA streams."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._handle = None if self._stream is None else self._stream.cuda_stream
        self._planners: dict[int | None, torch.cuda.Stream] = {}

    def enter(self) -> None:
        """Makes the current stream wait for the one that came here before it."""
        # The public way to ask for the current stream costs several microseconds, in every layer.
        if self._stream is None or current_raw_stream(self._device.index) == self._handle:
            return
        if not torch.cuda.is_current_stream_capturing():
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._stream)
            self._stream, self._handle = current, current.cuda_stream

    def enter_to_plan(self) -> None:
        """Planning drops buffers, and torch hands each straight back to the stream that allocated it.

        So every other stream that has planned must wait for the work that may still use them.
        """
        self.enter()
        if self._stream is not None:
            self._planners[self._handle] = self._stream
            for handle, planner in self._planners.items():
                if handle != self._handle:
                    planner.wait_stream(self._stream)
