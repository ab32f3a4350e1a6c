"""The two Triton kernels that let FlashInfer's MLA kernel read `key_indices`. Neither sends anything to the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.flashinfer.private import LatentLayout
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_STEP_PAGES
from attnmux.metadata.params import PlanParams
from attnmux.ops.kernels.launch import Launcher, wait_for_inputs

_INDICES_PER_TURN = 2048
_ITEMS_PER_TURN = 1024
_PIECE_UNIT = 64  # A piece of a query's keys must begin on a tile of the MLA kernel.


class Queries(NamedTuple):
    """Device arrays with an entry for each query of a launch."""

    token: torch.Tensor  # among those of the call
    table_start: torch.Tensor  # where the first page of its row would be in the page list
    low: torch.Tensor  # It sees the row's keys from this one up to the next.
    high: torch.Tensor


def list_slots(
    key_indices: torch.Tensor, queries: Queries, pages: torch.Tensor, params: PlanParams
) -> tuple[torch.Tensor, torch.Tensor]:
    """Finds the keys that each query both names and sees.

    Returns:
        A `[queries, k]` tensor, in which each row begins with their places in the pool's view as pages of one token,
        and how many each query has.
    """
    count = queries.token.shape[0]
    width = key_indices.shape[2]
    if count * width > MAX_STEP_PAGES:
        raise InvalidInputError(
            f"FlashInfer takes up to {MAX_STEP_PAGES // count} key_indices for a token, got {width}"
        )
    slots = key_indices.new_empty(count, max(width, 1))
    counts = key_indices.new_empty(count)
    tensors = (slots, counts, key_indices, pages, *queries)
    integers = (key_indices.stride(0), width)
    constants = (params.page_size, *params.pool_steps, _INDICES_PER_TURN)
    _launch_list(slots.device, (count, 1, 1), tensors, integers, (), constants, warps=8)
    return slots, counts


@triton.jit(do_not_specialize=["token_stride", "width"])
def _list_slots(
    slots: tl.tensor,
    counts: tl.tensor,
    key_indices: tl.tensor,
    pages: tl.tensor,
    tokens: tl.tensor,  # see `Queries` for these four
    table_starts: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    token_stride: tl.tensor,
    width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STEP: tl.constexpr,
    SLOT_STEP: tl.constexpr,
    TURN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    query = tl.program_id(0)
    named = key_indices + tl.load(tokens + query).to(tl.int64) * token_stride
    table = pages + tl.load(table_starts + query)
    low = tl.load(lows + query)
    high = tl.load(highs + query)

    wait_for_inputs(OVERLAP)
    count = 0
    for start in range(0, width, TURN):
        place = start + tl.arange(0, TURN)
        key = tl.load(named + place, place < width, -1)
        is_visible = (key >= low) & (key < high)
        slot = tl.load(table + key // PAGE_SIZE, is_visible) * PAGE_STEP + key % PAGE_SIZE * SLOT_STEP
        rank = count + tl.cumsum(is_visible.to(tl.int32), 0) - 1
        tl.store(slots + query.to(tl.int64) * width + rank, slot, is_visible)
        count += tl.sum(is_visible.to(tl.int32), 0)
    tl.store(counts + query, count)


def fit_schedule(
    fitted: torch.Tensor, planned: torch.Tensor, layout: LatentLayout, counts: torch.Tensor, width: int
) -> None:
    """Gives each work item the same share of its query's listed keys as it had of those that were planned for.

    Args:
        fitted: A copy of `planned`, whose items are changed.
        planned: The planner's schedule, in which each query is a segment.
        layout: Where their arrays lie.
        counts: The listed keys of each query.
        width: The distance between two queries' lists.
    """
    constants = (layout, _PIECE_UNIT, _ITEMS_PER_TURN)
    _launch_fit(counts.device, (1, 1, 1), (fitted, planned, counts), (width,), (), constants)


@triton.jit(do_not_specialize=["width"])
def _fit_schedule(
    fitted_bytes: tl.tensor,
    planned_bytes: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    LAYOUT: tl.constexpr,
    UNIT: tl.constexpr,
    TURN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    fitted = fitted_bytes.to(tl.pointer_type(tl.int32))
    planned = planned_bytes.to(tl.pointer_type(tl.int32))
    num_items = tl.load(planned + LAYOUT.num_items)
    wait_for_inputs(OVERLAP)
    for first in range(0, num_items, TURN):
        item = first + tl.arange(0, TURN)
        exists = item < num_items
        query = tl.load(planned + LAYOUT.q_indptr + item, exists, 0)
        count = tl.load(counts + query)
        planned_keys = tl.maximum(tl.load(planned + LAYOUT.kv_len + item, exists, 1), 1)
        start = _same_share(tl.load(planned + LAYOUT.kv_start + item, exists, 0), planned_keys, count, UNIT)
        end = _same_share(tl.load(planned + LAYOUT.kv_end + item, exists, 0), planned_keys, count, UNIT)

        has_keys = start < end  # The kernel takes an empty piece only if it starts at 0.
        tl.store(fitted + LAYOUT.kv_indptr + item, query * width, exists)
        tl.store(fitted + LAYOUT.kv_len + item, count, exists)
        tl.store(fitted + LAYOUT.kv_start + item, tl.where(has_keys, start, 0), exists)
        tl.store(fitted + LAYOUT.kv_end + item, tl.where(has_keys, end, 0), exists)


@triton.jit
def _same_share(keys: tl.tensor, planned_keys: tl.tensor, count: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Returns the part of `count` that `keys` is of `planned_keys`, rounded up to whole units."""
    share = tl.cdiv(keys.to(tl.int64) * count, planned_keys * UNIT) * UNIT
    return tl.minimum(share, count).to(tl.int32)


_launch_list = Launcher(_list_slots, overlaps=True)
_launch_fit = Launcher(_fit_schedule, overlaps=True)
