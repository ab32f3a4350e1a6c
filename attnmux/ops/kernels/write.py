"""One kernel for bias, rotation, quantisation and the cache write."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from attnmux.arrays import next_power_of_2
from attnmux.ops.kernels.launch import Launch, Launcher, wait_for_inputs
from attnmux.ops.rope import Rotation
from attnmux.ops.write import Append, Part

_TILE = 1024  # values of each part that a program moves
_ABSENT: Any = None, None, None, None, 1.0


def write(
    device: torch.device,
    q: Part | None,
    k: Part | None,
    v: Part | None,
    rotation: Rotation | None,
    slots: torch.Tensor | None,
) -> Launch | None:
    """The pools of keys and values have the same strides."""
    q_in, q_bias, q_out, _, _ = q or _ABSENT
    k_in, k_bias, k_out, k_pool, k_scale = k or _ABSENT
    v_in, v_bias, v_out, v_pool, v_scale = v or _ABSENT
    grid, tiles = _tiles(q and q_in.shape, k and k_in.shape, v and v_in.shape)
    strides = q_in.stride()[:2] if q else (0, 0)
    strides += k_in.stride()[:2] if k else (0, 0)
    strides += v_in.stride()[:2] if v else (0, 0)
    page_size, pool_strides = (0, (0, 0, 0)) if k_pool is None else (k_pool.shape[1], k_pool.stride()[:3])
    table, style = None, None
    if rotation is not None:
        table, style = rotation.table, (rotation.table.shape[1], rotation.neox, rotation.at_end)
    tensors = q_in, q_bias, q_out, k_in, k_bias, k_out, k_pool, v_in, v_bias, v_out, v_pool, table, slots
    return _launch(device, grid, tensors, strides + pool_strides, (k_scale, v_scale), (*tiles, page_size, style))


def appender(k_pool: torch.Tensor, v_pool: torch.Tensor, k_scale: float, v_scale: float) -> Append:
    known: dict[tuple[int, ...], Launch | None] = {}
    k_target, v_target, (_, _, heads, size) = k_pool.data_ptr(), v_pool.data_ptr(), k_pool.shape
    blocks = _tiles(torch.Size((1, heads, size)))[0][1]

    def append(k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        strides, keys, values, where = k.stride() + v.stride(), k.data_ptr(), v.data_ptr(), slots.data_ptr()
        if (launch := known.get(strides)) and not (keys | values | where) % 16:
            launch((k.shape[0], blocks, 1), (0, 0, 0, keys, 0, 0, k_target, values, 0, 0, v_target, 0, where))
        else:
            parts = Part(k, None, None, k_pool, k_scale), Part(v, None, None, v_pool, v_scale)
            known.clear()
            known[strides] = write(k.device, None, *parts, None, slots)

    return append


@lru_cache(maxsize=256)
def _tiles(*shapes: torch.Size | None) -> tuple[tuple[int, int, int], list[tuple[int, ...] | None]]:
    """The grid, and the kernel's `Q`, `K` and `V`."""
    tiles: list[tuple[int, ...] | None] = [None] * len(shapes)
    blocks = 0
    for i, shape in enumerate(shapes):
        if shape is not None:
            tokens, heads, size = shape
            width = next_power_of_2(size)
            height = min(next_power_of_2(heads), max(_TILE // width, 1))
            tiles[i], blocks = (heads, size, height, width), max(blocks, -(-heads // height))
    return (tokens, blocks, 1), tiles


@triton.jit
def _write(
    q: tl.tensor,
    q_bias: tl.tensor,
    q_out: tl.tensor,
    k: tl.tensor,
    k_bias: tl.tensor,
    k_out: tl.tensor,
    k_pool: tl.tensor,
    v: tl.tensor,
    v_bias: tl.tensor,
    v_out: tl.tensor,
    v_pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    q_token: tl.tensor,
    q_head: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.tensor,
    pool_page: tl.tensor,
    pool_token: tl.tensor,
    pool_head: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    Q: tl.constexpr,  # the heads and their size, and a tile's height and width; None to leave the part out
    K: tl.constexpr,
    V: tl.constexpr,
    PAGE: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    where = -1
    if slots is not None and PAGE > 0:
        slot = tl.load(slots + token)
        where = tl.where(slot < 0, -1, slot // PAGE) * pool_page + tl.maximum(slot, 0) % PAGE * pool_token
    # All the loads come before the first store, so that they are in flight together.
    if Q is not None:
        new_q = _read(q + token * q_token, q_head, q_bias, token, table, ROTATION, Q[0], Q[1], Q[2], Q[3])
    if K is not None:
        new_k = _read(k + token * k_token, k_head, k_bias, token, table, ROTATION, K[0], K[1], K[2], K[3])
    if V is not None:
        new_v = _read(v + token * v_token, v_head, v_bias, token, table, None, V[0], V[1], V[2], V[3])
    if Q is not None:
        _store(new_q, q_out, None, token, where, pool_head, 1.0, Q[0], Q[1])
    if K is not None:
        _store(new_k, k_out, k_pool, token, where, pool_head, k_scale, K[0], K[1])
    if V is not None:
        _store(new_v, v_out, v_pool, token, where, pool_head, v_scale, V[0], V[1])


_launch = Launcher(_write)


@triton.jit
def _read(
    source: tl.tensor,
    head_stride: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    table: tl.tensor,
    ROTATION: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    head = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    valid = (head < HEADS) & (d < SIZE)
    row = source + head.to(tl.int64) * head_stride
    x = tl.load(row + d, valid).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + head * SIZE + d, valid).to(tl.float32)
    if ROTATION is not None:
        DIM: tl.constexpr = ROTATION[0]
        r = d - (SIZE - DIM if ROTATION[2] else 0)
        turns = (r >= 0) & (r < DIM)
        if ROTATION[1]:
            leads = r < DIM // 2
            pair, partner = tl.where(leads, r, r - DIM // 2), tl.where(leads, d + DIM // 2, d - DIM // 2)
        else:
            leads = r % 2 == 0
            pair, partner = r // 2, tl.where(leads, d + 1, d - 1)
        other = tl.load(row + partner, valid & turns).to(tl.float32)
        if bias is not None:
            other += tl.load(bias + head * SIZE + partner, valid & turns).to(tl.float32)
        cos, sin = tl.load(table + token * DIM + pair, turns), tl.load(table + token * DIM + DIM // 2 + pair, turns)
        x = tl.where(turns, x * cos + other * tl.where(leads, -sin, sin), x)
    return x


@triton.jit
def _store(
    x: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    token: tl.tensor,
    where: tl.tensor,  # the token's offset in the pool; negative to skip it
    head_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    head = tl.program_id(1) * x.shape[0] + tl.arange(0, x.shape[0])[:, None]
    d = tl.arange(0, x.shape[1])[None, :]
    valid = (head < HEADS) & (d < SIZE)
    if out is not None:
        tl.store(out + (token * HEADS + head) * SIZE + d, x, valid)
    if pool is not None:
        if pool.dtype.element_ty == tl.int8:
            x = tl.clamp(tl.div_rn(x, scale), -128.0, 127.0)
            x = (x + 12582912.0) - 12582912.0  # adding 1.5 * 2**23 rounds to the nearest even integer
        elif pool.dtype.element_ty == tl.float8e4nv:
            x = tl.clamp(tl.div_rn(x, scale), -448.0, 448.0, tl.PropagateNan.ALL)
        target = pool + where + head.to(tl.int64) * head_stride + d
        tl.store(target, x.to(pool.dtype.element_ty), valid & (where >= 0))
