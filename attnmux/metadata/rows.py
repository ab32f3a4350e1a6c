"""The rows of one step, on the host. A row is one request's tokens in the step."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, as_int, as_ints, indptr, padded, ranges, zero_padded
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION, MAX_ROWS, MAX_STEP_TOKENS
from attnmux.metadata.bidirectional import BidirectionalSpans, RowSpan
from attnmux.parallel.placement import Placement, Shard, Spans
from attnmux.parallel.stripes import Stripes


class NewKeys(NamedTuple):
    """The keys of a step that this rank stores."""

    rows: Ints | slice  # Indexing a per-row array with this gives each key's entry.
    slots: Ints  # Each key's slot within its request.
    tokens: Ints | None = None  # Each key's index among the step's keys, or None if they are the first ones.


class Rows:
    """The checked lengths of a step's rows.

    They are built in stages: the constructor, `place`, and where needed a split across ranks and padding. Once a `Step`
    has them, they never change.

    Attributes:
        count: The number of rows, a graph's padding included.
        num_real: The number without the padding, which comes last.
        num_listed: The entries of the step's device arrays that have one for each row. A graph fixes it.
        any_batch: Whether the rows are padded for a graph that is sized by tokens.
        num_tokens: The number of queries in all rows.
        num_keys: The number of new keys in all rows.
        num_contexts: How many leading rows are contexts, or None if the caller has not said.
        cross: Whether this is cross attention, whose keys are not the queries' own tokens.
        single: Whether each row has one query, at a position that follows its cached tokens.
        q_lens: Each row's queries.
        kv_lens: Each row's new keys.
        q_starts: Where each row's queries start among the step's, and then their total.
        kv_starts: The same for the new keys.
        cached: Each row's tokens before the step, counted across all ranks.
        totals: Each row's tokens after the step.
        slots: The slots that each row fills on this rank after the step. On one rank these are `totals`.
        spans: The queries, as runs of consecutive positions.
        shard: Where this rank stores each row, if Star's contexts are split across ranks.
        stripes: The positions that this rank stores, under exact context parallelism.
        prompt_lens: Each row's whole context length, if it is given and the mapping has Star's sizes.
        given_prompt_lens: The same for the real rows, whatever the mapping.
        bidirectional: The spans whose tokens see each other in both directions, or None if the step has none.
        given_spans: All such spans that the caller has named, also those before or after the step's tokens.
    """

    def __init__(self, seq_lens: object, seq_lens_kv: object, num_contexts: object, num_queries: object) -> None:
        if type(seq_lens) is list and _are_ones(seq_lens):
            self.q_lens = _ones(len(seq_lens))
        else:
            self.q_lens = as_ints(seq_lens, "seq_lens", high=MAX_STEP_TOKENS)
        self.count = self.num_real = self.num_listed = len(self.q_lens)
        if self.count > MAX_ROWS:
            raise InvalidInputError(f"a step takes up to {MAX_ROWS} rows, got {self.count}")
        self.cross = seq_lens_kv is not None
        self.kv_lens = self.q_lens
        if self.cross:
            self.kv_lens = as_ints(seq_lens_kv, "seq_lens_kv", self.count, MAX_STEP_TOKENS)
        self._find_starts()
        most_tokens = max(self.num_tokens, self.num_keys)
        if most_tokens > MAX_STEP_TOKENS:
            raise InvalidInputError(f"a step takes up to {MAX_STEP_TOKENS} tokens, got {most_tokens}")
        self.num_contexts = _count_contexts(num_contexts, num_queries, self.count)
        self.shard: Shard | None = None
        self.stripes: Stripes | None = None
        self.prompt_lens: Ints | None = None
        self.given_prompt_lens: Ints | None = None
        self.bidirectional: BidirectionalSpans | None = None
        self.given_spans: list[RowSpan] = []
        self.any_batch = False

    def place(self, cached: Ints) -> None:
        """Puts each row's new tokens after its `cached` ones."""
        self.cached = cached
        self.totals = self.slots = cached + self.kv_lens
        self.spans = self._one_span_per_row()
        if self.count and self.totals[self.totals.argmax()] > MAX_POSITION:  # NumPy's `max` takes four times as long.
            raise InvalidInputError(f"a row may hold up to {MAX_POSITION} tokens, got {self.totals.max()}")

    def split_across_ranks(self, placement: Placement, context_lens: Ints, page_size: int) -> None:
        """Moves the tokens to where the placement has them on this rank."""
        placed = placement.place(self.q_lens, self.cached, context_lens, self.num_contexts, page_size)
        self.shard = placed.shard
        self.totals = placed.totals
        self.slots = placed.slots
        self.spans = placed.spans
        self.num_contexts = self.num_contexts or 0
        if self.num_contexts:
            self.single = False

    def stripe_across_ranks(self, stripes: Stripes) -> None:
        """Keeps every query, but only those of the keys that this rank stores."""
        self.stripes = stripes
        self.slots = stripes.count_before(self.totals)

    def pad(self, count: int, tokens_per_row: int) -> None:
        """Adds rows that have queries but no keys, up to `count` rows of this length."""
        self.num_listed = count
        if count > self.count:
            self._pad_to(_ones(count) if tokens_per_row == 1 else np.full(count, tokens_per_row))

    def pad_tokens(self, num_tokens: int, max_rows: int) -> None:
        """Adds queries that have no keys, up to `num_tokens` in all, for a graph that takes any batch.

        They form one row. Only a decode step gets rows of one token instead, so that it keeps its short cuts.
        """
        self.any_batch = True
        self.num_listed = max_rows
        remaining = num_tokens - self.num_tokens
        if not remaining:
            return
        if self.single and self.count:
            self._pad_to(_ones(num_tokens))
        else:
            self._pad_to(padded(self.q_lens, self.count + 1, remaining))

    def follows(self, earlier: "Rows") -> bool:
        """Whether both steps decode one token in each row, this one straight after the other."""
        if self.cross or self.shard or self.stripes or not (self.single and earlier.single):
            return False
        if self.num_contexts or self.num_contexts != earlier.num_contexts:
            return False
        return self.cached.tobytes() == earlier.totals.tobytes()

    def positions(self) -> Ints:
        """Each query's position. Padding has position 0, which any model's embeddings cover."""
        if self.single and not self.cross:
            return self.spans.position
        positions = ranges(0, self.q_lens) if self.cross else ranges(self.spans.position, self.spans.length)
        if self.count > self.num_real:
            positions[self.q_starts[self.num_real] :] = 0
        return positions

    def last_tokens(self) -> Ints:
        """The index of each row's last query, `num_listed` in all. For an empty row it is that of the query before."""
        last_tokens = self.q_starts[:-1] if self.single else np.maximum(self.q_starts[1:] - 1, 0)
        if self.any_batch:
            return zero_padded(last_tokens[: self.num_real], self.num_listed)
        return last_tokens

    def writes(self, positions: Ints) -> NewKeys:
        """Where this rank stores the step's keys. `positions` is the result of `positions()`."""
        if self.cross:
            return NewKeys(np.arange(self.count).repeat(self.kv_lens), ranges(self.cached, self.kv_lens))
        num_stored = self.num_real
        if self.shard and not self.shard.stores_tail:
            num_stored = self.num_contexts or 0
        rows = slice(num_stored) if self.single else np.arange(num_stored).repeat(self.q_lens[:num_stored])
        positions = positions[: self.q_starts[num_stored]]
        if self.shard:
            return NewKeys(rows, self.shard.slots(rows, positions))
        if self.stripes:
            tokens = self.stripes.stores(positions).nonzero()[0]
            row_of_token = tokens if isinstance(rows, slice) else rows[tokens]
            return NewKeys(row_of_token, self.stripes.count_before(positions[tokens]), tokens)
        return NewKeys(rows, positions)

    def _pad_to(self, q_lens: Ints) -> None:
        count = self.count = len(q_lens)
        has_own_slots = self.slots is not self.totals
        self.cached = zero_padded(self.cached, count)
        self.totals = zero_padded(self.totals, count)
        self.slots = zero_padded(self.slots, count) if has_own_slots else self.totals
        self.q_lens = q_lens
        self.kv_lens = np.zeros(count, np.int64) if self.cross else q_lens
        self._find_starts()
        self.spans = self._one_span_per_row()
        if self.shard:
            self.shard = self.shard.padded(count)
        if self.prompt_lens is not None:
            self.prompt_lens = zero_padded(self.prompt_lens, count)

    def _find_starts(self) -> None:
        # Most steps decode one token in each row, and skip the work of ragged ones.
        self.single = self.q_lens is _ones(self.count) or not np.count_nonzero(self.q_lens - 1)
        self.q_starts = _numbers(self.count + 1) if self.single else indptr(self.q_lens)
        self.kv_starts = indptr(self.kv_lens) if self.cross else self.q_starts
        self.num_tokens: int = int(self.q_starts[-1])
        self.num_keys: int = int(self.kv_starts[-1]) if self.cross else self.num_tokens

    def _one_span_per_row(self) -> Spans:
        return Spans(_numbers(self.count), self.q_starts[:-1], self.q_lens, self.cached)


def _are_ones(seq_lens: list[object]) -> bool:
    """The types come first, because 1.0 equals 1 too."""
    return set(map(type, seq_lens)) == {int} and seq_lens.count(1) == len(seq_lens) <= MAX_ROWS


def _count_contexts(num_contexts: object, num_queries: object, num_rows: int) -> int | None:
    """A caller who counts the queries but not the contexts has no contexts."""
    contexts = None
    if num_contexts is not None:
        contexts = as_int(num_contexts, "num_contexts", 0, num_rows)
    if num_queries is not None:
        queries = as_int(num_queries, "num_queries", 0, num_rows - (contexts or 0))
        if queries and contexts is None:
            return 0
    return contexts


@lru_cache(maxsize=16)
def _ones(count: int) -> Ints:
    ones = np.ones(count, np.int64)
    ones.flags.writeable = False
    return ones


@lru_cache(maxsize=32)
def _numbers(count: int) -> Ints:
    numbers = np.arange(count)
    numbers.flags.writeable = False
    return numbers
