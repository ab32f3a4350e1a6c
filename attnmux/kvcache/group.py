"""A layer group: the layers that have one window, and so share a pool of pages and a set of page tables."""

from typing import Any

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.errors import OutOfPagesError
from attnmux.kvcache.config import KvCacheConfig
from attnmux.kvcache.pool import PagePool
from attnmux.kvcache.prompt import Span
from attnmux.kvcache.tables import RELEASED, PageTables, grown
from attnmux.limits import MAX_POSITION


class LayerGroup:
    """One group's pool and tables, and the arithmetic of its window. A page's index is its place in a request's table.

    Attributes:
        window: The tokens that the layers keep, or None for all.
        sinks: The leading tokens that they keep outside the window, which fill `sink_pages` pages.
        released: By record, the index of the first page after those that the window has given back.
        holes: By record, the slots that hold nothing although their pages may be there. Only a request that was loaded
            from another page size has any, and they lie behind its window.
        replaced: By open transaction, the shared pages that it has replaced with copies but holds for a rollback.
    """

    def __init__(self, index: int, num_pages: int, page_size: int, window: int | None, config: KvCacheConfig) -> None:
        self.index = index
        self.page_size = page_size
        # No request is longer than MAX_POSITION, and larger numbers could overflow in the sums below.
        self.window = window and min(window, MAX_POSITION)
        self.sinks = min(config.sink_token_length or 0, MAX_POSITION)
        self.sink_pages: int = ceil_div(self.sinks, page_size)
        self._max_rewind = min(config.max_rewind_tokens, MAX_POSITION)
        self.pool = PagePool(num_pages)
        self.tables = PageTables()
        self.released = np.zeros(0, np.int64)
        self.holes: dict[int, Span] = {}
        self.replaced: dict[object, Ints] = {}

    def grow(self, num_records: int) -> None:
        """Makes room for so many records."""
        self.tables.grow(num_records)
        self.released = grown(self.released, num_records)

    def require(self, count: int) -> None:
        """Raises OutOfPagesError unless the pool can give so many pages."""
        if count > self.pool.available:
            error = OutOfPagesError(count, self.pool.available)
            if self.window:
                error.setting = "max_window_tokens"
            raise error

    def pages_at(self, records: Ints | int, indices: Ints) -> Ints:
        """The pages at these indices of one record's table, or of one table each."""
        pages: Ints = self.tables.entries[self.tables.start[records] + indices]
        return pages

    def locate(self, record: int, slots: Ints) -> Ints:
        """Where these slots of a request are among the slots of the pool."""
        indices, offsets = np.divmod(slots, self.page_size)
        located: Ints = self.pages_at(record, indices).astype(np.int64) * self.page_size + offsets
        return located

    def give_back(self, record: int, first: int, last: int) -> None:
        """Lets go of the pages that a record still holds at the indices `[first, last)`."""
        if first < last:
            self.give_back_entries(self.tables.start[record] + np.arange(first, last))

    def give_back_entries(self, where: Ints) -> None:
        """Lets go of the distinct pages at these entries of the tables. Repeating it does nothing."""
        pages = self.tables.entries[where]
        self.tables.write(where, RELEASED)
        self.pool.release(pages[pages != RELEASED])

    def first_page_seen(self, positions: Any) -> Any:
        """The index of the first page, other than the sinks', that a token can see. It takes an int or an array."""
        window = self.window or MAX_POSITION + 1
        return np.maximum(positions - window + 1, 0) // self.page_size

    def first_page_kept(self, lengths: Any) -> Any:
        """The index of the first page, other than the sinks', that a request keeps so that it can be rewound."""
        return self.first_page_seen(lengths - self._max_rewind)
