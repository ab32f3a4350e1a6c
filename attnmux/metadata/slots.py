"""The slot of the pool that each of a step's new keys goes to."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, padded
from attnmux.kvcache.manager import KVCacheManager
from attnmux.metadata.rows import Rows
from attnmux.metadata.tables import Tables

_SKIP = -1  # The slot of a key that this rank doesn't store.


class HostSlots(NamedTuple):
    """What the host can work out of the slots.

    Attributes:
        by_group: For each layer group, each new key's slot.
        table_entries: If only the device has the block table, each stored key's entry in it. `by_group` then has just
            the keys' places within their pages, which `add_pages` completes.
        tokens: Which of the step's keys are stored, or None if they are the first ones.
    """

    by_group: list[Ints]
    table_entries: Ints | None = None
    tokens: Ints | None = None


def find_slots(rows: Rows, positions: Ints, tables: Tables, manager: KVCacheManager) -> HostSlots:
    """Looks the new keys up in the block tables. `positions` is the result of `rows.positions()`."""
    page_size = manager.tokens_per_block
    new_keys = rows.writes(positions)
    page_indices, offsets = np.divmod(new_keys.slots, page_size)
    by_group = []
    table_entries = None
    for group in range(len(manager.core.pool_sizes)):
        table = tables.table(group)
        entries = table.starts[new_keys.rows] + page_indices
        if table.host is None:
            table_entries = entries
            slots = offsets
        else:
            slots = table.host[entries] * page_size + offsets
        if new_keys.tokens is not None:
            spread = np.full(rows.num_keys, _SKIP)
            spread[new_keys.tokens] = slots
            slots = spread
        elif len(slots) < rows.num_keys:
            slots = padded(slots, rows.num_keys, _SKIP)
        by_group.append(slots)
    return HostSlots(by_group, table_entries, new_keys.tokens)


def add_pages(
    by_group: list[torch.Tensor],
    table: torch.Tensor,
    page_size: int,
    table_entries: torch.Tensor,
    tokens: torch.Tensor | None = None,
) -> None:
    """Completes the slots on the device. A table that only the device has is the caller's, and serves every group."""
    pages = table.index_select(0, table_entries)
    for slots in by_group:
        if tokens is None:
            slots[: len(pages)].add_(pages, alpha=page_size)
        else:
            slots.index_add_(0, tokens, pages.long(), alpha=page_size)
