"""The pages of one step: counted, taken, and then kept or handed back."""

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.errors import OutOfPagesError
from attnmux.kvcache.ledger import LayerGroup, Ledger, RequestId

_NONE = np.zeros(0, np.int64)


class Reservation:
    """Room for each request to grow to `slots`. Building one changes nothing; `take` does."""

    def __init__(self, ledger: Ledger, ids: list[RequestId], rows: Ints, slots: Ints, first: Ints | None = None):
        """`first` is the first slot that each row writes, if not its old end."""
        ledger.check_ready(ids, rows)
        self._ledger, self._ids, self.rows = ledger, ids, rows
        self._old_slots, self._slots = ledger.slots[rows], slots
        self._had = ceil_div(self._old_slots, ledger.page_size)
        self._growth = ceil_div(slots, ledger.page_size) - self._had
        self._num_new = int(self._growth.sum())
        self._first = self._old_slots if first is None else first
        self._copies = [self._pages_to_copy(group) for group in ledger.groups]
        self._created: list[RequestId] = []
        self._taken: list[Ints] = []
        self._originals: list[Ints] = []

    def shortage(self) -> OutOfPagesError | None:
        for group, (copied, _) in zip(self._ledger.groups, self._copies, strict=True):
            if self._num_new + len(copied) > group.pool.available:
                return OutOfPagesError(self._num_new + len(copied), group.pool.available)
        return None

    def take(self) -> None:
        if error := self.shortage():
            raise error
        ledger = self._ledger
        if np.count_nonzero(self.rows) < len(self.rows):
            self.rows = self.rows.copy()
            for i in (self.rows == 0).nonzero()[0]:
                self.rows[i] = ledger.bind(self._ids[i], ledger.new_row())
                self._created.append(self._ids[i])
        growing = self._growth.nonzero()[0]
        rows, had, growth = self.rows[growing], self._had[growing], self._growth[growing]
        for group, (copied, index) in zip(ledger.groups, self._copies, strict=True):
            pages = group.pool.take(self._num_new + len(copied))
            self._taken.append(pages)
            if self._num_new:
                group.tables.make_room(rows, had + growth)
                where = group.tables.start[rows] + had
                group.tables.write(where if self._num_new == len(rows) else ranges(where, growth), pages[len(copied) :])
            self._originals.append(_NONE)
            if len(copied):
                self._replace(group, copied, index, pages[: len(copied)])
        ledger.slots[self.rows] = self._slots
        ledger.state[self.rows] = ledger.STEPPING

    def commit(self, tokens: Ints) -> None:
        self._ledger.tokens[self.rows] = tokens
        self._ledger.state[self.rows] = self._ledger.READY
        for group, originals in zip(self._ledger.groups, self._originals, strict=True):
            for i in range(len(originals)):  # singly, as several rows may have left the same page
                group.pool.release(originals[i : i + 1])

    def rollback(self) -> None:
        ledger = self._ledger
        for group, (copied, index), pages, originals in zip(
            ledger.groups, self._copies, self._taken, self._originals, strict=False
        ):  # a `take` that failed has not reached every group
            group.tables.write(group.tables.start[self.rows[copied]] + index, originals)
            group.pool.release(pages)
        ledger.slots[self.rows] = self._old_slots
        ledger.state[self.rows] = ledger.READY
        ledger.touch(self.rows)
        for request_id in self._created:
            ledger.remove(request_id)

    def _pages_to_copy(self, group: LayerGroup) -> tuple[Ints, Ints]:
        """The shared pages that the step would write to: whose they are, and their index in that row's table."""
        ledger = self._ledger
        if not ledger.may_share:
            return _NONE, _NONE
        first_page = self._first // ledger.page_size
        counts = (self._had - first_page) * (self._slots > self._first)
        owners, index = np.arange(len(counts)).repeat(counts), ranges(first_page, counts)
        pages = group.tables.entries[group.tables.start[self.rows[owners]] + index]
        shared = group.pool.is_shared(pages).nonzero()[0]
        if len(shared) > 1:
            # When all the holders of a page write, one may stay. It must be the longest: it writes past the others'
            # tokens, which a rollback gives back to them.
            shared = shared[np.lexsort((-self._old_slots[owners[shared]], pages[shared]))]
            distinct, longest, writers = np.unique(pages[shared], return_index=True, return_counts=True)
            stays = (writers == group.pool.refs[distinct]) & ~group.pool.is_keyed(distinct)
            shared = np.sort(np.delete(shared, longest[stays]))
        return owners[shared], index[shared]

    def _replace(self, group: LayerGroup, copied: Ints, index: Ints, pages: Ints) -> None:
        size = self._ledger.page_size
        where = group.tables.start[self.rows[copied]] + index
        self._originals[-1] = originals = group.tables.entries[where]
        group.tables.write(where, pages)
        self._ledger.touch(self.rows[copied])
        filled = np.minimum(self._old_slots[copied] - index * size, size)
        try:
            self._ledger.copy_slots([(group.index, ranges(originals * size, filled), ranges(pages * size, filled))])
        except BaseException:  # such as a device that is out of memory
            self.rollback()
            raise
