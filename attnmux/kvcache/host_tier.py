"""The prefix cache's second tier: evicted pages and snapshots move to host memory, and come back on a hit."""

from dataclasses import replace

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.host_memory import HostMemory, packed_size
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.pool import PagePool, PublishedPage
from attnmux.kvcache.sizing import MOST_EMPTY_PAGES
from attnmux.kvcache.storage import STATES, Storage
from attnmux.limits import MAX_POSITION


class HostPool:
    """The host's pages for one pool of the device. A page that has come back keeps its copy, so it leaves for free.

    Attributes:
        pool: The host pages and their keys. They are held only during a call.
        num_restored: The pages that have come back so far.
    """

    def __init__(self, size: int, memory: HostMemory) -> None:
        self.pool = PagePool(size)
        self.num_restored = 0
        self._memory = memory

    def keep(self, evicted: dict[bytes, PublishedPage]) -> None:
        """Copies pages that are about to be evicted, given in that order. If they don't all fit, the last ones win."""
        pool = self.pool
        known = np.array([pool.published[key].page for key in evicted if key in pool.published], np.int32)
        known = known[pool.refs[known] == 0]  # The others are being restored.
        pool.retain(known)
        keys = [key for key in evicted if key not in pool.published]
        keys = keys[max(len(keys) - pool.available, 0) :]
        host_pages = pool.take(len(keys))
        pages = np.array([evicted[key].page for key in keys], np.int64)
        for batch in self._batches(len(keys)):
            self._memory.store(pages[batch], host_pages[batch])
        for key, host_page in zip(keys, host_pages.tolist(), strict=True):
            pool.publish(key, replace(evicted[key], page=host_page))
        # They are released head first, so that the host evicts them in the order that the device did.
        touched = {*known.tolist(), *host_pages.tolist()}
        in_order = [pool.published[key].page for key in reversed(evicted) if key in pool.published]
        pool.release(np.array([page for page in in_order if page in touched], np.int32))

    def restore(self, host_pages: Ints, device_pool: PagePool) -> tuple[Ints, dict[bytes, PublishedPage]]:
        """Copies host pages into pages that it takes from the device's pool. Returns those, and the host's entries."""
        self.pool.retain(host_pages)
        self._memory.await_stores()
        pages = np.zeros(len(host_pages), np.int32)
        # Taking pages may evict others. In batches, those leave while these arrive.
        for batch in self._batches(len(host_pages)):
            pages[batch] = device_pool.take(len(host_pages[batch]))
            self._memory.fetch(host_pages[batch], pages[batch])
        entries = self.pool.entries_of(host_pages.tolist())
        self.pool.release(host_pages)
        self.num_restored += len(pages)
        return pages, entries

    def release(self) -> None:
        """Lets go of the memory."""
        self._memory.release()

    def _batches(self, count: int) -> list[slice]:
        size = self._memory.batch_size
        return [slice(first, first + size) for first in range(0, count, size)]


def add_host_tier(ledger: Ledger, storage: Storage, num_bytes: int) -> None:
    """Gives each of a cache's pools a host pool. They divide the bytes as the pools on the device do."""
    pools = {group.index: group.pool for group in ledger.groups}
    if ledger.states is not None:
        pools[STATES] = ledger.states.pool
    page_bytes = {group: packed_size(storage.stacks(group)) for group in pools}
    device_bytes = sum(page_bytes[group] * pool.size for group, pool in pools.items())
    sizes = {}
    for group, pool in pools.items():
        most = MAX_POSITION if page_bytes[group] else MOST_EMPTY_PAGES
        sizes[group] = min(pool.size * num_bytes // device_bytes, most)
    if min(sizes.values()) < 1:
        least = ceil_div(device_bytes, min(pool.size for pool in pools.values()))
        raise InvalidInputError(f"host_cache_size={num_bytes} leaves no room for a page of each pool; {least} would")
    for group, pool in pools.items():
        memory = HostMemory(storage.stacks(group), sizes[group], storage.streams, storage.device)
        pool.host = HostPool(sizes[group], memory)
