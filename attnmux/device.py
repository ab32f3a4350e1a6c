"""Device buffers: filling them without waiting for the device, and keeping their streams in order."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InvalidInputError
from attnmux.private_torch import current_raw_stream

logger = logging.getLogger(__name__)

_MAX_KEPT_ELEMENTS = 2**21
_NVIDIA_DEVICE = Path("/dev/nvidiactl")  # NVIDIA's driver makes this file.


def unusable_gpu() -> str | None:
    """Says why torch does not use this machine's NVIDIA GPU. It is None if torch does, or if none is to be used."""
    if torch.cuda.is_available() or not _NVIDIA_DEVICE.exists() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.version.cuda is None:
        return "this machine has an NVIDIA GPU, but this torch was built without CUDA (install a CUDA build)"
    return (
        f"torch's build for CUDA {torch.version.cuda} cannot use this machine's NVIDIA GPU "
        "(update the driver, or install a build for the CUDA version that nvidia-smi shows)"
    )


@cache
def warn_of_unusable_gpu() -> None:
    """Logs once that the work falls to the CPU although the machine has a GPU."""
    if problem := unusable_gpu():
        logger.warning("attnmux runs on the CPU: %s", problem)


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Turns a caller's `device` argument into a device that compares equal to those of its tensors.

    Args:
        device: A device or its name. None means CUDA if there is a GPU, whatever torch's default is.

    Returns:
        The CPU, or a CUDA device with an index.

    Raises:
        InvalidInputError: It is neither the CPU nor a CUDA device of this machine.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        result = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInputError(f"device={device!r}: {error}") from None
    if result.type == "cpu":
        warn_of_unusable_gpu()  # Most programs name the CPU themselves when they find no GPU.
        return torch.device("cpu")
    if result.type != "cuda" or (result.index or 0) >= torch.cuda.device_count():
        raise InvalidInputError(f"device must be the CPU or a CUDA device of this machine, got {device!r}")
    if result.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return result


def allocate(shape: int | Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns zeros that can outlive a step. A tensor made in inference mode could never be written outside it."""
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device)


def upload(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Sends an array to a device without waiting for it.

    Args:
        array: Any NumPy array of a dtype that torch has.
        device: Where it goes.

    Returns:
        A tensor of the same shape and dtype. On the CPU it may share the array's memory.
    """
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    """Returns whether work for this device is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Uploader:
    """Sends integer arrays to the device in one copy. Arrays of the same sizes as last time land where those did.

    Each copy leaves from a new pinned tensor. Torch's host allocator recycles one only after its copy has finished,
    so the host may run ahead of the GPU by any number of steps.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.int32) -> None:
        self._device = device
        self._dtype = dtype
        self._pinned = device.type == "cuda"
        self._sizes: list[int] | None = None

    def __call__(self, *arrays: NDArray[np.generic]) -> list[torch.Tensor]:
        """Returns a device tensor for each of the flat arrays. The next call may overwrite them."""
        sizes = [len(array) for array in arrays]
        if sizes != self._sizes:
            self._lay_out(sizes)
        staging = torch.empty(self._total, dtype=self._dtype, device="cpu", pin_memory=self._pinned)
        host = staging.numpy()
        for place, array in zip(self._places, arrays, strict=False):
            host[place] = array
        self._buffer.copy_(staging, non_blocking=True)
        return self._views

    def _lay_out(self, sizes: list[int]) -> None:
        self._sizes = None  # until the allocation has succeeded
        self._places = []
        self._total = 0
        for size in sizes:
            self._places.append(slice(self._total, self._total + size))
            self._total += (size + 3) // 4 * 4  # Kernels want each array aligned to 16 bytes.
        with torch.inference_mode(False):
            self._buffer = torch.empty(self._total, dtype=self._dtype, device=self._device)
            self._views = [self._buffer[place] for place in self._places]
        self._sizes = sizes


class Scratch:
    """A tensor that each layer of a step fills and uses up.

    Args:
        dtype: Its dtype.
        device: Its device.
        keep: Whether to keep a small one from layer to layer, since allocating takes microseconds.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, keep: bool) -> None:
        self._dtype = dtype
        self._device = device
        self._keep = keep
        self._shape: tuple[int, ...] = ()
        self._kept: torch.Tensor | None = None

    def resize(self, *shape: int) -> None:
        """Sets the shape of what `get` returns."""
        if shape == self._shape:
            return
        self._kept = None
        self._shape = shape
        if self._keep and prod(shape) <= _MAX_KEPT_ELEMENTS:
            with torch.inference_mode(False):
                self._kept = self.get()

    def get(self) -> torch.Tensor:
        """Returns the tensor, which may hold anything."""
        if self._kept is not None:
            return self._kept
        return torch.empty(*self._shape, dtype=self._dtype, device=self._device)


class StreamOrder:
    """Keeps the work on one cache in the order that the host issued it, across CUDA streams.

    Attributes:
        checkpoints: How often a step has been loaded `aside`. Each time marks a point in the cache's work.
    """

    def __init__(self, device: torch.device) -> None:
        self.checkpoints = 0
        self._device = device
        self._stream: torch.cuda.Stream | None = None  # the one that came here last; None on a CPU
        self._handle = 0  # its `cudaStream_t`
        self._planners: dict[int, torch.cuda.Stream] = {}  # every stream that has planned, by its handle
        self._checkpoint: torch.cuda.Event | None = None  # the latest
        if device.type == "cuda":
            self._stream = torch.cuda.current_stream(device)
            self._handle = self._stream.cuda_stream

    def is_elsewhere(self) -> bool:
        """Whether the cache's latest work is on another stream than the current one."""
        return self._stream is not None and current_raw_stream(self._device.index) != self._handle

    def enter(self) -> None:
        """Makes the current stream wait for the one that came here before it."""
        if self._stream is None or current_raw_stream(self._device.index) == self._handle:
            return
        if torch.cuda.is_current_stream_capturing():
            return
        current = torch.cuda.current_stream(self._device)
        current.wait_stream(self._stream)
        handle = current.cuda_stream
        self._stream = current
        self._handle = handle

    def enter_to_plan(self) -> None:
        """Enters, for work that may drop buffers."""
        self.enter()
        if self._stream is not None:
            self._hold_back_planners(self._stream, self._handle)

    @contextmanager
    def aside(self, last_use: int | None) -> Iterator[None]:
        """Lets the current stream fill one metadata object's buffers while the cache's stream runs another's step.

        The current stream waits only for the work that used those buffers. The cache's later work waits for the block.

        Args:
            last_use: What `checkpoints` was when the buffers were last used, or None if that is unknown.
        """
        current = torch.cuda.current_stream(self._device)
        caches_stream = self._stream or current
        if self._checkpoint is not None and last_use is not None and last_use < self.checkpoints:
            current.wait_event(self._checkpoint)
        else:
            current.wait_stream(caches_stream)
        self._hold_back_planners(current, current.cuda_stream)
        try:
            yield
        finally:
            caches_stream.wait_stream(current)
            self._checkpoint = caches_stream.record_event()
            self.checkpoints += 1

    def _hold_back_planners(self, current: torch.cuda.Stream, current_handle: int) -> None:
        """Makes every other stream that has planned wait for this one.

        Planning drops buffers, and torch hands each straight back to the stream that allocated it. That stream must
        not reuse one while the work here may still read it.
        """
        self._planners[current_handle] = current
        for handle, planner in self._planners.items():
            if handle != current_handle:
                planner.wait_stream(current)
