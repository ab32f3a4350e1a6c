"""Cutting a step's rows into the segments that their queries see.

It takes three moves. The queries are cut into runs wherever their range of keys jumps, as at the end of a chunk. Each
rule in force then narrows that range, and Star's anchor and StreamingLLM's sink tokens add further ranges. Finally each
range becomes a group of segments. docs/architecture.md draws an example. Most batches need no cut, and take a shortcut.
"""

from dataclasses import dataclass, replace

import numpy as np

from attnmux.arrays import Ints, ranges
from attnmux.configs.layer import AttentionInputType
from attnmux.errors import UnsupportedError
from attnmux.forward import bidirectional
from attnmux.forward.phases import of_phase
from attnmux.forward.segments import Group, Segments
from attnmux.forward.stripes import groups_of_rank
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.parallel import visibility as star_rule
from attnmux.parallel.mapping import StarConfig
from attnmux.parallel.placement import Spans

_NEVER = 2 * MAX_POSITION  # A period so long that it cuts only at its phase.


@dataclass(slots=True)
class _KeyRange:
    """For each run of queries, the positions `[start, end)` of keys that it sees, and the masks within them."""

    start: Ints
    end: Ints
    causal: bool
    window: int | None = None
    sink_queries: bool = False

    def start_from(self, start: Ints | int) -> None:
        self.start = np.maximum(self.start, start)

    def end_by(self, end: Ints | int) -> None:
        self.end = np.minimum(self.end, end)


def visible_groups(
    rows: Rows, first_row: int, last_row: int, params: PlanParams, *, takes_any_groups: bool = False
) -> list[Group]:
    """Returns the segments of rows `[first_row, last_row)`.

    Under a graph their number and their queries never change, unless it is sized by tokens or the kernel
    `takes_any_groups`.
    """
    fixed = params.graph and not params.any_batch and not takes_any_groups
    groups = _groups_of_rules(rows, first_row, last_row, params, fixed)
    if rows.stripes:
        return groups_of_rank(groups, rows.stripes, params, fixed)
    return of_phase(groups, rows, params)


def _groups_of_rules(rows: Rows, first_row: int, last_row: int, params: PlanParams, fixed: bool) -> list[Group]:
    num_contexts = _num_star_contexts(rows, first_row, last_row, params)
    spans = bidirectional.find_spans(rows, first_row, last_row, params)
    needs_cuts = spans is not None or num_contexts or params.chunk or params.sink_tokens or rows.shard
    if params.mask == "causal" and not needs_cuts:
        return _one_segment_per_row(rows, first_row, last_row, params, fixed)

    runs = _runs_of_call(rows, first_row, last_row)
    if spans is not None:
        bidirectional.check_rules_allow(spans, num_contexts, params)
        runs = bidirectional.without_spans(runs, spans)
    groups = []
    if len(runs.row):
        runs = _cut_at_jumps(runs, rows, num_contexts, params, fixed)
        groups += [_as_group(runs, keys, rows, params, fixed) for keys in _key_ranges(runs, rows, num_contexts, params)]
    if spans is not None:
        groups += _groups_of_spans(spans, rows, params)
    return [group for group in groups if group.segments.size]


def _one_segment_per_row(rows: Rows, first_row: int, last_row: int, params: PlanParams, fixed: bool) -> list[Group]:
    """The shortcut for the causal mask, with or without a window. Most steps come here, so each NumPy call counts."""
    if not fixed:
        last_row = min(last_row, rows.num_real)
    if last_row <= first_row:
        return []
    runs = rows.spans
    segments = Segments(runs.row, runs.start, runs.length, np.zeros(rows.count, np.int64), rows.totals, rows.cached)
    if last_row - first_row < rows.count:
        segments = segments.take(slice(first_row, last_row))
    if first_row:
        segments = segments._replace(q_start=segments.q_start - rows.q_starts[first_row])
    if not rows.single and np.count_nonzero(segments.q_len) < segments.size:
        segments = segments.take(segments.q_len > 0)
        if not segments.size:
            return []
    window = params.window
    if window:
        hidden = np.maximum(segments.offset - (window - 1), 0)
        segments = segments.keys(hidden, segments.k_len - hidden)

    causal = True
    if not params.batch_invariant:  # As in `_as_group`, masks that hide nothing are dropped.
        if rows.single or rows.q_starts[last_row] - rows.q_starts[first_row] == segments.size:
            causal = False
            window = None
        elif window and not fixed and segments.k_len.max() <= window:
            window = None
    return [Group(segments, causal, window, source="pages" if params.paged else "inputs")]


