"""A step's one copy to the device.

A copy costs the host more than most of the work that it carries. So the step and its plans write their arrays into
regions of one buffer on the host, and the metadata sends them together once everything is planned.
"""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.arrays import ceil_div, next_power_of_2
from attnmux.private_torch import current_raw_stream

_SHARED_BYTES = 2**18
_SHARED_SIZES = (2**12, 2**14, 2**16)  # of the regions that share that buffer; a larger one has a buffer of its own
_ALIGNMENT = 16  # Kernels want each array aligned to so many bytes.
_MAX_LAYOUTS = 256
_MAX_KEPT_STAGINGS = 4  # A host that is further ahead of the GPU than this has time to allocate.


class _Buffer:
    """Bytes on the host, and as many on the device."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = np.zeros(size, np.uint8)
        with torch.inference_mode(False):
            self.tensor = torch.empty(size, dtype=torch.uint8, device=device)

    def send(self, start: int, end: int) -> None:
        """Torch recycles a pinned tensor only after its copy has ended, so the host may run ahead of the GPU."""
        staging = torch.empty(end - start, dtype=torch.uint8, device="cpu", pin_memory=self.tensor.is_cuda)
        staging.numpy()[:] = self.host[start:end]
        self.tensor[start:end].copy_(staging, non_blocking=True)


class _Staging:
    """Pinned memory for one copy at a time, with an event that marks the end of that copy."""

    def __init__(self) -> None:
        self.copied = torch.cuda.Event()
        with torch.inference_mode(False):
            self.tensor = torch.empty(_SHARED_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.host = self.tensor.numpy()
        self.copies: dict[tuple[int, int], Callable[[], object]] = {}  # by their first byte and their end


class _SharedGpuBuffer(_Buffer):
    """The buffer that every step sends. It keeps its pinned memory and its views, since making them is slow."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(_SHARED_BYTES, device)
        self._device = device
        self._stagings: deque[_Staging] = deque()  # the longest unused first
        self._stream = torch.cuda.current_stream(device)
        self._stream_handle = self._stream.cuda_stream

    def send(self, start: int, end: int) -> None:
        """A staging is out of the queue until its event is recorded, so an interrupt cannot get it reused early."""
        if self._stagings and self._stagings[0].copied.query():
            staging = self._stagings.popleft()
        elif len(self._stagings) < _MAX_KEPT_STAGINGS:
            staging = _Staging()
        else:
            super().send(start, end)
            return
        end = ceil_div(end, _SHARED_SIZES[0]) * _SHARED_SIZES[0]  # This stays within the last region.
        staging.host[start:end] = self.host[start:end]
        copy = staging.copies.get((start, end))
        if copy is None:
            copy = partial(self.tensor[start:end].copy_, staging.tensor[start:end], non_blocking=True)
            staging.copies[start, end] = copy
        copy()
        staging.copied.record(self._current_stream())
        self._stagings.append(staging)

    def _current_stream(self) -> torch.cuda.Stream:
        """Torch takes several microseconds to build this object."""
        if current_raw_stream(self._device.index) != self._stream_handle:
            stream = torch.cuda.current_stream(self._device)
            self._stream_handle = -1  # The two must never disagree, even after an interrupt.
            self._stream = stream
            self._stream_handle = stream.cuda_stream
        return self._stream


class Region:
    """Bytes on the device that never move, and their source on the host. Dropping the region frees them.

    Any step may copy `host` again along with its neighbours, so what the device writes here lasts only for that step.

    Attributes:
        size: The number of bytes.
        host: The bytes to send, which keep their values from step to step.
        tensor: The bytes on the device.
        address: Where those start.
    """

    def __init__(self, buffer: _Buffer, start: int, size: int) -> None:
        self.buffer = buffer
        self.start = start
        self.size = size
        self.host = buffer.host[start : start + size]
        with torch.inference_mode(False):
            self.tensor = buffer.tensor[start : start + size]
        self.address = self.tensor.data_ptr()


class _Place(NamedTuple):
    """A part of the shared buffer, and the region that had it last."""

    start: int
    size: int
    owner: weakref.ref[Region]


