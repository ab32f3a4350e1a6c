"""Where exact context parallelism stores each position: blocks of tokens are dealt out to the ranks in turn.

    position   0 1 2 3 4 5 6 7 8 9 ...      with blocks of 2 tokens and 2 ranks
    rank       0 0 1 1 0 0 1 1 0 0
    slot       0 1 0 1 2 3 2 3 4 5

Every rank so holds an equal share of any long prefix, whatever length a request grows to. That balances both the memory
and the work of a causal mask.
"""

from typing import Any, NamedTuple

import numpy as np

from attnmux.arrays import Bools, Ints
from attnmux.parallel.mapping import ExactConfig, Mapping


class Stripes(NamedTuple):
    """The blocks that one rank stores, of every request alike."""

    block_size: int
    ranks: int
    rank: int

    @property
    def period(self) -> int:
        """The positions from the start of one of this rank's blocks to that of the next."""
        return self.block_size * self.ranks

    @property
    def first_position(self) -> int:
        """Where this rank's first block starts."""
        return self.block_size * self.rank

    def stores(self, positions: Ints) -> Bools:
        """Whether this rank stores each position."""
        stored: Bools = positions // self.block_size % self.ranks == self.rank
        return stored

    def count_before(self, positions: Any) -> Any:
        """How many earlier positions this rank stores, for an int or an array. Of its own, that is the slot."""
        whole_periods, within_period = np.divmod(positions, self.period)
        within_block = np.minimum(np.maximum(within_period - self.first_position, 0), self.block_size)
        return whole_periods * self.block_size + within_block

    def position_of(self, slots: Ints) -> Ints:
        """The position that each of this rank's slots holds."""
        blocks, within_block = np.divmod(slots, self.block_size)
        positions: Ints = blocks * self.period + self.first_position + within_block
        return positions


def stripes_of(mapping: Mapping | None) -> Stripes | None:
    """This rank's blocks, or None unless the mapping asks for exact attention across several ranks."""
    if mapping is None or mapping.cp_size == 1 or not isinstance(mapping.cp_config, ExactConfig):
        return None
    return Stripes(mapping.cp_config.block_size, mapping.cp_size, mapping.cp_rank)
