"""A pool of page numbers with reference counts. Every operation costs a constant per page."""

from collections import OrderedDict

import numpy as np

from attnmux.arrays import Bools, Ints


class PagePool:
    """A page is free, held by requests, or idle: held by nobody, but findable by its key until it is evicted."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.refs = np.zeros(size, np.int32)
        self.evictions = 0
        self._free = np.arange(size - 1, -1, -1, dtype=np.int32)  # a stack
        self._num_free = size
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._keyed = np.zeros(size, bool)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self._num_free + len(self._idle)

    def take(self, count: int) -> Ints:
        """Free pages, then evicted ones. The caller has checked `available`."""
        top, self._num_free = self._num_free, max(self._num_free - count, 0)
        pages: Ints = self._free[self._num_free : top][::-1].copy()
        if count > top:
            pages = np.concatenate([pages, self._evict(count - top)])
        self.refs[pages] = 1
        return pages

    def retain(self, pages: Ints) -> None:
        """Adds a holder to each of these distinct pages."""
        for page in pages[self.refs[pages] == 0].tolist():
            del self._idle[page]
        self.refs[pages] += 1

    def release(self, pages: Ints) -> None:
        """Takes a holder from each of these distinct pages, given head first."""
        self.refs[pages] -= 1
        # Reversed, so that tails are evicted before heads and `take` repeats itself after a rollback.
        unheld = pages[self.refs[pages] == 0][::-1]
        keyed = self._keyed[unheld]
        self._idle.update(dict.fromkeys(unheld[keyed].tolist()))
        freed = unheld[~keyed]
        self._free[self._num_free : self._num_free + len(freed)] = freed
        self._num_free += len(freed)

    def is_keyed(self, pages: Ints) -> Bools:
        return self._keyed[pages]

    def is_shared(self, pages: Ints) -> Bools:
        """Whether someone else reads, or may come to read, these pages of a request."""
        shared: Bools = (self.refs[pages] > 1) | self._keyed[pages]
        return shared

    def find(self, key: bytes) -> int:
        return self._page_of.get(key, -1)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page], self._keyed[page] = page, key, True

    def unpublish_all(self) -> None:
        self._free[self._num_free : self.available] = list(self._idle)
        self._num_free = self.available
        self._idle, self._page_of, self._key_of, self._keyed[:] = OrderedDict(), {}, {}, False

    def _evict(self, count: int) -> Ints:
        pages = [self._idle.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            del self._page_of[self._key_of.pop(page)]
        self._keyed[pages] = False
        self.evictions += count
        return np.array(pages, np.int32)

    def problems(self, held: Ints) -> list[str]:
        """What is inconsistent, given every page of every request."""
        free, idle = self._free[: self._num_free], np.array(list(self._idle), np.int32)
        states = np.bincount(np.concatenate([free, idle]), minlength=self.size) + (self.refs > 0)
        checks = {
            "reference counts differ from the page tables": (np.bincount(held, minlength=self.size) != self.refs).any(),
            "a page is leaked, or in two states": (states != 1).any(),
            "a free page has a key, or an idle one has none": self._keyed[free].any() or not self._keyed[idle].all(),
            "the prefix index is inconsistent": {page: key for key, page in self._page_of.items()} != self._key_of
            or np.flatnonzero(self._keyed).tolist() != sorted(self._key_of),
        }
        return [problem for problem, found in checks.items() if found]
