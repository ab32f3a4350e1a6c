"""The kernel that merges a launch's partial results into the output.

A program takes one token and one tile of its heads.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.arrays import ceil_div, next_power_of_2
from attnmux.ops.kernels.launch import Grid, Launch, Launcher, relaunch, wait_for_inputs
from attnmux.ops.merge import Merge, MergeSpec


class MergeTile(NamedTuple):
    """The constants of a merge kernel."""

    heads: int  # of a token
    size: int  # of a head
    height: int  # the heads in a tile
    width: int  # that size, padded to a power of two
    fetch: int  # the parts that are loaded at once
    to_log2: float  # the factor that brings a log-sum-exp to base 2


class MergeLayout(NamedTuple):
    """How to launch a merge kernel."""

    grid: Grid
    tile: MergeTile
    warps: int


class Parts(NamedTuple):
    """One token's partial results, which are those that `order[first:end]` lists."""

    results: tl.tensor
    lse: tl.tensor
    order: tl.tensor
    first: tl.tensor
    end: tl.tensor


class Merged(NamedTuple):
    """The parts so far, for each head of a tile."""

    weighted: tl.tensor  # the sum of their values times their weights
    peak: tl.tensor  # their largest log-sum-exp, to which the weights are relative
    total: tl.tensor  # the sum of the weights


def merger(spec: MergeSpec, heads: int, size: int, log2: bool) -> Merge:
    """Does `ops.merge.merger`. Each call after the first repeats the launch with its own tensors."""
    grid, tile, warps = merge_layout(spec.targets.shape[0], spec.most, heads, size, log2)
    indices = (spec.targets, spec.has_state, spec.bounds, spec.order)
    launch: Launch | None = None

    def merge(out: torch.Tensor, lse: torch.Tensor, parts: torch.Tensor, part_lse: torch.Tensor) -> None:
        nonlocal launch
        tensors = (out, lse, parts, part_lse, *indices)
        if not relaunch(launch, grid, tensors):
            launch = _launch(out.device, grid, tensors, (), (), (tile,), warps)

    return merge


@lru_cache(maxsize=256)
def merge_layout(tokens: int, most_parts: int, heads: int, size: int, log2: bool) -> MergeLayout:
    """Returns the launch for so many tokens, each of which has up to `most_parts` parts."""
    # The fewer the results, the more a program waits on memory, so the more parts it fetches at once.
    results = tokens * heads
    if most_parts <= 2 or results > 16384:
        fetch = 2
    elif results > 4096:
        fetch = 4
    elif results > 1024:
        fetch = 8
    else:
        fetch = 16

    tile_values = 1024
    warps = 4
    if results <= 1024:
        tile_values = 128
        warps = 1
    width = next_power_of_2(size)
    height = min(next_power_of_2(heads), max(tile_values // width, 1))
    to_log2 = 1.0 if log2 else 1 / math.log(2)
    return MergeLayout(
        grid=(tokens, ceil_div(heads, height), 1),
        tile=MergeTile(heads, size, height, width, fetch, to_log2),
        warps=max(warps, width // 128),
    )


@triton.jit
def _merge(
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    targets: tl.tensor,  # see `MergeSpec` for these four
    has_state: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    own = Parts(parts, part_lse, order, tl.load(bounds + index), tl.load(bounds + index + 1))
    token = tl.load(targets + index)
    head = tl.program_id(1) * TILE.height + tl.arange(0, TILE.height)[:, None]
    has_result = (tl.load(has_state + index) > 0) & (head < TILE.heads)
    d = tl.arange(0, TILE.width)[None, :]
    target = token.to(tl.int64) * TILE.heads + head

    wait_for_inputs(OVERLAP)
    peak = tl.load(lse + target, has_result, -float("inf")) * TILE.to_log2
    total = tl.where(peak == -float("inf"), 0.0, 1.0)
    result = tl.load(out + target * TILE.size + d, has_result & (d < TILE.size), 0.0).to(tl.float32)
    earlier = Merged(weighted=tl.where(total > 0, result, 0.0), peak=peak, total=total)
    store_merged(add_parts(earlier, own, head, TILE), out, lse, token, head, TILE)


@triton.jit
def add_parts(merged: Merged, parts: Parts, head: tl.tensor, TILE: tl.constexpr) -> Merged:
    """A thread adds its parts one by one, so the bits depend neither on `TILE.fetch` nor on empty parts."""
    weighted = merged.weighted
    peak = merged.peak
    total = merged.total
    d = tl.arange(0, TILE.width)[None, :]
    end = parts.end
    FETCH: tl.constexpr = TILE.fetch
    for start in range(parts.first, end, FETCH):
        fetched_lses: tl.tuple = ()
        fetched_values: tl.tuple = ()
        for i in tl.static_range(FETCH):
            source = tl.load(parts.order + tl.minimum(start + i, end - 1)).to(tl.int64) * TILE.heads + head
            wanted = (start + i < end) & (head < TILE.heads)
            fetched_lses += (tl.load(parts.lse + source, wanted),)
            fetched_values += (tl.load(parts.results + source * TILE.size + d, wanted & (d < TILE.size)),)
        tl.debug_barrier()  # This keeps the loads above it, in flight together.
        for i in tl.static_range(FETCH):
            if start + i < end:
                logit = fetched_lses[i] * TILE.to_log2
                new_peak = tl.maximum(peak, logit)
                base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
                weight = tl.exp2(logit - base)
                fade = tl.exp2(peak - base)
                # An empty part may hold anything, and NaN would survive a weight of zero.
                value = tl.where(logit == -float("inf"), 0.0, fetched_values[i]).to(tl.float32)
                weighted = tl.fma(value, weight, weighted * fade)
                total = tl.fma(total, fade, weight)
                peak = new_peak
    return Merged(weighted=weighted, peak=peak, total=total)


@triton.jit
def store_merged(
    merged: Merged, out: tl.tensor, lse: tl.tensor, token: tl.tensor, head: tl.tensor, TILE: tl.constexpr
) -> None:
    """Writes a token's result, and its log-sum-exp unless `lse` is None. Without any parts they are 0 and -inf."""
    d = tl.arange(0, TILE.width)[None, :]
    target = token.to(tl.int64) * TILE.heads + head
    total = tl.where(merged.total == 0, 1.0, merged.total)
    tl.store(out + target * TILE.size + d, merged.weighted / total, (head < TILE.heads) & (d < TILE.size))
    if lse is not None:
        tl.debug_barrier()  # Other threads may have yet to read the old log-sum-exp.
        tl.store(lse + target, (merged.peak + tl.log2(total)) / TILE.to_log2, head < TILE.heads)


_launch = Launcher(_merge, overlaps=True)
