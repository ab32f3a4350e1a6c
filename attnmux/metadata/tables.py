"""The caller's own block tables, `block_ids_per_seq`. The manager's tables are `kvcache.views.RequestTables`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from attnmux.arrays import Ints, as_array, as_ints, ceil_div, check_range, indptr
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.views import PageTable, RequestTables
from attnmux.metadata.overwrites import Writes, examine_writes
from attnmux.metadata.rows import Rows

_NAME = "block_ids_per_seq"


class GivenTables:
    """A private copy of the entries that a step needs. All layer groups use the one table.

    A table on the host is checked. One on the device is trusted, because reading it back would stall.

    Attributes:
        writes: What the step's cache write means for its reads, as far as the host can see.
    """

    def __init__(self, manager: KVCacheManager, given: Any, rows: Rows) -> None:
        self._cache = manager.core
        self._device = manager.device
        self._on_device: torch.Tensor | None = None
        _check_num_rows(given, rows)
        page_size = manager.tokens_per_block
        pages_needed = ceil_div(rows.slots[: rows.num_real], page_size)
        starts = np.zeros(rows.count, np.int64)

        if isinstance(given, torch.Tensor) and not given.is_cpu:
            copy = _copy_device_table(given, pages_needed, rows, page_size, self._device)
            starts[: rows.num_real] = np.arange(rows.num_real) * copy.shape[1]
            self._on_device = copy.view(-1)
            self._table = PageTable(starts, host=None, may_share=False)
            self.writes = Writes(are_private=not rows.cached.any())
            return

        if isinstance(given, Sequence):
            entries = _join_lists(given, pages_needed, rows, page_size)
        else:
            entries = _join_array(given, pages_needed, rows, page_size)
        check_range(entries, f"a page id in {_NAME}", min(self._cache.pool_sizes) - 1)
        starts[: rows.num_real] = indptr(pages_needed)[:-1]
        self._table = PageTable(starts, host=entries, may_share=True)
        self.writes = examine_writes(rows, starts, entries, page_size, min(self._cache.pool_sizes))

    def table(self, group: int) -> PageTable:
        """The table on the host."""
        return self._table

    def on_device(self, group: int) -> torch.Tensor:
        """The device's copy of the entries that `table(group).starts` point into."""
        if self._on_device is None:
            self._on_device = upload(np.asarray(self._table.host, np.int32), self._device)
        return self._on_device

    def check_fresh(self) -> None:
        """Raises InvalidInputError if the cache has been shut down."""
        self._cache.check_open()


Tables: TypeAlias = RequestTables | GivenTables


def _check_num_rows(given: Any, rows: Rows) -> None:
    """A graph's padding rows may have entries too."""
    is_array = isinstance(given, np.ndarray | torch.Tensor) and given.ndim > 0
    if not (is_array or isinstance(given, Sequence)):
        raise InvalidInputError(f"{_NAME} must have {rows.num_real} rows like seq_lens, got {given!r:.80}")
    if not rows.num_real <= len(given) <= rows.count:
        raise InvalidInputError(f"{_NAME} must have {rows.num_real} rows like seq_lens, got {len(given)} rows")


def _copy_device_table(
    given: torch.Tensor, pages_needed: Ints, rows: Rows, page_size: int, device: torch.device
) -> torch.Tensor:
    """It takes a copy because a plan that the first `forward` makes reads the table later."""
    if given.ndim != 2 or given.dtype not in (torch.int32, torch.int64) or given.device != device:
        raise InvalidInputError(
            f"{_NAME} must be a 2-D int32 tensor on {device}, got {list(given.shape)} {given.dtype} on {given.device}"
        )
    _check_enough(np.full(rows.num_real, given.shape[1]), rows, page_size, f"widen {_NAME}")
    width = max(int(pages_needed.max(initial=0)), 1)
    return given[:, :width].to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _join_array(given: Any, pages_needed: Ints, rows: Rows, page_size: int) -> Ints:
    """The pages that each row of an array or a CPU tensor needs, joined."""
    if given.ndim != 2:
        raise InvalidInputError(f"{_NAME} must be a list of lists or a 2-D array, got shape {list(given.shape)}")
    _check_enough(np.full(rows.num_real, given.shape[1]), rows, page_size, f"widen {_NAME}")
    table = as_array(given[: rows.num_real, : pages_needed.max(initial=0)], _NAME)
    is_needed = np.arange(table.shape[1]) < pages_needed[:, None]
    return np.asarray(table[is_needed])


def _join_lists(given: Sequence[Any], pages_needed: Ints, rows: Rows, page_size: int) -> Ints:
    """The pages that each row of ragged lists needs, joined."""
    if not all(isinstance(pages, Sequence) or getattr(pages, "ndim", 0) for pages in given):
        raise InvalidInputError(f"{_NAME} must have a list of pages for each row, got {given!r:.80}")
    pages_given = np.array([len(pages) for pages in given[: rows.num_real]], np.int64)
    _check_enough(pages_given, rows, page_size, f"add to {_NAME}")
    parts: list[Ints] = [np.zeros(0, np.int64)]
    for pages, count in zip(given, pages_needed.tolist(), strict=False):
        parts.append(as_ints(pages[:count], f"a page id in {_NAME}", count))
    return np.concatenate(parts)


def _check_enough(pages_given: Ints, rows: Rows, page_size: int, remedy: str) -> None:
    short = pages_given * page_size < rows.slots[: rows.num_real]
    if short.any():
        row = short.argmax()
        raise InvalidInputError(
            f"row {row} has {pages_given[row]} pages, but its {rows.slots[row]} tokens need "
            f"{ceil_div(rows.slots[row], page_size)} pages of {page_size}: {remedy}"
        )
