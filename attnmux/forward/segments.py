"""Segments, groups of them, and the ways to cut them further."""

from typing import Any, Literal, NamedTuple

import numpy as np

from attnmux.arrays import Bools, Ints, ceil_div, indptr, ranges
from attnmux.metadata.rows import Rows


class Segments(NamedTuple):
    """Each entry is a range of queries against a range of one row's keys."""

    row: Ints
    q_start: Ints  # among the tokens of the call to `forward`
    q_len: Ints
    k_start: Ints  # among the keys that this rank stores for the row
    k_len: Ints
    offset: Ints  # the position of the first query, less that of the first key

    @property
    def size(self) -> int:
        return len(self.row)

    def take(self, which: Any) -> "Segments":
        return Segments(*(column[which] for column in self))

    def keys(self, first: Any, count: Ints) -> "Segments":
        """The same queries against a part of the keys."""
        return self._replace(k_start=self.k_start + first, k_len=count, offset=self.offset - first)

    def queries(self, first: Any, count: Ints) -> "Segments":
        return self._replace(q_start=self.q_start + first, q_len=count, offset=self.offset + first)

    def split_keys(self, size: Any, counts: Ints | None = None) -> "Segments":
        """Pieces of `size` keys. `counts` may ask for more pieces than a segment fills; the rest are empty."""
        counts = np.maximum(ceil_div(self.k_len, size), 1) if counts is None else counts
        owner = np.arange(self.size).repeat(counts)
        pieces, size = self.take(owner), size[owner] if np.ndim(size) else size
        first = ranges(0, counts) * size
        count = np.clip(pieces.k_len - first, 0, size)
        return pieces.keys(first * (count > 0), count)

    def split_queries(self, size: int) -> "Segments":
        """Pieces of `size` queries, each with the keys up to its last query. For causal segments."""
        counts = ceil_div(self.q_len, size)
        pieces, first = self.take(np.arange(self.size).repeat(counts)), ranges(0, counts) * size
        pieces = pieces.queries(first, np.minimum(pieces.q_len - first, size))
        return pieces._replace(k_len=np.clip(pieces.offset + pieces.q_len, 0, pieces.k_len))

    def needs_causal_mask(self) -> Bools:
        return self.offset < self.k_len - 1

    def input_starts(self, rows: Rows, first_row: int) -> Ints | None:
        """Where the keys are among those given to `forward`, if that has them all."""
        if rows.shard and not rows.shard.keeps_order(self.row < (rows.num_contexts or 0)):
            return None
        before = self.k_start - (rows.slots - rows.kv_lens)[self.row]
        return None if (before < 0).any() else before + rows.kv_starts[self.row] - rows.kv_starts[first_row]

    def mask_layout(self, rows: Rows, first_row: int) -> tuple[Ints, Ints]:
        """Where each segment's first entry is in the joined custom masks, and the length of a mask row."""
        starts = indptr(rows.q_lens * rows.totals)
        query = self.q_start + rows.q_starts[first_row] - rows.q_starts[self.row]
        key, width = rows.cached[self.row] + query - self.offset, rows.totals[self.row]
        return starts[self.row] - starts[first_row] + query * width + key, width


class Group(NamedTuple):
    """Segments that one launch runs. Query `i` sees key `j` if `j <= i + offset` (when causal) and
    `|i + offset - j| < window` (when there is one)."""

    segments: Segments
    causal: bool = False
    window: int | None = None
    sink_queries: bool = False  # takes the queries that were rotated for StreamingLLM's sinks
    tokens: Ints | None = None  # the queries, where a segment's come from several rows; else see `q_start`
    kernel: str = ""
    source: Literal["pages", "inputs", "gathered"] = "pages"
    split: int = 0  # keys per piece, if the kernel is to split them itself
    why: str = ""

    def take(self, which: Any) -> "Group":
        if self.tokens is None:
            return self._replace(segments=self.segments.take(which))
        return self.cut(self.segments.take(which))

    def cut(self, segments: Segments) -> "Group":
        """This group with other pieces of its segments."""
        if self.tokens is None:
            return self._replace(segments=segments)
        tokens = self.tokens[ranges(segments.q_start, segments.q_len)]
        return self._replace(segments=segments._replace(q_start=indptr(segments.q_len)[:-1]), tokens=tokens)

    def token_range(self) -> slice | None:
        """The group's queries, if they are one run of tokens."""
        starts, lens = self.segments.q_start, self.segments.q_len
        if self.tokens is not None:
            first, count = int(self.tokens[0]), len(self.tokens)
            return slice(first, first + count) if (np.diff(self.tokens) == 1).all() else None
        return slice(int(starts[0]), int(starts[-1] + lens[-1])) if adjoin(starts, lens) else None

    def token_list(self) -> Ints:
        return ranges(self.segments.q_start, self.segments.q_len) if self.tokens is None else self.tokens


def adjoin(starts: Ints, lens: Ints) -> bool:
    return not np.count_nonzero(starts[1:] - (starts + lens)[:-1])


def join(parts: list[Segments]) -> Segments:
    return Segments(*map(np.concatenate, zip(*parts, strict=True)))
