"""The kernels that summarise pages, and choose among them for decode rows and for tiles of a prompt."""

import torch
import triton
import triton.language as tl

from attnmux.arrays import ceil_div, next_power_of_2
from attnmux.ops.kernels.launch import Launcher
from attnmux.ops.kernels.scores import (
    MIN_DOT_SIZE,
    SCRATCH_VALUES,
    TOP_K_BLOCK,
    TOP_K_WARPS,
    chunk_size,
    num_splits,
    products,
    scratch_width,
    store_top_k,
)
from attnmux.ops.selection import WORD_BITS, Candidates

_PAGES_PER_BLOCK = 2 * WORD_BITS
_MEAN_ROWS = 16  # A program that averages vectors reads so many of them at once,
_MEAN_COLUMNS = 512  # and so many values of each.
_QUERIES_PER_PROGRAM = 128  # Tiles' mean queries share a pass over the summaries, or that would bound the speed.
_ALIGNED_ITEMS = 4  # A slice that starts at a multiple of this keeps the alignment of int32 tensors.


def update_summaries(k_pool: torch.Tensor, summaries: torch.Tensor, slots: torch.Tensor) -> None:
    """Does `ops.selection.update_summaries`."""
    _, page_size, kv_heads, size = k_pool.shape
    grid = (len(slots), ceil_div(kv_heads * size, _MEAN_COLUMNS), 1)
    strides = (*k_pool.stride()[:3], *summaries.stride()[:2])
    constants = (page_size, kv_heads, size, _MEAN_ROWS, _MEAN_COLUMNS)
    _launch_summaries(k_pool.device, grid, (summaries, k_pool, slots), strides, (), constants)


