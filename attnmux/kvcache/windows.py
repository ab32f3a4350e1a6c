"""Letting go of the pages that have left a window, and asking what a request still holds after that."""

import numpy as np

from attnmux.arrays import Bools, Ints
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ledger import Ledger


def release(ledger: Ledger, group: LayerGroup, record: int, first: int, last: int) -> None:
    """Lets go of the pages at the indices `[first, last)`, which no later token of the request can see."""
    ledger.touch(record)
    group.give_back(record, first, last)
    group.released[record] = last


def release_unseen(ledger: Ledger, records: Ints) -> None:
    """Lets go of the pages that have left their group's window. Contexts that are split across ranks keep all."""
    if ledger.stripes is not None:
        return
    for group in ledger.groups:
        if group.window:
            first = np.maximum(group.released[records], group.sink_pages)
            last = group.first_page_kept(ledger.tokens[records])
            for i in ((last > first) & (ledger.context_len[records] == 0)).nonzero()[0]:
                release(ledger, group, records[i], first[i], last[i])


def has_history(ledger: Ledger, records: Ints, positions: Ints) -> Bools:
    """Whether each record still holds all that a token at its position can see."""
    held = np.ones(len(records), bool)
    for group in ledger.groups:
        if group.window:
            first_seen = np.maximum(group.first_page_seen(positions), group.sink_pages)
            among_sinks = positions <= group.sink_pages * ledger.page_size
            held &= (group.released[records] <= first_seen) | among_sinks
            if not group.holes:
                continue
            for i in np.isin(records, list(group.holes)).nonzero()[0]:
                hole = group.holes[records.item(i)]
                held[i] &= positions[i] <= hole.start or positions[i] - group.window + 1 >= hole.end
    held |= ledger.context_len[records] > 0
    return held


def holds_from(ledger: Ledger, record: int, position: int) -> bool:
    """Whether no window has released a page of the record from this position on."""
    if any(position < group.holes[record].end for group in ledger.groups if record in group.holes):
        return False
    index = position // ledger.page_size
    return all(group.released[record] <= max(index, group.sink_pages) for group in ledger.groups)
