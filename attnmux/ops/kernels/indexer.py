"""The indexer's kernels: one scores every key of a few tokens, and one picks each token's highest."""

import torch
import triton
import triton.language as tl

from attnmux.arrays import next_power_of_2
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

_KEYS_PER_BLOCK = 128
_ALIGNED_TOKENS = 4  # A slice that starts at a multiple of this keeps the alignment of int32 tensors.


def top_keys(
    out: torch.Tensor,
    q: torch.Tensor,
    weights: torch.Tensor,
    key_pool: torch.Tensor,
    pages: torch.Tensor,
    list_starts: torch.Tensor,
    lengths: torch.Tensor,
    max_keys: int,
) -> None:
    """Does `ops.indexer.top_keys`."""
    num_tokens, heads, size = q.shape
    q = q.contiguous()
    weights = weights.contiguous()
    width = scratch_width(max_keys)
    tokens_at_once = max(SCRATCH_VALUES // width // _ALIGNED_TOKENS, 1) * _ALIGNED_TOKENS
    scores = q.new_empty((min(tokens_at_once, num_tokens), width), dtype=torch.float32)
    height = max(next_power_of_2(heads), MIN_DOT_SIZE)
    constants = (heads, height, size, chunk_size(size, key_pool.dtype), key_pool.shape[1], _KEYS_PER_BLOCK)
    for start in range(0, num_tokens, tokens_at_once):
        part = slice(start, start + tokens_at_once)
        part_lengths = lengths[part]
        part_size = len(part_lengths)
        grid = (part_size, num_splits(part_size, width // _KEYS_PER_BLOCK), 1)
        tensors = (scores, q[part], weights[part], key_pool, pages, list_starts[part], part_lengths)
        _launch_scores(q.device, grid, tensors, (width, *key_pool.stride()[:2]), (), constants)
        tensors_of_top = (out[part], scores, part_lengths)
        integers = (width, out.shape[1])
        _launch_top(q.device, (part_size, 1, 1), tensors_of_top, integers, (), (TOP_K_BLOCK,), warps=TOP_K_WARPS)


@triton.jit
def _score_keys(
    scores: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    key_pool: tl.tensor,
    pages: tl.tensor,
    list_starts: tl.tensor,
    lengths: tl.tensor,
    width: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,  # the heads, padded to a power of two
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + token).to(tl.int32), width)
    table = pages + tl.load(list_starts + token)
    head = tl.arange(0, HEIGHT)
    queries = q + (token * HEADS + head) * SIZE
    head_weights = tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    for start in range(tl.program_id(1) * BLOCK, length, tl.num_programs(1) * BLOCK):
        key = start + tl.arange(0, BLOCK)
        is_real = key < length
        page = tl.load(table + key // PAGE_SIZE, is_real, 0).to(tl.int64)
        keys = key_pool + page * page_stride + key % PAGE_SIZE * slot_stride
        by_head = products(keys, is_real, queries, head < HEADS, key_pool.dtype.element_ty, SIZE, CHUNK)
        tl.store(scores + token * width + key, tl.sum(tl.maximum(by_head, 0.0) * head_weights[None, :], 1), is_real)


@triton.jit
def _pick_keys(
    out: tl.tensor, scores: tl.tensor, lengths: tl.tensor, width: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + token).to(tl.int32), width)
    store_top_k(out + token * count, count, scores + token * width, 0, length, BLOCK)


_launch_scores = Launcher(_score_keys)
_launch_top = Launcher(_pick_keys)
