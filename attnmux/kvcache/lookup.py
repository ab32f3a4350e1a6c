"""Finding the published pages, and the recurrent state, that a prompt can start from. It changes nothing."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from attnmux.arrays import Bools, Ints, indptr
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.pool import PagePool, PublishedPage
from attnmux.kvcache.provenance import Provenance, agreed_length
from attnmux.kvcache.tables import RELEASED
from attnmux.kvcache.trail import Trail


def on_host(page: Any) -> Any:
    """How a hit names a page of the host tier: by a number below RELEASED. It is its own inverse, and takes arrays."""
    return RELEASED - 1 - page


class Hit(NamedTuple):
    """The cached pages that a prompt can start from."""

    trail: Trail  # of the whole prompt
    length: int  # the tokens that the pages hold
    tables: Ints  # [layer groups, pages], with RELEASED where a windowed group has no page; see also `on_host`
    previous: Ints  # for each of those pages, the one that it was written after; see `Ledger.joints`
    snapshot: int | None  # the slot of the recurrent state after those tokens, if the cache has state
    provenance: Provenance | None  # under which all of the pages are right, if there are any
    proof: int  # the number of the last proof that they depend on


def look_up(ledger: Ledger, prompt: Trail) -> Hit:
    """Follows a prompt's keys for as long as their pages are published and have one provenance."""
    trail = replace(prompt, digests=prompt.digests[:1])
    chain = _Chain(ledger)
    for _ in range(trail.reusable_pages):
        key = trail.next_key()
        if not chain.extend(key):
            break
        trail.pass_page(key)
    tables = np.array(chain.pages, np.int32).reshape(-1, len(ledger.groups)).T
    counts = _usable_counts(ledger, trail, tables).nonzero()[0].tolist()
    count = counts[-1]
    snapshot = None
    proof = 0
    if ledger.states is not None and count:
        # A request that has to compute some of these pages again leaves a snapshot there for the next one.
        trail.branches |= {count * ledger.page_size}
        count, entry = _last_snapshot(ledger.states.pool, trail, counts, chain)
        if entry is not None:
            snapshot = entry.page
            proof = entry.proof
    trail.step_back(count * ledger.page_size)
    return Hit(
        trail=trail,
        length=count * ledger.page_size,
        tables=tables[:, :count],
        previous=np.array(chain.previous, np.int32).reshape(-1, len(ledger.groups)).T[:, :count],
        snapshot=snapshot,
        provenance=chain.provenance,
        proof=max([proof, *chain.proofs[:count]]),
    )


def _usable_counts(ledger: Ledger, trail: Trail, tables: Ints) -> Bools:
    """Whether a request can start from each count of a chain's pages. A window needs its sinks and its last pages."""
    counts = np.arange(tables.shape[1] + 1)
    lengths = counts * ledger.page_size
    usable = np.ones(len(counts), bool)
    for group, table in zip(ledger.groups, tables, strict=True):
        if group.window:
            missing_before = np.concatenate([[0], np.cumsum(table == RELEASED)])
            usable &= missing_before == missing_before[group.first_page_kept(lengths)]
            usable &= missing_before[np.minimum(counts, group.sink_pages)] == 0
        if group.pool.host is not None:
            usable &= _pages_to_take(group, table, counts) <= group.pool.available
    for span in trail.prompt.spans:
        usable &= (lengths <= span.start) | (lengths >= span.end)
    return usable


def _pages_to_take(group: LayerGroup, table: Ints, counts: Ints) -> Ints:
    """How many of the pool's available pages a hit of each length uses up: idle ones, and those that it restores."""
    is_taken = table < RELEASED
    is_taken[table >= 0] = group.pool.refs[table[table >= 0]] == 0
    taken_before = indptr(is_taken.astype(np.int64))
    sinks_end = np.minimum(counts, group.sink_pages)
    first_kept = np.maximum(group.first_page_kept(counts * group.page_size), sinks_end)
    taken: Ints = taken_before - taken_before[first_kept] + taken_before[sinks_end]
    return taken


def _find(pool: PagePool, key: bytes) -> PublishedPage | None:
    """The entry with this key on the device, or else on the host."""
    entry = pool.published.get(key)
    if entry is None and (entry := pool.find_on_host(key)):
        return PublishedPage(on_host(entry.page), entry.provenance, entry.proof, RELEASED)
    return entry


def _last_snapshot(
    pool: PagePool, trail: Trail, counts: list[int], chain: "_Chain"
) -> tuple[int, PublishedPage | None]:
    """The largest of these counts of pages that has a published state which goes with the chain, and that state."""
    for count in reversed(counts):
        entry = _find(pool, trail.digests[count])
        if entry is None or (entry.page < RELEASED and not pool.available):
            continue
        if chain.agrees_with(entry.provenance, count * trail.page_size):
            return count, entry
    return 0, None


class _Chain:
    """Published pages that follow one another, and are all right under the provenance of the latest.

    Several requests may have written them, under rules that differ only where it had no effect yet.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.pages: list[int] = []  # by index, then by layer group
        self.previous: list[int] = []  # likewise
        self.proofs: list[int] = []  # by index
        self.provenance: Provenance | None = None
        self._ledger = ledger
        self._length = 0  # the tokens up to the end of the latest page

    def agrees_with(self, provenance: Provenance, length: int) -> bool:
        """Whether so many leading tokens get the same keys under this provenance as under the chain's."""
        return self.provenance is None or length <= agreed_length(self.provenance, provenance)

    def extend(self, key: bytes) -> bool:
        """Adds each group's page with this key, if the chain can go on."""
        index = len(self.proofs)
        pages = []
        previous = []
        proof = 0
        for group in self._ledger.groups:
            entry = _find(group.pool, key)
            if entry is None:
                if not group.window:
                    return False
                pages.append(RELEASED)
                previous.append(RELEASED)
                continue
            if entry.provenance is not self.provenance:
                if not self.agrees_with(entry.provenance, self._length):
                    return False
                self.provenance = entry.provenance
            self._length = (index + 1) * group.page_size
            pages.append(entry.page)
            previous.append(entry.previous)
            proof = max(proof, entry.proof)
        self.pages += pages
        self.previous += previous
        self.proofs.append(proof)
        return True
