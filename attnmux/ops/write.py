"""From raw projections to attention's inputs: bias, rotation, quantisation and the cache write, in one pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attnmux.kvcache.storage import as_integers
from attnmux.ops.dispatch import triton_twin
from attnmux.ops.rope import Rotation, rotate

_LIMITS = {torch.float8_e4m3fn: (-448.0, 448.0), torch.int8: (-128.0, 127.0)}
Append = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]  # keys, values and their slots


class Part(NamedTuple):
    """Queries, keys or values, `[tokens, heads, size]`, and where the result goes: `out`, `pool`, or both."""

    source: torch.Tensor
    bias: torch.Tensor | None = None
    out: torch.Tensor | None = None
    pool: torch.Tensor | None = None
    scale: float = 1.0


def quantize(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds to an 8-bit type, saturating."""
    x = x.clamp(*_LIMITS[dtype])
    return (x.round() if dtype == torch.int8 else x).to(dtype)


def write(
    q: Part | None, k: Part | None, v: Part | None, rotation: Rotation | None, slots: torch.Tensor | None
) -> None:
    """Queries and keys are rotated. A token whose slot is negative is not stored."""
    first = q or k or v
    if first is None or not first.source.shape[0]:
        return
    device = first.source.device
    if kernel := triton_twin("write", device, k.pool.dtype if k and k.pool is not None else None):
        kernel.write(device, q, k, v, rotation, slots)
        return
    for part, turn in ((q, rotation), (k, rotation), (v, None)):
        if part is not None:
            _write_part(part, turn, slots)


def appender(k_pool: torch.Tensor, v_pool: torch.Tensor, k_scale: float, v_scale: float) -> Append:
    """`write` for one layer's keys and values of one dtype, as they are. It costs the host half as much."""
    if kernel := triton_twin("write", k_pool.device, k_pool.dtype):
        append: Append = kernel.appender(k_pool, v_pool, k_scale, v_scale)
        return append
    return lambda k, v, slots: write(
        None, Part(k, None, None, k_pool, k_scale), Part(v, None, None, v_pool, v_scale), None, slots
    )


def _write_part(part: Part, rotation: Rotation | None, slots: torch.Tensor | None) -> None:
    x = part.source if part.bias is None else part.source.float() + part.bias.view(part.source.shape[1:])
    if rotation is not None:
        x = rotate(x, rotation)
    if part.out is not None:
        part.out.copy_(x)
    if part.pool is None or slots is None:
        return
    if part.pool.element_size() == 1:
        # A tensor divisor, as torch would multiply by the reciprocal of a number and round some ties differently.
        x = quantize(x.float() / torch.full((1,), part.scale, dtype=torch.float32, device=x.device), part.pool.dtype)
    stored, size = slots >= 0, part.pool.shape[1]
    if not stored.all():
        x, slots = x[stored], slots[stored]
    with torch.inference_mode():  # an engine's own tensors may have been made in it
        as_integers(part.pool)[slots // size, slots % size] = as_integers(x.to(part.pool.dtype))
