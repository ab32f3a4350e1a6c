"""Parting a call's queries into those inside bidirectional spans, such as an image's tokens, and the others."""

import numpy as np

from attnmux.errors import UnsupportedError
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.parallel.placement import Spans


def find_spans(rows: Rows, first_row: int, last_row: int, params: PlanParams) -> Spans | None:
    """Returns the spans that change what the call's queries see, or None if there are none."""
    spans = rows.bidirectional
    if spans is None or params.ignores_spans or params.mask == "full":
        return None
    length = spans.end - spans.start
    kept = (spans.row >= first_row) & (spans.row < last_row) & (length > 1)
    if not kept.any():
        return None
    row = spans.row[kept]
    position = spans.start[kept]
    start = rows.q_starts[row] - rows.q_starts[first_row] + position - rows.cached[row]
    return Spans(row=row, start=start, length=length[kept], position=position)


def check_rules_allow(spans: Spans, num_star_contexts: int, params: PlanParams) -> None:
    """Refuses the rules that have no agreed meaning within a span."""
    if params.mask == "custom":
        conflict = "a custom mask, which alone says what a query sees"
    elif params.sink_tokens:
        conflict = "sink_token_length, which needs the causal mask"
    elif spans.row[0] < num_star_contexts:
        conflict = "a Star context, whose blocks would cut them"
    else:
        return
    raise UnsupportedError(
        f"no backend runs bidirectional_spans with {conflict}; use_bidirectional_spans=False makes a call ignore them"
    )


def without_spans(queries: Spans, spans: Spans) -> Spans:
    """Returns what is left of the call's queries, which follow one another without a gap, outside the spans."""
    end_of_call = queries.start[-1] + queries.length[-1]
    bounds = np.unique(np.concatenate([queries.start, spans.start, spans.start + spans.length, [end_of_call]]))
    outside = ~np.isin(bounds[:-1], spans.start)
    start = bounds[:-1][outside]
    owner = np.searchsorted(queries.start, start, side="right") - 1
    position = queries.position[owner] + start - queries.start[owner]
    return Spans(row=queries.row[owner], start=start, length=np.diff(bounds)[outside], position=position)
