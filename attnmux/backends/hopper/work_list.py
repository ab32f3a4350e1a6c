"""A step's work list on the device, and the scratch memory that it points to."""

import ctypes

import numpy as np
import torch

from attnmux.arrays import next_power_of_2
from attnmux.backends.hopper.layout import ITEM, WorkList
from attnmux.backends.hopper.planner import Planner
from attnmux.device import allocate
from attnmux.metadata.params import PlanParams
from attnmux.uploads import Region, Uploads

_HEADER_BYTES = ctypes.sizeof(WorkList)
_HOME_BYTES = 2**16  # Most lists fit, and then travel with the step's other arrays.
_KEPT_PART_BYTES = 2**24  # A larger scratch would take memory from the rest of the model.


class DeviceWorkList:
    """The kernel is given only `address`, which never changes. All else can grow, even under a CUDA graph."""

    _home: Region  # The header and the first items are always here.
    _header: WorkList  # a view of it on the host

    def __init__(self, params: PlanParams, device: torch.device, processors: int) -> None:
        self.address = 0  # until the first step is staged
        self._params = params
        self._device = device
        self._first_items_bytes = _HEADER_BYTES + processors * ITEM.itemsize
        self._overflow: Region | None = None  # for a list that its home cannot hold
        self._counters = allocate(3, torch.int32, device)
        self._part_capacity = -1
        self._borrowed_bytes = 0
        self._part_buffers: tuple[torch.Tensor, ...] = ()
        self._pages: torch.Tensor | None = None

    def stage(self, uploads: Uploads, planner: Planner, pages: torch.Tensor | None) -> None:
        """Adds the planned step, whose items point into `pages`, to the step's one copy."""
        if not self.address:
            self._make_home(uploads)
        schedule = planner.schedule
        queries_at = _HEADER_BYTES + schedule.items.nbytes
        size = queries_at + schedule.queries.nbytes
        region = self._region_for(uploads, size)
        region.host[_HEADER_BYTES:queries_at] = schedule.items.view(np.uint8)
        if size > queries_at:
            region.host[queries_at:size] = schedule.queries.view(np.uint8)
        uploads.add(region, size)
        if region is not self._home:
            first_items = slice(_HEADER_BYTES, self._first_items_bytes)
            self._home.host[first_items] = region.host[first_items]
            uploads.add(self._home, self._first_items_bytes)

        self._reserve_parts(schedule.num_parts)
        self._pages = pages
        header = self._header
        header.items = region.address + _HEADER_BYTES
        header.queries = region.address + queries_at
        header.pages = None if pages is None else pages.data_ptr()
        header.queue_length = schedule.num_chains * planner.slices_per_item
        header.slices_per_item = planner.slices_per_item
        header.stores_first = planner.stores_first

    def borrow_parts(self) -> torch.Tensor | None:
        """Memory for one launch's partial results, if they are too many to keep between layers."""
        if not self._borrowed_bytes:
            return None
        return torch.empty(self._borrowed_bytes, dtype=torch.uint8, device=self._device)

    def _make_home(self, uploads: Uploads) -> None:
        self._home = uploads.reserve(max(_HOME_BYTES, self._first_items_bytes))
        self._header = WorkList.from_buffer(self._home.host.data)
        self._header.queue_position = self._counters[0].data_ptr()
        self._header.store_counters = self._counters[1:].data_ptr()
        self.address = self._home.address

    def _region_for(self, uploads: Uploads, size: int) -> Region:
        if size <= self._home.size:
            self._overflow = None
            return self._home
        if self._overflow is None or size > self._overflow.size:
            self._overflow = uploads.reserve(size)
        return self._overflow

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
