"""The device memory that holds a step's schedule, its block tables and its partial results."""

from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from attnmux.arrays import next_power_of_2
from attnmux.backends.triton.schedule import Schedule
from attnmux.device import allocate
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.uploads import StagedArrays

Memory = TypeVar("Memory")

_LEAST_RESULTS = 2**12  # that the parts have room for, so that small steps do not each make them grow


class Buffers(NamedTuple, Generic[Memory]):
    """The host holds a tensor in each field, and the kernels a pointer.

    Attributes:
        lists: The lists of the `Schedule`, after their header.
        pages: The entries of the step's block tables.
        parts: The results that have yet to be merged, as `[parts, heads, value size]`.
        part_lse: Their log-sum-exp, as `[parts, heads]`.
    """

    lists: Memory
    pages: Memory
    parts: Memory
    part_lse: Memory


class DeviceSchedule:
    """Sends each step's schedule to buffers that grow as needed, even under a graph.

    The kernels read the lists before they wait for the kernel that precedes them. That is safe because copies write
    them, and a launch never overlaps a copy.

    Attributes:
        buffers: The current buffers.
        addresses: Under a graph, a tensor that never moves and holds their addresses. Otherwise None.
    """

    buffers: Buffers[torch.Tensor]

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self._params = params
        self._staged_lists = StagedArrays()
        self._staged_addresses = StagedArrays(torch.int64)
        self._parts = allocate(params.v_head_dim, params.dtype, device)
        self._part_lse = allocate(1, torch.float32, device)
        self.addresses: torch.Tensor | None = None

    def stage(self, schedule: Schedule, step: Step, reads_pages: bool) -> None:
        """Has the step's one copy fill the buffers."""
        self._reserve_parts(schedule.num_parts, step)
        lists = schedule.lists()
        header = list(accumulate(map(len, lists), initial=len(lists) + 1))
        (on_device,) = self._staged_lists(step.uploads, np.concatenate([header, *lists]))
        pages = on_device  # A launch without pages never reads them.
        if reads_pages:
            pages = step.staged_page_entries(self._params.layer_group or 0)
        self.buffers = Buffers(on_device, pages, self._parts, self._part_lse)
        if self._params.graph:
            addresses = np.array([buffer.data_ptr() for buffer in self.buffers])
            (self.addresses,) = self._staged_addresses(step.uploads, addresses)

    def _reserve_parts(self, count: int, step: Step) -> None:
        """The parts are needed only while a layer runs, so they lie in the workspace that all plans share."""
        params = self._params
        if count * params.num_heads <= self._part_lse.shape[0]:
            return
        results = next_power_of_2(max(count * params.num_heads, _LEAST_RESULTS))
        lse_bytes = results * torch.float32.itemsize
        part_bytes = results * params.v_head_dim * params.dtype.itemsize
        workspace = step.resources.workspace.get(lse_bytes + part_bytes)
        self._parts = workspace[lse_bytes : lse_bytes + part_bytes].view(params.dtype)
        self._part_lse = workspace[:lse_bytes].view(torch.float32)  # This comes last, since it tells the room.
