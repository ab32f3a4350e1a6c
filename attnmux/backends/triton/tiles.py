"""The shape of the Triton kernel's thread block for each size of segment, and what such a block costs."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import torch

from attnmux.arrays import next_power_of_2
from attnmux.metadata.params import PlanParams
from attnmux.routing.card import Card
from attnmux.routing.costs import KernelProfile

# The names that `Group.kernel` takes, by a segment's (query, head) pairs for one KV head.
DECODE = "triton decode"  # up to 16
SHORT = "triton short"  # up to 64
PREFILL = "triton prefill"
KERNELS = (DECODE, SHORT, PREFILL)
MOST_PAIRS = (16, 64)  # of the first two

_profile = partial(KernelProfile, packs_heads=True, merge_ns=1.0)
_small = partial(_profile, tile=16, resident=2, disorder=0.15, min_split=64)
_medium = partial(_profile, tile=64, resident=2, setup_us=3.5, disorder=0.2, merge_setup_us=3.0)
_large = partial(_profile, tile=128, resident=1, shared_ns=0.0, setup_us=4.7, disorder=0.2, merge_setup_us=3.0)

# These go by the tile, and were fitted to timings on an H100. Some are only estimated from their neighbours.
_PROFILES = {
    16: _small(alone_ns=11.7, shared_ns=9.0, setup_us=2.1),
    64: _medium(alone_ns=25.0, shared_ns=15.0),  # estimated
    128: _large(alone_ns=18.4),
}
_PROFILES_8_BIT = {
    16: _small(alone_ns=16.8, shared_ns=8.0, setup_us=3.1),
    64: _medium(alone_ns=32.0, shared_ns=20.0),  # estimated
    128: _large(alone_ns=26.0),  # estimated
}


class TileShape(NamedTuple):
    """A thread block of the kernel."""

    pairs: int  # (query, head) pairs
    keys: int  # in each turn of its loop
    warps: int
    stages: int  # of Triton's software pipeline
    most_key_width: int = 256  # the elements of a key's body that it holds at once
    most_value_width: int = 256  # the elements of a value that it computes


def kernel_index(pairs: int) -> int:
    """Returns which of `KERNELS` takes a segment of so many (query, head) pairs."""
    return bisect_left(MOST_PAIRS, pairs)


def body_size(params: PlanParams) -> int:
    """Returns the leading elements of a key that are multiplied in one product. The rest are its tail."""
    if params.latent == "generation":
        return params.v_head_dim
    for body in (128, 256, 512):
        if body < params.head_dim <= body + body // 2:
            return body
    return params.head_dim


def tile_shape(kernel: str, reads_pages: bool, params: PlanParams, card: Card) -> TileShape:
    """Returns the shape of a launch's blocks, sized to keep their keys and values within shared memory."""
    is_decode = kernel == DECODE
    width = next_power_of_2(max(params.head_dim, params.v_head_dim))
    if width > 256:
        return _shape_for_wide_heads(kernel, params, card)
    if params.dtype == torch.float32:
        pairs = 16 if is_decode or width > 128 else 32
        return TileShape(pairs=pairs, keys=32, warps=4, stages=2)
    if not card.hopper:
        return TileShape(pairs=16 if is_decode else 64, keys=32, warps=4, stages=2)
    if width > 128:
        if kernel == PREFILL:
            return TileShape(pairs=128, keys=32, warps=8, stages=3)
        return TileShape(pairs=16 if is_decode else 64, keys=32, warps=4, stages=3)

    if is_decode:
        if params.kv_dtype == torch.int8 or width != params.head_dim:
            # Converting or padding takes instructions, which more blocks hide better.
            return TileShape(pairs=16, keys=64, warps=2, stages=3)
        return TileShape(pairs=16, keys=128, warps=4, stages=2)
    if kernel == SHORT:
        return TileShape(pairs=64, keys=64, warps=4, stages=3)
    # Looking up pages takes two of the stages.
    if reads_pages and not _stages_more_than_keys(params):
        return TileShape(pairs=128, keys=64, warps=8, stages=5)
    return TileShape(pairs=128, keys=64, warps=8, stages=3)


def _shape_for_wide_heads(kernel: str, params: PlanParams, card: Card) -> TileShape:
    """Heads of more than 256, which MLA's generation phase usually has."""
    body = body_size(params)
    fits_whole = body <= 512 and params.head_dim - body <= 128
    if params.dtype == torch.float32 or not fits_whole:
        return TileShape(pairs=16, keys=16, warps=4, stages=1)
    shape = partial(TileShape, most_key_width=512, most_value_width=512)
    if not card.hopper:
        return shape(pairs=16, keys=16, warps=4, stages=2)
    if kernel == DECODE:
        return shape(pairs=16, keys=32, warps=4, stages=3)
    if params.latent == "generation":
        return shape(pairs=64, keys=32 if _stages_more_than_keys(params) else 64, warps=8, stages=2)
    # Two programs share the values, since the registers hold only so many sums. Both compute the logits.
    if kernel == SHORT or params.head_dim > 512 or _stages_more_than_keys(params):
        return shape(pairs=64, keys=32, warps=4, stages=2, most_value_width=256)
    return shape(pairs=128, keys=32, warps=8, stages=2, most_value_width=256)


def _stages_more_than_keys(params: PlanParams) -> bool:
    """Whether a mask or a bias goes through the pipeline too, and needs room in shared memory."""
    return params.mask == "custom" or params.bias == "relative"


def tile_profile(kernel: str, params: PlanParams, card: Card) -> KernelProfile:
    """Returns the costs of the block that `tile_shape` gives this kernel."""
    tile = tile_shape(kernel, True, params, card).pairs
    if params.dtype == torch.float32:
        return KernelProfile(
            tile=tile,
            packs_heads=True,
            resident=2,
            alone_ns=10.0 * tile,
            shared_ns=5.0 * tile,
            setup_us=1.5,
            disorder=0.2,
            merge_ns=2.0,
            min_split=64,
        )
    profile = _PROFILES_8_BIT[tile] if params.quantized else _PROFILES[tile]
    if tile > 16 and params.head_dim > 256:  # One such block fills a processor's shared memory.
        return profile._replace(resident=1)
    return profile
