"""The record of which layers wrote which rows of a step to the cache."""

from typing import Any


class WriteLog:
    """The cache writes of one step. A `prepare()` inside the step keeps adding to the same log."""

    def __init__(self, serial: int) -> None:
        self.serial = serial
        self._writes: dict[tuple[int, int, int, int], Any] = {}

    def note_write(self, layer_idx: int, rule: Any, first_row: int, last_row: int) -> None:
        """Notes that a layer has issued its cache write for rows `[first_row, last_row)` under this rule."""
        # Every forward comes here, and hashing a rule is slow, so rules are told apart by identity.
        self._writes[layer_idx, id(rule), first_row, last_row] = rule
