"""What the kernels that choose pages and keys have in common: products with gathered keys, and a top k."""

import torch
import triton
import triton.language as tl

from attnmux.arrays import ceil_div, next_power_of_2

SCRATCH_VALUES = 2**26  # A launch writes at most about so many float32 scores.
TOP_K_BLOCK = 8192
TOP_K_WARPS = 16
MIN_DOT_SIZE = 16
_PROGRAMS = 2048  # This is enough to fill a GPU.
_WIDTH_STEP = 1024


def scratch_width(bound: int) -> int:
    """The stride of a row of scores. It is rounded up, so that a growing row seldom needs a new launch."""
    return max(ceil_div(bound, _WIDTH_STEP), 1) * _WIDTH_STEP


def num_splits(num_lists: int, num_blocks: int) -> int:
    """How many programs share the blocks of each list of keys."""
    return min(ceil_div(_PROGRAMS, num_lists), num_blocks)


def chunk_size(size: int, dtype: torch.dtype) -> int:
    """How much of a head one product takes."""
    return min(max(next_power_of_2(size), MIN_DOT_SIZE), 256 // dtype.itemsize)


@triton.jit
def products(
    left: tl.tensor,
    has_left: tl.tensor,
    right: tl.tensor,
    has_right: tl.tensor,
    DTYPE: tl.constexpr,
    SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The float32 `[left, right]` dot products of the vectors that two lists point at. A missing vector is zero."""
    total = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for start in range(0, SIZE, CHUNK):
        d = start + tl.arange(0, CHUNK)
        a = tl.load(left[:, None] + d[None, :], has_left[:, None] & (d < SIZE)[None, :], 0.0)
        b = tl.load(right[:, None] + d[None, :], has_right[:, None] & (d < SIZE)[None, :], 0.0)
        total = tl.dot(a.to(DTYPE), tl.trans(b.to(DTYPE)), total, input_precision="ieee")
    return total


@triton.jit
def store_top_k(
    out: tl.tensor, count: tl.tensor, scores: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Does `ops.selection.top_indices` for `scores[begin:end]`, in one program and without sorting."""
    cut, num_above = _find_cut(count, scores, begin, end, BLOCK)
    num_ties_wanted = count - num_above
    num_stored = 0
    for start in range(begin // BLOCK * BLOCK, end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        is_inside = (index >= begin) & (index < end)
        rank = _load_ranks(scores + index, is_inside)
        is_tie = (is_inside & (rank == cut)).to(tl.int32)
        is_taken = (is_inside & (rank > cut)) | ((is_tie > 0) & (tl.cumsum(is_tie, 0) <= num_ties_wanted))
        places = num_stored + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        tl.store(out + places, index, is_taken & (places < count))
        num_stored += tl.sum(is_taken.to(tl.int32))
        num_ties_wanted -= tl.sum(is_tie)
    for start in range(num_stored, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(out + places, -1, places < count)


@triton.jit
def _find_cut(
    count: tl.tensor, scores: tl.tensor, begin: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Bisects for the rank of the last score to take. Also gives how many lie above it, or a number that will do.

    It stops early at a rank that exactly `count` scores reach. All ties with that rank are then wanted.
    """
    cut = tl.full((), -(2**31), tl.int64)
    step = tl.full((), 2**31, tl.int64)
    num_reaching = tl.maximum(end - begin, 0)
    num_above = 0
    while (step > 0) & (num_reaching > count):
        trial = (cut + step).to(tl.int32)
        reaches = tl.zeros((BLOCK,), tl.int32)
        for start in range(begin // BLOCK * BLOCK, end, BLOCK):
            index = start + tl.arange(0, BLOCK)
            is_inside = (index >= begin) & (index < end)
            reaches += (is_inside & (_load_ranks(scores + index, is_inside) >= trial)).to(tl.int32)
        total = tl.sum(reaches)
        if total >= count:
            cut += step
            num_reaching = total
        else:
            num_above = total
        step = step >> 1
    return cut.to(tl.int32), num_above


@triton.jit
def _load_ranks(scores: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads float32 scores as int32 numbers that have the same order. Both zeros become 0."""
    bits = tl.load(scores, mask, 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
