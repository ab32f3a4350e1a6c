"""The Triton kernel's work list: what a work item holds, and how the host makes the list from segments."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from attnmux.arrays import Ints, ceil_div, indptr, ranges
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

Number = TypeVar("Number")


class WorkItem(NamedTuple, Generic[Number]):
    """One tile of a segment's queries, against all the segment's keys. On the device it is a run of int32.

    The host holds an array in each field, with an entry for each item. The kernel holds its own item's numbers.

    Attributes:
        q_start: The segment's first query, among the tokens of `q`.
        out_start: Its first result, among the tokens of `out`.
        q_len: Its queries.
        k_len: Its keys.
        offset: The position of its first query, less that of its first key.
        k_base: Its first entry of the page list; or, without pages, its first key among the tokens of `k`.
        k_skip: The keys to skip in its first page.
        mask_start: Its first entry of the joined custom masks.
        mask_width: The entries of the custom mask for each query.
        tile: Which of its tiles of (query, head) pairs this is.
    """

    q_start: Number
    out_start: Number
    q_len: Number
    k_len: Number
    offset: Number
    k_base: Number
    k_skip: Number
    mask_start: Number
    mask_width: Number
    tile: Number


def work_list(group: Group, step: Step, params: PlanParams, tile_pairs: int, page_bounds: Ints | None) -> Ints:
    """Makes the work items of a launch.

    Args:
        group: The launch's segments.
        step: The step that they belong to.
        params: The layer.
        tile_pairs: The (query, head) pairs in a tile.
        page_bounds: Where each segment's pages begin in the page list, or None if the keys are `forward`'s own.

    Returns:
        An `[items, fields]` array. The longest items come first, so that short ones fill the last wave.
    """
    segments = group.segments
    fields = _one_item_per_segment(group, step, params, page_bounds)
    keys = segments.k_len
    tile_counts = ceil_div(segments.q_len * params.group_size, tile_pairs)
    if tile_counts.sum() > segments.size:
        fields = fields.repeat(tile_counts, 1)
        items = WorkItem(*fields)
        items.tile[:] = ranges(0, tile_counts)
        keys = items.k_len
        if group.causal:
            queries_so_far = (items.tile + 1) * tile_pairs // params.group_size
            keys = np.minimum(keys, items.offset + queries_so_far)
    return fields.T[np.argsort(-keys, kind="stable")]


def _one_item_per_segment(group: Group, step: Step, params: PlanParams, page_bounds: Ints | None) -> Ints:
    """Returns a `[fields, segments]` array of each segment's first item."""
    segments = group.segments
    first_row, _ = step.row_range(params.input_type)
    fields = np.zeros((len(WorkItem._fields), segments.size), np.int32)
    items = WorkItem(*fields)  # views
    items.q_start[:] = segments.q_start
    items.out_start[:] = indptr(segments.q_len)[:-1]
    items.q_len[:] = segments.q_len
    items.k_len[:] = segments.k_len
    items.offset[:] = segments.offset
    if page_bounds is None:
        items.k_base[:] = segments.input_starts(step.rows, first_row)
    else:
        items.k_base[:] = page_bounds[:-1]
        items.k_skip[:] = segments.k_start % params.page_size
    if params.mask == "custom":
        items.mask_start[:], items.mask_width[:] = segments.mask_layout(step.rows, first_row)
    return fields
