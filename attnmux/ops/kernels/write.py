"""One kernel for bias, rotation, quantisation and the cache write.

A program takes one token, and one tile of heads from each of its queries, keys and values.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from attnmux.arrays import ceil_div, next_power_of_2
from attnmux.ops.kernels.launch import Grid, Launch, Launcher, wait_for_inputs
from attnmux.ops.rope import Rotation
from attnmux.ops.write import Append, Part

_TILE_VALUES = 1024  # of each part, in one program
_ABSENT = Part(None)  # type: ignore[arg-type]

Pointer = TypeVar("Pointer")


class Pointers(NamedTuple, Generic[Pointer]):
    """The kernel's tensors, or their addresses, in the order of its parameters. Any of them may be absent."""

    q: Pointer
    q_bias: Pointer
    q_divisors: Pointer
    q_out: Pointer
    k: Pointer
    k_bias: Pointer
    k_divisors: Pointer
    k_out: Pointer
    k_pool: Pointer
    v: Pointer
    v_bias: Pointer
    v_divisors: Pointer
    v_out: Pointer
    v_pool: Pointer
    table: Pointer
    slots: Pointer


_PLACE = Pointers(*range(len(Pointers._fields)))


class _Tile(NamedTuple):
    """The shape of a token's queries, keys or values, and of the tile that a program takes from it."""

    heads: int
    size: int
    height: int
    width: int


class _RotationStyle(NamedTuple):
    """A `Rotation` with the width of its table in place of the table."""

    dim: int
    neox: bool
    at_end: bool


def write(
    device: torch.device,
    q: Part | None,
    k: Part | None,
    v: Part | None,
    rotation: Rotation | None,
    slots: torch.Tensor | None,
) -> Launch | None:
    """Does `ops.write.write`, and returns what a `Launcher` returns."""
    grid, tiles = _layout(q and q.source.shape, k and k.source.shape, v and v.source.shape)
    strides: tuple[int, ...] = ()
    for part in (q, k, v):
        if part is None:
            strides += (0, 0)
        else:
            token_stride, head_stride, _ = part.source.stride()
            strides += (token_stride, head_stride)
    q = q or _ABSENT
    k = k or _ABSENT
    v = v or _ABSENT

    for pool in (k.pool, v.pool):
        strides += (0, 0, 0) if pool is None else pool.stride()[:3]
    page_size = 0 if k.pool is None else k.pool.shape[1]
    table = None
    style = None
    if rotation is not None:
        table = rotation.table
        style = _rotation_style(table.shape[1], rotation.neox, rotation.at_end)

    # These are the `Pointers`, in a plain tuple because that is quicker to build.
    tensors: tuple[torch.Tensor | None, ...] = (q.source, q.bias, q.divisors, q.out)
    tensors += (k.source, k.bias, k.divisors, k.out, k.pool)
    tensors += (v.source, v.bias, v.divisors, v.out, v.pool, table, slots)
    return _launch(device, grid, tensors, strides, (k.scale, v.scale), (*tiles, page_size, style))


