"""Reading through page tables."""

import torch
import triton
import triton.language as tl

from attnmux.arrays import next_power_of_2
from attnmux.ops.kernels.launch import Launcher

_TILE = 1024


def list_pages(
    out: torch.Tensor,
    entries: torch.Tensor,
    starts: torch.Tensor,
    firsts: torch.Tensor,
    bounds: torch.Tensor,
    total: int,
    steps: tuple[int, int, int],
) -> None:
    count = starts.shape[0]
    grid = count, min(total // (count * _TILE) + 1, 1024), 1
    _launch_list(out.device, grid, (out, entries, starts, firsts, bounds), (), (), (*steps, _TILE))


@triton.jit
def _list_pages(
    out: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    firsts: tl.tensor,
    bounds: tl.tensor,
    SIZE: tl.constexpr,
    PAGE_STEP: tl.constexpr,
    TOKEN_STEP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    s = tl.program_id(0)
    table, first, begin = entries + tl.load(starts + s), tl.load(firsts + s), tl.load(bounds + s)
    count = tl.load(bounds + s + 1) - begin
    for block in range(tl.program_id(1) * TILE, count, tl.num_programs(1) * TILE):
        i = block + tl.arange(0, TILE)
        pages = tl.load(table + (first + i) // SIZE, i < count)
        tl.store(out + begin + i, pages * PAGE_STEP + (first + i) % SIZE * TOKEN_STEP, i < count)


_launch_list = Launcher(_list_pages)


def gather_keys(
    k: torch.Tensor, v: torch.Tensor, index: torch.Tensor, scales: tuple[float, float], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    count, (_, heads, k_size), v_size = len(index), k.shape, v.shape[2]
    keys, values = (k.new_empty((count, heads, size), dtype=dtype) for size in (k_size, v_size))
    k_width, v_width = next_power_of_2(k_size), next_power_of_2(v_size)
    height = max(2 * _TILE // k_width, 1)
    strides = (*k.stride()[:2], *v.stride()[:2])
    _gather_keys[(-(-count * heads // height),)](
        keys, values, k, v, index, count, *strides, *scales, heads, height, k_size, k_width, v_size, v_width
    )
    return keys, values


@triton.jit(do_not_specialize=["count"])
def _gather_keys(
    keys: tl.tensor,
    values: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    valid, head = row // HEADS < count, row % HEADS
    token = tl.load(index + row // HEADS, valid).to(tl.int64)
    dk, dv = tl.arange(0, K_WIDTH)[None, :], tl.arange(0, V_WIDTH)[None, :]
    key = tl.load(k + token * k_token + head * k_head + dk, valid & (dk < K_SIZE), 0.0).to(tl.float32) * k_scale
    value = tl.load(v + token * v_token + head * v_head + dv, valid & (dv < V_SIZE), 0.0).to(tl.float32) * v_scale
    value = value.to(values.dtype.element_ty)
    finite = tl.min((tl.abs(value.to(tl.float32)) < float("inf")).to(tl.int32), 1)[:, None] > 0
    tl.store(keys + row * K_SIZE + dk, tl.where(finite, key, float("nan")), valid & (dk < K_SIZE))
    tl.store(values + row * V_SIZE + dv, tl.where(finite, value, 0.0), valid & (dv < V_SIZE))
