"""One attention kernel for decode and prefill, which differ only in the size of a tile.

A program takes one work item and one KV head. Its tile holds (query, head) pairs: all the query heads of that KV head,
for consecutive queries. So keys are read once for all the heads that share them, however many those are.

Logits and the log-sum-exp are in base 2. Upper-case parameters are constants, for which Triton compiles a variant.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.work import WorkItem
from attnmux.ops.kernels.launch import wait_for_inputs

LOG2_E = tl.constexpr(1.4426950408889634)
# Triton's cache of compiled kernels notices when a constant changes, but not when a class does.
WORK_FIELDS = tl.constexpr(WorkItem._fields)


class PoolLayout(NamedTuple):
    """Slot `s` of page `p` begins `(p * page_step + s * slot_step) * unit` elements into a pool."""

    page_size: int
    page_step: int
    slot_step: int
    unit: int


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
    skip: tl.tensor


class QueryTile(NamedTuple):
    """A tile's queries, and what turns their products with the keys into logits."""

    queries: tl.tensor  # [pairs, WIDTH]
    position: tl.tensor  # of each pair's query, counted from the segment's first key
    head: tl.tensor  # of each pair
    scale: tl.tensor
    window: tl.tensor
    bias: tl.tensor
    bias_reach: tl.tensor
    mask: tl.tensor
    mask_start: tl.tensor  # of each pair's entries in `mask`


