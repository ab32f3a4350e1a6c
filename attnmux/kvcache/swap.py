"""Requests whose pages wait in host memory."""

from typing import NamedTuple

import torch

from attnmux.arrays import Ints
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.storage import Storage
from attnmux.kvcache.tables import RELEASED


class _Saved(NamedTuple):
    """One request's pages in one layer group."""

    held: Ints  # indices in the request's table, which has gaps where a window has released pages
    tensors: list[torch.Tensor]


class SwapSpace:
    def __init__(self, ledger: Ledger, storage: Storage) -> None:
        self._ledger, self._storage = ledger, storage
        self.saved: dict[int, list[_Saved]] = {}  # by row, then group

    def move_out(self, row: int) -> None:
        ledger = self._ledger
        tables = [ledger.pages(group, row) for group in ledger.groups]
        held = [(pages != RELEASED).nonzero()[0] for pages in tables]
        self.saved[row] = [_Saved(index, self._storage.save(i, tables[i][index])) for i, index in enumerate(held)]
        for group, pages in zip(ledger.groups, tables, strict=True):
            ledger.give_back(group, row, 0, len(pages))
        ledger.state[row] = Ledger.SWAPPED
        ledger.touch(row)

    def move_in(self, row: int) -> None:
        ledger = self._ledger
        work = list(zip(ledger.groups, self.saved[row], strict=True))
        for group, saved in work:
            group.require(len(saved.held))
        try:
            for group, (index, tensors) in work:
                pages = group.pool.take(len(index))
                group.tables.write(group.tables.start[row] + index, pages)
                self._storage.restore(group.index, pages, tensors)
        except BaseException:  # the copy needs device memory, which a cache that swaps may lack
            for group in ledger.groups:
                ledger.give_back(group, row, 0, len(ledger.pages(group, row)))
            raise
        del self.saved[row]
        ledger.state[row] = Ledger.READY
