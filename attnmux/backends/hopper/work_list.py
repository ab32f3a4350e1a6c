"""A step's work list on the device: the memory that it lives in, and the job from which the scheduler makes it."""

import ctypes

import numpy as np
import torch

from attnmux.arrays import next_power_of_2
from attnmux.backends.hopper.geometry import Geometry
from attnmux.backends.hopper.layout import ITEM, QUERY, Job, WorkList
from attnmux.backends.hopper.planner import Planner
from attnmux.device import allocate
from attnmux.metadata.params import PlanParams
from attnmux.metadata.resources import Workspace
from attnmux.metadata.step import Step
from attnmux.uploads import Region

_KEPT_PART_BYTES = 2**26  # A larger scratch would take memory from the rest of the model.
_SMALL_REGION_BYTES = 2**16  # A larger region needs a copy of its own, so it is given up when the steps shrink.


class DeviceWorkList:
    """The kernel is given only `address`, which never changes. All else can grow, even under a CUDA graph.

    Attributes:
        job: The scheduler's argument for the step that was staged last.
    """

    def __init__(self, params: PlanParams, geometry: Geometry, device: torch.device) -> None:
        self._params = params
        self._geometry = geometry
        self._device = device
        self._tensors: dict[str, torch.Tensor] = {}  # what each of the job's addresses points into
        self._region: Region | None = None
        self._item_capacity = 0
        self._query_capacity = 0
        self._row_capacity = 0
        self._borrowed_bytes = 0
        self.job = Job(
            processors=geometry.processors,
            slice_heads=geometry.slice_heads,
            block_keys=geometry.block_keys,
            batch_invariant=params.batch_invariant,
            memory_cost=geometry.memory_cost,
        )
        self._header = self.job.work
        self._allocate(self.job, "home", ctypes.sizeof(WorkList) + geometry.processors * ITEM.itemsize)
        self._allocate(self._header, "queue_position", 4)
        self._allocate(self._header, "store_counters", 8)
        self.address = self.job.home

    def stage(self, planner: Planner, step: Step) -> None:
        """Adds the planned segments to the step's one copy, and completes `job`, which may run after that copy."""
        params = self._params
        job = self.job
        self._stage_segments(planner, step)
        self._reserve_items(planner.bounds.items)
        self._reserve_queries(planner.bounds.queries)
        self._reserve_parts(planner.bounds.part_rows, step.resources.workspace)
        if params.paged:
            self._point(self._header, "pages", step.staged_page_entries(params.layer_group or 0))
        job.num_tokens = planner.num_tokens
        job.sections = self._geometry.num_slices // planner.slices_per_item
        self._header.slices_per_item = planner.slices_per_item
        self._header.part_heads = planner.slices_per_item * self._geometry.slice_heads
        self._header.stores_first = planner.stores_first

    def borrow_parts(self) -> torch.Tensor | None:
        """Memory for one launch's partial results, if they may be too many to keep between layers."""
        if not self._borrowed_bytes:
            return None
        return torch.empty(self._borrowed_bytes, dtype=torch.uint8, device=self._device)

    def _stage_segments(self, planner: Planner, step: Step) -> None:
        tokens_at = planner.segments.nbytes
        size = tokens_at if planner.tokens is None else tokens_at + planner.tokens.nbytes
        region = self._region
        if region is None or size > region.size or size <= _SMALL_REGION_BYTES < region.size:
            region = self._region = step.uploads.reserve(size)
        region.host[:tokens_at] = planner.segments.view(np.uint8)
        self.job.segments = region.address
        self.job.num_segments = len(planner.segments)
        self.job.tokens = None
        if planner.tokens is not None:
            region.host[tokens_at:size] = planner.tokens.view(np.uint8)
            self.job.tokens = region.address + tokens_at
        step.uploads.add(region, size)

    def _reserve_items(self, count: int) -> None:
        if count < self._item_capacity:  # The sums have one entry more.
            return
        capacity = next_power_of_2(count + 1)
        for field in ("items", "queue"):
            self._allocate(self._header, field, capacity * ITEM.itemsize)
        for field in ("sums", "blocks_before", "sort_keys"):
            self._allocate(self.job, field, capacity * 8)
        self._item_capacity = capacity

    def _reserve_queries(self, count: int) -> None:
        if count <= self._query_capacity:
            return
        capacity = next_power_of_2(count)
        self._allocate(self._header, "queries", capacity * QUERY.itemsize)
        for field in ("earlier_query", "latest_query", "first_parts"):
            self._allocate(self.job, field, capacity * 4)
        self._query_capacity = capacity

    def _reserve_parts(self, rows: int, workspace: Workspace) -> None:
        params = self._params
        if rows > self._row_capacity:
            capacity = next_power_of_2(rows)
            for field in ("part_lse", "parts_done"):
                self._allocate(self._header, field, capacity * 4)
            self._row_capacity = capacity
        size = rows * params.v_head_dim * params.dtype.itemsize
        self._borrowed_bytes = 0
        if size > _KEPT_PART_BYTES and not params.graph:  # A graph's launch keeps its arguments, so it cannot borrow.
            self._borrowed_bytes = size
        else:
            self._point(self._header, "parts", workspace.get(size))

    def _allocate(self, structure: ctypes.Structure, field: str, size: int) -> None:
        self._point(structure, field, allocate(size, torch.uint8, self._device))

    def _point(self, structure: ctypes.Structure, field: str, tensor: torch.Tensor) -> None:
        setattr(structure, field, tensor.data_ptr())
        self._tensors[field] = tensor
