"""Reading through page tables: listing the pages of segments, and copying keys and values out of them."""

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
    """Lists each segment's items, which are its pages or its keys, by their places in a pool.

    Args:
        out: Takes segment `s` at `out[bounds[s] : bounds[s + 1]]`.
        entries: All the page tables, joined.
        starts: Where each segment's table begins in `entries`.
        firsts: Each segment's first item, counted from the start of its table.
        bounds: Where each segment begins in `out`, and the total.
        total: That total, on the host.
        steps: `(items_per_page, page_step, slot_step)`. An item's place is `page * page_step + slot * slot_step`, so
            `(1, 1, 0)` lists pages.
    """
    twin = triton_twin("gather", out.device)
    if twin is not None:
        twin.list_pages(out, entries, starts, firsts, bounds, total, steps)
        return
    items_per_page, page_step, slot_step = steps
    segment = torch.arange(len(starts), device=out.device).repeat_interleave(bounds.diff(), output_size=total)
    items = torch.arange(total, device=out.device) + (firsts - bounds[:-1])[segment]
    pages = entries[starts[segment] + items // items_per_page]
    out[:total] = pages * page_step + items % items_per_page * slot_step


def take(tokens: torch.Tensor, index: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """Returns `tokens[index] * scale` in `dtype`, which dequantises them."""
    result = as_integers(tokens).index_select(0, index).view(tokens.dtype)
    if scale != 1:
        result = result.float() * scale
    return result.to(dtype)


def gather_keys(
    k: torch.Tensor, v: torch.Tensor, index: torch.Tensor, scales: tuple[float, float], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns copies of `k[index]` and `v[index]` in `dtype`, each times its one of `scales`.

    A value that is not finite becomes zero and makes its key NaN. It then spoils the queries that see it and no
    others, even in a kernel that multiplies the values of a whole tile by zero weights.
    """
    twin = triton_twin("gather", k.device, k.dtype)
    if twin is not None:
        keys, values = twin.gather_keys(k, v, index, scales, dtype)
        return keys, values
    k_scale, v_scale = scales
    keys = take(k, index, k_scale, dtype)
    values = take(v, index, v_scale, dtype)
    spoilt = ~values.isfinite().all(-1, keepdim=True)
    return keys.masked_fill_(spoilt, math.nan), values.masked_fill_(spoilt, 0)
