"""Cutting a step's segments into tiles: as many queries as the kernel takes at once, with all the keys they see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, indptr, ranges
from attnmux.backends.hopper.layout import ITEM, Records
from attnmux.backends.hopper.variant import TILE_PAIRS, Variant
from attnmux.forward.segments import Group
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.routing.card import Card

_BLOCK_US = 1.45  # A wide tile takes about so long for one block.


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """How a layer's heads and keys map to the kernel's tiles, on one card.

    Attributes:
        processors: The card's streaming multiprocessors, each of which runs one thread block.
        slice_heads: The query heads in a tile. They are all those of a KV head, unless these are too many.
        num_slices: How many such slices the layer has.
        block_keys: The keys that one turn of the main loop takes.
        memory_cost: The time to read a block while all processors do so, over the time to multiply it in a wide tile.
    """

    processors: int
    slice_heads: int
    num_slices: int
    block_keys: int
    memory_cost: float

    @classmethod
    def of(cls, params: PlanParams, card: Card) -> "Geometry":
        slice_heads = max(size for size in range(1, TILE_PAIRS + 1) if params.group_size % size == 0)
        block_keys = Variant.of(params).block_keys
        block_bytes = block_keys * (params.head_dim + params.v_head_dim) * params.kv_dtype.itemsize
        return cls(
            processors=card.processors,
            slice_heads=slice_heads,
            num_slices=params.num_heads // slice_heads,
            block_keys=block_keys,
            memory_cost=block_bytes * card.processors / card.bytes_per_us / _BLOCK_US,
        )

    @property
    def tile_queries(self) -> int:
        return TILE_PAIRS // self.slice_heads


class Tiles(NamedTuple):
    """A step's tiles, for one slice of heads. Every token of the call is in at least one."""

    items: Records  # Their `first_query` points into `tokens`.
    tokens: Ints
    segment: Ints  # For each tile, a number that it shares with the other tiles of its segment.


def cut_into_tiles(
    groups: Sequence[Group], rows: Rows, first_row: int, num_tokens: int, geometry: Geometry, custom_mask: bool
) -> Tiles:
    """Cuts the groups of a call that begins at `first_row` and has `num_tokens` tokens, of which there must be some."""
    parts = [_tiles_of_group(group, rows, first_row, geometry.tile_queries, custom_mask) for group in groups]
    seen = np.zeros(num_tokens, bool)
    for part in parts:
        seen[_tokens_in_use(part)] = True
    if not seen.all():
        parts.append(_tiles_without_keys((~seen).nonzero()[0], geometry.tile_queries))
    return _join(parts)


def _tiles_of_group(group: Group, rows: Rows, first_row: int, tile_queries: int, custom_mask: bool) -> Tiles:
    segments = group.segments
    counts = ceil_div(segments.q_len, tile_queries)
    segment = np.arange(segments.size).repeat(counts)
    first_query = ranges(0, counts) * tile_queries  # within the segment
    num_queries = np.minimum(segments.q_len[segment] - first_query, tile_queries)
    key_begin = segments.k_start[segment]
    key_end = key_begin + segments.k_len[segment]
    position = key_begin + segments.offset[segment] + first_query  # of the tile's first query, among the keys

    items = np.zeros(len(segment), ITEM)
    items["lowest_visible"] = -MAX_POSITION
    items["highest_visible"] = MAX_POSITION
    if group.window:
        lowest = position - group.window + 1
        key_begin = np.maximum(key_begin, lowest)
        items["lowest_visible"] = lowest.clip(-MAX_POSITION, MAX_POSITION)
    if group.causal or group.window:
        highest = position
        if group.window and not group.causal:
            highest = position + group.window - 1
        key_end = np.minimum(key_end, highest + num_queries)
        items["highest_visible"] = highest.clip(-MAX_POSITION, MAX_POSITION)
    if custom_mask:
        starts, widths = segments.mask_layout(rows, first_row)
        items["mask_start"] = (starts - segments.k_start)[segment] + first_query * widths[segment]
        items["mask_width"] = widths[segment]
    items["first_query"] = indptr(segments.q_len)[segment] + first_query
    items["num_queries"] = num_queries
    items["key_begin"] = key_begin
    items["key_end"] = key_end
    items["uses_sink_queries"] = group.sink_queries
    items["read_once"] = counts[segment] == 1
    items["row"] = segments.row[segment]

    has_keys = key_end > key_begin
    if not has_keys.all():
        items = items[has_keys]
        segment = segment[has_keys]
    return Tiles(items, group.token_list(), segment)


def _tokens_in_use(tiles: Tiles) -> Ints:
    if tiles.items["num_queries"].sum() == len(tiles.tokens):
        return tiles.tokens
    return tiles.tokens[ranges(tiles.items["first_query"], tiles.items["num_queries"])]


def _tiles_without_keys(tokens: Ints, tile_queries: int) -> Tiles:
    """Tiles for tokens that see nothing, such as padding. The kernel gives them zeros as it would any other result."""
    first_query = np.arange(0, len(tokens), tile_queries)
    items = np.zeros(len(first_query), ITEM)
    items["first_query"] = first_query
    items["num_queries"] = np.minimum(len(tokens) - first_query, tile_queries)
    items["read_once"] = True
    return Tiles(items, tokens, np.arange(len(items)))


def _join(parts: list[Tiles]) -> Tiles:
    if len(parts) == 1:
        return parts[0]
    tokens_before = indptr(np.array([len(part.tokens) for part in parts]))[:-1]
    offsets = tokens_before.repeat([len(part.items) for part in parts])
    # Seen as plain integers, since NumPy compares the fields of structured arrays in Python when it joins them.
    items = np.concatenate([part.items.view(np.int32) for part in parts]).view(ITEM)
    items["first_query"] += offsets
    # A group has no more segments than tokens, so the same offsets keep the segments' numbers apart.
    segment = np.concatenate([part.segment for part in parts]) + offsets
    return Tiles(items, np.concatenate([part.tokens for part in parts]), segment)