def check_contexts_are_marked(rows: Rows, params: PlanParams, star: StarConfig) -> None:
    """Refuses a step that does not say which rows are contexts, where Star's result depends on that."""
    if rows.num_contexts is not None or params.input_type == AttentionInputType.context_only:
        return
    if rows.prompt_lens is not None:
        star_rule.check_no_unfinished_context(rows.q_lens, rows.totals, rows.prompt_lens, star)
    if params.input_type == AttentionInputType.mixed and not rows.single:
        star_rule.check_no_unmarked_context(rows.q_lens, rows.totals, star)


def _num_star_contexts(rows: Rows, first_row: int, last_row: int, params: PlanParams) -> int:
    """Star's rule applies to the step's rows before this one. It is 0 if the call brings none of them."""
    if params.star is None:
        return 0
    if rows.num_contexts is None:
        return last_row if params.input_type == AttentionInputType.context_only else 0
    if rows.num_contexts <= first_row:
        return 0
    if rows.shard and params.mask != "causal":
        raise UnsupportedError("a context that is split across ranks needs the causal mask")
    return rows.num_contexts


# The queries


def _runs_of_call(rows: Rows, first_row: int, last_row: int) -> Spans:
    """The runs that a call brings, with their starts counted from its first token."""
    runs = rows.spans
    if rows.single and first_row == 0 and last_row == rows.count:
        return runs
    kept = (runs.row >= first_row) & (runs.row < last_row) & (runs.length > 0)
    return Spans(
        row=runs.row[kept],
        start=runs.start[kept] - rows.q_starts[first_row],
        length=runs.length[kept],
        position=runs.position[kept],
    )


def _cut_at_jumps(runs: Spans, rows: Rows, num_contexts: int, params: PlanParams, fixed: bool) -> Spans:
    """Cuts the runs wherever the range of keys that their queries see jumps."""
    if rows.single:
        return runs
    if fixed:
        # The jumps move from step to step, but a graph's segments must not. So each token stands alone.
        if params.chunk or params.sink_tokens or (params.window and params.mask == "full"):
            return _cut(runs, period=1)
        return runs
    if params.chunk:
        runs = _cut(runs, period=params.chunk)
    if params.star and num_contexts:
        runs = _cut(runs, period=star_rule.block_sizes(runs.row < num_contexts, params.star))
    if params.sink_tokens:
        runs = _cut(runs, period=_NEVER, phase=params.sink_tokens)
    return runs


def _cut(runs: Spans, period: Ints | int, phase: int = 0) -> Spans:
    """Cuts before each position that is `phase` modulo `period`. Each run may have a period of its own."""
    ends = runs.position + runs.length
    first_period = (runs.position - phase) // period
    last_period = (ends - 1 - phase) // period
    num_pieces = last_period - first_period + 1

    owner = np.arange(len(num_pieces)).repeat(num_pieces)
    if isinstance(period, np.ndarray):
        period = period[owner]
    period_start = ranges(first_period, num_pieces) * period + phase
    position = np.maximum(period_start, runs.position[owner])
    end = np.minimum(period_start + period, ends[owner])
    start = (runs.start - runs.position)[owner] + position
    return Spans(row=runs.row[owner], start=start, length=end - position, position=position)


# The keys


def _key_ranges(runs: Spans, rows: Rows, num_contexts: int, params: PlanParams) -> list[_KeyRange]:
    """The disjoint ranges of keys that the runs see. The one that holds the queries' own keys comes first."""
    own = _KeyRange(np.zeros(len(runs.row), np.int64), rows.totals[runs.row], causal=params.mask == "causal")
    if own.causal:
        own.end_by(runs.position + runs.length)
    if params.chunk:
        own.start = runs.position // params.chunk * params.chunk
        own.end_by(own.start + params.chunk)
    key_ranges = [own]

    if params.star and num_contexts:
        block_start, block_end = star_rule.own_block(runs.position, runs.row < num_contexts, params.star)
        key_ranges.append(_KeyRange(own.start, star_rule.anchor_end(block_start, params.star), causal=False))
        own.start_from(block_start)
        own.end_by(block_end)

    if rows.shard:
        own.start_from(star_rule.first_key_of_rank(rows.shard, runs.row, runs.row < num_contexts))
        if not rows.shard.stores_tail:
            own.end_by(rows.shard.share.end[runs.row])
            if not num_contexts:
                # These keys all precede the queries. A causal mask aligned to their end would hide some of them.
                own.causal = False

    if params.window:
        return [part for keys in key_ranges for part in _apply_window(keys, runs, params.window, params.sink_tokens)]
    return key_ranges


