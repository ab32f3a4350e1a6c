"""One rank's part of a step's segments, under exact context parallelism.

The rules give segments in positions, as on one rank. Here each keeps only the keys that this rank stores, which are
consecutive slots although their positions have gaps. Where a mask needs no more than the keys' order, the gaps can be
closed. With blocks of 2 and 2 ranks, rank 0 has these keys, and each letter is one segment:

    key      0 1 4 5
    query 0  a . . .
          1  a a . .
          2  b b . .
          3  b b . .
          4  c c c .
          5  c c c c

The queries are cut at every block, since kernels expect a causal segment either to end with its last query's own key or
to lie wholly before its queries. Under a bias or a custom mask the true distances matter, so the keys are cut too.
"""

import numpy as np

from attnmux.arrays import ceil_div, ranges
from attnmux.errors import UnsupportedError
from attnmux.forward.segments import Group, Segments
from attnmux.metadata.params import PlanParams
from attnmux.parallel.stripes import Stripes


def groups_of_rank(groups: list[Group], stripes: Stripes, params: PlanParams, fixed: bool) -> list[Group]:
    """Narrows groups to this rank's keys. With `fixed`, the segments' number and queries don't follow the lengths.

    Raises:
        UnsupportedError: The layer's rule cannot be followed across ranks.
    """
    needs_distances = params.bias is not None or params.mask == "custom"
    _check_supported(params, needs_distances, fixed)
    parts = []
    for group in groups:
        for part in _without_window(group, stripes.block_size, fixed):
            if needs_distances:
                parts += _block_by_block(part, stripes)
            else:
                parts.append(_close_gaps(part, stripes))
    if fixed:
        return parts
    return [part.take(part.segments.k_len > 0) for part in parts if part.segments.k_len.any()]


def _check_supported(params: PlanParams, needs_distances: bool, fixed: bool) -> None:
    if not params.paged:
        raise UnsupportedError(
            "MLA's context layer cannot attend across ranks: give every row to the generation layer, after "
            "num_contexts=0"
        )
    if params.window and params.mask != "causal":
        raise UnsupportedError("under exact context parallelism, a window needs the causal mask")
    if needs_distances and fixed:
        raise UnsupportedError(
            "under exact context parallelism, a position bias or a custom mask needs a segment for each block, so "
            "their number grows and this graph cannot hold them"
        )


def _without_window(group: Group, block_size: int, fixed: bool) -> list[Group]:
    """Cuts a masked group's queries at every block, and turns its window into ranges of keys."""
    if not (group.causal or group.window):
        return [group]
    if fixed:  # The blocks move from step to step, but a graph's segments must not. So each token stands alone.
        singles = _visible_keys(_cut_queries(group.segments, period=1), group.window)
        return [group._replace(segments=singles, window=None)]
    runs = _cut_queries(group.segments, block_size)
    if not group.window:
        return [group._replace(segments=_visible_keys(runs, None))]

    # The window's edge crosses one block in each run. All of the run's queries see the keys after that block.
    runs = _visible_keys(_cut_queries(runs, block_size, phase=group.window - 1), group.window)
    first_edge = runs.k_start + runs.offset - (group.window - 1)
    edge_block_end = (first_edge // block_size + 1) * block_size
    in_edge_block = np.clip(edge_block_end - runs.k_start, 0, runs.k_len)
    later_keys = runs.keys(in_edge_block, runs.k_len - in_edge_block)
    edge_keys = _visible_keys(_cut_queries(runs.keys(0, in_edge_block), period=1), group.window)
    return [
        group._replace(segments=later_keys, window=None),
        group._replace(segments=edge_keys, causal=False, window=None),
    ]


def _cut_queries(segments: Segments, period: int, phase: int = 0) -> Segments:
    """Cuts before each query whose position is `phase` modulo `period`."""
    first = segments.k_start + segments.offset
    into_period = (first - phase) % period
    counts = ceil_div(into_period + segments.q_len, period)
    owner = np.arange(segments.size).repeat(counts)
    pieces = segments.take(owner)
    period_start = ranges(0, counts) * period - into_period[owner]
    start = np.maximum(period_start, 0)
    return pieces.queries(start, np.minimum(period_start + period, pieces.q_len) - start)


def _visible_keys(segments: Segments, window: int | None) -> Segments:
    """Drops the keys that a causal mask or a window hides from all of a segment's queries."""
    end = np.clip(segments.offset + segments.q_len, 0, segments.k_len)
    if not window:
        return segments.keys(0, end)
    start = np.clip(segments.offset - (window - 1), 0, end)
    return segments.keys(start, end - start)


def _close_gaps(group: Group, stripes: Stripes) -> Group:
    """Counts keys and queries among the stored keys alone, which keeps a causal mask right, and nothing else."""
    segments = group.segments
    k_start = stripes.count_before(segments.k_start)
    k_len = stripes.count_before(segments.k_start + segments.k_len) - k_start
    seen_by_first_query = stripes.count_before(segments.k_start + segments.offset + 1) - k_start
    closed = segments._replace(
        k_start=k_start * (k_len > 0),  # An empty segment must not point past its row.
        k_len=k_len,
        offset=np.maximum(seen_by_first_query - 1, 0),
    )
    return group._replace(segments=closed)


def _block_by_block(group: Group, stripes: Stripes) -> list[Group]:
    """Returns a group for each segment's first block, one for its second, and so on. These keep their distances."""
    segments = group.segments
    first_query = segments.k_start + segments.offset
    start = stripes.count_before(segments.k_start)
    end = stripes.count_before(segments.k_start + segments.k_len)
    parts = []
    while (start < end).any():
        block_end = np.minimum((start // stripes.block_size + 1) * stripes.block_size, end)
        block = segments._replace(
            k_start=start, k_len=block_end - start, offset=first_query - stripes.position_of(start)
        )
        parts.append(group._replace(segments=block))
        start = block_end
    return parts
