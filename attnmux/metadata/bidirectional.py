"""Spans of a request whose tokens see each other in both directions, such as an image's."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from attnmux.arrays import Ints, as_array, check_range
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION

SpansByRow: TypeAlias = Sequence[Sequence[tuple[int, int]] | None]

_NAME = "bidirectional_spans"


class BidirectionalSpans(NamedTuple):
    """The spans that hold some of a step's new tokens, as positions `[start, end)`, by row and then by start.

    They don't overlap, and each lies wholly among its row's new tokens.
    """

    row: Ints
    start: Ints
    end: Ints


class RowSpan(NamedTuple):
    """One of the caller's spans, which may lie anywhere in its row's request."""

    row: int
    start: int
    end: int


def read_spans(given: object, num_rows: int) -> list[RowSpan]:
    """Checks the caller's spans, and lists them by row and then by start.

    Raises:
        InvalidInputError: The spans are malformed or overlap.
    """
    if not isinstance(given, Sequence) or len(given) != num_rows:
        raise InvalidInputError(f"{_NAME} must have a list for each of the {num_rows} rows, got {given!r:.80}")
    result = []
    for row, spans in enumerate(given):
        if spans is None or (isinstance(spans, Sequence) and not spans):
            continue
        result += [RowSpan(row, start, end) for start, end in _read_row(spans, row)]
    return result


def spans_of_step(spans: list[RowSpan], cached: Ints, totals: Ints) -> BidirectionalSpans | None:
    """Keeps the spans that hold new tokens, and gives None if there are none.

    Raises:
        InvalidInputError: A row begins or ends inside a span.
    """
    touched = []
    for span in spans:
        row, start, end = span
        if max(start, cached[row]) >= min(end, totals[row]):
            continue
        if start < cached[row] or end > totals[row]:
            raise InvalidInputError(
                f"row {row} brings positions {cached[row]} to {totals[row]}, which cut the bidirectional span "
                f"({start}, {end}); a span must be fed in one step"
            )
        touched.append(span)
    if not touched:
        return None
    return BidirectionalSpans(*np.array(touched, np.int64).T.copy())


def _read_row(given: object, row: int) -> list[list[int]]:
    """One row's spans, in order."""
    name = f"{_NAME}[{row}]"
    bounds = as_array(given, name)
    if bounds.ndim != 2 or bounds.shape[1] != 2:
        raise InvalidInputError(f"{name} must be a list of (start, end) pairs, got {given!r:.80}")
    check_range(bounds, name, MAX_POSITION)
    spans: list[list[int]] = sorted(bounds.tolist())
    previous_end = 0
    for start, end in spans:
        if start >= end or start < previous_end:
            raise InvalidInputError(f"{name} must have spans that are not empty and don't overlap, got {given!r:.80}")
        previous_end = end
    return spans