@triton.jit(do_not_specialize=["window", "bias_reach"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,  # or None, like `pages`, `mask`, `bias` and `sinks`
    work: tl.tensor,
    pages: tl.tensor,
    mask: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    window: tl.tensor,
    bias_reach: tl.tensor,  # the greatest distance that a relative bias has an entry for
    scale: tl.tensor,
    v_scale: tl.tensor,
    POOL: tl.constexpr,  # a `PoolLayout`, or None if `k` and `v` are the step's own tokens
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads of a KV head
    SIZE: tl.constexpr,  # of a head
    WIDTH: tl.constexpr,  # that size, padded to a power of two
    ALIGN: tl.constexpr,  # a number of elements that divides every stride of the keys and values
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    BIAS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attends one work item's tile to its segment's keys, for one KV head."""
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    item = _load_item(work, tl.program_id(0) // KV_HEADS)

    # A pair past the segment's end repeats the last query, and is not stored.
    pair = item.tile.to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    is_real = pair // GROUP < item.q_len
    query = tl.minimum(pair // GROUP, item.q_len - 1).to(tl.int32)
    head = kv_head * GROUP + pair % GROUP
    position = query + item.offset

    # Some query of the tile sees each of the keys from `low` up to `high`.
    first_position = (item.tile.to(tl.int64) * PAIRS // GROUP).to(tl.int32) + item.offset
    last_pair = (item.tile.to(tl.int64) + 1) * PAIRS - 1
    last_position = tl.minimum(last_pair // GROUP, item.q_len - 1).to(tl.int32) + item.offset
    low = 0
    high = item.k_len
    if CAUSAL:
        high = tl.minimum(high, last_position + 1)
    if WINDOW:
        low = tl.maximum(first_position - window + 1, 0)
        high = tl.minimum(high, last_position + window)

    wait_for_inputs(OVERLAP)
    d = tl.arange(0, WIDTH)
    q_offsets = (item.q_start + query).to(tl.int64) * q_token_stride + head * q_head_stride
    q_offsets = tl.multiple_of(q_offsets, min(ALIGN, 8))
    queries = tl.load(q + q_offsets[:, None] + d[None, :], (d < SIZE)[None, :], 0.0)
    state = Softmax(
        weighted=tl.zeros([PAIRS, WIDTH], tl.float32),
        peak=tl.full([PAIRS], -float("inf"), tl.float32),
        total=tl.zeros([PAIRS], tl.float32),
    )
    if k.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        # FP8 converts to float16 several times faster. Dividing by a power of two brings any query into its range.
        magnitude = _magnitude(queries)
        queries = (queries.to(tl.float32) / magnitude).to(tl.float16)
        scale = scale * magnitude
    source = KeySource(
        k=k + _aligned(kv_head * k_head_stride, ALIGN),
        v=v + _aligned(kv_head * v_head_stride, ALIGN),
        k_token_stride=k_token_stride,
        v_token_stride=v_token_stride,
        pages=pages,
        base=item.k_base,
        skip=item.k_skip,
    )
    tile = QueryTile(
        queries=queries,
        position=position,
        head=head,
        scale=scale,
        window=window,
        bias=bias,
        bias_reach=bias_reach,
        mask=mask,
        mask_start=item.mask_start + query * item.mask_width,
    )

    if PAIRS > 16 and not WINDOW and mask is None:
        # Most of a prefill's keys are seen by the whole tile, and need no masking.
        seen_by_all = high
        if CAUSAL:
            seen_by_all = tl.minimum(high, first_position + 1)
        low = tl.maximum(seen_by_all, 0) // KEYS * KEYS
        state = _scan(state, source, tile, 0, low, SIZE, ALIGN, POOL, KEYS, CAP, BIAS, MASKED=False)
    state = _scan(
        state, source, tile, low, high, SIZE, ALIGN, POOL, KEYS, CAP, BIAS, MASKED=True, CAUSAL=CAUSAL, WINDOW=WINDOW
    )

    if sinks is not None:
        state = _add_sink(state, tl.load(sinks + head).to(tl.float32) * LOG2_E)
    total = tl.where(state.total == 0, 1.0, state.total)  # A query that sees nothing gives 0 and -inf.
    target = (item.out_start + query).to(tl.int64) * (KV_HEADS * GROUP) + head
    result = state.weighted * (v_scale / total)[:, None]
    tl.store(out + target[:, None] * SIZE + d[None, :], result, is_real[:, None] & (d < SIZE)[None, :])
    if lse is not None:
        tl.store(lse + target, state.peak + tl.log2(total), is_real)


@triton.jit
def _load_item(work: tl.tensor, index: tl.tensor) -> WorkItem[tl.tensor]:
    FIELDS: tl.constexpr = len(WORK_FIELDS.value)
    item = work + index * FIELDS
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (tl.load(item + field),)
    return WorkItem(*fields)


@triton.jit
def _scan(
    state: Softmax,
    source: KeySource,
    tile: QueryTile,
    low: tl.tensor,
    high: tl.tensor,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    POOL: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    BIAS: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr = False,
    WINDOW: tl.constexpr = False,
) -> Softmax:
    """Takes the keys from `low` up to `high` into the softmax. Unless `MASKED`, they are a multiple of `KEYS`."""
    weighted = state.weighted
    peak = state.peak
    total = state.total
    d = tl.arange(0, tile.queries.shape[1])
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        present = key < high if MASKED else tl.full([KEYS], True, tl.int1)
        k_offsets, v_offsets = _key_offsets(source, key, present, ALIGN, POOL)
        wanted = present[:, None] & (d < SIZE)[None, :]
        keys = tl.load(source.k + k_offsets[:, None] + d[None, :], wanted, 0.0).to(tile.queries.dtype)
        values = tl.load(source.v + v_offsets[:, None] + d[None, :], wanted, 0.0).to(tile.queries.dtype)
        logits = _logits(tile, keys, key, present, CAP, BIAS, MASKED, CAUSAL, WINDOW)

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = new_peak
        if MASKED or BIAS == "relative":  # All of a pair's logits may be -inf, and subtracting that gives NaN.
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        weights = tl.exp2(logits - base[:, None])
        fade = tl.exp2(peak - base)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
    return Softmax(weighted=weighted, peak=peak, total=total)


@triton.jit
def _key_offsets(
    source: KeySource, key: tl.tensor, present: tl.tensor, ALIGN: tl.constexpr, POOL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns where these of the segment's keys begin in `source.k`, and their values in `source.v`."""
    if POOL is None:
        token = (source.base + key).to(tl.int64)
        k_offsets = tl.multiple_of(token * source.k_token_stride, ALIGN)
        v_offsets = tl.multiple_of(token * source.v_token_stride, ALIGN)
    else:
        # This is unsigned and constant as far as possible, or addresses would take a third of the instructions.
        slot = (source.skip + key).to(tl.uint32)
        page = tl.load(source.pages + source.base + slot // POOL.page_size, present, 0).to(tl.uint32)
        k_offsets = (page * POOL.page_step + slot % POOL.page_size * POOL.slot_step).to(tl.int64) * POOL.unit
        v_offsets = k_offsets
    return k_offsets, v_offsets


@triton.jit
def _logits(
    tile: QueryTile,
    keys: tl.tensor,
    key: tl.tensor,
    present: tl.tensor,
    CAP: tl.constexpr,
    BIAS: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """Returns the `[pairs, keys]` logits, which are -inf where a query does not see a key."""
    products = tl.dot(tile.queries, tl.trans(keys), input_precision="ieee")
    if CAP is None:
        logits = products * (tile.scale * LOG2_E)
    else:
        logits = _tanh(products * (tile.scale / CAP))
        logits *= CAP * LOG2_E

    ahead = key[None, :] - tile.position[:, None]
    if BIAS == "alibi":
        slope = tl.load(tile.bias + tile.head) * LOG2_E
        logits += slope[:, None] * ahead.to(tl.float32)
    elif BIAS == "relative":
        reach = tile.bias_reach
        centre = tile.bias + tile.head[:, None] * (2 * reach + 1) + reach
        logits += tl.load(centre + tl.minimum(tl.maximum(ahead, -reach), reach)) * LOG2_E

    if MASKED:
        visible = present[None, :]
        if CAUSAL:
            visible &= ahead <= 0
        if WINDOW:
            visible &= tl.abs(ahead) < tile.window
        if tile.mask is not None:
            visible &= tl.load(tile.mask + tile.mask_start[:, None] + key[None, :], present[None, :], 0) != 0
        logits = tl.where(visible, logits, -float("inf"))
    return logits


@triton.jit
def _add_sink(state: Softmax, sink: tl.tensor) -> Softmax:
    """Takes one more logit for each pair into the softmax, with a value of zero."""
    peak = tl.maximum(state.peak, sink)
    # Whichever is the peak has a weight of 1, even if it is infinite.
    fade = tl.where(state.peak == peak, 1.0, tl.exp2(state.peak - peak))
    weight = tl.where(sink == peak, 1.0, tl.exp2(sink - peak))
    return Softmax(weighted=state.weighted * fade[:, None], peak=peak, total=state.total * fade + weight)


@triton.jit
def _magnitude(queries: tl.tensor) -> tl.tensor:
    """Returns, as a column, the greatest power of two that each query's largest element reaches."""
    largest = tl.max(tl.abs(queries.to(tl.float32)), 1)
    exponent_bits = largest.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent_bits.to(tl.float32, bitcast=True), 1e-30)[:, None]


@triton.jit
def _aligned(offset: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Tells the compiler what the host has checked, so that it loads 16 bytes at once."""
    return offset // ALIGN * ALIGN


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Uses the series near zero, where the exponential form cancels and a large cap would magnify the error."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    is_small = square < 0.0625
    exp_of_2x = tl.exp2(tl.minimum(x, 20.0, tl.PropagateNan.ALL) * (2 * LOG2_E))
    return tl.where(is_small, series, 1 - 2 / (exp_of_2x + 1))
