"""Cutting a step's segments into tiles: as many queries as the kernel takes at once, with all the keys they see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.backends.hopper.layout import ITEM, Records
from attnmux.backends.hopper.variant import BOX_KEYS, TILE_PAIRS, Variant
from attnmux.forward.segments import Group, Segments
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.routing.card import Card

_BLOCK_US = 1.45  # A wide tile takes about so long for one block.

# An item without keys or mask, whose tokens no other item has, and which ends its chain.
_BLANK_ITEM = np.zeros(1, ITEM)
_BLANK_ITEM[["lowest_visible", "highest_visible"]] = (-MAX_POSITION, MAX_POSITION)
_BLANK_ITEM[["readers", "num_parts", "next"]] = (1, 1, -1)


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
    """A step's tiles, for one slice of heads. Every token of the call is in at least one.

    Attributes:
        items: An item for each tile, with all its keys.
        tokens: The list that the items' `first_query` points into. None if each token is in just one tile, for then
            `first_query` is the token itself.
        blocks: Each tile's blocks of keys.
        segment: A number that each tile shares with the other tiles of its segment.
        readers: How many tiles its segment has.
    """

    items: Records
    tokens: Ints | None
    blocks: Ints
    segment: Ints
    readers: Ints


def cut_into_tiles(
    groups: Sequence[Group], rows: Rows, first_row: int, num_tokens: int, geometry: Geometry, custom_mask: bool
) -> Tiles:
    """Cuts the groups of a call that begins at `first_row` and has `num_tokens` tokens, of which there must be some."""
    parts = [_tiles_of_group(group, rows, first_row, geometry, custom_mask) for group in groups]
    num_leading = _count_leading_tokens(groups)
    if num_leading is not None:
        if num_leading < num_tokens:
            parts.append(_tiles_without_keys(num_leading, num_tokens, geometry))
        return _join(parts)

    # The groups' own lists stand behind one that names every token as itself.
    lists = [np.arange(num_tokens)]
    seen = np.zeros(num_tokens, bool)
    for group, part in zip(groups, parts, strict=True):
        seen[group.token_list()] = True
        if group.tokens is not None:
            part.items["first_query"] += sum(map(len, lists))
            lists.append(group.tokens)
    unseen = (~seen).nonzero()[0]
    if len(unseen):
        start = sum(map(len, lists))
        parts.append(_tiles_without_keys(start, start + len(unseen), geometry))
        lists.append(unseen)
    return _join(parts)._replace(tokens=np.concatenate(lists))


def _count_leading_tokens(groups: Sequence[Group]) -> int | None:
    """How many of the call's first tokens the groups have, if they have each of those once and no other."""
    if not groups:
        return 0
    if len(groups) > 1 or groups[0].tokens is not None:
        return None
    segments = groups[0].segments
    count = int(np.add.reduce(segments.q_len))
    if count != segments.q_start[-1] + segments.q_len[-1]:
        return None
    return count


def _tiles_of_group(group: Group, rows: Rows, first_row: int, geometry: Geometry, custom_mask: bool) -> Tiles:
    tiles, segment, readers = _split_queries(group.segments, geometry.tile_queries)
    items = _BLANK_ITEM.repeat(tiles.size)
    key_begin = tiles.k_start
    key_end = key_begin + tiles.k_len
    if group.causal or group.window:
        highest = key_begin + tiles.offset  # the position of the tile's first query, among the keys
        if group.window:
            lowest = highest - (group.window - 1)
            key_begin = np.minimum(np.maximum(key_begin, lowest), key_end)
            items["lowest_visible"] = np.maximum(lowest, -MAX_POSITION)
        if group.window and not group.causal:
            highest = np.minimum(highest + (group.window - 1), MAX_POSITION)
        key_end = np.maximum(np.minimum(key_end, highest + tiles.q_len), key_begin)
        items["highest_visible"] = highest
    if custom_mask:
        starts, widths = tiles.mask_layout(rows, first_row)
        items["mask_start"] = starts - tiles.k_start
        items["mask_width"] = widths
    if group.sink_queries:
        items["uses_sink_queries"] = True
    items["first_query"] = tiles.q_start
    items["num_queries"] = tiles.q_len
    items["key_begin"] = key_begin
    items["key_end"] = key_end
    items["readers"] = readers
    items["row"] = tiles.row
    blocks = np.maximum(ceil_div(key_end - (key_begin & -BOX_KEYS), geometry.block_keys), 1)
    return Tiles(items, None, blocks, segment, readers)


def _split_queries(segments: Segments, tile_queries: int) -> tuple[Segments, Ints, Ints]:
    """Returns the tiles as segments with all their keys, and then `Tiles.segment` and `Tiles.readers`."""
    counts = ceil_div(segments.q_len, tile_queries)
    segment = np.arange(segments.size)
    if counts[counts.argmax()] == 1:
        return segments, segment, counts
    segment = segment.repeat(counts)
    tiles = segments.take(segment)
    skipped = ranges(0, counts) * tile_queries
    return tiles.queries(skipped, np.minimum(tiles.q_len - skipped, tile_queries)), segment, counts[segment]


def _tiles_without_keys(begin: int, end: int, geometry: Geometry) -> Tiles:
    """Tiles for queries that see nothing, such as padding. The kernel gives them zeros as it would any other result."""
    first_query = np.arange(begin, end, geometry.tile_queries)
    items = _BLANK_ITEM.repeat(len(first_query))
    items["first_query"] = first_query
    items["num_queries"] = np.minimum(end - first_query, geometry.tile_queries)
    ones = np.ones(len(items), np.int64)
    return Tiles(items, None, blocks=ones, segment=np.arange(len(items)), readers=ones)


def _join(parts: list[Tiles]) -> Tiles:
    if len(parts) == 1:
        return parts[0]
    segments = []
    num_segments = 0
    for part in parts:
        segments.append(part.segment + num_segments)
        num_segments += len(part.segment)
    return Tiles(
        # Seen as plain integers, since NumPy compares the fields of structured arrays in Python when it joins them.
        items=np.concatenate([part.items.view(np.int32) for part in parts]).view(ITEM),
        tokens=None,
        blocks=np.concatenate([part.blocks for part in parts]),
        segment=np.concatenate(segments),
        readers=np.concatenate([part.readers for part in parts]),
    )