@triton.jit
def _summarise_pages(
    summaries: tl.tensor,
    k_pool: tl.tensor,
    slots: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    summary_stride: tl.tensor,
    summary_head_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if (slot >= 0) & (slot % PAGE_SIZE == PAGE_SIZE - 1):
        page = slot // PAGE_SIZE
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        head = (column // SIZE).to(tl.int64)
        first_key = k_pool + page * page_stride + head * head_stride + column % SIZE
        mean = _mean(first_key, head < HEADS, slot_stride, PAGE_SIZE, ROWS)
        tl.store(summaries + page * summary_stride + head * summary_head_stride + column % SIZE, mean, head < HEADS)


@triton.jit
def _mean(first: tl.tensor, is_real: tl.tensor, stride: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The mean of `count` vectors that lie `stride` apart. `first` points at each value of the first one."""
    total = tl.zeros(first.shape, tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        values = tl.load(first[None, :] + row.to(tl.int64) * stride, is_real[None, :] & (row < count), 0.0)
        total += tl.sum(values.to(tl.float32), 0)
    return total / count


def top_pages(
    out: torch.Tensor,
    q: torch.Tensor,
    summaries: torch.Tensor,
    pages: torch.Tensor,
    candidates: Candidates,
    scale: float,
    max_pages: int,
    tally: torch.Tensor,
) -> None:
    """Does `ops.selection.top_pages`."""
    _, heads, size = q.shape
    _, kv_heads, count = out.shape
    group = heads // kv_heads
    width = scratch_width(max_pages)
    # Each KV head has a row of logits for each head of its group, and then a row of scores.
    values_per_item = kv_heads * (group + 1) * width
    items_at_once = max(SCRATCH_VALUES // values_per_item // _ALIGNED_ITEMS, 1) * _ALIGNED_ITEMS
    scratch = q.new_empty(min(items_at_once, len(candidates.q_start)) * values_per_item, dtype=torch.float32)
    height = next_power_of_2(group)
    strides = (width, *q.stride()[:2], *summaries.stride()[:2])
    shape = (kv_heads, group, max(height, MIN_DOT_SIZE), size, chunk_size(size, summaries.dtype), _PAGES_PER_BLOCK)
    for items in candidates.parts(items_at_once):
        num_lists = len(items.q_start) * kv_heads
        grid = (num_lists, num_splits(num_lists, width // _PAGES_PER_BLOCK), 1)
        _launch_logits(q.device, grid, (scratch, q, summaries, pages, *items), strides, (scale,), shape)
        tensors = (out, tally, scratch, items.q_start, items.q_len, items.own_start, items.recent, items.end)
        constants = (kv_heads, group, height, TOP_K_BLOCK)
        _launch_top(q.device, (num_lists, 1, 1), tensors, (width, count), (), constants, warps=TOP_K_WARPS)


@triton.jit
def _page_logits(
    scratch: tl.tensor,
    q: tl.tensor,
    summaries: tl.tensor,
    pages: tl.tensor,
    q_starts: tl.tensor,
    q_lens: tl.tensor,
    list_starts: tl.tensor,
    anchor_ends: tl.tensor,
    own_starts: tl.tensor,
    recents: tl.tensor,
    ends: tl.tensor,
    width: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    summary_stride: tl.tensor,
    summary_head_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,  # the group, padded to a power of two
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0) // KV_HEADS
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    own_start = tl.load(own_starts + item)
    recent = tl.where(tl.load(q_lens + item) > 0, tl.load(recents + item), 0)
    table = pages + tl.load(list_starts + item)
    member = tl.arange(0, HEIGHT)
    queries = q + tl.load(q_starts + item).to(tl.int64) * q_stride + (kv_head * GROUP + member) * q_head_stride
    logits = scratch + (tl.program_id(0).to(tl.int64) * (GROUP + 1) + member) * width
    for start in range((own_start // BLOCK + tl.program_id(1)) * BLOCK, recent, tl.num_programs(1) * BLOCK):
        page = start + tl.arange(0, BLOCK)
        is_scored = (page >= own_start) & (page < recent)
        page_ids = tl.load(table + page, is_scored, 0).to(tl.int64)
        means = summaries + page_ids * summary_stride + kv_head * summary_head_stride
        block = products(means, is_scored, queries, member < GROUP, summaries.dtype.element_ty, SIZE, CHUNK)
        tl.store(logits[None, :] + page[:, None], scale * block, is_scored[:, None] & (member < GROUP)[None, :])


@triton.jit
def _pick_pages(
    out: tl.tensor,
    tally: tl.tensor,
    scratch: tl.tensor,
    q_starts: tl.tensor,
    q_lens: tl.tensor,
    own_starts: tl.tensor,
    recents: tl.tensor,
    ends: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0) // KV_HEADS
    if tl.load(q_lens + item) > 0:
        own_start = tl.load(own_starts + item)
        end = tl.load(ends + item)
        logits = scratch + tl.program_id(0).to(tl.int64) * (GROUP + 1) * width
        scores = logits + GROUP * width
        _store_scores(scores, logits, width, own_start, tl.load(recents + item), end, GROUP, HEIGHT, BLOCK // HEIGHT)
        tl.debug_barrier()  # Other threads read the scores than wrote them.
        chosen = out + (tl.load(q_starts + item).to(tl.int64) * KV_HEADS + tl.program_id(0) % KV_HEADS) * count
        store_top_k(chosen, count, scores, own_start, end, BLOCK)
        tl.atomic_add(tally, tl.minimum(end - own_start, count).to(tl.int64), sem="relaxed")
        tl.atomic_add(tally + 1, (end - own_start).to(tl.int64), sem="relaxed")


@triton.jit
def _store_scores(
    scores: tl.tensor,
    logits: tl.tensor,
    width: tl.tensor,
    own_start: tl.tensor,
    recent: tl.tensor,
    end: tl.tensor,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums each page's softmax weights over the group. A page that is always kept scores infinity."""
    member = tl.arange(0, HEIGHT)[:, None]
    first_block = own_start // BLOCK * BLOCK
    best = tl.full((HEIGHT, 1), -3e38, tl.float32)
    total = tl.zeros((HEIGHT, 1), tl.float32)
    for start in range(first_block, recent, BLOCK):
        page = start + tl.arange(0, BLOCK)
        is_scored = (member < GROUP) & ((page >= own_start) & (page < recent))[None, :]
        block = tl.load(logits + member * width + page[None, :], is_scored, float("-inf"))
        new_best = tl.maximum(best, tl.max(block, 1, keep_dims=True))
        total = total * tl.exp(best - new_best) + tl.sum(tl.exp(block - new_best), 1, keep_dims=True)
        best = new_best
    share = 1 / tl.where(total == 0, 1.0, total)
    for start in range(first_block, end, BLOCK):
        page = start + tl.arange(0, BLOCK)
        is_scored = (member < GROUP) & ((page >= own_start) & (page < recent))[None, :]
        block = tl.load(logits + member * width + page[None, :], is_scored, float("-inf"))
        weight = tl.sum(tl.exp(block - best) * share, 0)
        weight = tl.where(weight == weight, weight, 1.0)
        is_always_kept = (page == own_start) | (page >= recent)
        tl.store(scores + page, tl.where(is_always_kept, float("inf"), weight), page < end)


def pages_above(
    out: torch.Tensor,
    q: torch.Tensor,
    summaries: torch.Tensor,
    pages: torch.Tensor,
    candidates: Candidates,
    scale: float,
    margin: float,
    tally: torch.Tensor,
) -> None:
    """Does `ops.selection.pages_above`. `out` holds zeros, and `margin` is the threshold's logarithm."""
    _, heads, size = q.shape
    num_tiles, kv_heads, num_words = out.shape
    means = q.new_empty((num_tiles, heads, size), dtype=summaries.dtype)
    grid = (num_tiles, ceil_div(heads * size, _MEAN_COLUMNS), 1)
    tensors = (means, q, candidates.q_start, candidates.q_len)
    _launch_means(q.device, grid, tensors, q.stride()[:2], (), (heads, size, _MEAN_ROWS, _MEAN_COLUMNS))

    group = heads // kv_heads
    height = next_power_of_2(group)
    tiles_per_program = max(_QUERIES_PER_PROGRAM // height, 1)
    grid = (kv_heads * ceil_div(num_tiles, tiles_per_program), 1, 1)
    integers = (num_tiles, num_words, *summaries.stride()[:2])
    shape = (kv_heads, group, height, tiles_per_program, size, chunk_size(size, summaries.dtype), _PAGES_PER_BLOCK)
    _launch_mask(
        q.device, grid, (out, tally, means, summaries, pages, *candidates), integers, (scale, margin), shape, warps=8
    )


@triton.jit
def _mean_queries(
    means: tl.tensor,
    q: tl.tensor,
    q_starts: tl.tensor,
    q_lens: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    q_len = tl.load(q_lens + tile)
    if q_len > 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        head = (column // SIZE).to(tl.int64)
        first_query = q + tl.load(q_starts + tile).to(tl.int64) * q_stride + head * q_head_stride + column % SIZE
        mean = _mean(first_query, head < HEADS, q_stride, q_len, ROWS)
        tl.store(means + tile * (HEADS * SIZE) + column, mean, head < HEADS)


@triton.jit(do_not_specialize=["num_tiles", "num_words"])
def _mask_pages(
    out: tl.tensor,
    tally: tl.tensor,
    means: tl.tensor,
    summaries: tl.tensor,
    pages: tl.tensor,
    q_starts: tl.tensor,
    q_lens: tl.tensor,
    list_starts: tl.tensor,
    anchor_ends: tl.tensor,
    own_starts: tl.tensor,
    recents: tl.tensor,
    ends: tl.tensor,
    num_tiles: tl.tensor,
    num_words: tl.tensor,
    summary_stride: tl.tensor,
    summary_head_stride: tl.tensor,
    scale: tl.tensor,
    margin: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,  # the group, padded to a power of two
    TILES: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a few tiles for one KV head. It finds each head's best page, and then compares all with that.

    Its vectors have an entry for each head of each tile.
    """
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    # A prompt's last tiles have the most pages, so they start first.
    first_tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS * TILES
    tile = first_tile + tl.arange(0, TILES * HEIGHT) // HEIGHT
    member = tl.arange(0, TILES * HEIGHT) % HEIGHT
    q_len = tl.load(q_lens + tile, tile < num_tiles, 0)
    is_waiting = (q_len > 0) & (member < GROUP)
    list_start = tl.load(list_starts + tile, is_waiting, 0)
    anchor_end = tl.load(anchor_ends + tile, is_waiting, 0)
    own_start = tl.load(own_starts + tile, is_waiting, 0)
    recent = tl.load(recents + tile, is_waiting, 0)
    end = tl.load(ends + tile, is_waiting, 0)
    queries = means + ((tile.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member) * SIZE
    head_summaries = summaries + kv_head * summary_head_stride

    # These have an entry for each tile.
    own_tile = first_tile + tl.arange(0, TILES)
    words = out + (own_tile.to(tl.int64) * KV_HEADS + kv_head) * num_words
    num_kept = tl.zeros((TILES,), tl.int32)

    while tl.max(is_waiting.to(tl.int32)) > 0:  # Each turn takes the tiles of one row.
        row_start = tl.max(tl.where(is_waiting, list_start, -(2**30)))
        in_row = is_waiting & (list_start == row_start)
        table = pages + row_start
        # The blocks between the anchor and the tiles' own pages are skipped.
        gap_start = tl.max(tl.where(in_row, anchor_end, 0))
        gap_end = tl.min(tl.where(in_row, own_start, 2**30))
        anchor_blocks = tl.cdiv(gap_start, BLOCK)
        gap = tl.maximum(gap_end // BLOCK - anchor_blocks, 0)
        scored_end = tl.max(tl.where(in_row, recent, 0))
        num_blocks = tl.cdiv(tl.max(tl.where(in_row, end, 0)), BLOCK) - gap

        best = tl.full((TILES * HEIGHT,), float("-inf"), tl.float32)
        for turn in range(0, tl.cdiv(scored_end, BLOCK) - gap):
            page = _block_number(turn, anchor_blocks, gap) * BLOCK + tl.arange(0, BLOCK)
            is_used = _is_scored(page, gap_start, gap_end, scored_end)
            page_ids = tl.load(table + page, is_used, 0).to(tl.int64)
            keys = head_summaries + page_ids * summary_stride
            logits = scale * products(queries, in_row, keys, is_used, summaries.dtype.element_ty, SIZE, CHUNK)
            is_scored = _is_scored(page[None, :], anchor_end[:, None], own_start[:, None], recent[:, None])
            best = tl.maximum(best, tl.max(tl.where(is_scored, logits, float("-inf")), 1))

        for turn in range(0, num_blocks):
            block = _block_number(turn, anchor_blocks, gap)
            page = block * BLOCK + tl.arange(0, BLOCK)
            is_used = _is_scored(page, gap_start, gap_end, scored_end)
            page_ids = tl.load(table + page, is_used, 0).to(tl.int64)
            keys = head_summaries + page_ids * summary_stride
            logits = scale * products(queries, in_row, keys, is_used, summaries.dtype.element_ty, SIZE, CHUNK)
            passes = ~(logits < (best + margin)[:, None])
            is_kept = in_row[:, None] & _is_kept(
                passes, page[None, :], anchor_end[:, None], own_start[:, None], recent[:, None], end[:, None]
            )
            by_tile = tl.max(tl.reshape(is_kept.to(tl.int32), (TILES, HEIGHT, BLOCK)), 1)
            num_kept += tl.sum(by_tile, 1)
            bits = tl.sum(tl.reshape(by_tile, (TILES, BLOCK // 32, 32)) << tl.arange(0, 32)[None, None, :], 2)
            word = block * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[None, :]
            tl.store(words[:, None] + word, bits, (bits != 0) & (word < num_words))
        is_waiting = is_waiting & ~in_row

    tile_tokens = tl.load(q_lens + own_tile, own_tile < num_tiles, 0).to(tl.int64)
    num_candidates = tl.where(member == 0, anchor_end + end - own_start, 0)
    tl.atomic_add(tally, tl.sum(num_kept * tile_tokens), sem="relaxed")
    tl.atomic_add(tally + 1, tl.sum(num_candidates * q_len.to(tl.int64)), sem="relaxed")


@triton.jit
def _block_number(turn: tl.tensor, anchor_blocks: tl.tensor, gap: tl.tensor) -> tl.tensor:
    return turn + tl.where(turn < anchor_blocks, 0, gap)


@triton.jit
def _is_scored(page: tl.tensor, anchor_end: tl.tensor, own_start: tl.tensor, recent: tl.tensor) -> tl.tensor:
    return (page < anchor_end - 1) | ((page >= own_start) & (page < recent))


@triton.jit
def _is_kept(
    passes: tl.tensor, page: tl.tensor, anchor_end: tl.tensor, own_start: tl.tensor, recent: tl.tensor, end: tl.tensor
) -> tl.tensor:
    is_candidate = (page < end) & ((page < anchor_end) | (page >= own_start))
    is_first = page == tl.where(anchor_end > 0, 0, own_start)
    return is_candidate & (passes | is_first | ~_is_scored(page, anchor_end, own_start, recent))


_launch_summaries = Launcher(_summarise_pages)
_launch_logits = Launcher(_page_logits)
_launch_top = Launcher(_pick_pages)
_launch_means = Launcher(_mean_queries)
_launch_mask = Launcher(_mask_pages)
