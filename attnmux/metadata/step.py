"""A loaded step: its rows, its page tables, and the few device tensors that every layer needs."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, as_array, check_range
from attnmux.configs.layer import AttentionInputType
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.kvcache.views import PageTable, RequestTables
from attnmux.limits import MAX_POSITION
from attnmux.metadata.overwrites import Writes
from attnmux.metadata.resources import Resources
from attnmux.metadata.rows import Rows
from attnmux.metadata.tables import GivenTables, Tables

_SKIP = -1  # The slot of a key that this rank doesn't store.

_MANAGED_WRITES = Writes(are_private=True)  # The manager copies a shared page before a row writes to it.


class _DeviceLookup(NamedTuple):
    """The slots that a block table on the device has yet to give."""

    group: int
    entries: torch.Tensor  # Each key's entry in the table.
    offsets: torch.Tensor  # Each key's place in its page.
    page_size: int


class Step:
    """One batch, as plans and kernels read it. `AttentionMetadata` builds it; a backend only reads it.

    Args:
        rows: The rows' lengths, on the host.
        tables: The rows' page tables, or None for a step without a cache.
        position_ids: The caller's positions for RoPE, or None.
        resources: What the steps of one metadata object share, such as `resources.workspace`.

    Attributes:
        device: The device of the step's tensors.
        positions: Each query's position.
        last_token_indices: The index of each row's last query.
        slots: For each layer group, each new key's slot in the pool, or -1 for a key that isn't stored.
        kind: Whether it is cross attention, and whether it has a cache. A plan serves one kind.
        continues: The rows of the previous step, if this one only adds a token to each of the same requests.
        serial: The step's number on its metadata. A `prepare()` inside `step()` keeps the number.
        writes: Whether rows read slots that the step writes, which only the caller's block tables can bring about.
        note_write: `WriteLog.note_write`, which `forward` calls when it has issued a layer's cache write.

    Raises:
        InvalidInputError: `position_ids` has the wrong shape, type or range.
    """

    def __init__(self, rows: Rows, tables: Tables | None, position_ids: object, resources: Resources) -> None:
        self.rows = rows
        self.tables = tables
        self.resources = resources
        self.device = resources.device
        self.kind = (rows.cross, tables is not None)
        self.continues: Rows | None = None
        self.serial = resources.log.serial
        self.note_write = resources.log.note_write
        self.writes = tables.writes if isinstance(tables, GivenTables) else _MANAGED_WRITES
        self.position_ids: Ints | torch.Tensor | None = None
        if position_ids is not None:
            self.position_ids = _read_position_ids(position_ids, int(rows.q_starts[rows.num_real]), self.device)

        resources.streams.enter_to_plan()  # This also covers the plans that are made as the step is loaded.
        positions = rows.positions()
        slots, lookups = self._find_slots(positions)
        last_tokens = rows.q_starts[:-1] if rows.single else np.maximum(rows.q_starts[1:] - 1, 0)
        self.positions, self.last_token_indices, *self.slots = resources.uploader(positions, last_tokens, *slots)
        for lookup in lookups:
            pages = self.page_entries(lookup.group)[lookup.entries]
            self.slots[lookup.group][: len(pages)] = pages * lookup.page_size + lookup.offsets
        self._given_axes: torch.Tensor | None = None
        if self.position_ids is not None:
            self._use_position_ids(self.position_ids)

    @property
    def axes(self) -> torch.Tensor:
        """The positions that RoPE uses, as `[1, tokens]`, or `[3, tokens]` for mRoPE."""
        return self.positions[None] if self._given_axes is None else self._given_axes

    def follow(self, last: "Step | None") -> None:
        """Sets `continues` if this is a steady decode step. The metadata calls it, and a backend must not.

        Args:
            last: The step that was loaded before this one, if there is one.
        """
        if last is None or not isinstance(self.tables, RequestTables):
            return
        if self.tables.continues(last.tables) and self.rows.follows(last.rows):
            self.continues = last.rows

    def row_range(self, input_type: AttentionInputType) -> tuple[int, int]:
        """Finds the rows whose tokens a call to `forward` brings.

        Args:
            input_type: The call's `attention_input_type`.

        Returns:
            The first row, and the row after the last.

        Raises:
            InvalidInputError: The step mixes new and continued rows, and has no `num_contexts` to tell them apart.
        """
        rows = self.rows
        if input_type == AttentionInputType.mixed:
            return 0, rows.count
        if rows.num_contexts is None:
            if np.count_nonzero(rows.cached) not in (0, rows.count):
                raise InvalidInputError(f"attention_input_type={input_type} needs num_contexts to tell the rows apart")
            return 0, rows.count
        if input_type == AttentionInputType.context_only:
            return 0, rows.num_contexts
        return rows.num_contexts, rows.count

    def page_table(self, group: int) -> PageTable:
        """Gives the rows' block tables.

        Args:
            group: The layer group, `PlanParams.layer_group`.

        Returns:
            `starts`, such that page `i` of row `r` is entry `starts[r] + i`, and the entries if the host has them.

        Raises:
            InvalidInputError: The step has no cache.
        """
        return self._cache_tables().table(group)

    def page_entries(self, group: int) -> torch.Tensor:
        """Gives the entries of the block tables on the device.

        Args:
            group: The layer group, `PlanParams.layer_group`.

        Returns:
            The flat int32 tensor that `page_table(group).starts` point into.

        Raises:
            InvalidInputError: The step has no cache.
        """
        return self._cache_tables().on_device(group)

    def _cache_tables(self) -> Tables:
        if self.tables is None:
            raise InvalidInputError("this step has no cache")
        return self.tables

    def _find_slots(self, positions: Ints) -> tuple[list[Ints], list[_DeviceLookup]]:
        """Each layer group's slot for each new key, and those that must be looked up on the device afterwards."""
        manager = self.resources.manager
        if self.tables is None or manager is None:
            return [], []
        page_size = manager.tokens_per_block
        num_keys = self.rows.num_keys
        new_keys = self.rows.writes(positions)
        page_indices, offsets = np.divmod(new_keys.slots, page_size)
        slots: list[Ints] = []
        lookups = []
        for group in range(len(manager.core.pool_sizes)):
            table = self.tables.table(group)
            entries = table.starts[new_keys.rows] + page_indices
            if table.host is None:
                on_device = upload(np.stack([entries, offsets]), self.device)
                lookups.append(_DeviceLookup(group, on_device[0], on_device[1], page_size))
                slots.append(np.full(num_keys, _SKIP))
                continue
            found = table.host[entries] * page_size + offsets
            if len(found) < num_keys:
                found = np.concatenate([found, np.full(num_keys - len(found), _SKIP)])
            slots.append(found)
        return slots, lookups

    def _use_position_ids(self, ids: Ints | torch.Tensor) -> None:
        on_device = ids.to(torch.int64) if isinstance(ids, torch.Tensor) else upload(ids, self.device)
        num_padding = self.rows.num_tokens - on_device.shape[1]
        self._given_axes = torch.nn.functional.pad(on_device, (0, num_padding))
        self.positions.copy_(self._given_axes[0])


def _read_position_ids(given: object, num_tokens: int, device: torch.device) -> Ints | torch.Tensor:
    """Returns them as `[1 or 3, tokens]`. Ids on the device are trusted, since any integer is a valid angle."""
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
