"""Rebuilding beams token by token, from a `cache_indirection`."""

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import LayerGroup, Ledger
from attnmux.kvcache.tables import RELEASED


def gather_beams(ledger: Ledger, rows: Ints, indirection: Ints) -> None:
    """Token `t` of beam `rows[r, b]` becomes that of beam `rows[r, indirection[r, b, t]]`.

    A page whose tokens all come from one page is shared. Only the others are assembled by copying.
    """
    lengths = ledger.tokens[rows]
    if (lengths != lengths[:, :1]).any() or ledger.context_len[rows].any():
        raise InvalidInputError("cache_indirection needs the beams of a request equally long, and on one rank")
    if indirection.shape[2] < lengths.max():
        raise InvalidInputError(
            f"cache_indirection has {indirection.shape[2]} tokens, expected {lengths.max()} or more"
        )
    holders = [each[:, :length] for each, length in zip(indirection, lengths[:, 0], strict=True)]
    if any(((each < 0) | (each >= rows.shape[1])).any() for each in holders):
        raise InvalidInputError(f"cache_indirection must name beams from 0 to {rows.shape[1] - 1}")
    work = [
        [_Rebuild(ledger, group, beams, each) for beams, each in zip(rows, holders, strict=True)]
        for group in ledger.groups
    ]
    for group, rebuilds in zip(ledger.groups, work, strict=True):
        group.require(sum(int(rebuild.mixed.sum()) for rebuild in rebuilds))
    rebuilds = [rebuild for each in work for rebuild in each]
    try:
        for rebuild in rebuilds:
            rebuild.assemble()
        for rebuild in rebuilds:
            rebuild.switch()
    finally:  # if a copy has failed, no table has changed
        for rebuild in rebuilds:
            rebuild.release()
    ledger.touch(rows)


class _Rebuild:
    """One request's beams in one layer group."""

    def __init__(self, ledger: Ledger, group: LayerGroup, rows: Ints, holders: Ints) -> None:
        self._ledger, self._group, self._rows = ledger, group, rows
        size, self._length = ledger.page_size, holders.shape[1]
        self._old = np.stack([ledger.pages(group, row) for row in rows])
        self._tokens = np.arange(ceil_div(self._length, size) * size).reshape(-1, size)
        filled = np.minimum(self._tokens, self._length - 1)
        self._sources = self._old[holders[:, filled], filled // size]  # [beams, pages, page size]
        self._released = (self._old == RELEASED).any(0)
        self.mixed = (self._sources != self._sources[..., :1]).any(-1) & ~self._released
        self._assembled = np.zeros(0, np.int32)

    def assemble(self) -> None:
        size = self._ledger.page_size
        self._assembled = assembled = self._group.pool.take(int(self.mixed.sum()))
        tokens = self._tokens[self.mixed.nonzero()[1]]
        sources, targets = (pages * size + tokens % size for pages in (self._sources[self.mixed], assembled[:, None]))
        self._ledger.copy_slots([(self._group.index, sources[tokens < self._length], targets[tokens < self._length])])

    def switch(self) -> None:
        ledger, group = self._ledger, self._group
        new = np.where(self._released, RELEASED, self._sources[..., 0])
        new[self.mixed] = self._assembled
        for row, pages in zip(self._rows, new, strict=True):
            ledger.share(group, row, pages)
        for pages in self._old:
            group.pool.release(pages[pages != RELEASED])
        group.released[self._rows] = group.released[self._rows].max()

    def release(self) -> None:
        self._group.pool.release(self._assembled)
