"""The page tables of all requests, as runs in one flat array."""

from collections import defaultdict
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from attnmux.arrays import Ints, next_power_of_2

RELEASED = -1  # the entry where a request has given a page back
_SHORTEST_RUN = 16
Scalar = TypeVar("Scalar", bound=np.generic)


class PageTables:
    """Record `r` owns a run of `entries` that begins at `start[r]`. A run moves to a longer one when it is full.

    One flat array, rather than a matrix, lets a request of a million tokens live beside thousands of short ones.
    The ledger knows how many entries of a run are in use; the others mean nothing.

    The run that a record has left stays its own until `clear`. So a step that was planned before the move can still
    read its entries there, on the device too.

    Attributes:
        changes: The entries written since `forget_changes`, or None if it is cheaper to upload them all.
    """

    def __init__(self) -> None:
        self.entries = np.zeros(1024, np.int32)
        self.start = np.zeros(0, np.int64)
        self.changes: list[Ints] | None = None
        self._num_changes = 0
        self._run_length = np.zeros(0, np.int64)  # by record
        self._runs: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by record: the length of each, by its start
        self._end = 0  # of the runs that have been handed out
        self._spare_runs: defaultdict[int, list[int]] = defaultdict(list)  # their starts, by length

    def grow(self, num_records: int) -> None:
        """Makes room for so many records."""
        self.start = grown(self.start, num_records)
        self._run_length = grown(self._run_length, num_records)

    def get(self, record: int, count: int) -> Ints:
        """A copy of a record's first entries."""
        start = self.start[record]
        return self.entries[start : start + count].copy()

    def put(self, record: int, pages: Ints) -> None:
        """Sets a record's whole table."""
        self.make_room(np.array([record]), np.array([len(pages)]))
        self.write(self.start[record] + np.arange(len(pages)), pages)

    def make_room(self, records: Ints, counts: Ints) -> None:
        """Gives each record a run of at least so many entries."""
        for i in (counts > self._run_length[records]).nonzero()[0]:
            self._move(records.item(i), next_power_of_2(max(counts.item(i), _SHORTEST_RUN)))

    def write(self, where: Ints, pages: Ints | int) -> None:
        """Sets some entries, and notes them for the device's copy."""
        self.entries[where] = pages
        if self.changes is not None and len(where):
            self.changes.append(where)
            self._num_changes += len(where)
            if self._num_changes > len(self.entries) // 4:
                self.changes = None

    def clear(self, record: int) -> None:
        """Takes a record's runs away."""
        for start, length in self._runs.pop(record, {}).items():
            self._spare_runs[length].append(start)
        self._run_length[record] = 0
        self.start[record] = 0

    def forget_changes(self) -> None:
        """Notes that the device's copy is up to date."""
        self.changes = []
        self._num_changes = 0

    def rebuild(self, unused_records: Ints) -> None:
        """Clears these records, and finds the spare runs anew in the gaps between the others' runs."""
        self.changes = None
        self._run_length[unused_records] = 0
        self.start[unused_records] = 0
        for record in self._runs.keys() & set(unused_records.tolist()):
            del self._runs[record]
        self._spare_runs.clear()
        self._end = 0
        for start, run_length in sorted(run for runs in self._runs.values() for run in runs.items()):
            while self._end < start:
                length = next_power_of_2(start - self._end + 1) // 2  # the longest that fits the gap
                self._spare_runs[length].append(self._end)
                self._end += length
            self._end = start + run_length

    def _move(self, record: int, length: int) -> None:
        """Copies before it switches, so that the record has its entries wherever this is interrupted."""
        old_length = self._run_length.item(record)
        start = self._take_run(length)
        self._runs[record][start] = length
        if old_length:
            self.write(np.arange(start, start + old_length), self.get(record, old_length))
        self.start[record] = start
        self._run_length[record] = length

    def _take_run(self, length: int) -> int:
        if self._spare_runs[length]:
            return self._spare_runs[length].pop()
        start = self._end
        self._end += length
        if self._end > len(self.entries):
            self.changes = None
            self.entries = grown(self.entries, next_power_of_2(self._end))
        return start


def grown(array: NDArray[Scalar], length: int) -> NDArray[Scalar]:
    """A copy of an array with zeros added up to this length."""
    result = np.zeros(length, array.dtype)
    result[: len(array)] = array
    return result
