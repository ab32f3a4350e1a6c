"""How a layer's heads and keys map to the kernel's tiles and to the card's processors."""

from dataclasses import dataclass
from math import gcd

from attnmux.backends.hopper.variant import MOST_TEAMS, TILE_PAIRS, Variant
from attnmux.metadata.params import PlanParams
from attnmux.routing.card import Card

_BLOCK_US = 1.45  # A wide tile takes about so long for one block.
_LEAST_BUSY_SHARE = 0.9  # of the processors, where teams don't divide them evenly


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes of one kind of layer on one card.

    A *slice* is the query heads that one tile holds. An item stands for a few neighbouring slices, a *section* of the
    layer's heads, and a *team* of as many processors runs it.

    Attributes:
        processors: The card's streaming multiprocessors, each of which runs one thread block.
        slice_heads: The query heads in a tile. They are all those of a KV head, unless these are too many.
        num_slices: How many such slices the layer has.
        tile_queries: The most queries in a tile.
        stream_team: The size of a team in a step that memory bounds. That goes best when neighbouring processors read
            all the heads of the same tokens.
        arithmetic_team: Its size in any other step. Small teams fit the card better, and fewer heads at a time keep a
            long row's keys in the L2 cache.
        block_keys: The keys that one turn of the main loop takes.
        memory_cost: The time to read a block while all processors do so, over the time to multiply it in a wide tile.
    """

    processors: int
    slice_heads: int
    num_slices: int
    tile_queries: int
    stream_team: int
    arithmetic_team: int
    block_keys: int
    memory_cost: float

    @classmethod
    def of(cls, params: PlanParams, card: Card) -> "Geometry":
        slice_heads = max(size for size in range(1, TILE_PAIRS + 1) if params.group_size % size == 0)
        num_slices = params.num_heads // slice_heads
        processors = min(card.processors, MOST_TEAMS)
        block_keys = Variant.of(params).block_keys
        block_bytes = block_keys * (params.head_dim + params.v_head_dim) * params.kv_dtype.itemsize
        return cls(
            processors=processors,
            slice_heads=slice_heads,
            num_slices=num_slices,
            tile_queries=TILE_PAIRS // slice_heads,
            stream_team=_stream_team(num_slices, processors),
            arithmetic_team=gcd(num_slices, processors, 4),
            block_keys=block_keys,
            memory_cost=block_bytes * card.processors / card.bytes_per_us / _BLOCK_US,
        )


def _stream_team(num_slices: int, processors: int) -> int:
    size = min(num_slices, processors)
    while num_slices % size or processors // size * size < processors * _LEAST_BUSY_SHARE:
        size -= 1
    return size
