"""What each query sees: masks, windows, chunks, Star's blocks and streaming's sinks, as segments."""

from typing import Any

import numpy as np

from attnmux.arrays import Ints, ranges
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.forward.segments import Group, Segments
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows, Spans


def visible_groups(rows: Rows, first: int, last: int, params: PlanParams) -> list[Group]:
    """The segments of rows `[first, last)`. Under a graph, their number and their queries never change."""
    causal, contexts = params.mask == "causal", _num_star_contexts(rows, first, last, params)
    row, _, length, position = spans = _cut_spans(rows, first, last, contexts, params)
    if not len(row):
        return []
    low: Any = 0
    high = np.minimum(position + length, rows.totals[row]) if causal else rows.totals[row]
    if params.chunk:
        low = position // params.chunk * params.chunk
        high = np.minimum(high, low + params.chunk)
    seen = []  # ranges of keys, and whether a causal mask cuts them
    if params.star and contexts:
        size = params.star.block_size
        block = position // size * size * (row < contexts)
        seen.append((low, np.minimum(params.star.cp_anchor_size, block), False))
        low, high = np.maximum(low, block), np.where(row < contexts, np.minimum(high, block + size), high)
    if shard := rows.shard:
        low = np.maximum(low, shard.share.start[row] * (row >= contexts))
        if not shard.stores_tail:
            # These keys all precede the queries. A causal mask aligned to their end would hide some of them.
            high, causal = np.minimum(high, shard.share.end[row]), causal and contexts > 0
    seen.insert(0, (low, high, causal))
    sinks, window = params.sink_tokens, params.window and params.window - params.sink_tokens
    groups = []
    for low, high, causal in seen:
        if sinks:
            groups.append(_group(rows, spans, low, np.minimum(high, sinks), causal, None, params, sink_queries=True))
        if window:
            low = np.maximum(np.maximum(low, sinks), position - window + 1)
            high = np.minimum(high, position + length - 1 + window)
        groups.insert(len(groups) - bool(sinks), _group(rows, spans, low, high, causal, window, params))
    return [group for group in groups if group.segments.size]


def _num_star_contexts(rows: Rows, first: int, last: int, params: PlanParams) -> int:
    if params.star is None:
        return 0
    if rows.num_contexts is not None:
        if rows.shard and rows.num_contexts > first and params.mask != "causal":
            raise UnsupportedError("a context that is split across ranks needs the causal mask")
        return rows.num_contexts if rows.num_contexts > first else 0
    if params.input_type != "mixed":
        return last if params.input_type == "context_only" else 0
    if ((rows.q_lens > 1) & (rows.totals > params.star.block_size)).any():
        raise InvalidInputError(
            "STAR needs num_contexts to tell a context from a query, with the rows ordered context, query, generation"
        )
    return 0


def _cut_spans(rows: Rows, first: int, last: int, contexts: int, params: PlanParams) -> Spans:
    """Cuts the rows' queries wherever the range of keys that they see jumps."""
    spans = rows.spans
    if not rows.single or (first, last) != (0, rows.count):
        keep = (spans.row >= first) & (spans.row < last) & (spans.length > 0)
        spans = Spans(*(column[keep] for column in spans))
        spans = spans._replace(start=spans.start - rows.q_starts[first])
    if rows.single:
        return spans
    if params.graph:  # the jumps move from step to step, so each token stands alone
        moving = params.chunk or params.sink_tokens or (params.window and params.mask == "full")
        return _cut(spans, 1) if moving else spans
    if params.chunk:
        spans = _cut(spans, params.chunk)
    if params.star and contexts:
        spans = _cut(spans, np.where(spans.row < contexts, params.star.block_size, MAX_POSITION))
    if params.sink_tokens:
        spans = _cut(spans, 2 * MAX_POSITION, params.sink_tokens)
    return spans


def _cut(spans: Spans, period: Any, phase: int = 0) -> Spans:
    """Cuts before each position that is `phase` modulo `period`."""
    end = spans.position + spans.length
    first = (spans.position - phase) // period
    counts = (end - 1 - phase) // period - first + 1
    owner = np.arange(len(counts)).repeat(counts)
    period = period[owner] if np.ndim(period) else period
    edge = ranges(first, counts) * period + phase
    position = np.maximum(edge, spans.position[owner])
    length = np.minimum(edge + period, end[owner]) - position
    return Spans(spans.row[owner], (spans.start - spans.position)[owner] + position, length, position)


def _group(
    rows: Rows,
    spans: Spans,
    low: Any,
    high: Ints,
    causal: bool,
    window: int | None,
    params: PlanParams,
    sink_queries: bool = False,
) -> Group:
    count = np.maximum(high - low, 0)
    low = low if np.ndim(low) else np.zeros(len(count), np.int64)
    slot = rows.shard.slots(spans.row, low) if rows.shard else low
    segments = Segments(spans.row, spans.start, spans.length, slot, count, spans.position - low)
    if params.graph:
        segments = segments._replace(k_start=slot * (count > 0))
    elif np.count_nonzero(count) < len(count):
        segments = segments.take(count > 0)
    if not params.graph and not rows.single and not causal:
        segments = _join_queries(segments)
    # Drop the masks that hide nothing, except where a kernel's choice must not depend on the lengths.
    if not params.batch_invariant:
        if rows.single or not (segments.q_len > 1).any():
            causal, window = False, None
        elif not params.graph:
            causal = causal and bool(segments.needs_causal_mask().any())
            reach = np.maximum(segments.offset + segments.q_len, segments.k_len - segments.offset)
            window = window if window and reach.max() > window else None
    return Group(segments, causal, window, sink_queries, source="pages" if params.paged else "inputs")


def _join_queries(segments: Segments) -> Segments:
    """Joins neighbours that see the same keys, as all of a context's blocks see its anchor."""
    row, _, q_len, k_start, k_len, offset = segments
    same = (np.diff(row) == 0) & (np.diff(k_start) == 0) & (np.diff(k_len) == 0) & (np.diff(offset) == q_len[:-1])
    if not same.any():
        return segments
    heads = np.flatnonzero(np.concatenate([[True], ~same]))
    return segments.take(heads)._replace(q_len=np.add.reduceat(q_len, heads))
