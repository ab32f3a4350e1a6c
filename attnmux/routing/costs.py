"""An estimate of the time of one launch, in microseconds, and the split of the keys that makes it shortest.

A kernel runs one thread block for each tile of queries, head and piece of keys, and the card runs them in waves. A
block's pace is set by the slowest of three things: its own latency, its share of a processor's arithmetic, and its
share of the memory's bandwidth. Blocks that are longer than the rest finish alone.
"""

from math import lcm
from typing import NamedTuple, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from attnmux.arrays import Ints, ceil_div
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.routing.card import Card

Floats: TypeAlias = NDArray[np.float64]

# The numbers of pieces that are tried for the longest segment.
_PIECE_COUNTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256])


class KernelProfile(NamedTuple):
    """How an attention kernel spends its time, on an H100 with heads of 128.

    Attributes:
        tile: The queries in a thread block.
        packs_heads: Whether a tile holds all the query heads of a KV head, each of which then counts as a query.
        resident: The blocks that a processor runs at once.
        alone_ns: The time per key of a block that has a processor to itself.
        shared_ns: The processor's time per key, once it runs several blocks.
        setup_us: The fixed time in each block.
        disorder: The part of a long block's excess that is left when the others end. It is small if the longest
            blocks start first.
        merge_ns: The time per query and head to merge pieces, beyond moving them.
        merge_setup_us: The fixed time of a merge, beyond its launch.
        min_split: The fewest keys in a piece.
    """

    tile: int
    packs_heads: bool
    resident: int
    alone_ns: float
    shared_ns: float
    setup_us: float
    disorder: float
    merge_ns: float = 0.0
    merge_setup_us: float = 0.0
    min_split: int = 128


class Estimate(NamedTuple):
    """The time of a launch in microseconds, and the keys in each piece; 0 leaves the segments whole."""

    time: float
    split: int


def estimate(
    group: Group, profile: KernelProfile, params: PlanParams, card: Card, *, splits: bool = True, max_pieces: int = 0
) -> Estimate:
    """Estimates one launch at its best split.

    Args:
        group: The launch's segments.
        profile: The kernel that runs them.
        params: The layer.
        card: The GPU.
        splits: Whether the keys may be split at all.
        max_pieces: The most pieces that all the segments together may have, or 0 for no limit.
    """
    longest = int(group.segments.k_len.max())
    if splits and longest > profile.min_split:
        unit = lcm(64, params.page_size)
        sizes = np.maximum(ceil_div(longest, _PIECE_COUNTS), profile.min_split)
        sizes = ceil_div(sizes, unit) * unit
        sizes[0] = longest
    else:
        sizes = np.array([max(longest, 1)])
    times, pieces = _launch_times(group, profile, params, card, sizes)
    if max_pieces:
        times[pieces.sum(1) > max_pieces] = np.inf
    best = int(times.argmin())
    if best == 0:
        return Estimate(float(times[0]), split=0)
    return Estimate(float(times[best]), split=int(sizes[best]))


def split_for_graph(group: Group, profile: KernelProfile, params: PlanParams, card: Card) -> Group:
    """Cuts the keys into a number of pieces that the lengths don't change, as a CUDA graph needs.

    There are enough pieces to balance any lengths. Those that a step has no use for are empty.
    """
    segments = group.segments
    blocks_per_piece = int(_blocks_per_segment(segments.q_len[:1], profile, params)[0])
    pieces_per_wave = card.processors * profile.resident // blocks_per_piece
    total = segments.size + max(pieces_per_wave - 2, 1)
    size = estimate(group, profile, params, card, max_pieces=total).split
    if not size:
        size = max(int(segments.k_len.max()), 1)

    counts = np.maximum(ceil_div(segments.k_len, size), 1)
    empty_each, empty_left = divmod(total - int(counts.sum()), segments.size)
    counts += empty_each
    counts[:empty_left] += 1
    why = f"a graph's {total} pieces of up to {size} keys"
    return group._replace(segments=segments.split_keys(size, counts), why=why)


@overload
def moving_time(tokens: int, params: PlanParams, card: Card) -> float: ...
@overload
def moving_time(tokens: Ints, params: PlanParams, card: Card) -> Floats: ...
def moving_time(tokens: int | Ints, params: PlanParams, card: Card) -> float | Floats:
    """Returns the time of a launch that gathers so many queries, or merges so many results."""
    token_bytes = params.num_heads * params.head_dim * params.dtype.itemsize
    return card.launch_us + 2 * token_bytes * tokens / card.bytes_per_us


