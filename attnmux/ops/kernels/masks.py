"""Packing custom masks into the bits that FlashInfer reads."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

_BYTES = 128


def pack_masks(mask: torch.Tensor, segments: Sequence[torch.Tensor], window: int | None) -> torch.Tensor:
    """Each segment's part of the joined masks, within the window, from a byte of its own with the low bit first.

    `segments` has their byte offsets, their `mask_layout`, and their q_len, k_len and offset.
    """
    count, size = len(segments[1]), len(mask) // 8
    packed = mask.new_empty(size + count, dtype=torch.uint8)
    _pack[count, min(size // (count * _BYTES) + 1, 256)](packed, mask, *segments, window or 2**31 - 1, _BYTES)
    return packed


@triton.jit(do_not_specialize=["window"])
def _pack(
    packed: tl.tensor,
    mask: tl.tensor,
    bounds: tl.tensor,
    starts: tl.tensor,
    widths: tl.tensor,
    q_lens: tl.tensor,
    k_lens: tl.tensor,
    offsets: tl.tensor,
    window: tl.tensor,
    BYTES: tl.constexpr,
) -> None:
    s = tl.program_id(0)
    begin, k_len = tl.load(bounds + s), tl.maximum(tl.load(k_lens + s), 1)
    size = tl.load(bounds + s + 1) - begin
    for block in range(tl.program_id(1) * BYTES, size, tl.num_programs(1) * BYTES):
        byte, bit = block + tl.arange(0, BYTES), tl.arange(0, 8)
        entry = byte[:, None].to(tl.int64) * 8 + bit[None, :]
        query, key = entry // k_len, entry % k_len
        inside = (query < tl.load(q_lens + s)) & (tl.abs(query + tl.load(offsets + s) - key) < window)
        visible = tl.load(mask + tl.load(starts + s) + query * tl.load(widths + s) + key, inside, 0) != 0
        tl.store(packed + begin + byte, tl.sum(visible.to(tl.int32) << bit[None, :], 1), byte < size)
