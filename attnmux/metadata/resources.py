"""What a metadata object keeps from step to step: its scratch memory, its upload buffers and its log of writes."""

import torch

from attnmux.device import StreamOrder, allocate
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.metadata.stamps import Stamps
from attnmux.metadata.writes import WriteLog
from attnmux.uploads import StagedArrays, Uploads

_ALIGNMENT = 16  # Kernels want their scratch memory aligned to so many bytes.


class Workspace:
    """Scratch memory that kernels use only while they run, so all the plans of a cache's stream can share it."""

    def __init__(self, device: torch.device, given: torch.Tensor | None) -> None:
        self._device = device
        if given is None:
            self._buffer = allocate(0, torch.uint8, device)
            return
        if given.device != device or not given.is_contiguous():
            raise InvalidInputError(f"workspace_buffer must be a contiguous tensor on {device}, got {given!r:.80}")
        misalignment = -given.data_ptr() % _ALIGNMENT
        self._buffer = given.detach().reshape(-1).view(torch.uint8)[misalignment:]

    def get(self, size: int) -> torch.Tensor:
        """At least `size` bytes. Plans keep the buffer that they got, so growing moves nothing under a graph."""
        if len(self._buffer) < size:
            self._buffer = allocate(max(size, 2 * len(self._buffer)), torch.uint8, self._device)
        return self._buffer


class Resources:
    """What all the steps of a metadata object share. A kernel finds it as `step.resources`.

    Attributes:
        manager: The cache, if there is one.
        device: The device of the steps.
        workspace: Scratch memory for kernels.
        streams: The order of the work across CUDA streams.
        last_use: What `streams.checkpoints` was when the latest step was last used.
        uploads: What has yet to be sent to the device.
        step_arrays: The room for each step's positions, last tokens and slots. Under a graph they never move.
        given_axes: The room for mRoPE's positions.
        table_entries: The room for each new key's entry in a block table that only the device has.
        table_arrays: For each layer group, the room for what its block table sends.
        log: The cache writes of the current step.
    """

    def __init__(self, manager: KVCacheManager | None, device: torch.device, workspace: Workspace) -> None:
        self.manager = manager
        self.device = device
        self.workspace = workspace
        self.streams = StreamOrder(device) if manager is None else manager.core.streams
        self.last_use = 0
        self.uploads = Uploads(device)
        self.step_arrays = StagedArrays(torch.int64)
        self.given_axes = StagedArrays(torch.int64)
        self.table_entries = StagedArrays(torch.int64)
        num_groups = 0 if manager is None else len(manager.core.pool_sizes)
        self.table_arrays = [StagedArrays(torch.int32) for _ in range(num_groups)]
        self.log = WriteLog()
        if manager is not None and manager.core.reuses_prefixes:
            self.log.stamps = Stamps(manager.num_layers, device)
