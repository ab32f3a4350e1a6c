"""The kernel that packs custom masks into the bits that FlashInfer reads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_BYTES_PER_TURN = 128
_NO_WINDOW = 2**31 - 1


class MaskSegments(NamedTuple):
    """Device arrays that place each segment in the joined custom masks, and in their packed form."""

    byte_bounds: torch.Tensor  # where each begins in the packed form, and the total
    starts: torch.Tensor  # see `Segments.mask_layout` for these two
    widths: torch.Tensor
    q_len: torch.Tensor
    k_len: torch.Tensor
    offset: torch.Tensor


def pack_masks(mask: torch.Tensor, segments: MaskSegments, window: int | None) -> torch.Tensor:
    """Packs each segment's part of the joined masks, from a byte of its own and with the low bit first.

    Args:
        mask: The joined boolean masks of a call to `forward`.
        segments: The segments of one launch.
        window: A window that hides keys too, or None.
    """
    count = len(segments.starts)
    mask_bytes = len(mask) // 8
    packed = mask.new_empty(mask_bytes + count, dtype=torch.uint8)
    programs_per_segment = min(mask_bytes // (count * _BYTES_PER_TURN) + 1, 256)
    _pack[count, programs_per_segment](packed, mask, *segments, window or _NO_WINDOW, _BYTES_PER_TURN)
    return packed


@triton.jit(do_not_specialize=["window"])
def _pack(
    packed: tl.tensor,
    mask: tl.tensor,
    byte_bounds: tl.tensor,
    starts: tl.tensor,
    widths: tl.tensor,
    q_lens: tl.tensor,
    k_lens: tl.tensor,
    offsets: tl.tensor,
    window: tl.tensor,
    BYTES: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    begin = tl.load(byte_bounds + segment)
    k_len = tl.maximum(tl.load(k_lens + segment), 1)
    size = tl.load(byte_bounds + segment + 1) - begin
    for first_byte in range(tl.program_id(1) * BYTES, size, tl.num_programs(1) * BYTES):
        byte = first_byte + tl.arange(0, BYTES)
        bit = tl.arange(0, 8)
        entry = byte[:, None].to(tl.int64) * 8 + bit[None, :]
        query = entry // k_len
        key = entry % k_len
        is_real = query < tl.load(q_lens + segment)
        in_window = tl.abs(query + tl.load(offsets + segment) - key) < window
        wanted = is_real & in_window
        source = mask + tl.load(starts + segment) + query * tl.load(widths + segment) + key
        visible = tl.load(source, wanted, 0) != 0
        tl.store(packed + begin + byte, tl.sum(visible.to(tl.int32) << bit[None, :], 1), byte < size)
