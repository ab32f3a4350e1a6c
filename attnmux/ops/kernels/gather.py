"""The kernels that read through page tables: one lists each segment's pages, and one copies keys and values."""

import torch
import triton
import triton.language as tl

from attnmux.arrays import ceil_div, next_power_of_2
from attnmux.ops.kernels.launch import Launcher

_ITEMS_PER_TURN = 1024  # of a page list
_TILE_VALUES = 2048  # of the keys that one program copies


def list_pages(
    out: torch.Tensor,
    entries: torch.Tensor,
    starts: torch.Tensor,
    firsts: torch.Tensor,
    bounds: torch.Tensor,
    total: int,
    steps: tuple[int, int, int],
) -> None:
    """Does `ops.gather.list_pages`."""
    segments = starts.shape[0]
    programs_per_segment = min(total // (segments * _ITEMS_PER_TURN) + 1, 1024)
    tensors = (out, entries, starts, firsts, bounds)
    _launch_list(out.device, (segments, programs_per_segment, 1), tensors, (), (), (*steps, _ITEMS_PER_TURN))


@triton.jit
def _list_pages(
    out: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    firsts: tl.tensor,
    bounds: tl.tensor,
    ITEMS_PER_PAGE: tl.constexpr,
    PAGE_STEP: tl.constexpr,
    SLOT_STEP: tl.constexpr,
    ITEMS_PER_TURN: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    table = entries + tl.load(starts + segment)
    first = tl.load(firsts + segment)
    begin = tl.load(bounds + segment)
    count = tl.load(bounds + segment + 1) - begin
    for start in range(tl.program_id(1) * ITEMS_PER_TURN, count, tl.num_programs(1) * ITEMS_PER_TURN):
        i = start + tl.arange(0, ITEMS_PER_TURN)
        item = first + i
        page = tl.load(table + item // ITEMS_PER_PAGE, i < count)
        tl.store(out + begin + i, page * PAGE_STEP + item % ITEMS_PER_PAGE * SLOT_STEP, i < count)


_launch_list = Launcher(_list_pages)


def gather_keys(
    k: torch.Tensor, v: torch.Tensor, index: torch.Tensor, scales: tuple[float, float], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Does `ops.gather.gather_keys`."""
    count = len(index)
    _, heads, k_size = k.shape
    v_size = v.shape[2]
    k_out = k.new_empty((count, heads, k_size), dtype=dtype)
    v_out = k.new_empty((count, heads, v_size), dtype=dtype)
    k_width = next_power_of_2(k_size)
    height = max(_TILE_VALUES // k_width, 1)
    _gather_keys[(ceil_div(count * heads, height),)](
        k_out,
        v_out,
        k,
        v,
        index,
        count,
        *k.stride()[:2],
        *v.stride()[:2],
        *scales,
        HEADS=heads,
        HEIGHT=height,
        K_SIZE=k_size,
        K_WIDTH=k_width,
        V_SIZE=v_size,
        V_WIDTH=next_power_of_2(v_size),
        enable_fp_fusion=True,
    )
    return k_out, v_out


@triton.jit(do_not_specialize=["count"])
def _gather_keys(
    k_out: tl.tensor,
    v_out: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,  # the (token, head) pairs of a program
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,  # that size, padded to a power of two
    V_SIZE: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    is_real = pair // HEADS < count
    head = pair % HEADS
    token = tl.load(index + pair // HEADS, is_real).to(tl.int64)
    k_d = tl.arange(0, K_WIDTH)[None, :]
    v_d = tl.arange(0, V_WIDTH)[None, :]
    k_valid = is_real & (k_d < K_SIZE)
    v_valid = is_real & (v_d < V_SIZE)

    key = tl.load(k + token * k_token_stride + head * k_head_stride + k_d, k_valid, 0.0).to(tl.float32) * k_scale
    value = tl.load(v + token * v_token_stride + head * v_head_stride + v_d, v_valid, 0.0).to(tl.float32) * v_scale
    value = value.to(v_out.dtype.element_ty)
    is_finite = tl.abs(value.to(tl.float32)) < float("inf")
    all_finite = tl.min(is_finite.to(tl.int32), 1)[:, None] > 0
    tl.store(k_out + pair * K_SIZE + k_d, tl.where(all_finite, key, float("nan")), k_valid)
    tl.store(v_out + pair * V_SIZE + v_d, tl.where(all_finite, value, 0.0), v_valid)
