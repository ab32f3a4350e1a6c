"""The device memory that holds a step's schedule, its block tables and its partial results."""

from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from attnmux.arrays import next_power_of_2
from attnmux.backends.triton.schedule import Schedule
from attnmux.device import Uploader, allocate
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

Memory = TypeVar("Memory")

_LEAST_LENGTH = 2**12  # of a buffer, so that small steps do not each make it grow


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

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self._params = params
        self._device = device
        self._upload_addresses = Uploader(device, torch.int64)
        self.addresses: torch.Tensor | None = None
        self._use(
            Buffers(
                lists=allocate(_LEAST_LENGTH, torch.int32, device),
                pages=allocate(1, torch.int32, device),
                parts=allocate(params.v_head_dim, params.dtype, device),
                part_lse=allocate(1, torch.float32, device),
            )
        )

    def upload(self, schedule: Schedule, step: Step, reads_pages: bool) -> None:
        """Fills the buffers for a step, without waiting for the device."""
        self._reserve_parts(schedule.num_parts, step)
        if reads_pages:
            self._copy_pages(step.page_entries(self._params.layer_group or 0))

        lists = schedule.lists()
        header = list(accumulate(map(len, lists), initial=len(lists) + 1))
        length = header[-1]
        if length > self.buffers.lists.shape[0]:
            self._use(self.buffers._replace(lists=allocate(next_power_of_2(length), torch.int32, self._device)))
        # Torch recycles a pinned tensor only after its copy has ended, so the host may run ahead.
        staging = torch.empty(length, dtype=torch.int32, device="cpu", pin_memory=self._device.type == "cuda")
        np.concatenate([header, *lists], out=staging.numpy())
        self.buffers.lists[:length].copy_(staging, non_blocking=True)

    def _copy_pages(self, entries: torch.Tensor) -> None:
        """The kernels read a copy, because the cache may move a row's table before this step runs."""
        length = entries.shape[0]
        pages = self.buffers.pages
        if length > pages.shape[0]:
            pages = allocate(next_power_of_2(length), torch.int32, self._device)
            self._use(self.buffers._replace(pages=pages))
        if length < pages.shape[0]:
            pages = pages[:length]
        pages.copy_(entries)

    def _reserve_parts(self, count: int, step: Step) -> None:
        """The parts are needed only while a layer runs, so they lie in the workspace that all plans share."""
        params = self._params
        if count * params.num_heads <= self.buffers.part_lse.shape[0]:
            return
        results = next_power_of_2(max(count * params.num_heads, _LEAST_LENGTH))
        lse_bytes = results * torch.float32.itemsize
        part_bytes = results * params.v_head_dim * params.dtype.itemsize
        workspace = step.resources.workspace.get(lse_bytes + part_bytes)
        part_lse = workspace[:lse_bytes].view(torch.float32)
        parts = workspace[lse_bytes : lse_bytes + part_bytes].view(params.dtype)
        self._use(self.buffers._replace(parts=parts, part_lse=part_lse))

    def _use(self, buffers: Buffers[torch.Tensor]) -> None:
        if self._params.graph:
            (self.addresses,) = self._upload_addresses(np.array([buffer.data_ptr() for buffer in buffers]))
        self.buffers = buffers
