"""Which rank stores each position of a request, and in which of its slots.

A position counts a request's tokens across all ranks. A slot counts those that one rank stores. On one rank the two are
the same, and there is no placement. The metadata and the cache reach a placement only through `placement_of`.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from attnmux.arrays import Bools, Ints, as_int, ceil_div, indptr, zero_padded
from attnmux.errors import InvalidInputError
from attnmux.parallel.mapping import Mapping, star_config


class Spans(NamedTuple):
    """Runs of a step's tokens that have consecutive positions."""

    row: Ints
    start: Ints  # The index of the run's first token among the step's tokens.
    length: Ints
    position: Ints  # The position of its first token.


class Share(NamedTuple):
    """One rank's part of each context: a copy of positions `[0, anchor)`, then its own `[start, end)`."""

    anchor: Ints
    start: Ints
    end: Ints

    @classmethod
    def of(cls, context_lens: Ints, mapping: Mapping) -> "Share":
        """Deals out whole blocks. Where they don't divide evenly, the first ranks get one more."""
        star = star_config(mapping)
        num_blocks = ceil_div(context_lens, star.block_size)
        blocks_each = num_blocks // mapping.cp_size
        blocks_left = num_blocks % mapping.cp_size

        def first_position(rank: int) -> Ints:
            first_block = blocks_each * rank + np.minimum(rank, blocks_left)
            position: Ints = np.minimum(first_block * star.block_size, context_lens)
            return position

        start = first_position(mapping.cp_rank)
        end = first_position(mapping.cp_rank + 1)
        needs_anchor = (start > 0) & (end > start)
        return cls(anchor=np.where(needs_anchor, star.cp_anchor_size, 0), start=start, end=end)

    @property
    def size(self) -> Ints:
        """How many tokens of each context the rank feeds."""
        return self.anchor + self.end - self.start

    def count_before(self, positions: Ints) -> Ints:
        """How many of those come before these positions."""
        of_anchor: Ints = np.minimum(positions, self.anchor)
        of_own: Ints = np.clip(positions - self.start, 0, self.end - self.start)
        return of_anchor + of_own

    def position_after(self, counts: Ints) -> Ints:
        """The position of the token that the rank feeds after so many."""
        return np.where(counts < self.anchor, counts, self.start + counts - self.anchor)


class Shard(NamedTuple):
    """Where this rank stores each row of a step, when contexts are split across ranks."""

    context_lens: Ints
    share: Share
    shift: Ints  # A position of the rank's own, less its slot.
    stores_tail: bool  # Whether this rank stores the tokens that follow the context.

    def slots(self, rows: Ints | slice, positions: Ints) -> Ints:
        """The slot of each position, which belongs to the row beside it."""
        return np.where(positions < self.share.start[rows], positions, positions - self.shift[rows])

    def keeps_order(self, in_context: Bools) -> bool:
        """Whether the new keys of such rows are stored here, and with no gap after the anchor's copy."""
        gaps = self.share.start - self.shift - self.share.anchor
        return bool((self.stores_tail or in_context.all()) and not gaps.any())

    def spent_pages(self, num_contexts: int, page_size: int) -> Ints:
        """How many leading pages each row can give back after the step: the anchor's copy goes at the first query."""
        pages: Ints = ceil_div(self.share.anchor, page_size)
        pages[:num_contexts] = 0
        return pages

    def padded(self, count: int) -> "Shard":
        """The same, followed by rows without a context up to `count` rows."""
        return Shard(
            context_lens=zero_padded(self.context_lens, count),
            share=Share(*(zero_padded(bound, count) for bound in self.share)),
            shift=zero_padded(self.shift, count),
            stores_tail=self.stores_tail,
        )


class Placed(NamedTuple):
    """Where one step's tokens go on this rank."""

    shard: Shard
    totals: Ints  # Each row's length after the step. Within a context, it is the next position that this rank feeds.
    slots: Ints  # The slots that each row takes up on this rank after the step.
    spans: Spans


class Placement(Protocol):
    """A way to spread requests over the ranks that share their contexts."""

    def place(self, q_lens: Ints, cached: Ints, context_lens: Ints, num_contexts: int | None, page_size: int) -> Placed:
        """Places one step.

        Args:
            q_lens: The tokens that each row brings to this rank.
            cached: Each row's `totals` after its previous step.
            context_lens: The whole length of each row's context, or 0 where it is not known.
            num_contexts: How many leading rows feed their context, if the caller has said so.
            page_size: The tokens in a page.

        Raises:
            InvalidInputError: A row does not continue where its request stands.
        """
        ...

    def empty_slots_ahead(self, cached: Ints, page_size: int) -> Ints:
        """The most slots that a step may leave empty in requests that have so many tokens."""
        ...


