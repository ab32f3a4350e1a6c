"""A step as the cache sees it: pages are taken, and then kept or handed back."""

from typing import Any

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.kvcache.ledger import Requests
from attnmux.kvcache.provenance import StepReport


class Transaction:
    """Room for some requests to grow. Building one changes nothing, so build it before the `try` that ends it.

    Whatever exception interrupts `begin`, `commit` or `rollback`, the call has happened or it has not, and it may be
    repeated. An interrupt can arrive before `rollback` has started, so a careful caller calls it again in a `finally`.

    Attributes:
        requests: The step's requests. After `begin`, those that were new have records too.
    """

    def __init__(self, manager: Any, requests: Requests, tokens: Ints, slots: Ints) -> None:
        self.requests = requests
        self._manager, self._tokens, self._slots = manager, tokens, slots
        self._reservation: Any = None
        self.committed = False

    def begin(self) -> None:
        """Creates the new requests and takes the pages. If it raises, such as OutOfPagesError, nothing has changed."""
        self._reservation = self._manager._reserve(*self.requests, self._tokens, self._slots)
        self.requests = Requests(self.requests.ids, self._reservation.rows)

    def commit(self, report: StepReport) -> None:
        """Keeps the step's tokens and publishes what the report allows. Does nothing unless the step is open."""
        manager, ledger, held = self._manager, self._manager._ledger, self.requests.records
        if self._reservation is None or ledger.closed:
            return
        assumed = manager.mapping.cp_config if manager.mapping else None
        rules = [write[1] for write in report.writes]
        reusable: Any = bool(rules) and not report.shard and all(r.publishes and r.star == assumed for r in rules)
        if assumed and reusable:
            reusable = np.arange(len(held)) < report.num_contexts
        paths = bool(rules) and not assumed and all(rule.publishes_paths for rule in rules)
        if shard := report.shard:
            ledger.context_len[held], ledger.remote_tail[held] = shard.context_lens[: len(held)], not shard.stores_tail
        manager._commit(self._reservation, self._tokens, reusable, paths)
        self._reservation, self.committed = None, True
        if shard:
            anchor_pages = ceil_div(shard.anchor_lens[: len(held)], ledger.page_size)
            anchor_pages[: report.num_contexts] = 0
            for group in ledger.groups:
                for i in (anchor_pages > group.released[held]).nonzero()[0]:
                    ledger.release(group, held[i], 0, anchor_pages[i])

    def rollback(self) -> None:
        """Hands the pages back and forgets the new requests. Does nothing unless the step is open."""
        if self._reservation is not None and not self._manager._ledger.closed:
            self._reservation.rollback()
            self._reservation = None
