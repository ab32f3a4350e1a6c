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

    def as_triples(self) -> list[tuple[int, int, int]]:
        """Each span's row, start and end."""
        return list(zip(self.row.tolist(), self.start.tolist(), self.end.tolist(), strict=True))


def read_spans(given: object, cached: Ints, totals: Ints) -> BidirectionalSpans | None:
    """Checks the caller's spans, and keeps those that the step touches. It gives None if there are none.

    Raises:
        InvalidInputError: The spans are malformed or overlap, or a row begins or ends inside one.
    """
    if not isinstance(given, Sequence) or len(given) != len(cached):
        raise InvalidInputError(f"{_NAME} must have a list for each of the {len(cached)} rows, got {given!r:.80}")
    touched = []
    for row, spans in enumerate(given):
        if spans is None or (isinstance(spans, Sequence) and not spans):
            continue
        for start, end in _read_row(spans, row):
            if max(start, cached[row]) >= min(end, totals[row]):
                continue
            if start < cached[row] or end > totals[row]:
                raise InvalidInputError(
                    f"row {row} brings positions {cached[row]} to {totals[row]}, which cut the bidirectional span "
                    f"({start}, {end}); a span must be fed in one step"
                )
            touched.append((row, start, end))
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
