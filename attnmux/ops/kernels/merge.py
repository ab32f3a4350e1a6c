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


class _Layout(NamedTuple):
    grid: Grid
    constants: tuple[float, ...]
    warps: int


def merger(spec: MergeSpec, heads: int, size: int, log2: bool) -> Merge:
    """Does `ops.merge.merger`. Each call after the first repeats the launch with its own tensors."""
    grid, constants, warps = _layout(spec.targets.shape[0], spec.most, heads, size, log2)
    indices = (spec.targets, spec.has_state, spec.bounds, spec.order)
    launch: Launch | None = None

    def merge(out: torch.Tensor, lse: torch.Tensor, parts: torch.Tensor, part_lse: torch.Tensor) -> None:
        nonlocal launch
        tensors = (out, lse, parts, part_lse, *indices)
        if not relaunch(launch, grid, tensors):
            launch = _launch(out.device, grid, tensors, (), (), constants, warps)

    return merge


@lru_cache(maxsize=256)
def _layout(tokens: int, most_parts: int, heads: int, size: int, log2: bool) -> _Layout:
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
    return _Layout(
        grid=(tokens, ceil_div(heads, height), 1),
        constants=(fetch, heads, size, height, width, to_log2),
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
    FETCH: tl.constexpr,  # the parts that are loaded at once
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,  # of a tile
    WIDTH: tl.constexpr,
    TO_LOG2: tl.constexpr,  # the factor that brings a log-sum-exp to base 2
    OVERLAP: tl.constexpr,
) -> None:
    """A thread adds its parts one by one, so the bits depend neither on `FETCH` nor on empty parts."""
    index = tl.program_id(0)
    first = tl.load(bounds + index)
    end = tl.load(bounds + index + 1)
    has_result = tl.load(has_state + index) > 0
    head = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    target = tl.load(targets + index).to(tl.int64) * HEADS + head
    valid = (head < HEADS) & (d < SIZE)

    wait_for_inputs(OVERLAP)
    peak = tl.load(lse + target, has_result & (head < HEADS), -float("inf")) * TO_LOG2
    total = tl.where(peak == -float("inf"), 0.0, 1.0)
    merged = tl.load(out + target * SIZE + d, has_result & valid, 0.0).to(tl.float32)
    merged = tl.where(total > 0, merged, 0.0)
    for start in range(first, end, FETCH):
        fetched_lses: tl.tuple = ()
        fetched_values: tl.tuple = ()
        for i in tl.static_range(FETCH):
            source = tl.load(order + tl.minimum(start + i, end - 1)).to(tl.int64) * HEADS + head
            wanted = (start + i < end) & (head < HEADS)
            fetched_lses += (tl.load(part_lse + source, wanted),)
            fetched_values += (tl.load(parts + source * SIZE + d, wanted & valid),)
        tl.debug_barrier()  # This keeps the loads above it, in flight together.
        for i in tl.static_range(FETCH):
            if start + i < end:
                logit = fetched_lses[i] * TO_LOG2
                new_peak = tl.maximum(peak, logit)
                base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
                weight = tl.exp2(logit - base)
                fade = tl.exp2(peak - base)
                # An empty part may hold anything, and NaN would survive a weight of zero.
                value = tl.where(logit == -float("inf"), 0.0, fetched_values[i]).to(tl.float32)
                merged = tl.fma(value, weight, merged * fade)
                total = tl.fma(total, fade, weight)
                peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    tl.store(out + target * SIZE + d, merged / total, valid)
    tl.debug_barrier()  # Other threads may have yet to read the old log-sum-exp.
    tl.store(lse + target, (peak + tl.log2(total)) / TO_LOG2, head < HEADS)


_launch = Launcher(_merge, overlaps=True)