def key_bytes(params: PlanParams) -> int:
    """Returns the size in the cache of one token's key and value, over all the KV heads."""
    return params.num_kv_heads * (params.head_dim + params.v_head_dim) * params.kv_dtype.itemsize


def us_per_profile_ns(params: PlanParams, card: Card) -> float:
    """Returns the factor that turns a profile's nanoseconds per key into microseconds for this layer and card."""
    return 1e-3 * card.slowness * (params.head_dim + params.v_head_dim) / 256


def _blocks_per_segment(q_len: Ints, profile: KernelProfile, params: PlanParams) -> Ints:
    heads_per_tile = params.group_size if profile.packs_heads else 1
    tiles: Ints = ceil_div(q_len * heads_per_tile, profile.tile)
    return tiles * (params.num_heads // heads_per_tile)


def _keys_per_block(group: Group, profile: KernelProfile) -> tuple[Ints, Ints]:
    """Returns for each unsplit segment the keys that its average block reads, and those that its slowest reads."""
    segments = group.segments
    average = slowest = segments.k_len
    if group.causal:
        diagonal = np.minimum(segments.q_len, segments.k_len)
        average = segments.k_len - np.maximum(diagonal - profile.tile, 0) // 2
    if group.window:
        average = np.minimum(average, group.window + profile.tile)
        slowest = np.minimum(slowest, group.window + profile.tile)
    return average, slowest


def _launch_times(
    group: Group, profile: KernelProfile, params: PlanParams, card: Card, sizes: Ints
) -> tuple[Floats, Ints]:
    """Returns the time for each size of piece, and the `[sizes, segments]` numbers of pieces."""
    segments = group.segments
    blocks = _blocks_per_segment(segments.q_len, profile, params)
    average_keys, slowest_keys = _keys_per_block(group, profile)
    work = max(int(blocks @ average_keys), 1)  # the keys that all the blocks go through

    # These are microseconds for each key that a block goes through.
    unit = us_per_profile_ns(params, card)
    alone = profile.alone_ns * unit
    shared = profile.shared_ns * unit
    reading = int(segments.k_len.sum()) * key_bytes(params) / card.bytes_per_us / work

    # From here on, each array has one entry for each size of piece.
    sizes = np.minimum(sizes, max(slowest_keys.max(), 1))
    pieces = np.maximum(ceil_div(slowest_keys, sizes[:, None]), 1)
    block_count = pieces @ blocks
    block_keys = work / block_count
    wave = card.processors * profile.resident
    first_wave = np.minimum(block_count, wave)
    last_wave = block_count % wave

    def pace(running: Ints) -> Floats:
        """Returns a block's time per key while so many run."""
        # Blocks share processors well before all of those are taken.
        stacked = np.minimum(np.ceil(running / (0.8 * card.processors)), profile.resident)
        arithmetic = np.maximum(alone, stacked * shared) + profile.setup_us / block_keys
        # Limits that are close to each other add up in part.
        combined: Floats = np.cbrt(arithmetic**3 + (running * reading) ** 3)
        return combined

    # The early waves stall together.
    start = card.launch_us + profile.setup_us * np.log2(np.maximum(block_count / card.processors, 1))

    full_pace = pace(first_wave)
    balanced_keys = work / first_wave
    balanced = balanced_keys * full_pace

    # Blocks of one length end together, so that a partial last wave takes nearly as long as a full one.
    has_partial_wave = (block_count > wave) & (last_wave > 0)
    evenness = (block_keys / sizes) ** 4
    partial_pace = (pace(last_wave) - full_pace * last_wave / wave) * has_partial_wave * evenness
    partial_wave = block_keys * partial_pace

    late_keys = np.maximum(sizes - balanced_keys, profile.disorder * (sizes - block_keys))
    stragglers = late_keys * alone

    merge_work = profile.merge_setup_us + 1e-3 * profile.merge_ns * params.num_heads * int(segments.q_len.sum())
    is_split = block_count > blocks.sum()
    merge = (merge_work + moving_time(pieces @ segments.q_len, params, card)) * is_split
    return start + balanced + partial_wave + stragglers + merge, pieces
