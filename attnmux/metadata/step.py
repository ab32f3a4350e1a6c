"""A prepared step: its rows, its page tables, and the few tensors that every layer needs."""

from typing import Any

import numpy as np
import torch

from attnmux.arrays import Ints, as_array, check_range
from attnmux.configs.layer import AttentionInputType
from attnmux.device import StreamOrder, Uploader, allocate, upload
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.metadata.tables import GivenTables, ManagedTables, PageTable
from attnmux.metadata.writes import WriteLog


class Workspace:
    """Scratch memory that kernels use only while they run, so all the plans of a cache's stream can share it."""

    def __init__(self, device: torch.device, given: torch.Tensor | None) -> None:
        self._device = device
        self._buffer = allocate(0, torch.uint8, device)
        if given is not None:
            if not isinstance(given, torch.Tensor) or given.device != device or not given.is_contiguous():
                raise InvalidInputError(f"workspace_buffer must be a contiguous tensor on {device}, got {given!r:.80}")
            self._buffer = given.detach().reshape(-1).view(torch.uint8)[-given.data_ptr() % 16 :]

    def get(self, size: int) -> torch.Tensor:
        """At least `size` bytes. Plans keep the buffer that they got, so growing moves nothing under a graph."""
        if len(self._buffer) < size:
            self._buffer = allocate(max(size, 2 * len(self._buffer)), torch.uint8, self._device)
        return self._buffer


class Resources:
    """What a metadata object keeps on its device from step to step."""

    def __init__(self, manager: KVCacheManager | None, device: torch.device, workspace: Workspace) -> None:
        self.manager, self.device, self.workspace = manager, device, workspace
        self.streams = manager._storage.streams if manager else StreamOrder(device)
        self.uploader = Uploader(device, torch.int64)
        self.log = WriteLog(0)


class Step:
    def __init__(
        self, rows: Rows, tables: ManagedTables | GivenTables | None, position_ids: Any, resources: Resources
    ) -> None:
        self.rows, self.tables, self.resources, self.device = rows, tables, resources, resources.device
        self.position_ids = ids = _check_position_ids(position_ids, int(rows.q_starts[rows.num_real]), self.device)
        self.kind = rows.cross, tables is not None
        self.serial = resources.log.serial
        self.note_write = resources.log.note_write  # (layer_idx, rule, first_row, last_row)
        self.run_with: dict[int, PlanParams] = {}  # by identity, as hashing one is slow
        self.continues: Rows | None = None  # the rows of the last step, if this one is its steady next
        resources.streams.enter_to_plan()
        positions = rows.positions()
        slots, device_slots = self._slots(positions)
        last = rows.q_starts[:-1] if rows.single else np.maximum(rows.q_starts[1:] - 1, 0)
        self.positions, self.last_token_indices, *self.slots = resources.uploader(positions, last, *slots)
        for group, (index, offset, page_size) in device_slots.items():
            self.slots[group][: len(index)] = self.page_entries(group)[index] * page_size + offset
        self.axes = self.positions[None]  # one position per token, or mRoPE's three
        if ids is not None:
            given = ids.to(torch.int64) if isinstance(ids, torch.Tensor) else upload(ids, self.device)
            self.axes = torch.nn.functional.pad(given, (0, rows.num_tokens - given.shape[1]))
            self.positions.copy_(self.axes[0])

    def follow(self, last: "Step | None") -> None:
        same_requests = last and isinstance(self.tables, ManagedTables) and self.tables.continues(last.tables)
        if last and same_requests and self.rows.follows(last.rows):
            self.continues = last.rows

    def row_range(self, input_type: AttentionInputType) -> tuple[int, int]:
        """The rows whose tokens a call of this type brings."""
        rows = self.rows
        if input_type == AttentionInputType.mixed:
            return 0, rows.count
        if rows.num_contexts is None:
            if np.count_nonzero(rows.cached) not in (0, rows.count):
                raise InvalidInputError(f"attention_input_type={input_type} needs num_contexts to tell the rows apart")
            return 0, rows.count
        return (0, rows.num_contexts) if input_type == "context_only" else (rows.num_contexts, rows.count)

    def page_table(self, group: int) -> PageTable:
        return self._tables().table(group)

    def page_entries(self, group: int) -> torch.Tensor:
        """On the device, what `page_table(group).starts` point into."""
        return self._tables().on_device(group)

    def _tables(self) -> ManagedTables | GivenTables:
        if self.tables is None:
            raise InvalidInputError("this step has no cache")
        return self.tables

    def _slots(self, positions: Ints) -> tuple[list[Ints], dict[int, tuple[torch.Tensor, torch.Tensor, int]]]:
        """Each layer group's slot for each new key, -1 to skip it; and what a device table has yet to look up."""
        if self.tables is None or self.resources.manager is None:
            return [], {}
        manager, num_keys = self.resources.manager, self.rows.kv_starts[-1]
        owners, local = self.rows.writes(positions)
        page, offset = np.divmod(local, manager.tokens_per_block)
        slots, pending = [], {}
        for group in range(len(manager._ledger.groups)):
            table = self.tables.table(group)
            index = table.starts[owners] + page
            if table.host is None:
                on_device = upload(np.stack([index, offset]), self.device)
                found, pending[group] = index[:0], (on_device[0], on_device[1], manager.tokens_per_block)
            else:
                found = table.host[index] * manager.tokens_per_block + offset
            slots.append(
                found if len(found) == num_keys else np.concatenate([found, np.full(num_keys - len(found), -1)])
            )
        return slots, pending


def check_same_batch(cross: Step, parent: Step) -> None:
    """A cross step must be for the queries of the self-attention step that carries it."""
    got, expected = ({"seq_lens": each.rows.q_lens[: each.rows.num_real].tolist()} for each in (cross, parent))
    if isinstance(cross.tables, ManagedTables) and isinstance(parent.tables, ManagedTables):
        got["request_ids"], expected["request_ids"] = cross.tables.ids, parent.tables.ids
    if got != expected:
        raise InvalidInputError(f"metadata.cross has {got!r:.200}, expected {expected!r:.200} like its parent")


def _check_position_ids(given: Any, num_tokens: int, device: torch.device) -> Ints | torch.Tensor | None:
    """As `[1 or 3, tokens]`. Ids on the device are trusted: any integer is a valid angle."""
    if given is None:
        return None
    ids: Ints | torch.Tensor
    if isinstance(given, torch.Tensor) and not given.is_cpu:
        if given.device != device or given.dtype not in (torch.int32, torch.int64):
            raise InvalidInputError(f"position_ids must be integers on {device}, got {given.dtype} on {given.device}")
        ids = given
    else:
        ids = as_array(given, "position_ids")
        check_range(ids, "position_ids", MAX_POSITION)
    if tuple(ids.shape) not in ((num_tokens,), (1, num_tokens), (3, num_tokens)):
        raise InvalidInputError(f"position_ids must be [{num_tokens}] or [3, {num_tokens}], got {list(ids.shape)}")
    return ids[None] if ids.ndim == 1 else ids
