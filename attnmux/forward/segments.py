"""Segments, groups of them, and the ways to cut them further."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from attnmux.arrays import Bools, Ints, ceil_div, indptr, ranges
from attnmux.metadata.rows import Rows

Selection: TypeAlias = Ints | Bools | slice | list[int]


class Segments(NamedTuple):
    """Ranges of queries, each against a range of one row's keys. Every field has one entry for each segment.

    Attributes:
        row: The row of the step.
        q_start: The first query, among the tokens of the call to `forward`.
        q_len: The number of queries.
        k_start: The first key, among those that this rank stores for the row. It may lie inside a page.
        k_len: The number of keys.
        offset: The position of the first query, less that of the first key.
    """

    row: Ints
    q_start: Ints
    q_len: Ints
    k_start: Ints
    k_len: Ints
    offset: Ints

    @property
    def size(self) -> int:
        """The number of segments."""
        return len(self.row)

    def take(self, which: Selection) -> "Segments":
        """Returns some of the segments.

        Args:
            which: Indices, a boolean mask or a slice, as for a NumPy array.
        """
        return Segments(*[column[which] for column in self])

    def keys(self, first: Ints | int, count: Ints) -> "Segments":
        """Returns the same queries against a part of each segment's keys.

        Args:
            first: Where the part starts, counted from the segment's first key.
            count: Its keys in each segment.
        """
        return Segments(self.row, self.q_start, self.q_len, self.k_start + first, count, self.offset - first)

    def queries(self, first: Ints | int, count: Ints) -> "Segments":
        """Returns a part of each segment's queries, against the same keys.

        Args:
            first: Where the part starts, counted from the segment's first query.
            count: Its queries in each segment.
        """
        return Segments(self.row, self.q_start + first, count, self.k_start, self.k_len, self.offset + first)

    def split_keys(self, size: Ints | int, counts: Ints | None = None) -> "Segments":
        """Cuts each segment along its keys.

        Args:
            size: The keys in a piece, for all segments or for each.
            counts: The pieces of each segment. Those that it does not fill are empty. By default there are just enough.

        Returns:
            The pieces, segment after segment. Each has all the queries of its segment.
        """
        if counts is None:
            counts = np.maximum(ceil_div(self.k_len, size), 1)
        owner = np.arange(self.size).repeat(counts)
        pieces = self.take(owner)
        if np.ndim(size):
            size = np.asarray(size)[owner]
        first_key = ranges(0, counts) * size
        k_len = np.clip(pieces.k_len - first_key, 0, size)
        return pieces.keys(first_key * (k_len > 0), k_len)

    def split_queries(self, size: int) -> "Segments":
        """Cuts causal segments along their queries.

        Args:
            size: The most queries in a piece.

        Returns:
            The pieces, segment after segment. Each has the keys up to its last query.
        """
        counts = ceil_div(self.q_len, size)
        pieces = self.take(np.arange(self.size).repeat(counts))
        first_query = ranges(0, counts) * size
        pieces = pieces.queries(first_query, np.minimum(pieces.q_len - first_query, size))
        return pieces._replace(k_len=np.clip(pieces.offset + pieces.q_len, 0, pieces.k_len))

    def needs_causal_mask(self) -> Bools:
        """Returns whether a causal mask would hide any of each segment's keys."""
        return self.offset < self.k_len - 1

    def input_starts(self, rows: Rows, first_row: int) -> Ints | None:
        """Finds the segments' keys among those that were given to `forward`.

        Args:
            rows: `step.rows`.
            first_row: The first row that the call brings, from `step.row_range`.

        Returns:
            Each segment's first key as an index into `Inputs.k`, or None if some key is only in the cache.
        """
        if rows.stripes:
            return None
        if rows.shard and not rows.shard.keeps_order(self.row < (rows.num_contexts or 0)):
            return None
        first_new_key = rows.slots - rows.kv_lens
        among_new_keys = self.k_start - first_new_key[self.row]
        if (among_new_keys < 0).any():
            return None
        starts: Ints = among_new_keys + rows.kv_starts[self.row] - rows.kv_starts[first_row]
        return starts

    def mask_layout(self, rows: Rows, first_row: int) -> tuple[Ints, Ints]:
        """Finds the segments in the joined custom masks.

        Args:
            rows: `step.rows`.
            first_row: The first row that the call brings, from `step.row_range`.

        Returns:
            `starts` and `widths`, such that `Inputs.mask[starts + i * widths + j]` is the entry of a segment's query
            `i` and key `j`.
        """
        mask_starts = indptr(rows.q_lens * rows.totals)
        query = self.q_start + rows.q_starts[first_row] - rows.q_starts[self.row]
        key = rows.cached[self.row] + query - self.offset
        widths = rows.totals[self.row]
        return mask_starts[self.row] - mask_starts[first_row] + query * widths + key, widths


class Group(NamedTuple):
    """Segments that have the same masks, so that one launch can run them.

    Attributes:
        segments: The segments.
        causal: If set, a segment's query `i` sees its key `j` only if `j <= i + offset`.
        window: If set, it sees the key only if `abs(i + offset - j) < window`.
        sink_queries: Whether the group takes the queries that were rotated for StreamingLLM's sink tokens.
        tokens: The call's token for each query, where a segment's queries come from several rows. `q_start` then
            indexes this array.
        kernel: The name that the backend's `route` gave the group, for its `make_kernel`.
        source: Where the kernel reads the keys: in the cache's pages, in `Inputs.k`, or in a copy that it gathers.
        split: The keys in each piece, if the kernel is to split them itself.
        why: The reason for the route, which `AttentionMetadata.explain` shows.
    """

    segments: Segments
    causal: bool = False
    window: int | None = None
    sink_queries: bool = False
    tokens: Ints | None = None
    kernel: str = ""
    source: Literal["pages", "inputs", "gathered"] = "pages"
    split: int = 0
    why: str = ""

    def take(self, which: Selection) -> "Group":
        """Returns this group with only some of its segments.

        Args:
            which: Indices, a boolean mask or a slice, as for a NumPy array.
        """
        return self.cut(self.segments.take(which))

    def cut(self, segments: Segments) -> "Group":
        """Returns this group with other segments.

        Args:
            segments: Pieces of its own segments, as the methods of `Segments` make them.
        """
        if self.tokens is None:
            return self._replace(segments=segments)
        tokens = self.tokens[ranges(segments.q_start, segments.q_len)]
        return self._replace(segments=segments._replace(q_start=indptr(segments.q_len)[:-1]), tokens=tokens)

    def token_range(self) -> slice | None:
        """Returns the group's queries if they are one run of the call's tokens, and otherwise None."""
        if self.tokens is not None:
            if not (np.diff(self.tokens) == 1).all():
                return None
            return slice(int(self.tokens[0]), int(self.tokens[-1]) + 1)
        starts = self.segments.q_start
        lens = self.segments.q_len
        if not adjoin(starts, lens):
            return None
        return slice(int(starts[0]), int(starts[-1] + lens[-1]))

    def token_list(self) -> Ints:
        """Returns the call's token for each query, one segment after another."""
        if self.tokens is not None:
            return self.tokens
        return ranges(self.segments.q_start, self.segments.q_len)


def adjoin(starts: Ints, lens: Ints) -> bool:
    """Returns whether each range starts where the one before it ends."""
    return not np.count_nonzero(starts[1:] - (starts + lens)[:-1])


def join(parts: list[Segments]) -> Segments:
    """Returns the segments of all the parts, one part after another."""
    return Segments(*map(np.concatenate, zip(*parts, strict=True)))