def appender(k_pool: torch.Tensor, v_pool: torch.Tensor, k_scale: float, v_scale: float) -> Append:
    """Does `ops.write.appender`. While the strides stay, a call only changes three addresses of the last launch."""
    (_, programs_per_token, _), _ = _layout(k_pool.shape[1:], v_pool.shape[1:])
    pointers = [0] * len(_PLACE)
    pointers[_PLACE.k_pool] = k_pool.data_ptr()
    pointers[_PLACE.v_pool] = v_pool.data_ptr()
    launch: Launch | None = None
    launch_strides: tuple[int, ...] = ()

    def append(k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        nonlocal launch, launch_strides
        strides = k.stride() + v.stride()
        k_address = pointers[_PLACE.k] = k.data_ptr()
        v_address = pointers[_PLACE.v] = v.data_ptr()
        slots_address = pointers[_PLACE.slots] = slots.data_ptr()
        if launch is not None and strides == launch_strides and (k_address | v_address | slots_address) % 16 == 0:
            launch((k.shape[0], programs_per_token, 1), pointers)
            return
        keys = Part(k, pool=k_pool, scale=k_scale)
        values = Part(v, pool=v_pool, scale=v_scale)
        launch_strides = ()  # An interrupt must not leave the new launch with the old strides.
        launch = write(k.device, None, keys, values, None, slots)
        launch_strides = strides

    return append


_rotation_style = lru_cache(maxsize=256)(_RotationStyle)  # Looking one up is faster than making it.


@lru_cache(maxsize=256)
def _layout(*shapes: torch.Size | None) -> tuple[Grid, tuple[Hashable, ...]]:
    """Returns the grid, and the tile for each part's `[tokens, heads, size]`. An absent part has None for both."""
    tiles: list[_Tile | None] = []
    programs_per_token = 0
    for shape in shapes:
        if shape is None:
            tiles.append(None)
            continue
        tokens, heads, size = shape
        width = next_power_of_2(size)
        height = min(next_power_of_2(heads), max(_TILE_VALUES // width, 1))
        tiles.append(_Tile(heads=heads, size=size, height=height, width=width))
        programs_per_token = max(programs_per_token, ceil_div(heads, height))
    return (tokens, programs_per_token, 1), tuple(tiles)


@triton.jit
def _write(
    q: tl.tensor,
    q_bias: tl.tensor,
    q_divisors: tl.tensor,
    q_out: tl.tensor,
    k: tl.tensor,
    k_bias: tl.tensor,
    k_divisors: tl.tensor,
    k_out: tl.tensor,
    k_pool: tl.tensor,
    v: tl.tensor,
    v_bias: tl.tensor,
    v_divisors: tl.tensor,
    v_out: tl.tensor,
    v_pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    k_pool_page_stride: tl.tensor,
    k_pool_slot_stride: tl.tensor,
    k_pool_head_stride: tl.tensor,
    v_pool_page_stride: tl.tensor,
    v_pool_slot_stride: tl.tensor,
    v_pool_head_stride: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    Q: tl.constexpr,  # a `_Tile`, or None to leave the part out
    K: tl.constexpr,
    V: tl.constexpr,
    PAGE_SIZE: tl.constexpr,  # 0 without pools
    ROTATION: tl.constexpr,  # a `_RotationStyle`, or None
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    k_offset = -1  # A negative one keeps the token out of the pool.
    v_offset = -1
    if slots is not None and PAGE_SIZE > 0:
        slot = tl.load(slots + token)
        page = tl.where(slot < 0, -1, slot // PAGE_SIZE)
        in_page = tl.maximum(slot, 0) % PAGE_SIZE
        k_offset = page * k_pool_page_stride + in_page * k_pool_slot_stride
        v_offset = page * v_pool_page_stride + in_page * v_pool_slot_stride

    # All the loads come before the first store, so that they are in flight together.
    if Q is not None:
        new_q = _read(q + token * q_token_stride, q_head_stride, q_bias, q_divisors, token, table, ROTATION, Q)
    if K is not None:
        new_k = _read(k + token * k_token_stride, k_head_stride, k_bias, k_divisors, token, table, ROTATION, K)
    if V is not None:
        new_v = _read(v + token * v_token_stride, v_head_stride, v_bias, v_divisors, token, table, None, V)
    if Q is not None:
        _store(new_q, q_out, None, token, k_offset, k_pool_head_stride, 1.0, Q)
    if K is not None:
        _store(new_k, k_out, k_pool, token, k_offset, k_pool_head_stride, k_scale, K)
    if V is not None:
        _store(new_v, v_out, v_pool, token, v_offset, v_pool_head_stride, v_scale, V)


_launch = Launcher(_write, overlaps=True)


@triton.jit
def _read(
    source: tl.tensor,
    head_stride: tl.tensor,
    bias: tl.tensor,
    divisors: tl.tensor,
    token: tl.tensor,
    table: tl.tensor,
    ROTATION: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns this program's tile of one token in float32, with the bias added, rotated, and divided by head."""
    head = tl.program_id(1) * TILE.height + tl.arange(0, TILE.height)[:, None]
    d = tl.arange(0, TILE.width)[None, :]
    valid = (head < TILE.heads) & (d < TILE.size)
    heads = source + head.to(tl.int64) * head_stride
    x = tl.load(heads + d, valid).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + head * TILE.size + d, valid).to(tl.float32)

    if ROTATION is not None:
        HALF: tl.constexpr = ROTATION.dim // 2
        FIRST: tl.constexpr = TILE.size - ROTATION.dim if ROTATION.at_end else 0
        place = d - FIRST  # among the rotated values
        rotates = (place >= 0) & (place < ROTATION.dim)
        # Each value turns together with a partner, and the one that leads is the pair's real part.
        if ROTATION.neox:
            leads = place < HALF
            angle = tl.where(leads, place, place - HALF)
            partner = tl.where(leads, d + HALF, d - HALF)
        else:
            leads = place % 2 == 0
            angle = place // 2
            partner = tl.where(leads, d + 1, d - 1)
        other = tl.load(heads + partner, valid & rotates).to(tl.float32)
        if bias is not None:
            other += tl.load(bias + head * TILE.size + partner, valid & rotates).to(tl.float32)
        cos = tl.load(table + token * ROTATION.dim + angle, rotates)
        sin = tl.load(table + token * ROTATION.dim + HALF + angle, rotates)
        x = tl.where(rotates, x * cos + other * tl.where(leads, -sin, sin), x)
    if divisors is not None:
        x = tl.div_rn(x, tl.load(divisors + head, head < TILE.heads, other=1.0))
    return x


@triton.jit
def _store(
    x: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    token: tl.tensor,
    pool_offset: tl.tensor,
    pool_head_stride: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Stores a tile in `out` as it is, and in `pool`, where it is quantised if that has 8 bits."""
    head = tl.program_id(1) * TILE.height + tl.arange(0, TILE.height)[:, None]
    d = tl.arange(0, TILE.width)[None, :]
    valid = (head < TILE.heads) & (d < TILE.size)
    if out is not None:
        tl.store(out + (token * TILE.heads + head) * TILE.size + d, x, valid)
    if pool is not None:
        if pool.dtype.element_ty == tl.int8:
            x = tl.clamp(tl.div_rn(x, scale), -128.0, 127.0)
            x = (x + 12582912.0) - 12582912.0  # Adding 1.5 * 2**23 rounds to the nearest integer, ties to even.
        elif pool.dtype.element_ty == tl.float8e4nv:
            x = tl.clamp(tl.div_rn(x, scale), -448.0, 448.0, tl.PropagateNan.ALL)
        target = pool + pool_offset + head.to(tl.int64) * pool_head_stride + d
        tl.store(target, x.to(pool.dtype.element_ty), valid & (pool_offset >= 0))
