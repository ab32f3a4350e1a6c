"""A scenario's recurrent layer, with its oracle. Each token brings a random number, and the state is their sum."""

from collections.abc import Sequence

import numpy as np
import torch

from attnmux import AttentionMetadata, KVCacheManager
from attnmux.arrays import Ints, zero_padded
from attnmux.device import upload
from attnmux.testing.spec import Event, Row, Scenario, follow, follow_lengths

STATE_SHAPE = {"total": ((), torch.int64)}
_NUMBER_LIMIT = 2**40  # Two different histories then almost never have the same sum.
_NO_NUMBERS = np.zeros(0, np.int64)


def rewind_reach(scenario: Scenario) -> int:
    """How far any request is ever rewound from its greatest length."""
    lengths: dict[int, int] = {}
    greatest: dict[int, int] = {}
    reach = 0
    for event in scenario.events:
        follow_lengths(event, lengths)
        follow(event, greatest, lambda length, _: length)
        for request, length in lengths.items():
            greatest[request] = max(greatest.get(request, 0), length)
            reach = max(reach, greatest[request] - length)
    return reach


class RecurrentLayer:
    """The cache's last layer. In each step call `begin`, then `advance`, which a graph can hold, and then `errs`."""

    def __init__(self, cache: KVCacheManager, max_rows: int, rng: np.random.Generator) -> None:
        buffers = cache.get_state_buffers(cache.num_layers - 1)
        if buffers is None:
            raise LookupError("the cache's last layer has no state")
        self._totals = buffers["total"]
        self._rng = rng
        self._histories: dict[int, Ints] = {}  # each request's numbers
        self._added = self._totals.new_zeros(max_rows)  # by row, the sum of the step's numbers
        self._found = self._totals.new_zeros(max_rows)  # by row, the state that the step has read
        self._expected = self._totals.new_zeros(max_rows)

    def apply(self, event: Event) -> None:
        """Follows a fork, a reorder, a rewind or a free."""
        follow(event, self._histories, lambda numbers, tokens: numbers[: len(numbers) - tokens])

    def begin(self, metadata: AttentionMetadata, rows: Sequence[Row]) -> None:
        """Draws the numbers of the step that the metadata is in, and stores the checkpoints that the cache wants."""
        earlier = [self._histories.get(row.request, _NO_NUMBERS) for row in rows]
        new = [self._rng.integers(_NUMBER_LIMIT, size=row.tokens) for row in rows]
        self._expected.copy_(self._sum_of_each(earlier))
        self._added.copy_(self._sum_of_each(new))
        self._found.zero_()
        for row, old_numbers, new_numbers in zip(rows, earlier, new, strict=True):
            self._histories[row.request] = np.concatenate([old_numbers, new_numbers])

        slots = metadata.state_slots
        checkpoints = slots.checkpoints()
        if checkpoints:
            columns = np.array([(row, slot, new[row][:tokens].sum()) for row, tokens, slot in checkpoints], np.int64)
            from_rows, to_slots, added = upload(columns.T, self._totals.device)
            self._totals[to_slots] = self._totals[slots.read[from_rows]] + added

    def advance(self, metadata: AttentionMetadata) -> None:
        """Reads each row's state, and writes its next one."""
        slots = metadata.state_slots
        found = self._totals[slots.read]
        self._found[: len(found)] = found
        self._totals[slots.write] = found + self._added[: len(found)]

    def errs(self) -> torch.Tensor:
        """Whether any row has read another state than the sum of its request's numbers, or padding any but 0."""
        return (self._found != self._expected).any()

    def _sum_of_each(self, numbers: list[Ints]) -> torch.Tensor:
        sums = np.array([each.sum() for each in numbers], np.int64)
        return upload(zero_padded(sums, len(self._added)), self._totals.device)
