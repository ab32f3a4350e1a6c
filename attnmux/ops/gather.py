"""Reading through page tables."""

import math

import torch

from attnmux.kvcache.storage import as_integers
from attnmux.ops.dispatch import triton_twin


def list_pages(
    out: torch.Tensor,
    entries: torch.Tensor,
    starts: torch.Tensor,
    firsts: torch.Tensor,
    bounds: torch.Tensor,
    total: int,
    steps: tuple[int, int, int],
) -> None:
    """Fills `out[bounds[s] : bounds[s + 1]]` for each segment `s`, whose table begins at `entries[starts[s]]`.

    With `steps = (size, a, b)`, item `t`, counted from `firsts[s]`, becomes `table[t // size] * a + t % size * b`.
    """
    if kernel := triton_twin("gather", out.device):
        kernel.list_pages(out, entries, starts, firsts, bounds, total, steps)
        return
    size, page_step, token_step = steps
    owner = torch.arange(len(starts), device=out.device).repeat_interleave(bounds.diff(), output_size=total)
    items = torch.arange(total, device=out.device) + (firsts - bounds[:-1])[owner]
    out[:total] = entries[starts[owner] + items // size] * page_step + items % size * token_step


def take(tokens: torch.Tensor, index: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """`tokens[index]`, dequantised."""
    result = as_integers(tokens).index_select(0, index).view(tokens.dtype)
    return result.to(dtype) if scale == 1 else (result.float() * scale).to(dtype)


def gather_keys(
    k: torch.Tensor, v: torch.Tensor, index: torch.Tensor, scales: tuple[float, float], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dequantised copies of `k[index]` and `v[index]`.

    A value that is not finite becomes zero and makes its key NaN. It then spoils the queries that see it and no
    others, even in a kernel that multiplies the values of a whole tile by zero weights.
    """
    if kernel := triton_twin("gather", k.device, k.dtype):
        keys, values = kernel.gather_keys(k, v, index, scales, dtype)
        return keys, values
    keys, values = take(k, index, scales[0], dtype), take(v, index, scales[1], dtype)
    bad = ~values.isfinite().all(-1, keepdim=True)
    return keys.masked_fill_(bad, math.nan), values.masked_fill_(bad, 0)