def _apply_window(keys: _KeyRange, runs: Spans, window: int, sink_tokens: int) -> list[_KeyRange]:
    """Narrows a range to the sliding window, in place. StreamingLLM's sink tokens become a second range."""
    parts = [keys]
    if sink_tokens:
        sink_range = replace(keys, sink_queries=True)
        sink_range.end_by(sink_tokens)
        parts.append(sink_range)
        keys.start_from(sink_tokens)
    keys.window = window - sink_tokens
    keys.start_from(runs.position - (keys.window - 1))
    keys.end_by(runs.position + runs.length + (keys.window - 1))
    return parts


# The groups


def _groups_of_spans(spans: Spans, rows: Rows, params: PlanParams) -> list[Group]:
    """A query in a bidirectional span sees up to the span's end. A window limits only how far it looks back."""
    if params.chunk:
        spans = _cut(spans, period=params.chunk)
    # A group's window has two sides. Within a piece that is no longer than the window, the forward one hides nothing.
    pieces = spans
    if params.window:
        pieces = _cut(spans, period=np.where(spans.length > params.window, params.window, _NEVER))
    piece_end = pieces.position + pieces.length
    span_end = (spans.position + spans.length)[np.searchsorted(spans.start, pieces.start, side="right") - 1]

    up_to_piece_end = _KeyRange(np.zeros_like(piece_end), piece_end, causal=False, window=params.window)
    if params.chunk:
        up_to_piece_end.start_from(pieces.position // params.chunk * params.chunk)
    if params.window:
        up_to_piece_end.start_from(pieces.position - (params.window - 1))
    after_piece = _KeyRange(piece_end, span_end, causal=False)
    return [_as_group(pieces, keys, rows, params, fixed=False) for keys in (up_to_piece_end, after_piece)]


def _as_group(runs: Spans, keys: _KeyRange, rows: Rows, params: PlanParams, fixed: bool) -> Group:
    """Pairs each run with its range of keys, which is counted among those that this rank stores."""
    k_len = np.maximum(keys.end - keys.start, 0)
    k_start = rows.shard.slots(runs.row, keys.start) if rows.shard else keys.start
    if fixed:
        k_start = k_start * (k_len > 0)  # A graph keeps its empty segments, which must not point past their row.
    segments = Segments(runs.row, runs.start, runs.length, k_start, k_len, runs.position - keys.start)
    if not fixed:
        if np.count_nonzero(k_len) < len(k_len):
            segments = segments.take(k_len > 0)
        # Under a sparse prefill, each run of queries must start a tile in all of its groups.
        if not (rows.single or keys.causal or params.sparse or params.masks_pages):
            segments = _join_queries(segments)

    causal = keys.causal
    window = keys.window
    # Masks that hide nothing are dropped, except where the choice of kernel must not depend on the lengths.
    if not params.batch_invariant:
        if rows.single or not (segments.q_len > 1).any():
            causal = False
            window = None
        elif not fixed:
            causal = causal and bool(segments.needs_causal_mask().any())
            if window and _longest_distance(segments) < window:
                window = None
    return Group(segments, causal, window, keys.sink_queries, source="pages" if params.paged else "inputs")


def _longest_distance(segments: Segments) -> int:
    """The greatest distance between a query and a key of one segment, in either direction."""
    backward = segments.offset + segments.q_len
    forward = segments.k_len - segments.offset
    return int(np.maximum(backward, forward).max()) - 1


def _join_queries(segments: Segments) -> Segments:
    """Joins neighbours that see the same keys, as all the blocks of a Star context see its anchor."""
    same_keys = (np.diff(segments.row) == 0) & (np.diff(segments.k_start) == 0) & (np.diff(segments.k_len) == 0)
    continues = same_keys & (np.diff(segments.offset) == segments.q_len[:-1])
    if not continues.any():
        return segments
    leaders = np.flatnonzero(np.concatenate([[True], ~continues]))
    return segments.take(leaders)._replace(q_len=np.add.reduceat(segments.q_len, leaders))
