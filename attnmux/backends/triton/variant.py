"""The constants for which Triton compiles a variant of the attention kernel."""

from math import gcd
from typing import NamedTuple

import torch

from attnmux.arrays import ceil_div, next_power_of_2
from attnmux.backends.triton.tiles import TileShape, body_size
from attnmux.backends.triton.work import Tiling
from attnmux.kvcache.storage import token_stride
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams

PAGES_PER_ROUND = 1024  # of a page mask, which a program lists at once

_VAST_BLOCK = 1024  # A block of more keys may be much longer than a row.
_LOAD_BYTES = 16  # the most that a thread loads at once
_LEAST_WIDTH = 16  # of a matrix product


class HeadLayout(NamedTuple):
    """A layer's heads. A width is the power of two of elements that a program holds at once.

    A query or a key is a body and then a tail. In MLA those are the latent and the positional part; in other heads a
    tail only saves padding. A program goes through a part that exceeds its width in several turns, and values that
    exceed theirs are sliced among several programs.
    """

    kv_heads: int
    group: int  # the query heads of a KV head
    body_size: int
    body_width: int
    tail_size: int
    tail_width: int
    value_size: int
    value_width: int
    value_slices: int
    values_are_bodies: bool  # as in MLA, which then needs only one load for both
    multiplies_in_float16: bool  # even though the queries are bfloat16, since FP8 converts to it several times faster
    align: int  # a number of elements that divides every stride of the keys and values
    query_align: int


class PoolLayout(NamedTuple):
    """Slot `s` of page `p` begins `(p * page_step + s * slot_step) * unit` elements into a pool."""

    page_size: int
    page_step: int
    slot_step: int
    unit: int


class Rules(NamedTuple):
    """What a launch must do beyond plain attention."""

    limits_ahead: bool  # whether `WorkItem.ahead` may hide a key
    limits_behind: bool  # whether `WorkItem.behind` may
    lists_queries: bool  # whether `WorkItem.q_start` counts in the step's list of queries
    soft_cap: float  # or 0
    bias: str  # "alibi", "relative" or ""


class Choice(NamedTuple):
    """How sparse attention chooses keys: by blocks that `key_indices` lists, or by the pages that a mask sets."""

    block: int  # the keys in a block, or in a page
    is_vast: bool  # whether counting through the listed blocks' keys needs 64 bits
    run_pairs: int  # the (query, head) pairs that share one choice
    tiles_per_run: int


def choice_of(params: PlanParams, tiling: Tiling, listed: int) -> Choice | None:
    """Describes a layer's choice of keys, in which a list has up to so many blocks. It is None for dense attention."""
    if not tiling.run_queries:
        return None
    block = params.key_block or params.page_size
    return Choice(
        block=block,
        is_vast=block > _VAST_BLOCK or listed * block > MAX_POSITION,
        run_pairs=tiling.run_queries * tiling.group_size,
        tiles_per_run=tiling.count(tiling.run_queries),
    )


def head_layout(params: PlanParams, shape: TileShape) -> HeadLayout:
    """Returns how a thread block of this shape goes through the layer's heads."""
    body = body_size(params)
    tail = params.head_dim - body
    body_width = _width(body, shape.most_key_width)
    tail_width = _width(tail, shape.most_key_width // 2)
    value_width = _width(params.v_head_dim, shape.most_value_width)
    holds_queries = body <= body_width and tail <= tail_width
    has_fp8_and_bfloat16 = params.kv_dtype == torch.float8_e4m3fn and params.dtype == torch.bfloat16
    align = _alignment(params)
    return HeadLayout(
        kv_heads=params.num_kv_heads,
        group=params.group_size,
        body_size=body,
        body_width=body_width,
        tail_size=tail,
        tail_width=tail_width,
        value_size=params.v_head_dim,
        value_width=value_width,
        value_slices=ceil_div(params.v_head_dim, value_width),
        values_are_bodies=params.latent == "generation" and body <= body_width == value_width,
        multiplies_in_float16=has_fp8_and_bfloat16 and holds_queries,
        align=align,
        query_align=min(align, _LOAD_BYTES // params.dtype.itemsize),
    )


def pool_layout(pool: torch.Tensor) -> PoolLayout:
    """Describes a `[pages, page_size, heads, size]` tensor."""
    unit = token_stride(pool)
    return PoolLayout(pool.shape[1], pool.stride(0) // unit, pool.stride(1) // unit, unit)


def _width(size: int, most: int) -> int:
    return min(max(next_power_of_2(size), _LEAST_WIDTH), most)


def _alignment(params: PlanParams) -> int:
    """Returns the elements that every stride is a multiple of. `forward` sees to that only on a GPU."""
    if params.device_type != "cuda":
        return 1
    return gcd(params.head_dim, params.v_head_dim, _LOAD_BYTES // params.kv_dtype.itemsize)
