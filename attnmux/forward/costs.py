"""A cost model of one launch, in microseconds.

A kernel runs one thread block for each tile of queries, head and piece of keys, and the card runs them in waves. A
block's pace is set by the slowest of three things: its own latency, its share of a processor's arithmetic, and its
share of the memory's bandwidth. Blocks that are longer than the rest finish alone.
"""

from functools import cache
from math import lcm
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams

_PIECES = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256])  # of the longest segment


class Card(NamedTuple):
    """The defaults are an H100's."""

    processors: int = 132
    bytes_per_us: float = 3.0e6
    slowness: float = 1.0  # of one processor's arithmetic
    hopper: bool = True
    launch: float = 2.0


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    card = torch.cuda.get_device_properties(device)
    peak = card.memory_clock_rate * card.memory_bus_width / 4e3  # kHz and bits, twice per clock
    slowness = 1.0 if card.major in (9, 10) else 2.0
    return Card(card.multi_processor_count, 0.9 * peak or Card().bytes_per_us, slowness, card.major == 9)


class Engine(NamedTuple):
    """How a kernel spends its time."""

    tile: int  # queries in a block
    packs_heads: bool  # whether a tile holds all the query heads of a KV head
    resident: int  # blocks that a processor runs at once
    alone: float  # nanoseconds per key for a block with a processor to itself, on an H100 with heads of 128
    shared: float  # the processor's nanoseconds per key, once it runs several
    setup: float  # microseconds in each block
    disorder: float  # how much of a long block's excess is left when the others end; little if the longest go first
    merging: float = 0.0  # nanoseconds per query and head to merge pieces, beyond moving them
    merge_setup: float = 0.0  # microseconds for a merge, beyond its launch
    min_split: int = 128


class Estimate(NamedTuple):
    time: float
    split: int  # keys per piece, or 0


def key_bytes(params: PlanParams) -> int:
    """Of one key and value, in one head."""
    return (params.head_dim + params.v_head_dim) * params.kv_dtype.itemsize


def _per_key(params: PlanParams, card: Card) -> float:
    """Turns an `Engine`'s nanoseconds into microseconds for this layer and card."""
    return 1e-3 * card.slowness * (params.head_dim + params.v_head_dim) / 256


def moving_time(tokens: Any, params: PlanParams, card: Card) -> Any:
    """A launch that gathers so many queries, or merges so many results."""
    return card.launch + 2 * tokens * params.num_heads * params.head_dim * params.dtype.itemsize / card.bytes_per_us


def blocks_per_segment(q_len: Ints, engine: Engine, params: PlanParams) -> Ints:
    packed = params.group_size if engine.packs_heads else 1
    return np.asarray(ceil_div(q_len * packed, engine.tile) * (params.num_heads // packed))


def estimate(
    group: Group, engine: Engine, params: PlanParams, card: Card, *, splits: bool = True, max_pieces: int = 0
) -> Estimate:
    """The time of a launch at its best split, if it `splits`; into no more than `max_pieces`, if given."""
    most = int(group.segments.k_len.max())
    sizes = np.array([max(most, 1)])
    if splits and most > engine.min_split:
        unit = lcm(64, params.page_size)
        sizes = ceil_div(np.maximum(ceil_div(most, _PIECES), engine.min_split), unit) * unit
        sizes[0] = most
    times, pieces = launch_times(group, engine, params, card, sizes)
    if max_pieces:
        times[pieces.sum(1) > max_pieces] = np.inf
    best = int(times.argmin())
    return Estimate(float(times[best]), int(sizes[best]) if best else 0)


def launch_times(group: Group, engine: Engine, params: PlanParams, card: Card, sizes: Ints) -> tuple[Any, Ints]:
    """For each size of piece: the time, and the pieces of each segment."""
    q_len, k_len = group.segments.q_len, group.segments.k_len
    blocks = blocks_per_segment(q_len, engine, params)
    seen, longest = k_len, k_len  # by an average block, and by the slowest
    if group.causal:
        seen = k_len - np.maximum(np.minimum(q_len, k_len) - engine.tile, 0) // 2
    if group.window:
        seen, longest = (np.minimum(keys, group.window + engine.tile) for keys in (seen, longest))
    work, sizes = max(int(blocks @ seen), 1), np.minimum(sizes, max(longest.max(), 1))
    unit = _per_key(params, card)
    alone, shared = engine.alone * unit, engine.shared * unit
    reading = int(k_len.sum()) * params.num_kv_heads * key_bytes(params) / card.bytes_per_us / work

    pieces = np.maximum(ceil_div(longest, sizes[:, None]), 1)
    count, slots = pieces @ blocks, card.processors * engine.resident
    running, mean, last = np.minimum(count, slots), work / count, count % slots

    def pace(running: Ints) -> Any:
        """Per key. Blocks share processors well before all are taken, and limits that are close add up in part."""
        stacked = np.minimum(np.ceil(running / (0.8 * card.processors)), engine.resident)
        return np.cbrt((np.maximum(alone, stacked * shared) + engine.setup / mean) ** 3 + (running * reading) ** 3)

    keys, full = work / running, pace(running)
    # Blocks of one length end together, so that a partial last wave takes nearly as long as a full one.
    partial = (pace(last) - full * last / slots) * ((count > slots) & (last > 0)) * (mean / sizes) ** 4
    late = np.maximum(sizes - keys, engine.disorder * (sizes - mean))
    merge = engine.merge_setup + 1e-3 * engine.merging * params.num_heads * int(q_len.sum())
    merge += moving_time(pieces @ q_len, params, card)
    start = card.launch + engine.setup * np.log2(np.maximum(count / card.processors, 1))  # early waves stall together
    return start + keys * full + mean * partial + late * alone + merge * (count > blocks.sum()), pieces


def sharing_gain(rows: Ints, queries: Ints, keys: Ints, params: PlanParams, card: Card) -> float:
    """What reading these prefixes once would save. The L2 cache already halves the cost of reading them again."""
    tiles = ceil_div(queries * params.group_size, 128)
    read = params.num_kv_heads * key_bytes(params) / card.bytes_per_us
    compute = 25 * _per_key(params, card) * params.num_kv_heads / card.processors
    merge = moving_time(2 * int(queries.sum()), params, card) - card.launch
    return float(keys @ ((1 + rows) / 2 * read - np.maximum(read, tiles * compute)) - merge)


def split_evenly(group: Group, engine: Engine, params: PlanParams, card: Card) -> Group:
    """For a graph: always the same number of pieces, so that any lengths can be balanced. Unused ones are empty."""
    segments = group.segments
    blocks = int(blocks_per_segment(segments.q_len[:1], engine, params)[0])
    total = segments.size + max(card.processors * engine.resident // blocks - 2, 1)
    size = estimate(group, engine, params, card, max_pieces=total).split or max(int(segments.k_len.max()), 1)
    counts = np.maximum(ceil_div(segments.k_len, size), 1)
    each, extra = divmod(total - int(counts.sum()), segments.size)
    counts += each
    counts[:extra] += 1
    return group._replace(
        segments=segments.split_keys(size, counts), why=f"a graph's {total} pieces of up to {size} keys"
    )
