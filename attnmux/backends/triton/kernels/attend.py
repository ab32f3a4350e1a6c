"""One attention kernel for decode and prefill, which differ only in the size of a tile.

A task is one work item for one KV head, and for very large heads one slice of the values. Its tile holds (query, head)
pairs: all the query heads of that KV head, for consecutive queries. So keys are read once for all the heads that share
them, however many those are. A program runs one task, unless a graph or a page mask limits the programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton import schedule
from attnmux.backends.triton.buffers import Buffers
from attnmux.backends.triton.kernels.lists import ITEM_SIZE, current_buffers, find_list, list_length, load_item
from attnmux.backends.triton.kernels.scan import (
    LOG2_E,
    KeySource,
    Queries,
    QueryPart,
    QueryTile,
    Softmax,
    load_columns,
    scan,
)
from attnmux.backends.triton.kernels.sparse import KeyRange, scan_blocks, scan_masked_pages
from attnmux.backends.triton.work import WorkItem
from attnmux.ops.kernels.launch import wait_for_inputs

QUERY_LIST = tl.constexpr(schedule.QUERY_LIST)


class Heads(NamedTuple):
    """A `[tokens, heads, size]` tensor whose last dimension is dense."""

    base: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor


class Choices(NamedTuple):
    """The keys that sparse attention reads: `key_indices`, or the words of a page mask."""

    lists: Heads  # for each token or each tile of the page mask, and each KV head
    length: tl.tensor
    token_tiles: tl.tensor
    scratch: tl.tensor  # for each program, room to list `PAGES_PER_ROUND` pages


class Layer(NamedTuple):
    """The arguments of `attend` that come from the layer's call."""

    q: Heads
    q_tail: Heads
    k: Heads
    v: Heads
    out: tl.tensor
    lse: tl.tensor
    mask: tl.tensor
    bias: tl.tensor
    bias_reach: tl.tensor
    sinks: tl.tensor
    choices: Choices
    scale: tl.tensor
    v_scale: tl.tensor


class Pairs(NamedTuple):
    """The (query, head) pairs of a tile. One past its end repeats the last query, and is not stored."""

    query: tl.tensor  # counted from the item's first
    head: tl.tensor
    is_real: tl.tensor


@triton.jit(do_not_specialize=["choice_stride", "choice_head_stride", "choice_length", "item_list", "bias_reach"])
def attend(
    q: tl.tensor,
    q_pe: tl.tensor,  # or None, like `addresses` and the seven from `lse` on
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    mask: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    choices: tl.tensor,  # see `Choices` for these three
    token_tiles: tl.tensor,
    scratch: tl.tensor,
    lists: tl.tensor,  # see `Buffers` for these four
    pages: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    addresses: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_pe_token_stride: tl.tensor,
    q_pe_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    choice_stride: tl.tensor,
    choice_head_stride: tl.tensor,
    choice_length: tl.tensor,
    item_list: tl.tensor,  # which of the lists holds this launch's items
    bias_reach: tl.tensor,  # the greatest distance that a relative bias has an entry for
    scale: tl.tensor,
    v_scale: tl.tensor,
    HEAD: tl.constexpr,  # a `HeadLayout`
    K_POOL: tl.constexpr,  # a `PoolLayout`, or None if `k` and `v` are the step's own tokens
    V_POOL: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    RULES: tl.constexpr,  # the `Rules`
    CHOICE: tl.constexpr,  # a `Choice`, or None for dense attention
    OVERLAP: tl.constexpr,
) -> None:
    """Runs the tasks of one list of work items."""
    if q_pe is None:
        q_tail = Heads(q + HEAD.body_size, q_token_stride, q_head_stride)
    else:
        q_tail = Heads(q_pe, q_pe_token_stride, q_pe_head_stride)
    layer = Layer(
        q=Heads(q, q_token_stride, q_head_stride),
        q_tail=q_tail,
        k=Heads(k, k_token_stride, k_head_stride),
        v=Heads(v, v_token_stride, v_head_stride),
        out=out,
        lse=lse,
        mask=mask,
        bias=bias,
        bias_reach=bias_reach,
        sinks=sinks,
        choices=Choices(Heads(choices, choice_stride, choice_head_stride), choice_length, token_tiles, scratch),
        scale=scale,
        v_scale=v_scale,
    )
    buffers = current_buffers(Buffers(lists, pages, parts, part_lse), addresses)
    items = find_list(buffers.lists, item_list)
    if addresses is None and scratch is None:
        _run_task(layer, buffers, items, tl.program_id(0), HEAD, K_POOL, V_POOL, PAIRS, KEYS, RULES, CHOICE, OVERLAP)
    else:
        num_tasks = list_length(buffers.lists, item_list) // ITEM_SIZE * (HEAD.kv_heads * HEAD.value_slices)
        for task in tl.range(tl.program_id(0), num_tasks, tl.num_programs(0), disable_licm=True):
            _run_task(layer, buffers, items, task, HEAD, K_POOL, V_POOL, PAIRS, KEYS, RULES, CHOICE, OVERLAP)
        # The next kernel waits only for this one, so even a launch without tasks must outlast the one before it.
        wait_for_inputs(OVERLAP)


