"""From raw projections to attention's inputs: bias, rotation, quantisation and the cache write, in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from attnmux.kvcache.storage import as_integers
from attnmux.ops.dispatch import triton_twin
from attnmux.ops.rope import Rotation, rotate

_RANGES = {torch.float8_e4m3fn: (-448.0, 448.0), torch.int8: (-128.0, 127.0)}

# It takes keys, values and their slots.
Append: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


@dataclass(slots=True)
class Part:
    """The queries, the keys or the values of a call, and where they go once they are ready.

    Attributes:
        source: The `[tokens, heads, size]` projections.
        bias: `heads * size` values to add to each token first.
        out: A contiguous tensor like `source` that takes the result, unquantised.
        pool: A `[pages, page_size, heads, size]` pool that takes the result.
        scale: What the result is divided by for a pool of 8 bits.
        divisors: A float32 number for each head, which divides it after the rotation, for `out` and `pool` alike.
    """

    source: torch.Tensor
    bias: torch.Tensor | None = None
    out: torch.Tensor | None = None
    pool: torch.Tensor | None = None
    scale: float = 1.0
    divisors: torch.Tensor | None = None


def quantize(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds to FP8 or INT8. Values beyond its range saturate."""
    x = x.clamp(*_RANGES[dtype])
    if dtype == torch.int8:
        x = x.round()
    return x.to(dtype)


def write(
    q: Part | None, k: Part | None, v: Part | None, rotation: Rotation | None, slots: torch.Tensor | None
) -> None:
    """Adds each part's bias, rotates the queries and the keys, and stores the results.

    Args:
        q: The queries, or None. All the parts have the same number of tokens.
        k: The keys, or None.
        v: The values, or None.
        rotation: The tokens' rotary embedding, or None.
        slots: Each token's `page * page_size + slot` in the pools. One that is negative is not stored there.
    """
    first = q or k or v
    if first is None or not first.source.shape[0]:
        return
    device = first.source.device
    pool_dtype = None
    if k is not None and k.pool is not None:
        pool_dtype = k.pool.dtype
    twin = triton_twin("write", device, pool_dtype)
    if twin is not None:
        twin.write(device, q, k, v, rotation, slots)
        return
    if q is not None:
        _write_part(q, rotation, slots)
    if k is not None:
        _write_part(k, rotation, slots)
    if v is not None:
        _write_part(v, None, slots)


def appender(k_pool: torch.Tensor, v_pool: torch.Tensor, k_scale: float, v_scale: float) -> Append:
    """Returns a `write` into one layer's pools, for keys and values of one dtype that need no bias or rotation.

    On a GPU it costs the host half as much.
    """
    twin = triton_twin("write", k_pool.device, k_pool.dtype)
    if twin is not None:
        twin_append: Append = twin.appender(k_pool, v_pool, k_scale, v_scale)
        return twin_append

    def append(k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        write(None, Part(k, pool=k_pool, scale=k_scale), Part(v, pool=v_pool, scale=v_scale), None, slots)

    return append


def _write_part(part: Part, rotation: Rotation | None, slots: torch.Tensor | None) -> None:
    x = part.source
    if part.bias is not None:
        x = x.float() + part.bias.view(x.shape[1:])
    if rotation is not None:
        x = rotate(x, rotation)
    if part.divisors is not None:
        x = x.float() / part.divisors[:, None]
    if part.out is not None:
        part.out.copy_(x)
    if part.pool is not None and slots is not None:
        _store(x, part.pool, part.scale, slots)


def _store(x: torch.Tensor, pool: torch.Tensor, scale: float, slots: torch.Tensor) -> None:
    if pool.element_size() == 1:
        # Given a number, torch would multiply by its reciprocal, and round some ties differently from the kernel.
        divisor = torch.full((1,), scale, dtype=torch.float32, device=x.device)
        x = quantize(x.float() / divisor, pool.dtype)
    values = as_integers(x.to(pool.dtype))
    if not slots.is_cpu or (slots < 0).any():
        values, slots = _replace_skipped(values, slots, as_integers(pool)[0, 0])
    page_size = pool.shape[1]
    with torch.inference_mode():  # An engine's own pools may have been made in it.
        as_integers(pool)[slots // page_size, slots % page_size] = values


def _replace_skipped(
    values: torch.Tensor, slots: torch.Tensor, first_slot: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turns the writes to negative slots into ones that change nothing. Leaving them out would wait for the device.

    Each repeats a write that is stored. If none is, they all put back what the pool's first slot holds.
    """
    is_stored = slots >= 0
    tokens = torch.arange(len(slots), device=slots.device)
    tokens = torch.where(is_stored, tokens, is_stored.int().argmax())
    return torch.where(is_stored.any(), values[tokens], first_slot), slots[tokens].clamp(min=0)
