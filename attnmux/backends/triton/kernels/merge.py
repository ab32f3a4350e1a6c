"""The kernel that merges the parts which `attend` has left for the tokens that several work items serve."""

import triton
import triton.language as tl

from attnmux.backends.triton import schedule
from attnmux.backends.triton.buffers import Buffers
from attnmux.backends.triton.kernels.lists import current_buffers, find_list, list_length
from attnmux.ops.kernels.launch import wait_for_inputs
from attnmux.ops.kernels.merge import Merged, Parts, add_parts, store_merged

TARGET_LIST = tl.constexpr(schedule.TARGET_LIST)
BOUND_LIST = tl.constexpr(schedule.BOUND_LIST)
ORDER_LIST = tl.constexpr(schedule.ORDER_LIST)


@triton.jit
def merge_parts(
    out: tl.tensor,
    lse: tl.tensor,  # or None, like `addresses`
    lists: tl.tensor,  # see `Buffers` for these four
    pages: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    addresses: tl.tensor,
    TILE: tl.constexpr,  # a `MergeTile`
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one tile of heads, for as many tokens as the step has for it."""
    buffers = current_buffers(Buffers(lists, pages, parts, part_lse), addresses)
    targets = find_list(buffers.lists, TARGET_LIST)
    bounds = find_list(buffers.lists, BOUND_LIST)
    order = find_list(buffers.lists, ORDER_LIST)
    HEIGHT: tl.constexpr = TILE.height
    WIDTH: tl.constexpr = TILE.width
    head = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    for index in range(tl.program_id(0), list_length(buffers.lists, TARGET_LIST), tl.num_programs(0)):
        own = Parts(buffers.parts, buffers.part_lse, order, tl.load(bounds + index), tl.load(bounds + index + 1))
        token = tl.load(targets + index)
        wait_for_inputs(OVERLAP)
        nothing = Merged(
            weighted=tl.zeros([HEIGHT, WIDTH], tl.float32),
            peak=tl.full([HEIGHT, 1], -float("inf"), tl.float32),
            total=tl.zeros([HEIGHT, 1], tl.float32),
        )
        store_merged(add_parts(nothing, own, head, TILE), out, lse, token, head, TILE)
    # The next kernel waits only for this one, so even a launch without tokens must outlast the one before it.
    wait_for_inputs(OVERLAP)
