"""Moving a request's pages and recurrent state to host memory and back."""

from typing import NamedTuple

import torch

from attnmux.arrays import Ints
from attnmux.kvcache.ledger import READY, SWAPPED, Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.states import ZERO_SLOT
from attnmux.kvcache.storage import STATES, Storage
from attnmux.kvcache.tables import RELEASED


class _Saved(NamedTuple):
    """One request's pages in one layer group, or its slots of recurrent state."""

    indices: Ints  # in the request's table or history, which may have gaps
    tensors: list[torch.Tensor]


class _SavedRequest(NamedTuple):
    groups: list[_Saved]
    states: _Saved | None


def swap_out(ledger: Ledger, storage: Storage, record: int) -> None:
    """Copies a request's pages and recurrent state to the host, and lets go of them."""
    groups = []
    for group in ledger.groups:
        pages = ledger.pages(group, record)
        indices = (pages != RELEASED).nonzero()[0]
        groups.append(_Saved(indices, storage.save(group.index, pages[indices])))
    states = None
    if ledger.states is not None:
        history = ledger.states.histories[record]
        indices = (history != ZERO_SLOT).nonzero()[0]
        states = _Saved(indices, storage.save(STATES, history[indices]))

    def change() -> None:
        ledger.swapped[record] = _SavedRequest(groups, states)
        ledger.state[record] = SWAPPED
        ledger.touch(record)
        _give_back_all(ledger, record)

    ledger.atomically(change, repair=change)


def swap_in(ledger: Ledger, storage: Storage, prefixes: PrefixIndex, record: int) -> None:
    """Copies a swapped request into pages and slots of its own, and offers those to the prefix index."""
    saved: _SavedRequest = ledger.swapped[record]
    for group in ledger.groups:
        group.require(len(saved.groups[group.index].indices))
    if ledger.states is not None and saved.states is not None:
        ledger.states.require(len(saved.states.indices))

    def change() -> None:
        for group, (indices, tensors) in zip(ledger.groups, saved.groups, strict=True):
            pages = group.pool.take(len(indices))
            group.tables.write(group.tables.start[record] + indices, pages)
            storage.restore(group.index, pages, tensors)
        if ledger.states is not None and saved.states is not None:
            slots = ledger.states.pool.take(len(saved.states.indices))
            ledger.states.histories[record, saved.states.indices] = slots
            storage.restore(STATES, slots, saved.states.tensors)
        ledger.state[record] = READY
        settle()

    def settle() -> None:
        if ledger.state[record] == READY:
            ledger.swapped.pop(record, None)
            ledger.joints[record] = 0
            prefixes.republish(record)
        else:  # The copy needs device memory, which a cache that swaps may lack.
            _give_back_all(ledger, record)

    ledger.atomically(change, repair=settle)


def _give_back_all(ledger: Ledger, record: int) -> None:
    for group in ledger.groups:
        group.give_back(record, 0, ledger.num_pages(record))
    if ledger.states is not None:
        ledger.states.clear(record)
