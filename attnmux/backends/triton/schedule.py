"""What the kernels read of a step: each launch's work items, and which partial results merge into which token.

On the device these are lists of int32 that follow one another, after a header that says where each begins.
"""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Bools, Ints, indptr, ranges
from attnmux.backends.triton.work import WorkItem, WorkTable, cut_keys, cut_queries, whole_segments
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

# The place of each list. Target `i` is a token, which takes the parts `order[bounds[i] : bounds[i + 1]]`.
QUERY_LIST = 0  # the token of each query, where a segment's queries may come from several rows
TARGET_LIST = 1
BOUND_LIST = 2
ORDER_LIST = 3
FIRST_ITEM_LIST = 4  # Each launch has one.

_NOTHING = np.zeros(0, np.int64)


class Merges(NamedTuple):
    """The lists for the merge, in their order above."""

    targets: Ints
    bounds: Ints
    order: Ints


_NO_MERGES = Merges(_NOTHING, _NOTHING, _NOTHING)


class Schedule(NamedTuple):
    """A step's lists, on the host.

    Attributes:
        queries: See `QUERY_LIST`.
        merges: The tokens that no work item writes by itself, and their parts.
        launches: Each launch's work items, flattened.
    """

    queries: Ints
    merges: Merges
    launches: list[Ints]

    @property
    def num_parts(self) -> int:
        return len(self.merges.order)

    def num_items(self, launch: int) -> int:
        return len(self.launches[launch]) // len(WorkItem._fields)

    def lists(self) -> list[Ints]:
        return [self.queries, *self.merges, *self.launches]


class LaunchWork(NamedTuple):
    """The groups that one launch runs, and the (query, head) pairs in its tiles."""

    groups: list[Group]
    tile_pairs: int


def schedule_group(group: Group, tile_pairs: int, step: Step, params: PlanParams) -> Schedule:
    """Schedules one launch, whose output holds the segments' queries one after another."""
    table = whole_segments(group, step, params)
    result_bounds = indptr(group.segments.q_len)
    table.items.out_start[:] = result_bounds[:-1]
    if group.tokens is not None:  # Such a group is given only its own queries.
        table.items.q_start[:] = result_bounds[:-1]

    merges = _NO_MERGES
    if group.split:
        table = cut_keys(table, group.split, params)
        items = table.items
        parts = items.is_part.nonzero()[0]
        q_len = items.q_len[parts]
        part_tokens = ranges(items.out_start[parts], q_len)
        items.out_start[parts] = indptr(q_len)[:-1]
        merges = _merges(part_tokens, np.bincount(part_tokens))
    return Schedule(_NOTHING, merges, [cut_queries(table, tile_pairs, params)])


def schedule_batch(launches: list[LaunchWork], num_tokens: int, step: Step, params: PlanParams) -> Schedule:
    """Schedules all of a call's groups. A token may be in several of them, or in none."""
    query_lists = [np.arange(num_tokens)]
    arrays = [np.zeros((len(WorkItem._fields), 0), np.int64)]
    ends = []  # of each launch's items
    for launch in launches:
        for group in launch.groups:
            table = whole_segments(group, step, params)
            if group.split:
                table = cut_keys(table, group.split, params)
            if group.tokens is not None:
                table.items.q_start[:] += sum(map(len, query_lists))
                query_lists.append(group.tokens)
            arrays.append(table.array)
        ends.append(sum(array.shape[1] for array in arrays))

    queries = np.concatenate(query_lists)
    joined = WorkTable(np.concatenate(arrays, 1))
    merges = _place_results(joined.items, queries, num_tokens)
    item_lists = []
    for launch, start, end in zip(launches, [0, *ends], ends, strict=False):
        if start == end:
            item_lists.append(_NOTHING)
        else:
            item_lists.append(cut_queries(WorkTable(joined.array[:, start:end]), launch.tile_pairs, params))
    return Schedule(queries, merges, item_lists)


def _place_results(items: WorkItem[Ints], queries: Ints, num_tokens: int) -> Merges:
    """Lets an item write the output if it alone serves a run of tokens. All others write parts."""
    tokens = queries[ranges(items.q_start, items.q_len)]
    results = np.bincount(tokens, minlength=num_tokens)
    is_part = items.q_start >= num_tokens
    if len(tokens):
        is_part |= np.maximum.reduceat(results[tokens], indptr(items.q_len)[:-1]) > 1
    items.is_part[:] = is_part
    items.out_start[:] = np.where(is_part, indptr(items.q_len * is_part)[:-1], items.q_start)

    part_tokens = tokens[is_part.repeat(items.q_len)]
    part_counts = np.bincount(part_tokens, minlength=num_tokens)
    # A token that sees no key is merged from no parts, which gives 0 and -inf.
    return _merges(part_tokens, part_counts, also=results == 0)


def _merges(part_tokens: Ints, part_counts: Ints, also: Bools | None = None) -> Merges:
    """Lists the merges of the tokens that have parts, and of those in `also`."""
    is_target = part_counts if also is None else part_counts + also
    targets = is_target.nonzero()[0]
    return Merges(targets, bounds=indptr(part_counts[targets]), order=part_tokens.argsort(kind="stable"))
