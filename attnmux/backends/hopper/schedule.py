"""From a step's tiles to its work list: the items in the queue's order, and each item's queries.

A *slice* is the query heads that one tile holds. An item stands for `slices_per_item` neighbouring slices, a *section*
of the layer's heads, and a team of as many processors runs it.
"""

from math import gcd
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, indptr, ranges
from attnmux.backends.hopper.balance import Pieces, Work, balance, split_by_own_length
from attnmux.backends.hopper.layout import QUERY, Records
from attnmux.backends.hopper.tiles import Geometry, Tiles
from attnmux.backends.hopper.variant import BOX_KEYS

_LEAST_BUSY_SHARE = 0.9  # of the processors, where teams don't divide them evenly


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
    items = tiles.items
    first_key = items["key_begin"] & -BOX_KEYS
    work = Work(
        blocks=np.maximum(ceil_div(items["key_end"] - first_key, geometry.block_keys), 1).astype(np.int64),
        pairs=items["num_queries"] * geometry.slice_heads,
        key_set=tiles.segment,
    )
    if sections > 1:
        work = _for_each_section(work, sections)
    if batch_invariant:
        pieces = split_by_own_length(work, max(geometry.processors // geometry.num_slices, 1))
    else:
        pieces = balance(work, teams, geometry.memory_cost)

    section, tile = np.divmod(pieces.tile, len(items))
    items = items.take(tile)
    begin = first_key[tile] + pieces.first_block * geometry.block_keys
    items["key_begin"] = np.maximum(items["key_begin"], begin)
    items["key_end"] = np.minimum(items["key_end"], begin + pieces.num_blocks * geometry.block_keys)
    items["head_slice"] = section * slices_per_item
    queries, num_parts = _list_queries(items, tiles.tokens, section, sections)
    items, num_chains = _link(items, pieces)
    return Schedule(items, queries, num_chains, num_parts)


def _for_each_section(work: Work, sections: int) -> Work:
    """Repeats the tiles for each section of heads, which has keys of its own."""
    section = np.arange(sections).repeat(len(work.blocks))
    repeated = Work(*(np.tile(column, sections) for column in work))
    return repeated._replace(key_set=repeated.key_set * sections + section)


def _list_queries(items: Records, tile_tokens: Ints, section: Ints, sections: int) -> tuple[Records, int]:
    """Gives each item its own run of queries, and numbers the parts of the tokens that several items have."""
    counts = items["num_queries"].astype(np.int64)
    tokens = tile_tokens[ranges(items["first_query"], counts)]
    items["first_query"] = indptr(counts)[:-1]
    queries = np.zeros(len(tokens), QUERY)
    queries["token"] = tokens

    # Each section is cut by itself, and has its own parts of a token. Their heads differ, so they share the scratch.
    num_tokens = int(tokens.max()) + 1
    owner = section.repeat(counts) * num_tokens + tokens
    parts_of = np.bincount(owner, minlength=sections * num_tokens)
    queries["num_parts"] = parts_of[owner]
    is_split = queries["num_parts"] > 1
    if not is_split.any():
        return queries, 0
    most_parts = parts_of.reshape(sections, num_tokens).max(0)
    first_part = indptr(np.where(most_parts > 1, most_parts, 0))

    # Parts are merged in the order of their keys, which doesn't depend on the queue.
    split = is_split.nonzero()[0]
    split = split[np.lexsort((items["key_begin"].repeat(counts)[split], owner[split]))]
    rank = ranges(0, parts_of[parts_of > 1])
    queries["first_part"] = first_part[tokens]
    queries["part"][split] = first_part[tokens[split]] + rank
    return queries, int(first_part[-1])


def _link(items: Records, pieces: Pieces) -> tuple[Records, int]:
    """Moves the first item of each chain to the front, and lets each item name the next of its chain."""
    follows = np.concatenate([[False], pieces.chain[1:] == pieces.chain[:-1]])
    num_chains = len(follows) - int(np.count_nonzero(follows))
    items["next"] = -1
    if num_chains == len(items):
        return items, num_chains
    followers = follows.nonzero()[0]
    items["next"][followers - 1] = np.arange(num_chains, len(items))
    return items.take(np.argsort(follows, kind="stable")), num_chains