@triton.jit
def _run_task(
    layer: Layer,
    buffers: Buffers[tl.tensor],
    items: tl.tensor,
    task: tl.tensor,
    HEAD: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    RULES: tl.constexpr,
    CHOICE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attends one work item's tile to its keys, for one KV head and one slice of the values."""
    first_value = 0
    if HEAD.value_slices > 1:
        first_value = task % HEAD.value_slices * HEAD.value_width
        task //= HEAD.value_slices
    kv_head = tl.cast(task % HEAD.kv_heads, tl.int64)
    item = load_item(items, task // HEAD.kv_heads)

    first_pair = item.tile.to(tl.int64) * PAIRS
    end_pair = item.q_len.to(tl.int64) * HEAD.group
    if CHOICE is not None:  # A tile stays within the run of queries that share a choice.
        run = item.tile // CHOICE.tiles_per_run
        run_start = run.to(tl.int64) * CHOICE.run_pairs
        first_pair = run_start + item.tile % CHOICE.tiles_per_run * PAIRS
        end_pair = tl.minimum(end_pair, run_start + CHOICE.run_pairs)
    pair = first_pair + tl.arange(0, PAIRS)
    last_query = ((tl.minimum(first_pair + PAIRS, end_pair) - 1) // HEAD.group).to(tl.int32)
    pairs = Pairs(
        query=tl.minimum(pair // HEAD.group, last_query).to(tl.int32),
        head=kv_head * HEAD.group + pair % HEAD.group,
        is_real=pair < end_pair,
    )
    token = item.q_start + pairs.query
    if RULES.lists_queries:
        token = tl.load(find_list(buffers.lists, QUERY_LIST) + token)

    # Some query of the tile sees each of the keys from `low` up to `high`.
    first_position = (first_pair // HEAD.group).to(tl.int32) + item.offset
    last_position = last_query + item.offset
    low = 0
    high = item.k_len
    if RULES.limits_behind:
        low = tl.maximum(first_position - item.behind, 0)
    if RULES.limits_ahead:
        high = tl.minimum(high, last_position + item.ahead + 1)

    wait_for_inputs(OVERLAP)
    tile = QueryTile(
        queries=_load_queries(layer, token, pairs.head, HEAD),
        position=pairs.query + item.offset,
        head=pairs.head,
        behind=item.behind,
        ahead=item.ahead,
        bias=layer.bias,
        bias_reach=layer.bias_reach,
        mask=layer.mask,
        mask_start=item.mask_start + pairs.query * item.mask_width,
    )
    source = KeySource(
        k=layer.k.base + _aligned(kv_head * layer.k.head_stride, HEAD.align),
        v=layer.v.base + _aligned(kv_head * layer.v.head_stride, HEAD.align),
        k_token_stride=layer.k.token_stride,
        v_token_stride=layer.v.token_stride,
        pages=buffers.pages,
        base=item.k_base,
        start=item.k_start,
        first_value=first_value,
    )
    VALUE_WIDTH: tl.constexpr = HEAD.value_width
    state = Softmax(
        weighted=tl.zeros([PAIRS, VALUE_WIDTH], tl.float32),
        peak=tl.full([PAIRS], -float("inf"), tl.float32),
        total=tl.zeros([PAIRS], tl.float32),
    )
    if CHOICE is None:
        if PAIRS > 16 and not RULES.limits_behind and layer.mask is None:
            # Most of a prefill's keys are seen by the whole tile, and need no masking.
            seen_by_all = high
            if RULES.limits_ahead:
                seen_by_all = tl.minimum(high, first_position + item.ahead + 1)
            low = tl.maximum(seen_by_all, 0) // KEYS * KEYS
            state = scan(state, source, tile, 0, low, HEAD, K_POOL, V_POOL, KEYS, RULES, MASKED=False)
        state = scan(state, source, tile, low, high, HEAD, K_POOL, V_POOL, KEYS, RULES, MASKED=True)
    else:
        seen = KeyRange(tl.cast(low, tl.int32), high)
        state = _scan_chosen(
            state, source, tile, seen, layer.choices, item, run, kv_head, HEAD, K_POOL, V_POOL, KEYS, RULES, CHOICE
        )

    if layer.sinks is not None:
        state = _add_sink(state, tl.load(layer.sinks + pairs.head).to(tl.float32) * LOG2_E)
    _store_results(state, layer, buffers, item, pairs, first_value, HEAD)


@triton.jit
def _scan_chosen(
    state: Softmax,
    source: KeySource,
    tile: QueryTile,
    seen: KeyRange,
    choices: Choices,
    item: WorkItem[tl.tensor],
    run: tl.tensor,
    kv_head: tl.tensor,
    HEAD: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
    KEYS: tl.constexpr,
    RULES: tl.constexpr,
    CHOICE: tl.constexpr,
) -> Softmax:
    """Finds the choice of one of the item's runs of queries, and reads those keys."""
    lists = choices.lists
    of_head = lists.base + kv_head * lists.head_stride
    if choices.token_tiles is None:
        blocks = of_head + (item.q_start + run).to(tl.int64) * lists.token_stride
        count = choices.length
        state = scan_blocks(
            state, source, tile, seen, blocks, count, item.piece, item.pieces, HEAD, K_POOL, V_POOL, KEYS, RULES, CHOICE
        )
    else:
        words = of_head + (tl.load(choices.token_tiles + item.q_start) + run).to(tl.int64) * lists.token_stride
        state = scan_masked_pages(
            state, source, tile, seen, words, choices.scratch, HEAD, K_POOL, V_POOL, KEYS, RULES, CHOICE
        )
    return state


@triton.jit
def _load_queries(layer: Layer, token: tl.tensor, head: tl.tensor, HEAD: tl.constexpr) -> Queries:
    body = _load_part(layer.q, token, head, HEAD.body_size, HEAD.body_width, HEAD.query_align)
    tail = body  # A head without a tail never uses this.
    if HEAD.tail_size > 0:
        tail = _load_part(layer.q_tail, token, head, HEAD.tail_size, HEAD.tail_width, HEAD.query_align)

    scale = layer.scale
    if HEAD.multiplies_in_float16:
        # Dividing by a power of two brings any query into the range of float16.
        magnitude = tl.maximum(_magnitude(body.held), _magnitude(tail.held))
        body = QueryPart((body.held.to(tl.float32) / magnitude).to(tl.float16), body.pointers)
        tail = QueryPart((tail.held.to(tl.float32) / magnitude).to(tl.float16), tail.pointers)
        scale = scale * magnitude
    return Queries(body, tail, scale)


@triton.jit
def _load_part(
    q: Heads, token: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr
) -> QueryPart:
    pointers = q.base + tl.multiple_of(token.to(tl.int64) * q.token_stride + head * q.head_stride, ALIGN)
    every_pair = tl.full(token.shape, True, tl.int1)
    return QueryPart(held=load_columns(pointers, every_pair, 0, SIZE, WIDTH), pointers=pointers)


@triton.jit
def _store_results(
    state: Softmax,
    layer: Layer,
    buffers: Buffers[tl.tensor],
    item: WorkItem[tl.tensor],
    pairs: Pairs,
    first_value: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    total = tl.where(state.total == 0, 1.0, state.total)  # A query that sees nothing gives 0 and -inf.
    result = state.weighted * (layer.v_scale / total)[:, None]
    lse = state.peak + tl.log2(total)

    is_part = item.is_part != 0
    target = (item.out_start + pairs.query).to(tl.int64) * (HEAD.kv_heads * HEAD.group) + pairs.head
    column = first_value + tl.arange(0, HEAD.value_width)
    pointers = tl.where(is_part, buffers.parts, layer.out) + target[:, None] * HEAD.value_size + column[None, :]
    tl.store(pointers, result, pairs.is_real[:, None] & (column < HEAD.value_size)[None, :])

    stores_lse = pairs.is_real & (first_value == 0)
    tl.store(buffers.part_lse + target, lse, stores_lse & is_part)
    if layer.lse is not None:
        tl.store(layer.lse + target, lse, stores_lse & ~is_part)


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
