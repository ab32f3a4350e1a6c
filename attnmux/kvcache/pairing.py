"""Keeping a self-attention cache and a cross cache from disagreeing about which request an id names.

A request draws a lineage when it is created, and its forks inherit it. When a request steps in both caches, the cross
cache notes that lineage. An id that is freed only in the self cache comes back with another.
"""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ids import RequestId, Requests
from attnmux.kvcache.ledger import Ledger


class Identities(NamedTuple):
    """Which requests some ids name in one cache."""

    ids: list[RequestId]
    cache_serial: int
    lineages: Ints  # 0 for an id that is not in the cache


class Pairing:
    """One cache's side. The self cache identifies its requests, and the cross cache checks and notes them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def identify(self, requests: Requests) -> Identities:
        """Which requests these are, beyond their ids."""
        return Identities(requests.ids, self._ledger.serial, self._ledger.lineage[requests.records])

    def check(self, partners: Identities) -> None:
        """Raises InvalidInputError if this cache holds the encoder keys of an earlier request with one of the ids."""
        ledger = self._ledger
        records = ledger.find(partners.ids, known=False).records
        paired = ledger.partner_cache[records] == partners.cache_serial
        stale = paired & (ledger.partner_lineage[records] != partners.lineages)
        if np.count_nonzero(stale):
            raise InvalidInputError(
                f"request {partners.ids[stale.argmax()]!r} was freed and used again, but the cross cache still holds "
                "the earlier request's encoder keys: free it there too. To decode again over the same encoder, "
                "rewind the request instead of freeing it"
            )

    def note(self, partners: Identities) -> None:
        """Notes whose encoder keys this cache holds under the ids."""
        ledger = self._ledger
        records = ledger.find(partners.ids, known=False).records
        has_keys = ledger.tokens[records] > 0
        # The lineage goes first, so that an interrupt cannot leave a pair with a wrong one.
        ledger.partner_lineage[records[has_keys]] = partners.lineages[has_keys]
        ledger.partner_cache[records[has_keys]] = partners.cache_serial
