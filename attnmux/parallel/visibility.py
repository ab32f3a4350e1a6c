"""Star's rule for what a query sees, and the part of that which one rank computes.

Everything here is in positions, with one entry for each run of queries. `forward/rules.py` combines it with the masks.
"""

import numpy as np

from attnmux.arrays import Bools, Ints
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION
from attnmux.parallel.mapping import StarConfig
from attnmux.parallel.placement import Shard


def block_sizes(in_context: Bools, star: StarConfig) -> Ints:
    """Returns the period at which the visible keys jump: a block for context tokens, and never for the others."""
    return np.where(in_context, star.block_size, MAX_POSITION)


def own_block(positions: Ints, in_context: Bools, star: StarConfig) -> tuple[Ints, Ints]:
    """Returns the start and the end of each query's block. Outside a context, the block is the whole request."""
    start = positions // star.block_size * star.block_size * in_context
    return start, start + block_sizes(in_context, star)


def anchor_end(block_start: Ints, star: StarConfig) -> Ints:
    """Returns where the anchor ends for such blocks. The first block contains the anchor, so it gets none."""
    return np.minimum(star.cp_anchor_size, block_start)


def first_key_of_rank(shard: Shard, rows: Ints, in_context: Bools) -> Ints:
    """Returns the first key that this rank answers for.

    After the context, the ranks' results are merged. The copy of the anchor must then be skipped, or it would count
    once for each rank.
    """
    return shard.share.start[rows] * ~in_context


def check_no_unmarked_context(q_lens: Ints, totals: Ints, star: StarConfig) -> None:
    """Refuses a step without `num_contexts` in which a row of several tokens could be a context or a query.

    Within the first block the two see the same keys, so the difference does not matter there.
    """
    if ((q_lens > 1) & (totals > star.block_size)).any():
        raise _needs_num_contexts("")


def check_no_unfinished_context(q_lens: Ints, totals: Ints, prompt_lens: Ints, star: StarConfig) -> None:
    """Refuses a step without `num_contexts` in which `prompt_lens` shows a row to be a chunk of its context.

    A chunk of one token looks like a decode row, which would see the whole context.
    """
    unfinished = (q_lens > 0) & (totals - q_lens < prompt_lens) & (totals > star.block_size)
    if unfinished.any():
        row = unfinished.argmax()
        raise _needs_num_contexts(f"; row {row} is still within its prompt_lens of {prompt_lens[row]}")


def _needs_num_contexts(detail: str) -> InvalidInputError:
    return InvalidInputError(
        "STAR needs num_contexts to tell a context from a query, with the rows ordered context, query, generation"
        + detail
    )
