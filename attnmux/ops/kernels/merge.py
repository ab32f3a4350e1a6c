"""Merging a launch's partial results into the output."""

import math

import torch
import triton
import triton.language as tl

from attnmux.arrays import next_power_of_2
from attnmux.ops.kernels.launch import Launcher, wait_for_inputs
from attnmux.ops.merge import MergeSpec

_TILE = 2048


def merge_into(
    out: torch.Tensor, lse: torch.Tensor, parts: torch.Tensor, part_lse: torch.Tensor, spec: MergeSpec, log2: bool
) -> None:
    _, heads, size = out.shape
    padded = next_power_of_2(size)
    height = min(next_power_of_2(heads), max(_TILE // (padded * spec.width), 1))
    grid = spec.targets.shape[0], -(-heads // height), 1
    unit = 1.0 if log2 else 1 / math.log(2)
    _launch(
        out.device,
        grid,
        (out, lse, parts, part_lse, *spec[:4]),
        (),
        (),
        (spec.width, heads, size, height, padded, unit),
    )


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
    i = tl.program_id(0)
    first, last, joins = tl.load(bounds + i), tl.load(bounds + i + 1), tl.load(has_state + i) > 0
    head = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    d = tl.arange(0, PADDED)
    target = tl.load(targets + i).to(tl.int64) * HEADS + head
    n = first + tl.arange(0, WIDTH)
    rows = tl.load(order + n, n < last, 0)
    valid = (head < HEADS)[:, None] & (d < SIZE)[None, :]
    wait_for_inputs(OVERLAP)
    peak = tl.load(lse + target, joins & (head < HEADS), -float("inf")) * TO_LOG2
    total = tl.where(peak == -float("inf"), 0.0, 1.0)
    merged = tl.load(out + target[:, None] * SIZE + d[None, :], joins & valid, 0.0).to(tl.float32)
    merged = tl.where(total[:, None] > 0, merged, 0.0)
    for _ in range(first, last, WIDTH):
        source = rows.to(tl.int64)[:, None] * HEADS + head[None, :]
        logs = tl.load(part_lse + source, (n < last)[:, None] & (head < HEADS)[None, :], -float("inf")) * TO_LOG2
        values = tl.load(parts + source[:, :, None] * SIZE + d[None, None, :], (n < last)[:, None, None] & valid[None])
        n += WIDTH
        rows = tl.load(order + n, n < last, 0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        base = tl.where(higher == -float("inf"), 0.0, higher)
        weights, fade = tl.exp2(logs - base[None, :]), tl.exp2(peak - base)
        # An empty state may hold anything, and NaN would survive a weight of zero.
        weighted = tl.where(logs[:, :, None] == -float("inf"), 0.0, values.to(tl.float32) * weights[:, :, None])
        merged = merged * fade[:, None] + tl.sum(weighted, 0)
        total, peak = total * fade + tl.sum(weights, 0), higher
    total = tl.where(total == 0, 1.0, total)
    tl.store(out + target[:, None] * SIZE + d[None, :], merged / total[:, None], valid)
    tl.store(lse + target, (peak + tl.log2(total)) / TO_LOG2, head < HEADS)


_launch = Launcher(_merge)
