"""The rows of one step, on the host: checked once, then read by every plan."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from attnmux.arrays import Ints, as_int, as_ints, indptr, ranges
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION, MAX_ROWS, MAX_STEP_TOKENS
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.placement import Shard, StarPlacement
from attnmux.parallel.placement import Spans as Spans


@dataclass
class KVCacheParams:
    """What each row has in the cache before this step. Given page tables win over the manager's."""

    use_cache: bool = True
    num_cached_tokens_per_seq: Any = None
    block_ids_per_seq: Any = None


class Rows:
    """`q_lens` queries and `kv_lens` new keys per row, after `cached` tokens; `totals` is the length afterwards."""

    def __init__(self, seq_lens: Any, seq_lens_kv: Any, num_contexts: Any, num_queries: Any) -> None:
        if type(seq_lens) is list and seq_lens.count(1) == len(seq_lens) <= MAX_ROWS:
            self.q_lens = _counting(len(seq_lens))[0]
        else:
            self.q_lens = as_ints(seq_lens, "seq_lens", high=MAX_STEP_TOKENS)
        self.count = self.num_real = len(self.q_lens)
        self.cross = seq_lens_kv is not None
        self.kv_lens = as_ints(seq_lens_kv, "seq_lens_kv", self.count, MAX_STEP_TOKENS) if self.cross else self.q_lens
        self._index()
        if self.count > MAX_ROWS or max(self.num_tokens, self.kv_starts[-1]) > MAX_STEP_TOKENS:
            raise InvalidInputError(
                f"a step takes up to {MAX_ROWS} rows and {MAX_STEP_TOKENS} tokens, "
                f"got {self.count} and {max(self.num_tokens, self.kv_starts[-1])}"
            )
        self.num_contexts = None if num_contexts is None else as_int(num_contexts, "num_contexts", 0, self.count)
        if num_queries is not None:
            queries = as_int(num_queries, "num_queries", 0, self.count - (self.num_contexts or 0))
            self.num_contexts = 0 if queries and num_contexts is None else self.num_contexts
        self.shard: Shard | None = None
        self.prompt_lens: Ints | None = None  # under Star, if given

    def _index(self) -> None:
        ones, self._numbers = _counting(self.count)
        # Most steps decode one token in each row, and skip the work of ragged ones.
        self.single = self.q_lens is ones or not np.count_nonzero(self.q_lens - 1)
        self.q_starts = self._numbers if self.single else indptr(self.q_lens)
        self.kv_starts = indptr(self.kv_lens) if self.cross else self.q_starts
        self.num_tokens = int(self.q_starts[-1])

    def place(self, cached: Ints) -> None:
        """Puts the new tokens after `cached` ones."""
        self.cached = cached
        self.totals = self.slots = cached + self.kv_lens
        self.spans = Spans(self._numbers[:-1], self.q_starts[:-1], self.q_lens, cached)
        if self.count and self.totals.max() > MAX_POSITION:
            raise InvalidInputError(f"a row may hold up to {MAX_POSITION} tokens, got {self.totals.max()}")

    def split_across_ranks(self, context_lens: Ints, mapping: Mapping, page_size: int) -> None:
        """Takes a context row's tokens as the next part of this rank's share: see `star_partition`.

        Within a context, `cached` and `totals` are the position of the next token that this rank feeds.
        """
        placed = StarPlacement(mapping).place(self.q_lens, self.cached, context_lens, self.num_contexts, page_size)
        self.num_contexts = self.num_contexts or 0
        self.shard, self.totals, self.slots, self.spans = placed
        self.single = self.single and not self.num_contexts

    def pad(self, count: int, tokens_per_row: int) -> None:
        """Adds rows that have queries but no keys."""
        extra = np.zeros(count - self.count, np.int64)
        if len(extra):
            self.cached, self.totals, self.slots = (
                np.concatenate([x, extra]) for x in (self.cached, self.totals, self.slots)
            )
            self.count, self.q_lens = count, np.full(count, tokens_per_row)
            self.kv_lens = np.zeros(count, np.int64) if self.cross else self.q_lens
            self._index()
            self.spans = Spans(self._numbers[:-1], self.q_starts[:-1], self.q_lens, self.cached)
            if self.shard:
                self.shard = self.shard.padded(count)

    def follows(self, earlier: "Rows") -> bool:
        """Whether both steps decode one token in each row, this one straight after the other."""
        plain = (
            self.single
            and earlier.single
            and not (self.cross or self.shard or self.num_contexts or earlier.num_contexts)
        )
        return plain and self.num_contexts == earlier.num_contexts and self.cached.tobytes() == earlier.totals.tobytes()

    def positions(self) -> Ints:
        if self.cross:
            return ranges(0, self.q_lens)
        return self.spans.position if self.single else ranges(self.spans.position, self.spans.length)

    def writes(self, positions: Ints) -> tuple[Any, Ints]:
        """The row of each new key that this rank stores, and its slot in that row. These keys come first."""
        if self.cross:
            return np.arange(self.count).repeat(self.kv_lens), ranges(self.cached, self.kv_lens)
        stored = (self.num_contexts or 0) if self.shard and not self.shard.stores_tail else self.num_real
        rows = slice(stored) if self.single else np.arange(stored).repeat(self.q_lens[:stored])
        positions = positions[: self.q_starts[stored]]
        return rows, self.shard.slots(rows, positions) if self.shard else positions


@lru_cache(maxsize=16)
def _counting(count: int) -> tuple[Ints, Ints]:
    """`count` ones, and the numbers up to `count`."""
    ones, numbers = np.ones(count, np.int64), np.arange(count + 1)
    ones.flags.writeable = numbers.flags.writeable = False
    return ones, numbers
