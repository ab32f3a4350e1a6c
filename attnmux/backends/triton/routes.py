"""The tile shape and the split for each group of rows."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, next_power_of_2
from attnmux.forward.costs import Card, Engine, card_of, estimate, split_evenly
from attnmux.forward.segments import Group
from attnmux.forward.sharing import share_prefixes
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step

# By the queries of a row times the query heads of a KV head: up to 16, up to 64, more.
KERNELS = ("triton decode", "triton short", "triton prefill")
_INVARIANT_PIECES, _INVARIANT_SPLIT = 16, 512
# Fitted to timings on an H100: by the tile's queries, and whether the cache has 8 bits. The tile of 64, and
# that of 128 with 8 bits, are estimated from their neighbours.
_ENGINES = {
    # tile, packs_heads, resident, alone, shared, setup, disorder, merging, merge_setup, min_split
    (16, False): Engine(16, True, 2, 11.7, 9.0, 2.1, 0.15, 1.0, 0.0, 64),
    (64, False): Engine(64, True, 2, 25.0, 15.0, 3.5, 0.2, 1.0, 3.0),
    (128, False): Engine(128, True, 1, 18.4, 0.0, 4.7, 0.2, 1.0, 3.0),
    (16, True): Engine(16, True, 2, 16.8, 8.0, 3.1, 0.15, 1.0, 0.0, 64),
    (64, True): Engine(64, True, 2, 32.0, 20.0, 3.5, 0.2, 1.0, 3.0),
    (128, True): Engine(128, True, 1, 26.0, 0.0, 4.7, 0.2, 1.0, 3.0),
}


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def tiles(group: Group, params: PlanParams, card: Card) -> Tiles:
    """Sized to keep a block's keys and values within shared memory."""
    rank, width = KERNELS.index(group.kernel), next_power_of_2(params.head_dim)
    if params.dtype == torch.float32:
        return Tiles(32 if rank and width <= 128 else 16, 32, 4, 2)
    if width > 128 or not card.hopper:
        return Tiles(64 if rank else 16, 32, 4, 3 if card.hopper else 2)
    if not rank and (params.kv_dtype == torch.int8 or width != params.head_dim):
        return Tiles(16, 64, 2, 3)  # converting or padding takes instructions, which more blocks hide better
    # Looking up pages takes two of the stages. Masks and biases would be staged too, and need the room.
    deep = group.source == "pages" and params.mask != "custom" and params.bias != "relative"
    return (Tiles(16, 128, 4, 2), Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 5 if deep else 3))[rank]


def engine(group: Group, params: PlanParams, card: Card) -> Engine:
    queries = tiles(group, params, card).queries
    if params.dtype == torch.float32:
        return Engine(queries, True, 2, 10.0 * queries, 5.0 * queries, 1.5, 0.2, 2.0, 0.0, 64)
    return _ENGINES[queries, params.quantized]


def route_step(group: Group, step: Step, params: PlanParams) -> list[Group]:
    card = card_of(step.device)
    table = step.page_table(params.layer_group or 0) if params.paged else None
    first_row = step.row_range(params.input_type)[0]
    return [
        each
        for part in share_prefixes(group, table, params, card)
        for each in route(part, step.rows, first_row, params, card)
    ]


def route(group: Group, rows: Rows, first_row: int, params: PlanParams, card: Card) -> list[Group]:
    ranks = _ranks(group, params)
    low, high = int(ranks.min()), int(ranks.max())
    routed = []
    for rank in range(high, low - 1, -1):
        part = (group if low == high else group.take(ranks == rank))._replace(kernel=KERNELS[rank])
        if not part.segments.size:
            continue
        if params.batch_invariant:
            routed.append(part if rank == 2 else _split_by_own_length(part, params))
        elif params.graph:
            routed.append(part if part.sink_queries else split_evenly(part, engine(part, params, card), params, card))
        else:
            fresh = rank == 2 and not params.quantized and part.segments.input_starts(rows, first_row) is not None
            routed.append(_split(part._replace(source="inputs") if fresh else part, params, card)[1])
    return routed


def _ranks(group: Group, params: PlanParams) -> Ints:
    """Each segment's place in `KERNELS`."""
    return np.searchsorted([16, 64], group.segments.q_len * params.group_size)


def _split(group: Group, params: PlanParams, card: Card) -> tuple[float, Group]:
    time, size = estimate(group, engine(group, params, card), params, card)
    why = f"{group.why}; " * bool(group.why) + f"pieces of {size} keys; " * bool(size) + f"about {time:.0f} us"
    return time, (group.cut(group.segments.split_keys(size)) if size else group)._replace(why=why)


def _split_by_own_length(group: Group, params: PlanParams) -> Group:
    """The order of a row's arithmetic must not depend on its neighbours."""
    segments = group.segments
    size = np.maximum(ceil_div(segments.k_len, _INVARIANT_PIECES * 128) * 128, _INVARIANT_SPLIT)
    counts = np.full(segments.size, _INVARIANT_PIECES) if params.graph else None
    return group._replace(segments=segments.split_keys(size, counts), why="each row split by its own length alone")
