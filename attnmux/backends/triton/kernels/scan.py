"""The attention kernel's inner loop, which takes a range of keys into a tile's online softmax.

Logits and the log-sum-exp are in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


class Softmax(NamedTuple):
    """The state of the online softmax, for each pair of a tile."""

    weighted: tl.tensor  # the sum of the values times their weights
    peak: tl.tensor  # the largest logit, to which the weights are relative
    total: tl.tensor  # the sum of the weights


class KeySource(NamedTuple):
    """Where a program finds its keys and values."""

    k: tl.tensor  # pointers to its KV head
    v: tl.tensor
    k_token_stride: tl.tensor
    v_token_stride: tl.tensor
    pages: tl.tensor
    base: tl.tensor  # see `WorkItem.k_base`
    start: tl.tensor
    first_value: tl.tensor  # of a head's values, the first that this program computes


class QueryPart(NamedTuple):
    """The body or the tail of a tile's queries; see `HeadLayout`."""

    held: tl.tensor  # [pairs, width], as much of the part as a program holds at once
    pointers: tl.tensor  # to each pair's part, for the rest


class Queries(NamedTuple):
    """A tile's queries."""

    body: QueryPart
    tail: QueryPart
    scale: tl.tensor  # on their products with the keys


class QueryTile(NamedTuple):
    """A tile's queries, and what turns their products with the keys into logits."""

    queries: Queries
    position: tl.tensor  # of each pair's query, counted from the item's first key
    head: tl.tensor  # of each pair
    behind: tl.tensor  # see `WorkItem`
    ahead: tl.tensor
    bias: tl.tensor
    bias_reach: tl.tensor
    mask: tl.tensor
    mask_start: tl.tensor  # of each pair's entries in `mask`


