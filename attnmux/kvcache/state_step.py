"""A step's share of the recurrent state: the slots that it reads and writes, and those that its requests keep."""

from functools import partial

import numpy as np

from attnmux.arrays import Ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.states import SCRATCH_SLOT, ZERO_SLOT, Checkpoint, StateTable


class StateStep:
    """The part of a `Transaction` that concerns state. Building one changes nothing.

    Attributes:
        num_needed: The slots that `begin` takes: for each row, one for each new state that a rewind may return to.
        read: After `begin`, the slot that holds each row's state before the step.
        write: After `begin`, the slot that must get each row's state after the step.
        was_asked_for: Whether `ask` was called. If not, no recurrent layer has run.
    """

    read: Ints
    write: Ints

    def __init__(self, ledger: Ledger, table: StateTable, prefixes: PrefixIndex, cached: Ints, totals: Ints) -> None:
        self.table = table
        self.was_asked_for = False
        self._ledger = ledger
        self._prefixes = prefixes
        self._cached = cached
        self._new_tokens = totals - cached
        # For each entry of each row's history after the step, how many of the new tokens that state has seen.
        self._tokens_seen = self._new_tokens[:, None] - np.arange(table.reach + 1)
        self._is_new = self._tokens_seen > 0
        self.num_needed = int(np.count_nonzero(self._is_new))
        self._checkpoints: list[Checkpoint] | None = None
        self._rows_without_state: list[int] = []

    def begin(self, records: Ints) -> None:
        """Takes the slots, which the caller has checked are there."""
        table = self.table
        self._records = records
        self._histories = table.histories[records[:, None], np.maximum(-self._tokens_seen, 0)]
        table.taken[self] = table.pool.take(self.num_needed)
        self._histories[self._is_new] = table.taken[self]
        self.read = table.histories[records, 0]
        self.write = np.where(self._is_new[:, 0], self._histories[:, 0], SCRATCH_SLOT)
        self._rows_without_state = ((self.read == ZERO_SLOT) & (self._cached > 0)).nonzero()[0].tolist()

    def ask(self) -> None:
        """Notes that recurrent layers run in this step.

        Raises:
            InvalidInputError: A row has tokens that they have not seen.
        """
        if self._rows_without_state:
            raise InvalidInputError(
                f"row {self._rows_without_state[0]} has no recurrent state, since its last step never asked for "
                "state_slots: rewind that step's tokens first"
            )
        self.was_asked_for = True

    def checkpoints(self) -> list[Checkpoint]:
        """The states to store in mid-row, in order. Asking for them promises that every recurrent layer writes them.

        Raises:
            InvalidInputError: The step has ended.
        """
        self._ledger.check_open()
        if self not in self.table.taken:
            raise InvalidInputError("checkpoints() belongs inside step(), and this step has ended")
        if self._checkpoints is None:
            self._ledger.atomically(partial(self._list_checkpoints, self._wanted_snapshots()))
        return list(self._checkpoints or ())

    def keep(self, was_skipped: bool) -> None:
        """Gives the requests their new states. It is safe to repeat."""
        if was_skipped:  # The slots still hold the states of other requests.
            self._histories[self._is_new] = ZERO_SLOT
        if self._checkpoints is None:  # Nobody has promised to write the states in mid-row.
            self._histories[:, 1:][self._is_new[:, 1:]] = ZERO_SLOT
        self.table.assign(self._records, self._histories)

    def publish(self) -> None:
        """Offers the checkpoints to the prefix index, once their pages have been offered. It is safe to repeat."""
        if self in self.table.taken:
            for row, num_tokens, slot in self._checkpoints or ():
                self._prefixes.publish_state(int(self._records[row]), int(self._cached[row]) + num_tokens, slot)

    def end(self) -> None:
        """Lets go of the slots that were taken. Those that no request holds become idle or free. It may be repeated."""
        if self in self.table.taken:
            self.table.pool.release(self.table.taken.pop(self))

    def _wanted_snapshots(self) -> list[tuple[int, int]]:
        """The rows, and counts of new tokens, after which the prefix index wants a state that no history will have."""
        wanted = []
        for row in (self._tokens_seen[:, -1] > 1).nonzero()[0].tolist():
            trail = self._ledger.trails.get(int(self._records[row]))
            if trail is None:
                continue
            cached = int(self._cached[row])
            for position in trail.snapshot_positions(cached + int(self._new_tokens[row])):
                if 0 < position - cached < self._tokens_seen[row, -1]:
                    wanted.append((row, position - cached))
        return wanted

    def _list_checkpoints(self, snapshots: list[tuple[int, int]]) -> None:
        table = self.table
        slots = table.pool.take(min(len(snapshots), table.pool.available))  # A step can do without snapshots.
        table.taken[self] = np.concatenate([table.taken[self], slots])
        found = [Checkpoint(*snapshot, slot) for snapshot, slot in zip(snapshots, slots.tolist(), strict=False)]
        for row, back in np.argwhere(self._is_new[:, 1:]).tolist():
            found.append(Checkpoint(row, self._tokens_seen.item(row, back + 1), self._histories.item(row, back + 1)))
        self._checkpoints = sorted(found)
