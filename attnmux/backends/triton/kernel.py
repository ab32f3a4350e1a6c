"""One attention kernel for decode and prefill. They differ only in the size of a tile.

A program takes one work item and one KV head. The rows of its tile are (query, head) pairs: all the query heads of
that KV head, for consecutive queries. So keys are read once for a whole group, whatever its size.
"""

import triton
import triton.language as tl

from attnmux.ops.kernels.launch import wait_for_inputs

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["window", "reach"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    work: tl.tensor,
    pages: tl.tensor,
    custom: tl.tensor,
    bias: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.tensor,
    window: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    v_scale: tl.tensor,
    POOL: tl.constexpr,  # the page size, `LayerPool.steps`, and their unit; None for the step's own keys
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    BIAS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    item, kv_head = work + tl.program_id(0) // KV_HEADS * 10, (tl.program_id(0) % KV_HEADS).to(tl.int64)
    q_start, out_start, q_len = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    k_len, offset = tl.load(item + 3), tl.load(item + 4)
    k_base, k_skip = tl.load(item + 5), tl.load(item + 6)  # the first page and the keys to skip in it; or the first key
    mask_start, mask_width, tile = tl.load(item + 7), tl.load(item + 8), tl.load(item + 9)

    pair = tile.to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    real = pair // GROUP < q_len
    query, head = tl.minimum(pair // GROUP, q_len - 1).to(tl.int32), kv_head * GROUP + pair % GROUP
    position = query + offset  # counted from the segment's first key
    first = (tile.to(tl.int64) * QUERIES // GROUP).to(tl.int32) + offset
    last = tl.minimum(((tile.to(tl.int64) + 1) * QUERIES - 1) // GROUP, q_len - 1).to(tl.int32) + offset
    low, high = 0, k_len
    if CAUSAL:
        high = tl.minimum(high, last + 1)
    if WINDOW:
        low, high = tl.maximum(first - window + 1, 0), tl.minimum(high, last + window)

    wait_for_inputs(OVERLAP)
    d = tl.arange(0, WIDTH)
    q_rows = tl.multiple_of((q_start + query).to(tl.int64) * q_token + head * q_head, min(ALIGN, 8))
    queries = tl.load(q + q_rows[:, None] + d[None, :], (d < SIZE)[None, :], 0.0)
    state = (
        tl.zeros([QUERIES, WIDTH], tl.float32),
        tl.full([QUERIES], -float("inf"), tl.float32),
        tl.zeros([QUERIES], tl.float32),
    )
    if k.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        # FP8 converts to float16 several times faster. Dividing by a power of two brings any query into its range.
        exponent = tl.max(tl.abs(queries.to(tl.float32)), 1).to(tl.int32, bitcast=True) & 0x7F800000
        magnitude = tl.maximum(exponent.to(tl.float32, bitcast=True), 1e-30)[:, None]
        queries, scale = (queries.to(tl.float32) / magnitude).to(tl.float16), scale * magnitude
    source = (
        k + _aligned(kv_head * k_head, ALIGN),
        v + _aligned(kv_head * v_head, ALIGN),
        pages,
        k_base,
        k_skip,
        k_token,
        v_token,
    )
    rows = (queries, position, head, scale, window, bias, reach, custom, mask_start + query * mask_width)
    if QUERIES > 16 and not WINDOW and custom is None:  # most tiles of a prefill need no mask
        low = tl.maximum(tl.minimum(high, first + 1) if CAUSAL else high, 0) // KEYS * KEYS
        state = _scan(state, source, rows, 0, low, SIZE, ALIGN, POOL, KEYS, False, False, False, CAP, BIAS)
    weighted, peak, total = _scan(
        state, source, rows, low, high, SIZE, ALIGN, POOL, KEYS, True, CAUSAL, WINDOW, CAP, BIAS
    )

    total = tl.where(total == 0, 1.0, total)  # a query that sees nothing gives 0 and -inf
    target = (out_start + query).to(tl.int64) * (KV_HEADS * GROUP) + head
    result = weighted * (v_scale / total)[:, None]
    tl.store(out + target[:, None] * SIZE + d[None, :], result, real[:, None] & (d < SIZE)[None, :])
    if lse is not None:
        tl.store(lse + target, peak + tl.log2(total), real)


@triton.jit
def _scan(
    state: tl.tuple,
    source: tl.tuple,
    rows: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    SIZE: tl.constexpr,
    ALIGN: tl.constexpr,
    POOL: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    BIAS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax over keys `[low, high)`, in base 2."""
    weighted, peak, total = state
    k, v, _, k_base, k_skip, k_token, v_token = source
    queries, position, head, scale, window, _, reach, _, mask_rows = rows
    d = tl.arange(0, queries.shape[1])
    for start in range(low, high, KEYS):
        key = start + tl.arange(0, KEYS)
        present = key < high if MASKED else tl.full([KEYS], True, tl.int1)
        if POOL is None:
            k_rows = tl.multiple_of((k_base + key).to(tl.int64) * k_token, ALIGN)
            v_rows = tl.multiple_of((k_base + key).to(tl.int64) * v_token, ALIGN)
        else:  # unsigned and constant as far as possible, or addresses would take a third of the instructions
            slot = (k_skip + key).to(tl.uint32)
            page = tl.load(source[2] + k_base + slot // POOL[0], present, 0).to(tl.uint32)
            k_rows = (page * POOL[1] + slot % POOL[0] * POOL[2]).to(tl.int64) * POOL[3]
            v_rows = k_rows
        loads = present[:, None] & (d < SIZE)[None, :]
        keys = tl.load(k + k_rows[:, None] + d[None, :], loads, 0.0).to(queries.dtype)
        values = tl.load(v + v_rows[:, None] + d[None, :], loads, 0.0).to(queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = scores * (scale * LOG2_E) if CAP is None else _tanh(scores * (scale / CAP)) * (CAP * LOG2_E)
        ahead = key[None, :] - position[:, None]
        if BIAS == "alibi":
            scores += (tl.load(rows[5] + head) * LOG2_E)[:, None] * ahead.to(tl.float32)
        elif BIAS == "relative":
            table = rows[5] + head[:, None] * (2 * reach + 1) + reach
            scores += tl.load(table + tl.minimum(tl.maximum(ahead, -reach), reach)) * LOG2_E
        if MASKED:
            visible = present[None, :]
            if CAUSAL:
                visible &= ahead <= 0
            if WINDOW:
                visible &= tl.abs(ahead) < window
            if rows[7] is not None:
                visible &= tl.load(rows[7] + mask_rows[:, None] + key[None, :], present[None, :], 0) != 0
            scores = tl.where(visible, scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(higher == -float("inf"), 0.0, higher) if MASKED or BIAS == "relative" else higher
        weights, fade = tl.exp2(scores - base[:, None]), tl.exp2(peak - base)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    return weighted, peak, total


@triton.jit
def _aligned(offset: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Tells the compiler what the host has checked, so that it loads 16 bytes at once."""
    return offset // ALIGN * ALIGN


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and a large cap would magnify that; the series doesn't."""
    y = x * x
    series = x * (1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835)))))
    return tl.where(y < 0.0625, series, 1 - 2 / (tl.exp2(tl.minimum(x, 20.0, tl.PropagateNan.ALL) * (2 * LOG2_E)) + 1))
