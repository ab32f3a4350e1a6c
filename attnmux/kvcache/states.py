"""Which request holds which slots of recurrent state. It touches no tensor.

A slot never changes once its step has committed: a step reads each row's state from one slot and writes it to a fresh
one. So requests can share slots, and a fork, a failed step, a rewind and a prefix hit copy nothing.
"""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints
from attnmux.errors import OutOfPagesError, UnsupportedError
from attnmux.kvcache.pool import PagePool
from attnmux.parallel.mapping import Mapping

ZERO_SLOT = 0  # holds zeros, the state before a request's first token
SCRATCH_SLOT = 1  # takes what padding rows and empty rows write
NUM_RESERVED_SLOTS = 2


def check_mapping_suits_state(mapping: Mapping | None) -> None:
    """Raises UnsupportedError if the mapping splits a context across ranks."""
    if mapping is not None and mapping.cp_size > 1:
        raise UnsupportedError("recurrent state must see a request's tokens in order, so cp_size must be 1")


class Checkpoint(NamedTuple):
    """A state from the middle of a row, which the recurrent layers are asked to store as well.

    Attributes:
        row: The row of the step.
        num_tokens: The state is the one after so many of the row's new tokens.
        slot: Where it goes.
    """

    row: int
    num_tokens: int
    slot: int


class StateTable:
    """The pool of slots, and each record's latest states.

    Attributes:
        reach: The most tokens that a request can be rewound.
        histories: Entry `[record, n]` is the slot of the state from `n` tokens ago, or ZERO_SLOT if none is kept.
        taken: By open step, the slots that it has taken.
    """

    def __init__(self, num_slots: int, reach: int) -> None:
        self.reach = reach
        self.num_slots = num_slots
        self.pool = PagePool(num_slots + NUM_RESERVED_SLOTS)
        self._reserved = self.pool.take(NUM_RESERVED_SLOTS)
        self.histories = np.zeros((0, reach + 1), np.int64)
        self.taken: dict[object, Ints] = {}

    def grow(self, num_records: int) -> None:
        """Makes room for so many records."""
        self.histories = np.pad(self.histories, ((0, num_records - len(self.histories)), (0, 0)))

    def require(self, count: int) -> None:
        """Raises OutOfPagesError unless the pool can give so many slots."""
        if count > self.pool.available:
            error = OutOfPagesError(count, self.pool.available)
            error.setting = "max_state_slots"
            raise error

    def assign(self, records: Ints | int, histories: Ints) -> None:
        """Gives records these histories, of slots that are held already. It is safe to repeat."""
        old = self.histories[records]
        old_slots = old[old != ZERO_SLOT]
        self.pool.retain_held(histories[histories != ZERO_SLOT])
        self.histories[records] = histories
        self.pool.release_each(old_slots)

    def clear(self, record: int) -> None:
        """Lets go of a record's slots. It is safe to repeat."""
        self.assign(record, np.full(self.reach + 1, ZERO_SLOT))

    def reaches(self, record: int, count: int) -> bool:
        """Whether a record still has its state from so many tokens ago."""
        return count <= self.reach and bool(self.histories[record, count] != ZERO_SLOT)

    def rewound(self, record: int, count: int) -> Ints:
        """What a record's history would be without its last `count` tokens."""
        kept = self.histories[record, count:]
        return np.pad(kept, (0, self.reach + 1 - len(kept)), constant_values=ZERO_SLOT)

    def held_slots(self) -> Ints:
        """Each slot, once for each holder."""
        return np.concatenate([self._reserved, self.histories[self.histories != ZERO_SLOT], *self.taken.values()])

    def rebuild(self, unused_records: Ints) -> None:
        """Clears these records, and derives the pool's state anew."""
        self.histories[unused_records] = ZERO_SLOT
        self.pool.rebuild(self.held_slots())
