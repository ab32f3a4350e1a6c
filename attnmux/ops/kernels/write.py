"""One kernel for bias, rotation, quantisation and the cache write."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from attnmux.arrays import next_power_of_2
from attnmux.ops.kernels.launch import overlap, wait_for_inputs
from attnmux.ops.rope import Rotation
from attnmux.ops.write import Part

_TILE = 1024  # values of each part that a program moves


def write(
    q: Part | None, k: Part | None, v: Part | None, rotation: Rotation | None, slots: torch.Tensor | None
) -> None:
    parts: list[Any] = []
    shapes: list[Any] = []
    blocks = 0
    for part in (q, k, v):
        if part is None:
            parts.append(None)
            shapes.append(None)
            continue
        source, bias, out, pool, scale = part
        tokens, heads, size = source.shape
        shape, count = _tile(heads, size, 0 if pool is None else pool.shape[1])
        blocks = max(blocks, count)
        parts.append(
            (source, *source.stride()[:2], bias, out, pool, None if pool is None else pool.stride()[:3], scale)
        )
        shapes.append(shape)
    table, style = None, None
    if rotation is not None:
        table, style = rotation.table, (rotation.table.shape[1], rotation.neox, rotation.at_end)
    _write[tokens, blocks](*parts, table, slots, *shapes, style, **overlap(source.device))


@cache
def _tile(heads: int, size: int, page_size: int) -> tuple[tuple[int, ...], int]:
    width = next_power_of_2(size)
    height = min(next_power_of_2(heads), max(_TILE // width, 1))
    return (heads, size, height, width, page_size), -(-heads // height)


@triton.jit
def _write(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    table: tl.tensor,
    slots: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    slot = -1
    if slots is not None:
        slot = tl.load(slots + token)
    # All the loads come before the first store, so that they are in flight together.
    if Q is not None:
        new_q = _read(q, token, table, ROTATION, Q[0], Q[1], Q[2], Q[3])
    if K is not None:
        new_k = _read(k, token, table, ROTATION, K[0], K[1], K[2], K[3])
    if V is not None:
        new_v = _read(v, token, table, None, V[0], V[1], V[2], V[3])
    if Q is not None:
        _store(q, new_q, token, slot, Q[0], Q[1], Q[4])
    if K is not None:
        _store(k, new_k, token, slot, K[0], K[1], K[4])
    if V is not None:
        _store(v, new_v, token, slot, V[0], V[1], V[4])


@triton.jit
def _read(
    part: tl.tuple,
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
    row = part[0] + token * part[1] + head.to(tl.int64) * part[2]
    x = tl.load(row + d, valid).to(tl.float32)
    if part[3] is not None:
        x += tl.load(part[3] + head * SIZE + d, valid).to(tl.float32)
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
        if part[3] is not None:
            other += tl.load(part[3] + head * SIZE + partner, valid & turns).to(tl.float32)
        cos, sin = tl.load(table + token * DIM + pair, turns), tl.load(table + token * DIM + DIM // 2 + pair, turns)
        x = tl.where(turns, x * cos + other * tl.where(leads, -sin, sin), x)
    return x


@triton.jit
def _store(
    part: tl.tuple,
    x: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    head = tl.program_id(1) * x.shape[0] + tl.arange(0, x.shape[0])[:, None]
    d = tl.arange(0, x.shape[1])[None, :]
    valid = (head < HEADS) & (d < SIZE)
    if part[4] is not None:
        tl.store(part[4] + (token * HEADS + head) * SIZE + d, x, valid)
    if part[5] is not None:
        if part[5].dtype.element_ty == tl.int8:
            x = tl.clamp(tl.div_rn(x, part[7]), -128.0, 127.0)
            x = (x + 12582912.0) - 12582912.0  # adding 1.5 * 2**23 rounds to the nearest even integer
        elif part[5].dtype.element_ty == tl.float8e4nv:
            x = tl.clamp(tl.div_rn(x, part[7]), -448.0, 448.0, tl.PropagateNan.ALL)
        where = slot // PAGE * part[6][0] + slot % PAGE * part[6][1] + head.to(tl.int64) * part[6][2]
        tl.store(part[5] + where + d, x.to(part[5].dtype.element_ty), valid & (slot >= 0))