@triton.jit
def scan(
    state: Softmax,
    source: KeySource,
    tile: QueryTile,
    low: tl.tensor,
    high: tl.tensor,
    HEAD: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
    KEYS: tl.constexpr,
    RULES: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """Takes the keys from `low` up to `high` into the softmax. Unless `MASKED`, they are a multiple of `KEYS`."""
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        present = key < high if MASKED else tl.full([KEYS], True, tl.int1)
        state = take_keys(state, source, tile, key, present, HEAD, K_POOL, V_POOL, RULES, MASKED)
    return state


@triton.jit
def take_keys(
    state: Softmax,
    source: KeySource,
    tile: QueryTile,
    key: tl.tensor,
    present: tl.tensor,
    HEAD: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
    RULES: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """Takes these of the item's keys into the softmax. Those that are not `present` are never read."""
    dtype = tile.queries.body.held.dtype
    k_offsets, v_offsets = _key_offsets(source, key, present, HEAD.align, K_POOL, V_POOL)
    k = source.k + k_offsets
    bodies = load_columns(k, present, 0, HEAD.body_size, HEAD.body_width).to(dtype)
    if HEAD.values_are_bodies:
        values = bodies
    else:
        v = source.v + v_offsets
        values = load_columns(v, present, source.first_value, HEAD.value_size, HEAD.value_width).to(dtype)
    products = _products(tile.queries, bodies, k, present, HEAD)
    logits = _logits(tile, products, key, present, RULES, MASKED)

    peak = tl.maximum(state.peak, tl.max(logits, 1))
    base = peak
    if MASKED or RULES.bias == "relative":  # All of a pair's logits may be -inf, and subtracting that gives NaN.
        base = tl.where(peak == -float("inf"), 0.0, peak)
    weights = tl.exp2(logits - base[:, None])
    fade = tl.exp2(state.peak - base)
    weighted = tl.dot(weights.to(dtype), values, state.weighted * fade[:, None], input_precision="ieee")
    return Softmax(weighted=weighted, peak=peak, total=state.total * fade + tl.sum(weights, 1))


@triton.jit
def load_columns(
    rows: tl.tensor, wanted: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads `WIDTH` elements from each of these pointers. Those past `SIZE`, and rows that are not wanted, are zero."""
    column = first + tl.arange(0, WIDTH)
    return tl.load(rows[:, None] + column[None, :], wanted[:, None] & (column < SIZE)[None, :], 0.0)


@triton.jit
def _key_offsets(
    source: KeySource,
    key: tl.tensor,
    present: tl.tensor,
    ALIGN: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns where these of the item's keys begin in `source.k`, and their values in `source.v`."""
    if K_POOL is None:
        token = (source.base + source.start + key).to(tl.int64)
        k_offsets = tl.multiple_of(token * source.k_token_stride, ALIGN)
        v_offsets = tl.multiple_of(token * source.v_token_stride, ALIGN)
    else:
        # This is unsigned and constant as far as possible, or addresses would take a third of the instructions.
        index = (source.start + key).to(tl.uint32)
        page = tl.load(source.pages + source.base + index // K_POOL.page_size, present, 0).to(tl.uint32)
        slot = index % K_POOL.page_size
        k_offsets = (page * K_POOL.page_step + slot * K_POOL.slot_step).to(tl.int64) * K_POOL.unit
        v_offsets = (page * V_POOL.page_step + slot * V_POOL.slot_step).to(tl.int64) * V_POOL.unit
    return k_offsets, v_offsets


@triton.jit
def _products(queries: Queries, bodies: tl.tensor, k: tl.tensor, present: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Returns the `[pairs, keys]` dot products. `k` points to each key, and `bodies` holds the start of each."""
    products = tl.dot(queries.body.held, tl.trans(bodies), input_precision="ieee")
    products = _add_rest(products, queries.body, k, present, HEAD.body_size)
    if HEAD.tail_size > 0:
        k_tail = k + HEAD.body_size
        tails = load_columns(k_tail, present, 0, HEAD.tail_size, HEAD.tail_width).to(bodies.dtype)
        products = tl.dot(queries.tail.held, tl.trans(tails), products, input_precision="ieee")
        products = _add_rest(products, queries.tail, k_tail, present, HEAD.tail_size)
    return products


@triton.jit
def _add_rest(products: tl.tensor, part: QueryPart, k: tl.tensor, present: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Adds the products over what a program cannot hold of a very large head. It loads those queries anew each time."""
    WIDTH: tl.constexpr = part.held.shape[1]
    if SIZE > WIDTH:
        every_pair = tl.full(part.pointers.shape, True, tl.int1)
        for first in tl.range(WIDTH, SIZE, WIDTH, num_stages=1):
            queries = load_columns(part.pointers, every_pair, first, SIZE, WIDTH)
            keys = load_columns(k, present, first, SIZE, WIDTH).to(queries.dtype)
            products = tl.dot(queries, tl.trans(keys), products, input_precision="ieee")
    return products


@triton.jit
def _logits(
    tile: QueryTile, products: tl.tensor, key: tl.tensor, present: tl.tensor, RULES: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    """Returns the `[pairs, keys]` logits, which are -inf where a query does not see a key."""
    if RULES.soft_cap > 0:
        logits = _tanh(products * (tile.queries.scale / RULES.soft_cap))
        logits *= RULES.soft_cap * LOG2_E
    else:
        logits = products * (tile.queries.scale * LOG2_E)

    ahead = key[None, :] - tile.position[:, None]
    if RULES.bias == "alibi":
        slope = tl.load(tile.bias + tile.head) * LOG2_E
        logits += slope[:, None] * ahead.to(tl.float32)
    elif RULES.bias == "relative":
        reach = tile.bias_reach
        centre = tile.bias + tile.head[:, None] * (2 * reach + 1) + reach
        logits += tl.load(centre + tl.minimum(tl.maximum(ahead, -reach), reach)) * LOG2_E

    if MASKED:
        visible = present[None, :]
        if RULES.limits_ahead:
            visible &= ahead <= tile.ahead
        if RULES.limits_behind:
            visible &= ahead >= -tile.behind
        if tile.mask is not None:
            visible &= tl.load(tile.mask + tile.mask_start[:, None] + key[None, :], present[None, :], 0) != 0
        logits = tl.where(visible, logits, -float("inf"))
    return logits


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Uses the series near zero, where the exponential form cancels and a large cap would magnify the error."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    is_small = square < 0.0625
    exp_of_2x = tl.exp2(tl.minimum(x, 20.0, tl.PropagateNan.ALL) * (2 * LOG2_E))
    return tl.where(is_small, series, 1 - 2 / (exp_of_2x + 1))
