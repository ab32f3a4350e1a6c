"""Where a step's rows find their recurrent state."""

import numpy as np
import torch

from attnmux.arrays import Ints, padded
from attnmux.kvcache.state_step import StateStep
from attnmux.kvcache.states import SCRATCH_SLOT, ZERO_SLOT, Checkpoint


class StateSlots:
    """Each row's slots in the cache's state buffers. `AttentionMetadata.state_slots` gives it.

    Args:
        read: The slot that has each row's state before the step, as int64 on the device. A new request's holds zeros.
        write: The slot that must get each row's state after the step, likewise.
        state: The cache's side of the step, or None if a graph has only padding.
    """

    def __init__(self, read: torch.Tensor, write: torch.Tensor, state: StateStep | None) -> None:
        self.read = read
        self.write = write
        self._state = state

    def checkpoints(self) -> list[Checkpoint]:
        """Lists the states to store in mid-row, from which a request can later be rewound or resumed.

        Calling it promises that every recurrent layer writes them all. Rows of one token have none.

        Returns:
            Each has a `row`, the `num_tokens` new tokens that the state has seen, and its `slot`. They are sorted.

        Raises:
            InvalidInputError: The step has ended.
        """
        if self._state is None:
            return []
        return self._state.checkpoints()


def padded_slots(state: StateStep | None, count: int) -> list[Ints]:
    """The slots to read and those to write, `count` of each. Padding reads zeros, and writes where nobody reads."""
    if state is None:
        return [np.full(count, ZERO_SLOT), np.full(count, SCRATCH_SLOT)]
    return [padded(state.read, count, ZERO_SLOT), padded(state.write, count, SCRATCH_SLOT)]
