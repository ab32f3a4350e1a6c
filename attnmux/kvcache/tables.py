"""The page tables of all requests, as runs in one flat array."""

from collections import defaultdict

import numpy as np

from attnmux.arrays import Ints, next_power_of_2

RELEASED = -1  # stands where a request has given a page back


class PageTables:
    """Row `r` owns `entries[start[r] : start[r] + capacity[r]]`. A run doubles when it is full.

    One flat array, rather than a matrix, lets a request of a million tokens live beside thousands of short ones.
    """

    def __init__(self) -> None:
        self.entries = np.zeros(1024, np.int32)
        self.start = np.zeros(0, np.int64)
        self._capacity = np.zeros(0, np.int64)
        self._end = 0
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # starts of unused runs, by size
        self.changes: list[Ints] | None = None  # the entries written; None if it is cheaper to take them all
        self._num_changes = 0

    def add_rows(self, count: int) -> None:
        self.start, self._capacity = np.pad(self.start, (0, count)), np.pad(self._capacity, (0, count))

    def get(self, row: int, count: int) -> Ints:
        return self.entries[self.start[row] : self.start[row] + count].copy()

    def put(self, row: int, pages: Ints) -> None:
        self.make_room(np.array([row]), np.array([len(pages)]))
        self.write(self.start[row] + np.arange(len(pages)), pages)

    def make_room(self, rows: Ints, counts: Ints) -> None:
        for i in (counts > self._capacity[rows]).nonzero()[0]:
            row, size = rows[i], next_power_of_2(max(counts[i], 16))
            pages = self.get(row, self._capacity[row])
            self.clear(row)
            self.start[row], self._capacity[row] = self._take_run(size), size
            self.write(self.start[row] + np.arange(len(pages)), pages)

    def write(self, where: Ints, pages: Ints | int) -> None:
        self.entries[where] = pages
        if self.changes is not None and len(where):
            self.changes.append(where)
            self._num_changes += len(where)
            if self._num_changes > len(self.entries) // 4:
                self.changes = None

    def clear(self, row: int) -> None:
        if self._capacity[row]:
            self._spare[int(self._capacity[row])].append(int(self.start[row]))
            self.start[row] = self._capacity[row] = 0

    def forget_changes(self) -> None:
        self.changes, self._num_changes = [], 0

    def _take_run(self, size: int) -> int:
        if self._spare[size]:
            return self._spare[size].pop()
        self._end += size
        if self._end > len(self.entries):
            self.entries = np.pad(self.entries, (0, next_power_of_2(self._end) - len(self.entries)))
            self.changes = None
        return self._end - size
