"""Moving a request's pages to host memory and back."""

from typing import NamedTuple

import torch

from attnmux.arrays import Ints
from attnmux.kvcache.ledger import READY, SWAPPED, Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.storage import Storage
from attnmux.kvcache.tables import RELEASED


class _SavedPages(NamedTuple):
    """One request's pages in one layer group."""

    indices: Ints  # in the request's table, which has gaps where a window has released pages
    tensors: list[torch.Tensor]


def swap_out(ledger: Ledger, storage: Storage, record: int) -> None:
    """Copies a request's pages to the host and lets go of them."""
    saved = []
    for group in ledger.groups:
        pages = ledger.pages(group, record)
        indices = (pages != RELEASED).nonzero()[0]
        saved.append(_SavedPages(indices, storage.save(group.index, pages[indices])))

    def change() -> None:
        ledger.swapped[record] = saved
        ledger.state[record] = SWAPPED
        ledger.touch(record)
        _give_back_all(ledger, record)

    ledger.atomically(change, repair=change)


def swap_in(ledger: Ledger, storage: Storage, prefixes: PrefixIndex, record: int) -> None:
    """Copies a swapped request into pages of its own, and offers those to the prefix index."""
    saved: list[_SavedPages] = ledger.swapped[record]
    for group in ledger.groups:
        group.require(len(saved[group.index].indices))

    def change() -> None:
        for group, (indices, tensors) in zip(ledger.groups, saved, strict=True):
            pages = group.pool.take(len(indices))
            group.tables.write(group.tables.start[record] + indices, pages)
            storage.restore(group.index, pages, tensors)
        ledger.state[record] = READY
        settle()

    def settle() -> None:
        if ledger.state[record] == READY:
            ledger.swapped.pop(record, None)
            prefixes.republish(record)
        else:  # The copy needs device memory, which a cache that swaps may lack.
            _give_back_all(ledger, record)

    ledger.atomically(change, repair=settle)


def _give_back_all(ledger: Ledger, record: int) -> None:
    for group in ledger.groups:
        group.give_back(record, 0, ledger.num_pages(record))