class Uploads:
    """What one metadata object has yet to send to the device. A kernel finds it as `step.uploads`.

    Attributes:
        round: A number that changes whenever the queued actions have run or have been cancelled.
    """

    def __init__(self, device: torch.device) -> None:
        self.round = 0
        self._device = device
        self._shared: _Buffer | None = None
        self._places: list[_Place] = []
        self._pending: dict[Region, int] = {}  # with the number of bytes to send
        self._actions: list[Callable[[], object]] = []
        self._is_first_send = False

    def reserve(self, size: int) -> Region:
        """Returns a region of at least `size` bytes, which may hold anything. Keep it from step to step."""
        for shared_size in _SHARED_SIZES:
            if size <= shared_size:
                return self._reserve_shared(shared_size) or self._reserve_apart(shared_size)
        return self._reserve_apart(next_power_of_2(size))

    def add(self, region: Region, size: int) -> None:
        """Has the next `send` copy the first `size` bytes of a region."""
        self._pending[region] = size

    def is_pending(self, region: Region) -> bool:
        """Whether a region has been added since the last `send`."""
        return region in self._pending

    def then(self, action: Callable[[], object]) -> None:
        """Queues device work that reads what is being sent. It runs after the copy, or never if planning fails."""
        self._actions.append(action)

    def send(self) -> None:
        """Copies what has been added, without waiting for the device, and then runs the queued actions in order."""
        if self._pending:
            self._copy_pending()
        if self._actions:
            self.round += 1
        while self._actions:
            self._actions.pop(0)()

    def start_step(self) -> None:
        """Begins the uploads of a new step."""
        self.cancel_actions()
        self._is_first_send = True

    def cancel_actions(self) -> None:
        """Forgets the actions of planning that has failed. What it has added is still sent, which does no harm."""
        self.round += 1
        self._actions = []

    def _copy_pending(self) -> None:
        """A step's later copies spare the gaps between their regions, where the device may have written since."""
        start = _SHARED_BYTES
        end = 0
        for region, size in self._pending.items():
            if self._is_first_send and region.buffer is self._shared:
                start = min(start, region.start)
                end = max(end, region.start + size)
            elif size:
                region.buffer.send(region.start, region.start + size)
        if self._shared is not None and start < end:
            self._shared.send(start, end)
        self._is_first_send = False
        self._pending = {}

    def _reserve_shared(self, size: int) -> Region | None:
        if self._shared is None:
            is_gpu = self._device.type == "cuda"
            self._shared = _SharedGpuBuffer(self._device) if is_gpu else _Buffer(_SHARED_BYTES, self._device)
        start = 0
        for index, place in enumerate(self._places):
            if place.size == size and place.owner() is None:
                region = Region(self._shared, place.start, size)
                self._places[index] = place._replace(owner=weakref.ref(region))
                return region
            start = place.start + place.size
        if start + size > _SHARED_BYTES:
            return None
        region = Region(self._shared, start, size)
        self._places.append(_Place(start, size, weakref.ref(region)))
        return region

    def _reserve_apart(self, size: int) -> Region:
        return Region(_Buffer(size, self._device), 0, size)


class _Layout(NamedTuple):
    """Where arrays of certain sizes lie in a region."""

    region: Region
    size: int  # in bytes
    on_host: list[NDArray[np.generic]]
    on_device: list[torch.Tensor]


class StagedArrays:
    """Flat arrays that travel in the step's one copy. Arrays of the same sizes as last time land where those did.

    Args:
        dtype: Their dtype on the device.
    """

    def __init__(self, dtype: torch.dtype = torch.int32) -> None:
        self._dtype = dtype
        self._host_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        self._uploads: Uploads | None = None
        self._region: Region | None = None
        self._layouts: dict[tuple[int, ...], _Layout] = {}  # A server's steps come in few sizes, and views take time.

    def __call__(self, uploads: Uploads, *arrays: NDArray[np.generic]) -> list[torch.Tensor]:
        """Returns a device tensor for each array. `uploads.send` fills them, and they last until the next call."""
        sizes = tuple(map(len, arrays))
        layout = self._layouts.get(sizes)
        if layout is None or uploads is not self._uploads:
            layout = self._lay_out(uploads, sizes)
        if uploads.is_pending(layout.region):
            uploads.send()  # A queued action may still need the earlier arrays.
        for place, array in zip(layout.on_host, arrays, strict=True):
            place[:] = array
        uploads.add(layout.region, layout.size)
        return layout.on_device

    def _lay_out(self, uploads: Uploads, sizes: tuple[int, ...]) -> _Layout:
        item_size = self._dtype.itemsize
        per_alignment = _ALIGNMENT // item_size
        bounds = [0]
        for size in sizes:
            bounds.append(bounds[-1] + ceil_div(size, per_alignment) * per_alignment)
        region = self._make_room(uploads, bounds[-1] * item_size)

        places = [slice(start, start + size) for start, size in zip(bounds[:-1], sizes, strict=True)]
        on_host = [self._on_host[place] for place in places]
        on_device = [self._on_device[place] for place in places]
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts = {}
        layout = self._layouts[sizes] = _Layout(region, bounds[-1] * item_size, on_host, on_device)
        return layout

    def _make_room(self, uploads: Uploads, size: int) -> Region:
        """Keeps the region if it fits, unless the arrays could once more share the step's copy."""
        region = self._region
        if region is not None and uploads is self._uploads:
            if uploads.is_pending(region):
                uploads.send()
            if size <= region.size and not size <= _SHARED_SIZES[-1] < region.size:
                return region
        self._layouts = {}
        self._region = None  # until all of this has succeeded
        region = uploads.reserve(size)
        self._on_host = region.host.view(self._host_dtype)
        with torch.inference_mode(False):
            self._on_device = region.tensor.view(self._dtype)
        self._uploads = uploads
        self._region = region
        return region
