"""A step's work list on the device, and the scratch memory that it points to."""

import ctypes

import numpy as np
import torch

from attnmux.arrays import next_power_of_2
from attnmux.backends.hopper.layout import ITEM, WorkList
from attnmux.backends.hopper.schedule import Schedule
from attnmux.device import allocate
from attnmux.metadata.params import PlanParams

_HEADER_BYTES = ctypes.sizeof(WorkList)
_HOME_BYTES = 2**16  # Most lists fit, and then take one copy.
_KEPT_PART_BYTES = 2**24  # A larger scratch would take memory from the rest of the model.


class DeviceWorkList:
    """The kernel is given only `address`, which never changes. All else can grow, even under a CUDA graph.

    The kernel reads the list and the pages before it waits for the kernel that precedes it. That is safe because the
    last thing that `upload` queues is a copy, which a launch never overlaps.
    """

    def __init__(self, params: PlanParams, device: torch.device, processors: int) -> None:
        self._params = params
        self._device = device
        self._first_items_bytes = _HEADER_BYTES + processors * ITEM.itemsize
        self._home_bytes = max(_HOME_BYTES, self._first_items_bytes)
        self._home = allocate(self._home_bytes, torch.uint8, device)
        self.address = self._home.data_ptr()
        self._queue_position = allocate(1, torch.int32, device)
        self._header = WorkList(queue_position=self._queue_position.data_ptr())
        self._header_bytes = np.frombuffer(memoryview(self._header), np.uint8)
        self._part_capacity = 0
        self._borrowed_bytes = 0
        self._part_buffers: tuple[torch.Tensor, ...] = ()
        self._pages: torch.Tensor | None = None
        self._schedule: Schedule | None = None
        self._list = self._home
        self._size = 0

    def upload(self, schedule: Schedule, slices_per_item: int, pages: torch.Tensor | None) -> None:
        """Sends a schedule whose items point into `pages`, without waiting for the device."""
        if schedule is not self._schedule:  # A steady step edits the last one's items, and needs the same room.
            self._make_room(schedule, slices_per_item)
        self._header.pages = None if pages is None else pages.data_ptr()
        self._pages = pages

        # Torch recycles a pinned tensor only after its copy has ended, so the host may run ahead.
        staging = torch.empty(self._size, dtype=torch.uint8, device="cpu", pin_memory=True)
        sections = (self._header_bytes, schedule.items.view(np.uint8), schedule.queries.view(np.uint8))
        np.concatenate(sections, out=staging.numpy())
        self._list.copy_(staging, non_blocking=True)
        if self._size > self._home_bytes:
            self._home[: self._first_items_bytes].copy_(staging[: self._first_items_bytes], non_blocking=True)

    def borrow_parts(self) -> torch.Tensor | None:
        """Memory for one launch's partial results, if they are too many to keep between layers."""
        if not self._borrowed_bytes:
            return None
        return torch.empty(self._borrowed_bytes, dtype=torch.uint8, device=self._device)

    def _make_room(self, schedule: Schedule, slices_per_item: int) -> None:
        self._schedule = None  # until all of this has succeeded
        self._reserve_parts(schedule.num_parts)
        queries_at = _HEADER_BYTES + schedule.items.nbytes
        self._size = queries_at + schedule.queries.nbytes
        if self._size > self._home_bytes:
            self._list = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        else:
            self._list = self._home[: self._size]
        self._header.items = self._list.data_ptr() + _HEADER_BYTES
        self._header.queries = self._list.data_ptr() + queries_at
        self._header.queue_length = schedule.num_chains * slices_per_item
        self._schedule = schedule

    def _reserve_parts(self, count: int) -> None:
        params = self._params
        part_bytes = params.num_heads * params.v_head_dim * params.dtype.itemsize
        is_large = count * part_bytes > _KEPT_PART_BYTES
        was_large = self._part_capacity * part_bytes > 2 * _KEPT_PART_BYTES
        fits = count <= self._part_capacity and not self._borrowed_bytes
        if fits and not (was_large and self._part_capacity > 4 * count):
            return

        capacity = count if is_large else next_power_of_2(count)
        self._borrowed_bytes = 0
        if is_large and not params.graph:  # A graph's launch keeps its arguments, so it cannot borrow.
            self._borrowed_bytes = capacity * part_bytes
        parts = torch.empty(capacity * part_bytes - self._borrowed_bytes, dtype=torch.uint8, device=self._device)
        part_lse = torch.empty(capacity * params.num_heads, dtype=torch.float32, device=self._device)
        parts_done = allocate(capacity * params.num_heads, torch.int32, self._device)
        self._header.parts = parts.data_ptr()
        self._header.part_lse = part_lse.data_ptr()
        self._header.parts_done = parts_done.data_ptr()
        self._part_buffers = (parts, part_lse, parts_done)
        self._part_capacity = capacity
