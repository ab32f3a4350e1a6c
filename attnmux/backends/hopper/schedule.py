"""From a step's tiles to its work list: the items in the queue's order, and each item's queries.

A *slice* is the query heads that one tile holds. An item stands for `slices_per_item` neighbouring slices, a *section*
of the layer's heads, and a team of as many processors runs it.
"""

from math import gcd
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Bools, Ints, ranges
from attnmux.backends.hopper.balance import Pieces, Work, balance, split_by_own_length
from attnmux.backends.hopper.layout import LISTED, QUERY, Records
from attnmux.backends.hopper.tiles import Geometry, Tiles
from attnmux.backends.hopper.variant import BOX_KEYS

_LEAST_BUSY_SHARE = 0.9  # of the processors, where teams don't divide them evenly
_NO_QUERIES = np.zeros(0, QUERY)


class Schedule(NamedTuple):
    """A step's work, apart from where its keys lie."""

    items: Records  # Those that begin a chain come first, in the queue's order.
    queries: Records
    num_chains: int
    num_parts: int  # The partial results that must be stored, each for all heads.


def choose_slices_per_item(geometry: Geometry, only_streams: bool) -> int:
    """How many slices of heads an item stands for, which is also the number of processors in a team.

    Streaming does best when neighbouring processors read all the heads of the same tokens. Arithmetic needs every
    processor, which small teams fit better, and fewer heads at a time keep a long row's keys in the L2 cache.
    """
    num_slices = geometry.num_slices
    processors = geometry.processors
    if not only_streams:
        return gcd(num_slices, processors, 4)
    size = min(num_slices, processors)
    while num_slices % size or processors // size * size < processors * _LEAST_BUSY_SHARE:
        size -= 1
    return size


def make_schedule(tiles: Tiles, geometry: Geometry, slices_per_item: int, batch_invariant: bool) -> Schedule:
    """Balances the tiles over the card, with items that stand for `slices_per_item` slices of heads each."""
    sections = geometry.num_slices // slices_per_item
    teams = geometry.processors // slices_per_item
    work = Work(tiles.blocks, tiles.items["num_queries"] * geometry.slice_heads, tiles.segment, tiles.readers)
    items = tiles.items
    if sections > 1:
        section, tile = np.divmod(np.arange(sections * len(items)), len(items))
        # Each section has keys of its own.
        work = Work(work.blocks[tile], work.pairs[tile], work.key_set[tile] * sections + section, work.readers[tile])
        items = items.take(tile)
        items["head_slice"] = section * slices_per_item
    if batch_invariant:
        pieces = split_by_own_length(work, max(geometry.processors // geometry.num_slices, 1))
    else:
        pieces = balance(work, teams, geometry.memory_cost)

    whole_tiles = items
    items = whole_tiles.take(pieces.tile)
    is_split = len(items) > len(whole_tiles)
    if is_split:
        _narrow_keys(items, pieces, geometry.block_keys)
    queries = _NO_QUERIES
    num_parts = 0
    if tiles.tokens is not None:
        queries, num_parts = _list_queries(items, pieces, tiles.tokens, sections)
    elif is_split:
        num_parts = _number_parts(items, pieces, whole_tiles["num_queries"], sections)
    items, num_chains = _link(items, pieces.follows)
    return Schedule(items, queries, num_chains, num_parts)


def _narrow_keys(items: Records, pieces: Pieces, block_keys: int) -> None:
    """Leaves each item with its piece of its tile's keys."""
    key_begin = items["key_begin"]
    begin = (key_begin & -BOX_KEYS) + pieces.first_block * block_keys
    items["key_begin"] = np.maximum(key_begin, begin)
    items["key_end"] = np.minimum(items["key_end"], begin + pieces.num_blocks * block_keys)


# A token's parts are numbered, and so merged, by tile and then by key, which doesn't depend on the queue.
# Each section numbers its own. Their heads differ, so they share the scratch memory.


def _number_parts(items: Records, pieces: Pieces, tile_queries: Ints, sections: int) -> int:
    """Numbers the parts of tokens that are each in one tile, and returns how many a section needs at most."""
    counts = np.bincount(pieces.tile)
    tile_parts = counts * tile_queries * (counts > 1)
    parts_to_end = tile_parts.reshape(sections, -1).cumsum(1)
    place_by_key = np.lexsort((pieces.first_block, pieces.tile)).argsort()
    items["num_parts"] = counts[pieces.tile]
    items["first_part"] = (parts_to_end.ravel() - tile_parts)[pieces.tile]
    items["part"] = place_by_key - (counts.cumsum() - counts)[pieces.tile]
    return int(max(parts_to_end[:, -1].tolist()))


def _list_queries(items: Records, pieces: Pieces, tile_tokens: Ints, sections: int) -> tuple[Records, int]:
    """The same for tokens that may be in several tiles. Each item gets its own run in a list of queries."""
    by_key = np.lexsort((pieces.first_block, pieces.tile))
    counts = items["num_queries"][by_key].astype(np.int64)
    tokens = tile_tokens[ranges(items["first_query"][by_key], counts)]
    items["first_query"][by_key] = counts.cumsum() - counts
    items["num_parts"] = LISTED

    num_tokens = int(tokens.max()) + 1
    tiles_in_section = (int(pieces.tile.max()) + 1) // sections
    section = pieces.tile[by_key] // tiles_in_section
    owner = (section * num_tokens).repeat(counts) + tokens
    parts_of = np.bincount(owner, minlength=sections * num_tokens)
    stored_parts = parts_of * (parts_of > 1)
    parts_to_end = stored_parts.reshape(sections, num_tokens).cumsum(1)
    first_part = parts_to_end.ravel() - stored_parts

    queries = np.empty(len(tokens), QUERY)
    queries["token"] = tokens
    queries["part"][owner.argsort(kind="stable")] = ranges(first_part, parts_of)
    queries["first_part"] = first_part[owner]
    queries["num_parts"] = parts_of[owner]
    return queries, int(parts_to_end[:, -1].max())


def _link(items: Records, follows: Bools) -> tuple[Records, int]:
    """Moves the first item of each chain to the front, and lets each item name the next of its chain."""
    followed = follows[1:].nonzero()[0]
    num_chains = len(items) - len(followed)
    if num_chains == len(items):
        return items, num_chains
    items["next"][followed] = np.arange(num_chains, len(items))
    return items.take(follows.argsort(kind="stable")), num_chains
