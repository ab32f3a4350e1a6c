"""A cost model of one launch, in microseconds.

A kernel runs one thread block for each tile of queries, head and piece of keys. A launch takes as long as the slowest
of three things: reading the keys, the arithmetic of all blocks, and the longest block by itself.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div
from attnmux.backends.routing.segments import Group
from attnmux.metadata.params import PlanParams

_PIECES = np.array([1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64, 128, 256])  # of the longest segment


class Card(NamedTuple):
    """The defaults are an H100's."""

    processors: int = 132
    bytes_per_us: float = 3.0e6
    flops_per_us: float = 6.0e6  # of one processor
    hopper: bool = True
    launch: float = 2.0


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    card = torch.cuda.get_device_properties(device)
    peak = card.memory_clock_rate * card.memory_bus_width / 4e3  # kHz and bits, twice per clock
    flops = 6.0e6 if card.major in (9, 10) else 2.5e6
    return Card(card.multi_processor_count, 0.9 * peak or Card().bytes_per_us, flops, card.major == 9)


class Engine(NamedTuple):
    """How a kernel spends its time."""

    tile: int  # queries in a block
    packs_heads: bool  # whether a tile holds all the query heads of a KV head
    efficiency: float  # its share of a processor's arithmetic
    resident: int  # blocks that a processor runs at once
    stream: float  # bytes per microsecond that one block reads
    setup: float  # microseconds in each block
    min_split: int = 128


class Estimate(NamedTuple):
    time: float
    split: int  # keys per piece, or 0


def key_bytes(params: PlanParams) -> int:
    """Of one key and value, in one head."""
    return (params.head_dim + params.v_head_dim) * params.kv_dtype.itemsize


def moving_time(tokens: int, params: PlanParams, card: Card) -> float:
    """A launch that gathers so many queries, or merges so many results."""
    return card.launch + 2 * tokens * params.num_heads * params.head_dim * params.dtype.itemsize / card.bytes_per_us


def blocks_per_segment(q_len: Ints, engine: Engine, params: PlanParams) -> Ints:
    packed = params.group_size if engine.packs_heads else 1
    return np.asarray(ceil_div(q_len * packed, engine.tile) * (params.num_heads // packed))


def estimate(
    group: Group, engine: Engine, params: PlanParams, card: Card, *, splits: bool = True, max_pieces: int = 0
) -> Estimate:
    """The time of a launch at its best split, if it `splits`; into no more than `max_pieces`, if given."""
    q_len, k_len = group.segments.q_len, group.segments.k_len
    blocks = blocks_per_segment(q_len, engine, params)
    seen, longest = k_len, k_len  # by an average block, and by the slowest
    if group.causal:
        seen = k_len - np.maximum(np.minimum(q_len, k_len) - engine.tile, 0) // 2
    if group.window:
        seen, longest = (np.minimum(keys, group.window + engine.tile) for keys in (seen, longest))
    work, most = int(blocks @ seen), int(longest.max())
    arithmetic = 2 * engine.tile * (params.head_dim + params.v_head_dim) / (engine.efficiency * card.flops_per_us)
    alone = max(arithmetic, key_bytes(params) / engine.stream)  # per key, for a block with a processor to itself
    reading = int(k_len.sum()) * params.num_kv_heads * key_bytes(params) / card.bytes_per_us
    busy = max(reading, work * arithmetic / card.processors)
    if not splits or most <= engine.min_split or most * alone < 0.1 * busy:
        sizes = np.array([max(most, 1)])
    else:
        unit = np.lcm(64, params.page_size)
        sizes = ceil_div(np.maximum(ceil_div(most, _PIECES), engine.min_split), unit) * unit
        sizes[0] = most
    pieces = np.maximum(ceil_div(longest, sizes[:, None]), 1)
    count, slots = pieces @ blocks, card.processors * engine.resident
    # Towards its end a launch runs half empty: for as long as blocks differ in length, or a last wave is partial.
    mean = work / count
    tail = 0.5 * (sizes - mean) * (count > card.processors // 2) + 0.25 * mean * (count > slots) * (arithmetic == alone)
    time = np.maximum(busy + tail * alone, sizes * alone) + engine.setup * np.maximum(count / slots, 1) + card.launch
    time[1:] += moving_time(1, params, card) + (moving_time(1, params, card) - card.launch) * (pieces[1:] @ q_len)
    if max_pieces:
        time[pieces.sum(1) > max_pieces] = np.inf
    best = int(time.argmin())
    return Estimate(float(time[best]), int(sizes[best]) if best else 0)


def sharing_gain(rows: Ints, queries: Ints, keys: Ints, params: PlanParams, card: Card) -> float:
    """What reading these prefixes once would save. The L2 cache already halves the cost of reading them again."""
    tiles = ceil_div(queries * params.group_size, 128)
    read = params.num_kv_heads * key_bytes(params) / card.bytes_per_us
    compute = (
        256 * (params.head_dim + params.v_head_dim) * params.num_kv_heads / (0.4 * card.flops_per_us * card.processors)
    )
    merge = moving_time(2 * int(queries.sum()), params, card) - card.launch
    return float(keys @ ((1 + rows) / 2 * read - np.maximum(read, tiles * compute))) - merge


def split_evenly(group: Group, engine: Engine, params: PlanParams, card: Card) -> Group:
    """For a graph: always the same number of pieces, so that any lengths can be balanced. Unused ones are empty."""
    segments = group.segments
    blocks = int(blocks_per_segment(segments.q_len[:1], engine, params)[0])
    total = segments.size + ceil_div(2 * card.processors * engine.resident, blocks)
    size = estimate(group, engine, params, card, max_pieces=total).split or max(int(segments.k_len.max()), 1)
    counts = np.maximum(ceil_div(segments.k_len, size), 1)
    each, extra = divmod(total - int(counts.sum()), segments.size)
    counts += each
    counts[:extra] += 1
    return group._replace(
        segments=segments.split_keys(size, counts), why=f"a graph's {total} pieces of up to {size} keys"
    )
