"""Where a step's page tables come from: the manager, or the caller."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, as_array, as_ints, ceil_div, check_range, indptr
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import Ledger, RequestId
from attnmux.kvcache.manager import KVCacheManager
from attnmux.metadata.rows import Rows


class PageTable(NamedTuple):
    """Page `i` of row `r` is entry `starts[r] + i`. `host` is None for a table that exists only on the device."""

    starts: Ints
    host: Ints | None
    may_share: bool


class ManagedTables:
    """The manager's tables. They are looked up on each use, because a table moves when it grows."""

    def __init__(self, manager: KVCacheManager, ids: list[RequestId], rows: Ints, count: int) -> None:
        self._storage, self._ledger, self.ids = manager._storage, manager._ledger, ids
        self._rows = rows if count == len(rows) else np.concatenate([rows, np.zeros(count - len(rows), np.int64)])
        self._epoch = self._born = self._ledger.epoch

    def table(self, group: int) -> PageTable:
        tables = self._ledger.groups[group].tables
        return PageTable(tables.start[self._rows], tables.entries, self._ledger.may_share)

    def on_device(self, group: int) -> torch.Tensor:
        return self._storage.device_table(group, self._ledger.groups[group].tables)

    def check_fresh(self) -> None:
        if self._ledger.epoch != self._epoch:
            self._ledger.check_open()
            if (stale := self._ledger.changed[self._rows] > self._epoch).any():
                raise InvalidInputError(
                    f"request {self.ids[stale.argmax()]!r} was freed or changed after prepare(); prepare again"
                )
            self._epoch = self._ledger.epoch

    def continues(self, earlier: object) -> bool:
        """Whether these are the same requests, which have only grown since."""
        return isinstance(earlier, ManagedTables) and earlier.ids is self.ids and earlier._born == self._born

    def has_reused_prefix(self) -> bool:
        return bool(self._ledger.reused[self._rows].any())

    def check_explicit(self, rows: Rows) -> None:
        """What `step` makes sure of by itself."""
        ledger, size, real = self._ledger, self._ledger.page_size, self._rows[: rows.num_real]
        swapped = (ledger.state[real] == Ledger.SWAPPED).nonzero()[0]
        ledger.check_ready([self.ids[i] for i in swapped], real[swapped])
        _check_enough(ceil_div(ledger.slots[self._rows], size), rows, size, "extend the request first")
        owners, slots = rows.writes(rows.positions())
        if not ledger.has_history(real, rows.cached[: rows.num_real]).all():
            raise InvalidInputError("num_cached_tokens_per_seq reaches back to pages that the window has released")
        for group in ledger.groups:
            pages = group.tables.entries[group.tables.start[self._rows[owners]] + slots // size]
            if (bad := (pages < 0) | group.pool.is_shared(pages)).any():
                request_id = self.ids[np.arange(rows.count)[owners][bad.argmax()]]
                raise InvalidInputError(
                    f"request {request_id!r} would write to a page that is shared or released; "
                    "num_cached_tokens_per_seq must count the tokens that it had before `extend`"
                )
        if (short := rows.slots > ledger.slots[self._rows]).any():  # a fork would not copy the tokens past its count
            i = short.argmax()
            raise InvalidInputError(
                f"row {i} needs {rows.slots[i]} tokens, but request {self.ids[i]!r} has {ledger.slots[real[i]]}; "
                "extend the request first"
            )


class GivenTables:
    """The caller's `block_ids_per_seq`: ragged lists, or a 2-D array on the host or the device."""

    def __init__(self, manager: KVCacheManager, given: Any, rows: Rows) -> None:
        self._ledger, self._device = manager._ledger, manager.device
        self._on_device: torch.Tensor | None = None
        size, count = manager.tokens_per_block, rows.num_real
        needed = ceil_div(rows.slots[:count], size)
        sized = isinstance(given, Sequence) or (isinstance(given, np.ndarray | torch.Tensor) and given.ndim)
        if not sized or not count <= len(given) <= rows.count:
            got = f"{len(given)} rows" if sized else f"{given!r:.80}"
            raise InvalidInputError(f"block_ids_per_seq must have {count} rows like seq_lens, got {got}")
        starts = np.zeros(rows.count, np.int64)
        if isinstance(given, torch.Tensor) and not given.is_cpu:
            if given.ndim != 2 or given.dtype not in (torch.int32, torch.int64) or given.device != self._device:
                raise InvalidInputError(
                    f"block_ids_per_seq must be a 2-D int32 tensor on {self._device}, "
                    f"got {list(given.shape)} {given.dtype} on {given.device}"
                )
            _check_enough(np.full(count, given.shape[1]), rows, size, "widen block_ids_per_seq")
            width = max(int(needed.max(initial=0)), 1)
            # A copy, since a plan made by the first `forward` reads it later.
            copy = given[:, :width].to(torch.int32, copy=True, memory_format=torch.contiguous_format)
            starts[:count], self._on_device = np.arange(count) * width, copy.view(-1)
            self._table = PageTable(starts, None, False)
            return
        entries = _join(given, needed, rows, size)
        check_range(entries, "a page id in block_ids_per_seq", min(g.pool.size for g in self._ledger.groups) - 1)
        starts[:count] = indptr(needed)[:-1]
        self._table = PageTable(starts, entries, True)
        owners, slots = rows.writes(rows.positions())
        written = np.sort(entries[starts[owners] + slots // size] * size + slots % size)
        if len(twice := written[1:][written[1:] == written[:-1]]):
            raise InvalidInputError(f"block_ids_per_seq has two tokens write one slot of page {twice[0] // size}")

    def table(self, group: int) -> PageTable:
        return self._table

    def on_device(self, group: int) -> torch.Tensor:
        if self._on_device is None:
            self._on_device = upload(np.asarray(self._table.host, np.int32), self._device)
        return self._on_device

    def check_fresh(self) -> None:
        self._ledger.check_open()


def _join(given: Any, needed: Ints, rows: Rows, page_size: int) -> Ints:
    """The pages that each row needs, joined."""
    name, count = "block_ids_per_seq", len(needed)
    if not isinstance(given, Sequence):
        if given.ndim != 2:
            raise InvalidInputError(f"{name} must be a list of lists or a 2-D array, got shape {list(given.shape)}")
        _check_enough(np.full(count, given.shape[1]), rows, page_size, f"widen {name}")
        table = as_array(given[:count, : needed.max(initial=0)], name)
        return np.asarray(table[np.arange(table.shape[1]) < needed[:, None]])
    if not all(isinstance(pages, Sequence) or getattr(pages, "ndim", 0) for pages in given):
        raise InvalidInputError(f"{name} must have a list of pages for each row, got {given!r:.80}")
    _check_enough(np.array([len(pages) for pages in given[:count]], np.int64), rows, page_size, f"add to {name}")
    parts = [as_ints(pages[:n], f"a page id in {name}", n) for pages, n in zip(given, needed.tolist(), strict=False)]
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _check_enough(have: Ints, rows: Rows, page_size: int, remedy: str) -> None:
    if (short := have * page_size < rows.slots[: len(have)]).any():
        i = short.argmax()
        raise InvalidInputError(
            f"row {i} has {have[i]} pages, but its {rows.slots[i]} tokens need "
            f"{ceil_div(rows.slots[i], page_size)} pages of {page_size}: {remedy}"
        )
