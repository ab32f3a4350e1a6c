"""The inner loops of sparse attention, which read only the keys that a tile's indices or its page mask choose."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton import variant
from attnmux.backends.triton.kernels.scan import KeySource, QueryTile, Softmax, take_keys

PAGES_PER_ROUND = tl.constexpr(variant.PAGES_PER_ROUND)


class KeyRange(NamedTuple):
    """The item's keys from `low` up to `high`. No query of the tile sees any other."""

    low: tl.tensor
    high: tl.tensor


@triton.jit
def scan_blocks(
    state: Softmax,
    source: KeySource,
    tile: QueryTile,
    seen: KeyRange,
    blocks: tl.tensor,
    count: tl.tensor,
    piece: tl.tensor,
    pieces: tl.tensor,
    HEAD: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
    KEYS: tl.constexpr,
    RULES: tl.constexpr,
    CHOICE: tl.constexpr,
) -> Softmax:
    """Takes one of so many equal pieces of a list into the softmax. The list has `count` blocks of the row's keys."""
    row_end = source.start + seen.high
    last_block = (row_end - 1) // CHOICE.block
    span = CHOICE.block
    if CHOICE.is_vast:  # The rest of such a block lies past the row's end.
        span = tl.maximum(tl.minimum(row_end, CHOICE.block), 1).to(tl.int64)

    # A place counts through the keys of the listed blocks.
    places = count * span
    places_per_piece = tl.cdiv(places, pieces * KEYS) * KEYS
    first_place = piece * places_per_piece
    end_place = tl.minimum(first_place + places_per_piece, places)
    for start in range(first_place, end_place, KEYS):
        place = start + tl.arange(0, KEYS)
        block = tl.load(blocks + place // span, place < end_place, -1)
        in_row = (block >= 0) & (block <= last_block)  # This comes first, since the product below may overflow.
        key = tl.where(in_row, block, 0) * CHOICE.block + (place % span).to(tl.int32) - source.start
        present = in_row & (key >= seen.low) & (key < seen.high)
        state = take_keys(state, source, tile, key, present, HEAD, K_POOL, V_POOL, RULES, MASKED=True)
    return state


@triton.jit
def scan_masked_pages(
    state: Softmax,
    source: KeySource,
    tile: QueryTile,
    seen: KeyRange,
    words: tl.tensor,
    scratch: tl.tensor,
    HEAD: tl.constexpr,
    K_POOL: tl.constexpr,
    V_POOL: tl.constexpr,
    KEYS: tl.constexpr,
    RULES: tl.constexpr,
    CHOICE: tl.constexpr,
) -> Softmax:
    """Takes the pages whose bits are set into the softmax. It lists them first, so that every turn is a full one."""
    listed = scratch + tl.program_id(0) * PAGES_PER_ROUND
    first_page = (source.start + seen.low) // CHOICE.block
    end_page = tl.cdiv(source.start + seen.high, CHOICE.block)
    for start in range(first_page, end_page, PAGES_PER_ROUND):
        page = start + tl.arange(0, PAGES_PER_ROUND)
        bit = tl.load(words + page // 32, page < end_page, 0) >> (page % 32) & 1
        tl.debug_barrier()  # Other threads may have yet to read the last list.
        tl.store(listed + tl.cumsum(bit, 0) - 1, page, bit != 0)
        tl.debug_barrier()
        count = tl.sum(bit, 0)
        state = scan_blocks(state, source, tile, seen, listed, count, 0, 1, HEAD, K_POOL, V_POOL, KEYS, RULES, CHOICE)
    return state
