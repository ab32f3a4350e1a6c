"""An estimate of the time of one launch, in microseconds, and the size of the pieces into which to split its keys.

A kernel runs one thread block for each tile of queries, head and piece of keys, and the card runs them in waves. A
block's pace is set by the slowest of three things: its own latency, its share of a processor's arithmetic, and its
share of the memory's bandwidth. Blocks that are longer than the rest finish alone.

Every step with a new batch comes here, so the lengths are summed up once, and the rest is arithmetic on a few numbers.
A server's decode batches resemble each other, so their estimates are remembered too.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.routing.card import Card

_PIECE_UNIT = 64  # A piece has a multiple of so many keys, and whole pages.
_WAVES = (0.5, 1, 3)  # The pieces that are weighed would fill the card so many times.
_LIKENESS_BITS = 4  # Lengths that agree in so many leading bits are alike.
_MOST_REMEMBERED = 4096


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


class _Load(NamedTuple):
    """What a kernel has to do for some segments, before their keys are split.

    Attributes:
        blocks: Each segment's thread blocks.
        slowest_keys: The keys that each segment's slowest block goes through.
        longest: The most of those.
        num_blocks: The blocks of all the segments.
        work: The keys that all those blocks go through.
        keys: The keys of all the segments.
        queries: Their queries.
    """

    blocks: Ints
    slowest_keys: Ints
    longest: int
    num_blocks: int
    work: int
    keys: int
    queries: int


class _Remembered(NamedTuple):
    """The estimate for a decode batch, in a form that suits those like it."""

    time: float
    pieces: int  # of the longest segment


_remembered: dict[Hashable, _Remembered] = {}


def estimate(
    group: Group,
    profile: KernelProfile,
    params: PlanParams,
    card: Card,
    *,
    splits: bool = True,
    spare_blocks: int | None = None,
) -> Estimate:
    """Estimates one launch, with its keys whole or in pieces that fill the card, whichever is faster.

    Args:
        group: The launch's segments.
        profile: The kernel that runs them.
        params: The layer.
        card: The GPU.
        splits: Whether the keys may be split at all.
        spare_blocks: For a launch that a graph has fixed, the most blocks that splitting may add. Such a launch is
            followed by its merge whether or not anything is split.
    """
    segments = group.segments
    if group.causal or group.window or _largest(segments.q_len) > 1:
        return _weigh(group, profile, params, card, splits, spare_blocks)

    longest = _largest(segments.k_len)
    lengths = (segments.size, _leading_bits(longest), _leading_bits(int(np.add.reduce(segments.k_len))))
    layer = (params.num_heads, params.num_kv_heads, params.head_dim, key_bytes(params), params.page_size)
    key = (lengths, layer, profile, card, splits, spare_blocks)
    known = _remembered.get(key)
    if known is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        time, split = _weigh(group, profile, params, card, splits, spare_blocks)
        known = _remembered[key] = _Remembered(time, pieces=ceil_div(longest, split) if split else 1)
    if known.pieces == 1:
        return Estimate(known.time, split=0)
    return Estimate(known.time, _piece_size(longest, known.pieces, profile, params))


def _weigh(
    group: Group, profile: KernelProfile, params: PlanParams, card: Card, splits: bool, spare_blocks: int | None
) -> Estimate:
    load = _load_of(group, profile, params)
    time = _launch_time(load, load.longest, load.num_blocks, profile, params, card)
    if not splits:
        return Estimate(time, split=0)
    if spare_blocks is not None:
        time += _merge_time(load, load.num_blocks, profile, params, card)

    best = Estimate(time, split=0)
    for size in _piece_sizes(load, profile, params, card):
        pieces = ceil_div(load.slowest_keys, size)
        num_blocks = max(int(pieces.dot(load.blocks)), load.num_blocks)
        if spare_blocks is not None and num_blocks > load.num_blocks + spare_blocks:
            continue
        time = _launch_time(load, size, num_blocks, profile, params, card)
        time += _merge_time(load, num_blocks, profile, params, card)
        if time < best.time:
            best = Estimate(time, size)
    return best


def moving_time(tokens: float, params: PlanParams, card: Card) -> float:
    """Returns the time of a launch that gathers so many queries, or merges so many results."""
    token_bytes = params.num_heads * params.head_dim * params.dtype.itemsize
    return card.launch_us + 2 * token_bytes * tokens / card.bytes_per_us


def key_bytes(params: PlanParams) -> int:
    """Returns the size in the cache of one token's key and value, over all the KV heads."""
    size = params.head_dim
    if params.latent != "generation":  # There a value is a part of its key.
        size += params.v_head_dim
    return params.num_kv_heads * size * params.kv_dtype.itemsize


