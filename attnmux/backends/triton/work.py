"""The Triton kernel's work items: what one holds, and how the host makes them from a group's segments."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.forward.segments import Group
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

Number = TypeVar("Number")
Count = TypeVar("Count", int, Ints)

_ANY_DISTANCE = MAX_POSITION - 1

# With `batch_invariant`, a segment that is split has up to so many pieces, each a multiple of so many keys.
_INVARIANT_PIECES = 16
_INVARIANT_UNIT = 128


class WorkItem(NamedTuple, Generic[Number]):
    """One tile of a segment's queries, against one piece of its keys. On the device it is a run of int32.

    The host holds an array in each field, with an entry for each item. The kernel holds its own item's numbers.

    Attributes:
        q_start: The segment's first query, among the tokens of `q`, or in the step's list of queries if it has one.
        q_len: The segment's queries.
        tile: Which of their tiles of (query, head) pairs this is.
        is_part: 1 if its results have yet to be merged with others.
        out_start: The first query's result, among the parts or else among the tokens of `out`.
        k_base: The first entry of its row's block table; or, without pages, where the row would begin in `k`.
        k_start: The piece's first key, among those of the row.
        k_len: The piece's keys.
        offset: The position of the first query, less that of the first key.
        behind: How far before its own position a query sees.
        ahead: How far after it.
        mask_start: The entry of the first query and key in the joined custom masks.
        mask_width: The entries of the custom mask for each query.
        piece: With `key_indices`, which piece of each query's list it takes. The keys are then not cut.
        pieces: Of how many.
    """

    q_start: Number
    q_len: Number
    tile: Number
    is_part: Number
    out_start: Number
    k_base: Number
    k_start: Number
    k_len: Number
    offset: Number
    behind: Number
    ahead: Number
    mask_start: Number
    mask_width: Number
    piece: Number
    pieces: Number


class Tiling(NamedTuple):
    """How a segment's (query, head) pairs fall into tiles.

    Attributes:
        tile_pairs: The pairs in a tile.
        group_size: The pairs of a query.
        run_queries: In sparse attention, the queries of a run that shares one choice of keys, and otherwise 0. Each run
            begins a tile.
    """

    tile_pairs: int
    group_size: int
    run_queries: int

    def count(self, queries: Count) -> Count:
        """Returns the tiles of a segment with so many queries, or of each of several."""
        if not self.run_queries:
            return self._tiles_of_run(queries)
        whole_runs = queries // self.run_queries
        return whole_runs * self._tiles_of_run(self.run_queries) + self._tiles_of_run(queries % self.run_queries)

    def _tiles_of_run(self, queries: Count) -> Count:
        return (queries * self.group_size + (self.tile_pairs - 1)) // self.tile_pairs


def queries_per_choice(params: PlanParams) -> int:
    """Returns `Tiling.run_queries` for a layer."""
    if params.key_block:
        return 1
    if params.masks_pages:
        return params.tile_tokens
    return 0


class WorkTable:
    """Work items on the host. They begin as whole segments, and are then cut by keys and by queries.

    Attributes:
        array: The items, as `[fields, items]`.
        items: Its rows by name.
    """

    def __init__(self, array: Ints) -> None:
        self.array = array
        self.items: WorkItem[Ints] = WorkItem(*array)

    @property
    def size(self) -> int:
        return len(self.items.q_len)

    def repeat(self, counts: Ints) -> "WorkTable":
        return WorkTable(self.array.repeat(counts, 1))


def whole_segments(group: Group, step: Step, params: PlanParams) -> WorkTable:
    """Returns an item for each segment. Where its results go is left to the caller."""
    segments = group.segments
    first_row, _ = step.row_range(params.input_type)
    table = WorkTable(np.zeros((len(WorkItem._fields), segments.size), np.int64))
    items = table.items
    items.q_start[:] = segments.q_start
    items.q_len[:] = segments.q_len
    items.k_start[:] = segments.k_start
    items.k_len[:] = segments.k_len
    items.offset[:] = segments.offset
    if group.source == "pages":
        items.k_base[:] = step.page_table(params.layer_group or 0).starts[segments.row]
    else:
        starts = segments.input_starts(step.rows, first_row)
        if starts is None:
            raise AssertionError("a group whose keys are only in the cache must read the pages")
        items.k_base[:] = starts - segments.k_start

    reach = group.window - 1 if group.window else _ANY_DISTANCE
    items.behind.fill(reach)
    if not group.causal:
        items.ahead.fill(reach)
    if params.mask == "custom":
        items.mask_start[:], items.mask_width[:] = segments.mask_layout(step.rows, first_row)
    if params.key_block:
        items.pieces.fill(1)
    return table


def cut_keys(table: WorkTable, split: int, params: PlanParams) -> WorkTable:
    """Cuts the items into pieces of `split` keys, and marks the pieces of those that have several as parts.

    With `batch_invariant`, `split` is only the least size, and each item's own length decides. With `key_indices` it
    gives only the number of pieces, which divide the lists of indices among them.
    """
    k_len = table.items.k_len
    size: Ints | int = int(split)
    if params.batch_invariant:
        size = np.maximum(split, ceil_div(k_len, _INVARIANT_PIECES * _INVARIANT_UNIT) * _INVARIANT_UNIT)
    counts = np.maximum(ceil_div(k_len, size), 1)
    table.items.is_part[:] = counts > 1

    pieces = table.repeat(counts)
    items = pieces.items
    if params.key_block:
        items.piece[:] = ranges(0, counts)
        items.pieces[:] = counts.repeat(counts)
        return pieces
    if not isinstance(size, int):
        size = size.repeat(counts)
    first_key = ranges(0, counts) * size
    items.k_start[:] += first_key
    items.offset[:] -= first_key
    if params.mask == "custom":
        items.mask_start[:] += first_key
    np.minimum(items.k_len - first_key, size, out=items.k_len)
    return pieces


def cut_queries(table: WorkTable, tile_pairs: int, params: PlanParams) -> Ints:
    """Cuts the items into tiles, and returns them as the device takes them.

    The longest come first, so that short ones fill the last wave.
    """
    keys = table.items.k_len
    q_len = table.items.q_len
    tiling = Tiling(tile_pairs, params.group_size, queries_per_choice(params))
    if tiling.count(int(q_len[q_len.argmax()])) > 1:
        counts = tiling.count(q_len)
        table = table.repeat(counts)
        items = table.items
        tile = ranges(0, counts)
        items.tile[:] = tile
        queries_so_far = (tile + 1) * items.q_len // counts.repeat(counts)  # roughly
        keys = np.minimum(items.k_len, queries_so_far + items.offset + items.ahead)
    return table.array.T.take((-keys).argsort(kind="stable"), 0).ravel()
