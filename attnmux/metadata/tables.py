"""The caller's own block tables, `block_ids_per_seq`. The manager's tables are `kvcache.views.RequestTables`."""

from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from attnmux.arrays import Ints, as_int, as_ints, ceil_div, check_range, indptr, join_lists, zero_padded
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.views import PageTable, RequestTables
from attnmux.metadata.batch import KVCacheParams
from attnmux.metadata.overwrites import Writes, examine_writes
from attnmux.metadata.resources import Resources
from attnmux.metadata.rows import Rows

_NAME = "block_ids_per_seq"
_ROUNDING = 1024
_MAX_ENTRIES = 2**31 - 1  # Kernels index a table with 32 bits.


class GivenTables:
    """The entries that a step needs of the caller's table. All layer groups use the one table.

    A table on the host is checked and copied. One on the device is trusted, because reading it back would stall. It is
    copied too, unless the step picks `table_rows` from it.

    Attributes:
        writes: What the step's cache write means for its reads, as far as the host can see.
    """

    is_private = True  # Nothing changes the entries before the step has run, so a kernel needs no snapshot of them.

    def __init__(self, manager: KVCacheManager, params: KVCacheParams, rows: Rows) -> None:
        self._cache = manager.core
        self._on_device: torch.Tensor | None = None
        given = params.block_ids_per_seq
        table_rows = _read_table_rows(given, params.table_rows, rows)
        num_pages = min(self._cache.pool_sizes)
        dummy_page = None
        if params.dummy_page is not None:
            dummy_page = as_int(params.dummy_page, "dummy_page", 0, num_pages - 1)
        page_size = manager.tokens_per_block
        pages_needed = ceil_div(rows.slots[: rows.num_real], page_size)

        if isinstance(given, torch.Tensor) and not given.is_cpu:
            _check_device_table(given, manager.device, in_place=table_rows is not None)
            _check_enough(given.shape[1], rows, page_size, f"widen {_NAME}")
            if table_rows is None:
                given = _copy_device_table(given, pages_needed)
                table_rows = np.arange(rows.num_real)
            self._on_device = _flat_view(given)
            starts = zero_padded(table_rows * given.stride(0), rows.count)
            self._table = PageTable(starts, host=None, may_share=False)
            self.writes = Writes(are_private=not rows.cached.any())
            return

        if isinstance(given, Sequence):
            entries = _join_lists(given, table_rows, pages_needed, rows, page_size, num_pages)
        else:
            entries = _join_array(given, table_rows, pages_needed, rows, page_size)
        check_range(entries, f"a page id in {_NAME}", num_pages - 1)
        starts = zero_padded(indptr(pages_needed)[:-1], rows.count)
        self._table = PageTable(starts, host=entries, may_share=True)
        self.writes = examine_writes(rows, starts, entries, page_size, num_pages, dummy_page)

    def table(self, group: int) -> PageTable:
        """The table on the host."""
        return self._table

    def on_device(self, resources: Resources) -> torch.Tensor:
        """The entries that `table(group).starts` point into. Those from the host join the step's one copy."""
        if self._on_device is None:
            entries = np.asarray(self._table.host)
            # The length is rounded up, so that most steps reuse an earlier step's layout.
            rounded = np.zeros(ceil_div(len(entries), _ROUNDING) * _ROUNDING, np.int32)
            rounded[: len(entries)] = entries
            (self._on_device,) = resources.table_arrays[0](resources.uploads, rounded)
        return self._on_device

    def check_fresh(self) -> None:
        """Raises InvalidInputError if the cache has been shut down."""
        self._cache.check_open()


Tables: TypeAlias = RequestTables | GivenTables


def _read_table_rows(given: Any, table_rows: object, rows: Rows) -> Ints | None:
    """Checks that the table has the step's rows. Without `table_rows`, a graph's padding may have entries too."""
    is_array = isinstance(given, np.ndarray | torch.Tensor) and given.ndim > 0
    if not (is_array or isinstance(given, Sequence)):
        raise InvalidInputError(f"{_NAME} must be a list of lists or a 2-D array, got {given!r:.80}")
    if table_rows is not None:
        return as_ints(table_rows, "table_rows", rows.num_real, len(given) - 1)
    if not rows.num_real <= len(given) <= rows.num_listed:
        raise InvalidInputError(
            f"{_NAME} must have {rows.num_real} rows like seq_lens, got {len(given)} rows; "
            "for a table of all your requests, give table_rows"
        )
    return None


