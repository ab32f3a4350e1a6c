"""The costs of FlashInfer's two attention kernels, fitted to timings on an H100.

fa2 is its FlashAttention-2 kernel. It packs a KV head's query heads into a tile and can split the keys, so it suits few
queries per row. fa3 is its FlashAttention-3 kernel, for Hopper. It does neither, but has twice the arithmetic.
"""

from functools import partial

from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.routing.card import Card
from attnmux.routing.costs import KernelProfile

FA2_RESIDENT = 2  # the blocks that a processor runs at once, which fa2's planner assumes too

_fa2 = partial(KernelProfile, packs_heads=True, resident=FA2_RESIDENT)
_fa2_small = partial(_fa2, tile=16, setup_us=2.6, merge_ns=0.2, min_split=64)
_fa2_medium = partial(_fa2, tile=64, setup_us=1.8, disorder=0.3, merge_ns=1.5, merge_setup_us=4.0)
_fa2_large = partial(_fa2, tile=128, setup_us=2.5, disorder=0.85, merge_ns=1.5, merge_setup_us=2.0)

# These go by the tile.
_FA2 = {
    16: _fa2_small(alone_ns=11.0, shared_ns=7.4, disorder=0.4, merge_setup_us=3.1),
    64: _fa2_medium(alone_ns=22.5, shared_ns=13.8),
    128: _fa2_large(alone_ns=39.7, shared_ns=22.8),
}
_FA2_FP8 = {
    16: _fa2_small(alone_ns=21.0, shared_ns=10.2, disorder=0.3, merge_setup_us=7.0),
    64: _fa2_medium(alone_ns=28.0, shared_ns=20.0),  # interpolated, not timed
    128: _fa2_large(alone_ns=45.0, shared_ns=29.3),
}

_fa3 = partial(KernelProfile, tile=128, packs_heads=False, resident=1, shared_ns=0.0, min_split=1024)
_FA3_RAGGED = _fa3(alone_ns=11.2, setup_us=3.3, disorder=0.4)
_FA3_PAGED = _fa3(alone_ns=14.1, setup_us=3.6, disorder=0.8, merge_ns=0.6)


def fa2_profile(pairs: int, params: PlanParams) -> KernelProfile:
    """Returns fa2's profile, with the tile that it picks for a mean of so many (query, head) pairs per segment."""
    profiles = _FA2_FP8 if params.quantized else _FA2
    if pairs <= 16:
        return profiles[16]
    if pairs <= 64 or params.v_head_dim >= 256:
        return profiles[64]
    return profiles[128]


def fa3_profile(params: PlanParams, *, paged: bool) -> KernelProfile:
    """Returns fa3's profile for keys in pages, or for ragged keys, which lie row after row in one tensor."""
    profile = _FA3_PAGED if paged else _FA3_RAGGED
    if params.v_head_dim != 64:
        return profile
    # Heads of 64 take a tile 1.5 times as large, and spend more of their time in the softmax.
    return profile._replace(tile=192, alone_ns=1.5 / 0.7 * profile.alone_ns)


def may_split(group: Group, params: PlanParams) -> bool:
    """Returns whether fa2 can split a group's keys. With a window and no causal mask it would drop some."""
    return group.causal or not group.window or params.mask == "custom"


def graph_spare_blocks(card: Card) -> int:
    """Returns the blocks that a graph's launch has for pieces, beyond those of its whole segments."""
    return FA2_RESIDENT * card.processors