class StarPlacement:
    """Each rank stores a run of whole blocks behind a copy of the anchor. The last rank also stores what follows."""

    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping

    def place(self, q_lens: Ints, cached: Ints, context_lens: Ints, num_contexts: int | None, page_size: int) -> Placed:
        """Takes a context row's tokens as the next part of this rank's `star_partition`."""
        unfinished = cached < np.maximum(context_lens, 1)
        if num_contexts is None and unfinished.any():
            raise InvalidInputError("across ranks, a step with an unfinished context needs num_contexts")
        in_context = np.arange(len(q_lens)) < (num_contexts or 0)
        share = Share.of(context_lens, self._mapping)
        fed_before = share.count_before(cached)
        fed_after = fed_before + q_lens * in_context

        def refuse(bad: Bools, problem: str) -> None:
            if bad.any():
                row = bad.argmax()
                raise InvalidInputError(f"row {row} {problem} (prompt_lens {context_lens[row]})")

        refuse(in_context & (context_lens == 0), "is a context and needs its whole length in prompt_lens")
        refuse(in_context & (cached > context_lens), "is given as a context, but has gone past its context")
        refuse(fed_after > share.size, "brings more tokens than remain of this rank's star_partition")
        refuse(~in_context & unfinished, "needs its context fed first, on every rank")

        anchor_slots = ceil_div(share.anchor, page_size) * page_size  # The anchor's copy has pages of its own.
        stores_tail = self._mapping.cp_rank == self._mapping.cp_size - 1
        shard = Shard(context_lens, share, shift=share.start - anchor_slots, stores_tail=stores_tail)

        fed_to = share.position_after(fed_after)
        context_totals = np.where(fed_after == share.size, context_lens, fed_to)
        totals = np.where(in_context, context_totals, cached + q_lens)
        stored_to = np.where(in_context, fed_to, totals if stores_tail else share.end)

        anchor_lens = np.minimum(fed_after, share.anchor) - np.minimum(fed_before, share.anchor)
        own_positions = np.where(in_context, share.start + np.maximum(fed_before - share.anchor, 0), cached)
        spans = _two_spans_per_row(q_lens, anchor_lens, fed_before, own_positions)
        return Placed(shard=shard, totals=totals, slots=shard.slots(slice(None), stored_to), spans=spans)

    def empty_slots_ahead(self, cached: Ints, page_size: int) -> Ints:
        """On every rank but the first, the rest of the page in which the anchor's copy ends stays empty."""
        anchor = star_config(self._mapping).cp_anchor_size if self._mapping.cp_rank else 0
        return np.where(cached < anchor, -anchor % page_size, 0)


def placement_of(mapping: Mapping | None) -> Placement | None:
    """The placement of contexts that a mapping asks for, or None if every rank feeds every token."""
    if mapping is None or mapping.cp_size == 1 or mapping.star is None:
        return None
    return StarPlacement(mapping)


def star_partition(context_len: int, mapping: Mapping) -> torch.Tensor:
    """Says which tokens of a context this rank feeds in Star's first phase.

    Args:
        context_len: The length of the whole context.
        mapping: This rank's mapping, with a `cp_config`.

    Returns:
        The tokens' original positions, as an int64 tensor on the CPU. The anchor's copy comes first.

    Raises:
        InvalidInputError: The length is out of range, or the mapping has no `cp_config`.
    """
    share = Share.of(np.array([as_int(context_len, "context_len")]), mapping)
    anchor = torch.arange(int(share.anchor[0]), device="cpu")
    own = torch.arange(int(share.start[0]), int(share.end[0]), device="cpu")
    return torch.cat([anchor, own])


def _two_spans_per_row(q_lens: Ints, first_lens: Ints, first_positions: Ints, second_positions: Ints) -> Spans:
    """Cuts each row after `first_lens` tokens, where its positions jump, and leaves out the empty runs."""
    row_starts = indptr(q_lens)[:-1]
    lengths = _interleave(first_lens, q_lens - first_lens)
    kept = lengths > 0
    return Spans(
        row=np.arange(len(q_lens)).repeat(2)[kept],
        start=_interleave(row_starts, row_starts + first_lens)[kept],
        length=lengths[kept],
        position=_interleave(first_positions, second_positions)[kept],
    )


def _interleave(first: Ints, second: Ints) -> Ints:
    return np.stack([first, second], axis=1).ravel()
