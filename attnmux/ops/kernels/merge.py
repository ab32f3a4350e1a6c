"""Merging a launch's partial results into the output."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from attnmux.arrays import next_power_of_2
from attnmux.ops.kernels.launch import Launch, Launcher, relaunch, wait_for_inputs
from attnmux.ops.merge import Merge, MergeSpec


def merger(spec: MergeSpec, heads: int, size: int, log2: bool) -> Merge:
    grid, constants, warps = _layout(spec.targets.shape[0], spec.most, heads, size, log2)
    indices = spec[:4]
    known: Launch | None = None

    def merge(*states: torch.Tensor) -> None:
        nonlocal known
        if not relaunch(known, grid, tensors := states + indices):
            known = _launch(states[0].device, grid, tensors, (), (), constants, warps)

    return merge


@lru_cache(maxsize=256)
def _layout(targets: int, most: int, heads: int, size: int, log2: bool) -> tuple[tuple[int, int, int], Any, int]:
    """The fewer the tokens, the more a program waits on memory, and the more parts it fetches at once."""
    padded, rows = next_power_of_2(size), targets * heads
    tile, warps, width = (128, 1, 16) if rows <= 1024 else (1024, 4, 8 if rows <= 4096 else 4 if rows <= 16384 else 2)
    height, warps = min(next_power_of_2(heads), max(tile // padded, 1)), max(warps, padded // 128)
    constants = width if most > 2 else 2, heads, size, height, padded, 1.0 if log2 else 1 / math.log(2)
    return (targets, -(-heads // height), 1), constants, warps


@triton.jit
def _merge(
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    targets: tl.tensor,
    has_state: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    PADDED: tl.constexpr,
    TO_LOG2: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread adds its parts one by one, so the bits depend neither on `WIDTH` nor on empty parts."""
    i = tl.program_id(0)
    first, last, joins = tl.load(bounds + i), tl.load(bounds + i + 1), tl.load(has_state + i) > 0
    head = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    d = tl.arange(0, PADDED)[None, :]
    target = tl.load(targets + i).to(tl.int64) * HEADS + head
    valid = (head < HEADS) & (d < SIZE)
    wait_for_inputs(OVERLAP)
    peak = tl.load(lse + target, joins & (head < HEADS), -float("inf")) * TO_LOG2
    total = tl.where(peak == -float("inf"), 0.0, 1.0)
    merged = tl.load(out + target * SIZE + d, joins & valid, 0.0).to(tl.float32)
    merged = tl.where(total > 0, merged, 0.0)
    for start in range(first, last, WIDTH):
        fetched = ()
        for j in tl.static_range(WIDTH):
            source = tl.load(order + tl.minimum(start + j, last - 1)).to(tl.int64) * HEADS + head
            wanted = (start + j < last) & (head < HEADS)
            fetched += ((tl.load(part_lse + source, wanted), tl.load(parts + source * SIZE + d, wanted & valid)),)  # type: ignore[assignment]
        tl.debug_barrier()  # keeps the loads above it, in flight together
        for j in tl.static_range(WIDTH):
            if start + j < last:
                log = fetched[j][0] * TO_LOG2
                higher = tl.maximum(peak, log)
                base = tl.where(higher == -float("inf"), 0.0, higher)
                weight, fade = tl.exp2(log - base), tl.exp2(peak - base)
                # An empty state may hold anything, and NaN would survive a weight of zero.
                value = tl.where(log == -float("inf"), 0.0, fetched[j][1]).to(tl.float32)
                merged, total, peak = tl.fma(value, weight, merged * fade), tl.fma(total, fade, weight), higher
    total = tl.where(total == 0, 1.0, total)
    tl.store(out + target * SIZE + d, merged / total, valid)
    tl.debug_barrier()  # other threads may have yet to read the old state
    tl.store(lse + target, (peak + tl.log2(total)) / TO_LOG2, head < HEADS)


_launch = Launcher(_merge)
