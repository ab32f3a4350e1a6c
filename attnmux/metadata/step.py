"""A loaded step: its rows, its page tables, and the few device tensors that every layer needs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, as_array, check_range, padded
from attnmux.configs.layer import AttentionInputType
from attnmux.errors import InvalidInputError
from attnmux.kvcache.state_step import StateStep
from attnmux.kvcache.views import PageTable, RequestTables
from attnmux.limits import MAX_POSITION
from attnmux.metadata.overwrites import Writes
from attnmux.metadata.resources import Resources
from attnmux.metadata.rows import Rows
from attnmux.metadata.slots import HostSlots, add_pages, find_slots
from attnmux.metadata.state_slots import StateSlots, padded_slots
from attnmux.metadata.tables import GivenTables, Tables

_MANAGED_WRITES = Writes(are_private=True)  # The manager copies a shared page before a row writes to it.
_NO_SLOTS = HostSlots([])


class DeviceArrays(NamedTuple):
    """A step's arrays on the device. They are filled once the step is loaded, and under a graph they never move."""

    positions: torch.Tensor
    last_token_indices: torch.Tensor
    slots: list[torch.Tensor]
    state_slots: StateSlots | None


class Step:
    """One batch, as plans and kernels read it. `AttentionMetadata` builds it; a backend only reads it.

    Args:
        rows: The rows' lengths, on the host.
        tables: The rows' page tables, or None for a step without a cache.
        position_ids: The caller's positions for RoPE, or None.
        resources: What the steps of one metadata object share, such as `resources.workspace`.
        state: The rows' slots for recurrent state, if the cache has taken any.

    Attributes:
        device: The device of the step's tensors.
        uploads: The step's one copy to the device, which a plan's own arrays can join.
        arrays: The step's tensors, for use after planning. While planning, use the properties of the same names.
        kind: Whether it is cross attention, and whether it has a cache. A plan serves one kind.
        continues: The rows of the previous step, if this one only adds a token to each of the same requests.
        serial: The step's number on its metadata. A `prepare()` inside `step()` keeps the number.
        writes: Whether rows read slots that the step writes, which only the caller's block tables can bring about.
        note_write: `WriteLog.note_write`, which `forward` calls when it has issued a layer's cache write.

    Raises:
        InvalidInputError: `position_ids` has the wrong shape, type or range.
    """

    def __init__(
        self,
        rows: Rows,
        tables: Tables | None,
        position_ids: object,
        resources: Resources,
        state: StateStep | None = None,
    ) -> None:
        self.rows = rows
        self.tables = tables
        self.resources = resources
        self.state = state
        self.device = resources.device
        self.uploads = resources.uploads
        self.kind = (rows.cross, tables is not None)
        self.continues: Rows | None = None
        self.serial = resources.log.serial
        self.note_write = resources.log.note_write
        self.writes = tables.writes if isinstance(tables, GivenTables) else _MANAGED_WRITES
        if rows.stripes:  # This rank stores only some of the new keys, so a kernel cannot take them from its inputs.
            self.writes = self.writes._replace(are_private=False)
        self.position_ids: Ints | torch.Tensor | None = None
        if position_ids is not None:
            self.position_ids = _read_position_ids(position_ids, int(rows.q_starts[rows.num_real]), self.device)

        self._given_axes: torch.Tensor | None = None
        self._staged_entries: dict[int, torch.Tensor] = {}  # by layer group
        self._staged_round = -1
        self.uploads.start_step()
        self._stage_arrays()

    @property
    def positions(self) -> torch.Tensor:
        """Each query's position."""
        self.uploads.send()
        return self.arrays.positions

    @property
    def last_token_indices(self) -> torch.Tensor:
        """The index of each row's last query."""
        self.uploads.send()
        return self.arrays.last_token_indices

    @property
    def slots(self) -> list[torch.Tensor]:
        """For each layer group, each new key's slot in the pool, or -1 for a key that isn't stored."""
        self.uploads.send()
        return self.arrays.slots

    @property
    def axes(self) -> torch.Tensor:
        """The positions that RoPE uses, as `[1, tokens]`, or `[3, tokens]` for mRoPE."""
        self.uploads.send()
        return self.arrays.positions[None] if self._given_axes is None else self._given_axes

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
        entries = self.staged_page_entries(group)
        self.uploads.send()
        return entries

    def staged_page_entries(self, group: int) -> torch.Tensor:
        """Gives the same tensor as `page_entries`, but leaves bringing it up to date to the step's one copy.

        Args:
            group: The layer group, `PlanParams.layer_group`.

        Returns:
            A tensor that launches may read, and so may actions that are then queued with `uploads.then`.

        Raises:
            InvalidInputError: The step has no cache.
        """
        tables = self._cache_tables()
        if isinstance(tables, GivenTables):
            return tables.on_device(self.resources)
        if self._staged_round != self.uploads.round:
            self._staged_entries = {}
            self._staged_round = self.uploads.round
        if group not in self._staged_entries:  # Until they are applied, the cache would hand over its changes again.
            self._staged_entries[group] = tables.on_device(group, partial(self._send_table_changes, group))
        return self._staged_entries[group]

    def _send_table_changes(self, group: int, apply: Callable[..., None], *arrays: Ints) -> None:
        on_device = self.resources.table_arrays[group](self.uploads, *arrays)
        self.uploads.then(partial(apply, *on_device))

    def _cache_tables(self) -> Tables:
        if self.tables is None:
            raise InvalidInputError("this step has no cache")
        return self.tables

    def _stage_arrays(self) -> None:
        rows = self.rows
        ids = self.position_ids
        positions = rows.positions()
        manager = self.resources.manager
        found = _NO_SLOTS
        if self.tables is not None and manager is not None:
            found = find_slots(rows, positions, self.tables, manager)
        slots = found.by_group
        if isinstance(ids, np.ndarray):
            positions = padded(ids[0], rows.num_tokens, 0)
        state_slots = self._padded_state_slots()

        # The last tokens don't follow the positions, or torch.compile would tie their offset to the number of tokens.
        staged = self.resources.step_arrays(self.uploads, positions, *slots, rows.last_tokens(), *state_slots)
        after_slots = 1 + len(slots)
        self.arrays = DeviceArrays(
            positions=staged[0],
            slots=staged[1:after_slots],
            last_token_indices=staged[after_slots],
            state_slots=StateSlots(staged[-2], staged[-1], self.state) if state_slots else None,
        )
        if found.table_entries is not None and manager is not None:
            self._complete_slots_on_device(found.table_entries, found.tokens, manager.tokens_per_block)
        if ids is not None:
            self._use_position_ids(ids)

    def _complete_slots_on_device(self, table_entries: Ints, tokens: Ints | None, page_size: int) -> None:
        if not len(table_entries):
            return
        arrays = [table_entries] if tokens is None else [table_entries, tokens]
        on_device = self.resources.table_entries(self.uploads, *arrays)
        self.uploads.then(partial(add_pages, self.arrays.slots, self.staged_page_entries(0), page_size, *on_device))

    def _padded_state_slots(self) -> list[Ints]:
        """A step of `prepare()` has none, since the cache has taken none. A graph's padding needs no such help."""
        manager = self.resources.manager
        if manager is None or not manager.core.has_state or (self.state is None and self.rows.num_real):
            return []
        return padded_slots(self.state, self.rows.num_listed)

    def _use_position_ids(self, ids: Ints | torch.Tensor) -> None:
        num_axes, num_given = ids.shape
        num_tokens = self.rows.num_tokens
        if isinstance(ids, torch.Tensor):
            self._given_axes = torch.nn.functional.pad(ids.to(torch.int64), (0, num_tokens - num_given))
            self.uploads.then(partial(self.arrays.positions.copy_, self._given_axes[0]))
        elif num_axes > 1:
            axes = np.zeros((num_axes, num_tokens), np.int64)
            axes[:, :num_given] = ids
            (flat,) = self.resources.given_axes(self.uploads, axes.ravel())
            self._given_axes = flat.view(axes.shape)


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
