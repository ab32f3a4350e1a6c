"""A pool of page numbers, with their reference counts and the keys under which they can be found again."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from attnmux.arrays import Bools, Ints
from attnmux.kvcache.provenance import Provenance

if TYPE_CHECKING:
    from attnmux.kvcache.host_tier import HostPool


@dataclass(slots=True)
class PublishedPage:
    """An entry of the prefix index."""

    page: int  # or, in the pool of recurrent state, the slot
    provenance: Provenance
    proof: int  # the number of the last proof that it depends on, or 0; see `ProofQueue`
    previous: int  # the page that it was written after, or -1 if that is unknown; see `Ledger.joints`


class PagePool:
    """A page is free, held by requests, or idle: held by nobody, but published until it is evicted.

    Only `published` is a fact of the pool's own. All else follows from it and the page tables; see `rebuild`.
    Except for that and `unpublish`, every operation costs a constant for each page that it is given.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.refs = np.zeros(size, np.int32)
        self.published: dict[bytes, PublishedPage] = {}
        self.evictions = 0
        self.host: HostPool | None = None  # where evicted pages go, if anywhere
        self._free = np.arange(size - 1, -1, -1, dtype=np.int32)  # a stack, with the lowest page on top
        self._num_free = size
        # In the order of eviction, each with whether it is worth a place on the host.
        self._idle: OrderedDict[int, bool] = OrderedDict()
        self._key_of: dict[int, bytes] = {}
        self._has_key = np.zeros(size, bool)

    @property
    def num_idle(self) -> int:
        """The pages that only the prefix index keeps."""
        return len(self._idle)

    @property
    def available(self) -> int:
        """The pages that `take` can give."""
        return self._num_free + len(self._idle)

    def take(self, count: int) -> Ints:
        """Gives free pages, then evicted ones, each with one holder. The caller has checked `available`."""
        top = self._num_free
        self._num_free = max(top - count, 0)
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

    def retain_held(self, pages: Ints) -> None:
        """Like `retain`, for pages that have a holder already and may repeat."""
        np.add.at(self.refs, pages, np.int32(1))

    def release(self, pages: Ints) -> None:
        """Takes a holder from each of these distinct pages, which are given head first."""
        self.refs[pages] -= 1
        self._shelve(pages[self.refs[pages] == 0])

    def release_each(self, pages: Ints) -> None:
        """Like `release`, for pages that may repeat."""
        np.subtract.at(self.refs, pages, np.int32(1))
        unheld = pages[self.refs[pages] == 0]
        if len(unheld):
            self._shelve(np.array(list(dict.fromkeys(unheld.tolist()))))

    def is_published(self, pages: Ints) -> Bools:
        """Whether each of these pages is in the prefix index."""
        return self._has_key[pages]

    def is_shared(self, pages: Ints) -> Bools:
        """Whether someone else reads, or may come to read, each of these pages of a request."""
        shared: Bools = (self.refs[pages] > 1) | self._has_key[pages]
        return shared

    def publish(self, key: bytes, entry: PublishedPage) -> None:
        """Makes a held page findable, unless another page has that key or this page has another."""
        if key not in self.published and entry.page not in self._key_of:
            self.published[key] = entry
            self._key_of[entry.page] = key
            self._has_key[entry.page] = True

    def entries_of(self, pages: list[int]) -> dict[bytes, PublishedPage]:
        """The entries of some published pages, in their order."""
        return {key: self.published[key] for key in map(self._key_of.__getitem__, pages)}

    def find_on_host(self, key: bytes) -> PublishedPage | None:
        """The host's entry with this key, if there is one."""
        return None if self.host is None else self.host.pool.published.get(key)

    def evict_first(self, key: bytes) -> None:
        """Makes the page with this key the next to be evicted, and not to the host, if there is one and it is idle."""
        entry = self.published.get(key)
        if entry is not None and entry.page in self._idle:
            self._idle[entry.page] = False
            self._idle.move_to_end(entry.page, last=False)

    def unpublish(self, first_proof: int) -> None:
        """Drops the entries that depend on this proof or a later one; 0 drops all. Their idle pages become free."""
        self.published = {key: entry for key, entry in self.published.items() if entry.proof < first_proof}
        self._sort_pages()
        if self.host is not None:
            self.host.pool.unpublish(first_proof)

    def rebuild(self, held: Ints) -> None:
        """Derives the pool's state anew from `published` and `held`, which lists a page once for each holder."""
        self.refs = np.bincount(held, minlength=self.size).astype(np.int32)
        self._sort_pages()
        if self.host is not None:
            self.host.pool.rebuild(held[:0])

    def problems(self, held: Ints) -> list[str]:
        """What is inconsistent, given that `held` lists a page once for each holder."""
        free = self._free[: self._num_free]
        idle = np.array(list(self._idle), np.int32)
        num_states = np.bincount(np.concatenate([free, idle]), minlength=self.size) + (self.refs > 0)
        key_of = {entry.page: key for key, entry in self.published.items()}
        found = []
        if (np.bincount(held, minlength=self.size) != self.refs).any():
            found.append("reference counts differ from the page tables")
        if (num_states != 1).any():
            found.append("a page is leaked, or in two states")
        if self._has_key[free].any() or not self._has_key[idle].all():
            found.append("a free page has a key, or an idle one has none")
        if len(key_of) != len(self.published):
            found.append("a page has two keys")
        if key_of != self._key_of or np.flatnonzero(self._has_key).tolist() != sorted(key_of):
            found.append("the prefix index is inconsistent")
        if self.host is not None:
            found += [f"on the host, {problem}" for problem in self.host.pool.problems(held[:0])]
        return found

    def _shelve(self, unheld: Ints) -> None:
        """Makes pages idle or free once they have lost their last holder."""
        # They are reversed, so that tails are evicted before heads and `take` repeats itself after a rollback.
        freed = unheld[::-1]
        if self.published:
            has_key = self._has_key[freed]
            self._idle.update(dict.fromkeys(freed[has_key].tolist(), True))
            freed = freed[~has_key]
        self._free[self._num_free : self._num_free + len(freed)] = freed
        self._num_free += len(freed)

    def _evict(self, count: int) -> Ints:
        is_worth_keeping = dict([self._idle.popitem(last=False) for _ in range(count)])
        pages = list(is_worth_keeping)
        if self.host is not None:
            self.host.keep(self.entries_of([page for page in pages if is_worth_keeping[page]]))
        for page in pages:
            del self.published[self._key_of.pop(page)]
        self._has_key[pages] = False
        self.evictions += count
        return np.array(pages, np.int32)

    def _sort_pages(self) -> None:
        """Sorts the pages that nobody holds into idle and free ones. Those that stay idle keep their order."""
        self._key_of = {entry.page: key for key, entry in self.published.items()}
        self._has_key[:] = False
        self._has_key[list(self._key_of)] = True
        unheld = self.refs == 0
        is_idle = unheld & self._has_key
        idle = OrderedDict((page, is_worth) for page, is_worth in self._idle.items() if is_idle[page])
        for page in np.flatnonzero(is_idle).tolist():
            idle.setdefault(page, True)
        self._idle = idle
        free = np.flatnonzero(unheld & ~self._has_key)
        self._free[: len(free)] = free[::-1]
        self._num_free = len(free)