def _check_device_table(given: torch.Tensor, device: torch.device, in_place: bool) -> None:
    if given.ndim != 2 or given.dtype not in (torch.int32, torch.int64) or given.device != device:
        raise InvalidInputError(
            f"{_NAME} must be a 2-D int32 tensor on {device}, got {list(given.shape)} {given.dtype} on {given.device}"
        )
    if in_place and (given.dtype != torch.int32 or given.stride(1) != 1 or _extent(given) > _MAX_ENTRIES):
        raise InvalidInputError(
            f"with table_rows, {_NAME} is read in place, so it must be int32, with contiguous rows, and span up to "
            f"{_MAX_ENTRIES} entries; got {list(given.shape)} {given.dtype} with strides {list(given.stride())}"
        )


def _copy_device_table(given: torch.Tensor, pages_needed: Ints) -> torch.Tensor:
    """It takes a copy because a plan that the first `forward` makes reads the table later."""
    width = max(int(pages_needed.max(initial=0)), 1)
    return given[:, :width].to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _extent(table: torch.Tensor) -> int:
    """The entries from a table's first to its last, with the gaps between its rows."""
    height, width = table.shape
    if not height or not width:
        return 0
    return (height - 1) * table.stride(0) + width


def _flat_view(table: torch.Tensor) -> torch.Tensor:
    return table.as_strided((_extent(table),), (1,))


def _join_array(given: Any, table_rows: Ints | None, pages_needed: Ints, rows: Rows, page_size: int) -> Ints:
    """The pages that each row of an array or a CPU tensor needs, joined."""
    if given.ndim != 2:
        raise InvalidInputError(f"{_NAME} must be a list of lists or a 2-D array, got shape {list(given.shape)}")
    _check_enough(given.shape[1], rows, page_size, f"widen {_NAME}")
    if isinstance(given, torch.Tensor) and not given.is_floating_point():
        given = given.numpy()
    if not isinstance(given, np.ndarray) or (given.size and given.dtype.kind not in "iu"):
        raise InvalidInputError(f"{_NAME} must hold 64-bit integers, got {given!r:.80}")
    width = pages_needed.max(initial=0)
    table = given[: rows.num_real, :width] if table_rows is None else given[table_rows, :width]
    is_needed = np.arange(width) < pages_needed[:, None]
    return table[is_needed].astype(np.int64)


def _join_lists(
    given: Sequence[Any], table_rows: Ints | None, pages_needed: Ints, rows: Rows, page_size: int, num_pages: int
) -> Ints:
    """The pages that each row of ragged lists needs, joined. Plain lists are flattened in one pass."""
    given = _sliceable(given)
    tables = given[: rows.num_real] if table_rows is None else [given[row] for row in table_rows.tolist()]
    if not set(map(type, tables)) <= {list}:
        if not all(isinstance(pages, Sequence) or getattr(pages, "ndim", 0) for pages in tables):
            raise InvalidInputError(f"{_NAME} must have a list of pages for each row, got {given!r:.80}")
        tables = list(map(_sliceable, tables))
    pages_given = list(map(len, tables))
    counts = pages_needed.tolist()
    if pages_given != counts:
        _check_enough(np.array(pages_given, np.int64), rows, page_size, f"add to {_NAME}")
        tables = [pages[:count] for pages, count in zip(tables, counts, strict=True)]

    joined = join_lists(tables)
    if joined is not None:
        return joined
    name = f"a page id in {_NAME}"
    checked = [as_ints(pages, name, count, num_pages - 1) for pages, count in zip(tables, counts, strict=True)]
    return np.concatenate(checked)


def _sliceable(values: Any) -> Any:
    if isinstance(values, deque):
        return list(values)
    return values


def _check_enough(pages_given: Ints | int, rows: Rows, page_size: int, remedy: str) -> None:
    short = pages_given * page_size < rows.slots[: rows.num_real]
    if np.count_nonzero(short):
        row = short.argmax()
        raise InvalidInputError(
            f"row {row} has {np.broadcast_to(pages_given, short.shape)[row]} pages, but its {rows.slots[row]} tokens "
            f"need {ceil_div(rows.slots[row], page_size)} pages of {page_size}: {remedy}"
        )