def us_per_profile_ns(params: PlanParams, card: Card) -> float:
    """Returns the factor that turns a profile's nanoseconds per key into microseconds for this layer and card."""
    return 1e-3 * card.slowness * (params.head_dim + params.v_head_dim) / 256


def _load_of(group: Group, profile: KernelProfile, params: PlanParams) -> _Load:
    segments = group.segments
    heads_per_tile = params.group_size if profile.packs_heads else 1
    blocks = ceil_div(segments.q_len * heads_per_tile, profile.tile) * (params.num_heads // heads_per_tile)
    average_keys = slowest_keys = segments.k_len
    if group.causal:
        diagonal = np.minimum(segments.q_len, segments.k_len)
        average_keys = segments.k_len - np.maximum(diagonal - profile.tile, 0) // 2
    if group.window:
        average_keys = np.minimum(average_keys, group.window + profile.tile)
        slowest_keys = np.minimum(slowest_keys, group.window + profile.tile)
    # One call sums three arrays in the time that NumPy takes to sum one.
    num_blocks, keys, queries = np.add.reduce((blocks, segments.k_len, segments.q_len), 1).tolist()
    return _Load(
        blocks=blocks,
        slowest_keys=slowest_keys,
        longest=max(_largest(slowest_keys), 1),
        num_blocks=num_blocks,
        work=max(int(blocks.dot(average_keys)), 1),
        keys=keys,
        queries=queries,
    )


def _piece_sizes(load: _Load, profile: KernelProfile, params: PlanParams, card: Card) -> list[int]:
    """Returns the sizes that cut the longest segment into equal pieces, each about a block's fair share of the work."""
    sizes = []
    for waves in _WAVES:
        fair_share = load.work / (waves * card.processors * profile.resident)
        pieces = int(load.longest / fair_share)
        if pieces > 1:
            size = _piece_size(load.longest, pieces, profile, params)
            if size < load.longest and size not in sizes:
                sizes.append(size)
    return sizes


def _piece_size(keys: int, pieces: int, profile: KernelProfile, params: PlanParams) -> int:
    """Returns the least size that cuts so many keys into no more than so many pieces."""
    unit = math.lcm(_PIECE_UNIT, params.page_size)
    size = max(ceil_div(keys, pieces), profile.min_split)
    units: int = ceil_div(size, unit)
    return units * unit


def _launch_time(
    load: _Load, size: int, num_blocks: int, profile: KernelProfile, params: PlanParams, card: Card
) -> float:
    """Returns the time of a launch whose blocks go through up to `size` keys each, without its merge."""
    # These are microseconds for each key that a block goes through.
    unit = us_per_profile_ns(params, card)
    alone = profile.alone_ns * unit
    shared = profile.shared_ns * unit
    reading = load.keys * key_bytes(params) / card.bytes_per_us / load.work
    block_keys = load.work / num_blocks

    def pace(running: int) -> float:
        """Returns a block's time per key while so many run."""
        # Blocks share processors well before all of those are taken.
        stacked = min(math.ceil(running / (0.8 * card.processors)), profile.resident)
        arithmetic = max(alone, stacked * shared) + profile.setup_us / block_keys
        # Limits that are close to each other add up in part.
        return math.cbrt(arithmetic**3 + (running * reading) ** 3)

    # The early waves stall together.
    start = card.launch_us + profile.setup_us * math.log2(max(num_blocks / card.processors, 1))

    wave = card.processors * profile.resident
    first_wave = min(num_blocks, wave)
    full_pace = pace(first_wave)
    balanced_keys = load.work / first_wave
    time = start + balanced_keys * full_pace

    # Blocks of one length end together, so that a partial last wave takes nearly as long as a full one.
    last_wave = num_blocks % wave
    if num_blocks > wave and last_wave:
        evenness = (block_keys / size) ** 4
        extra_pace = pace(last_wave) - full_pace * last_wave / wave
        time += block_keys * extra_pace * evenness

    late_keys = max(size - balanced_keys, profile.disorder * (size - block_keys))
    return time + late_keys * alone


def _merge_time(load: _Load, num_blocks: int, profile: KernelProfile, params: PlanParams, card: Card) -> float:
    """Returns the time to merge the pieces' results, of which each query has as many as each block has become."""
    results = load.queries * num_blocks / load.num_blocks
    arithmetic = 1e-3 * profile.merge_ns * params.num_heads * load.queries
    return profile.merge_setup_us + arithmetic + moving_time(results, params, card)


def _largest(values: Ints) -> int:
    return int(values[values.argmax()])  # NumPy's `max` takes several times as long.


def _leading_bits(number: int) -> int:
    dropped = max(number.bit_length() - _LIKENESS_BITS, 0)
    return number >> dropped << dropped
