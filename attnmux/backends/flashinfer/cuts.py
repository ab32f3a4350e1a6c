"""Cuts that bring a group into the forms that FlashInfer's kernels take. None of them consults the cost model."""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, indptr, ranges
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams

_MLA_TILES = 8192  # The MLA kernel's planner has room for 16,384 work items.


class Peeled(NamedTuple):
    """A group's keys, in two parts. Either may have empty segments."""

    unmasked: Group  # the keys that every query of a segment sees, which can be cut anywhere
    diagonal: Group | None  # the rest, if the group is causal


def align_masks(group: Group, params: PlanParams) -> list[Group]:
    """Cuts a group into parts whose masks end at the bottom right corner of each segment, as FlashInfer's all do."""
    if params.mask == "custom" or params.graph:  # A custom mask takes the window in.
        return [group]
    if group.window and params.mask == "full":
        return _shift_two_sided_window(group, ahead=group.window - 1)
    if not group.causal:
        return [group]

    segments = group.segments
    after_keys = segments.offset + segments.q_len > segments.k_len  # These queries see all their keys.
    if not after_keys.any():
        return [group]
    unmasked = group.take(after_keys)._replace(causal=False)
    if after_keys.all():
        return [unmasked]
    return [group.take(~after_keys), unmasked]


def _shift_two_sided_window(group: Group, ahead: int) -> list[Group]:
    """Turns a two-sided window into a causal one, twice as wide, that ends `ahead` keys after the query.

    That works until the keys run out. The remaining queries see up to the last key, and need only the left edge.
    """
    segments = group.segments
    count = np.clip(segments.k_len - segments.offset - ahead, 0, segments.q_len)
    offset = segments.offset + ahead
    shifted = segments._replace(q_len=count, k_len=offset + count, offset=offset)
    parts = [
        group._replace(segments=shifted, causal=True, window=2 * ahead + 1),
        group._replace(segments=segments.queries(count, segments.q_len - count)),
    ]
    return [part.take(part.segments.q_len > 0) for part in parts if part.segments.q_len.any()]


def peel(group: Group, unit: int) -> Peeled:
    """Parts the keys of a group without a window at the last multiple of `unit` before the causal mask begins."""
    if not group.causal:
        return Peeled(unmasked=group, diagonal=None)
    segments = group.segments
    count = np.clip(segments.offset, 0, segments.k_len) // unit * unit
    return Peeled(
        unmasked=group._replace(segments=segments.keys(0, count), causal=False),
        diagonal=group._replace(segments=segments.keys(count, segments.k_len - count)),
    )


def drop_empty(group: Group) -> Group:
    """Returns the group without its segments that have no keys. None may be left."""
    return group.take(group.segments.k_len > 0)


def limit_keys(group: Group, most: int) -> list[Group]:
    """Cuts a group into launches of up to twice `most` keys. A window's or a diagonal's segment stays whole."""
    if group.segments.k_len.sum() <= 2 * most:
        return [group]
    parts = []
    if group.window:
        parts.append(group)
    else:
        unmasked, diagonal = peel(group, unit=1)
        if diagonal is not None:
            parts.append(diagonal)
        parts.append(unmasked.cut(unmasked.segments.split_keys(most)))

    launches = []
    for part in map(drop_empty, parts):
        launch_index = indptr(part.segments.k_len)[:-1] // most
        launches += [part.take(launch_index == index) for index in np.unique(launch_index)]
    return launches


def cut_for_mla(group: Group, heads: int) -> list[Group]:
    """Cuts a group into launches that the MLA kernel gets right, and that its planner has room for."""
    segments = group.segments
    if group.causal:
        # The kernel loses a key where a tile of 64 or 128 ends inside a query's heads. One query needs no mask.
        tiles_hold_whole_queries = 64 % heads == 0 or heads == 128
        if not tiles_hold_whole_queries:
            group = group._replace(segments=segments.split_queries(1), causal=False)
        elif segments.q_len.max() * heads > 64 * _MLA_TILES:
            group = group._replace(segments=segments.split_queries(64 * _MLA_TILES // heads))

    pairs = group.segments.q_len * heads
    tile = 128 if pairs.min() > 64 else 64
    return _limit_tiles(group, ceil_div(pairs, tile))


def cut_for_indexed_mla(group: Group, heads: int) -> list[Group]:
    """Does the same where each query has its own keys, and so becomes a segment."""
    tiles_per_query = ceil_div(heads, 128)
    most = _MLA_TILES // 2 // tiles_per_query
    segments = group.segments
    if segments.q_len.max() > most:
        counts = ceil_div(segments.q_len, most)
        segments = segments.take(np.arange(segments.size).repeat(counts))
        first_query = ranges(0, counts) * most
        segments = segments.queries(first_query, np.minimum(segments.q_len - first_query, most))
    return _limit_tiles(group._replace(segments=segments), segments.q_len * tiles_per_query)


def _limit_tiles(group: Group, tiles: Ints) -> list[Group]:
    """Starts a new launch after every half of the MLA planner's room. `tiles` has each segment's."""
    launch_index = indptr(tiles)[:-1] // (_MLA_TILES // 2)
    if launch_index[-1] == 0:
        return [group]
    return [group.take(launch_index == index) for index in np.unique(launch_index)]
