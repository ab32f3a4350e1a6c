"""`step()` as a transaction: it takes pages, loads the step, and in the end commits or rolls back.

An exception can arrive between any two instructions, from Ctrl-C or another signal. The cache makes each of its own
begin, commit and rollback atomic. This file makes sure that a step gets to its end, alike in both caches if it has two:
`close` may be repeated from any point, and `block.py` sees to it that it is called until it has run through.
"""

import weakref
from contextlib import suppress

from attnmux.errors import InvalidInputError
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.provenance import ShardReport, StepReport
from attnmux.kvcache.transaction import Transaction
from attnmux.kvcache.views import RequestTables
from attnmux.metadata.batch import Batch, KVCacheParams
from attnmux.metadata.core import MetadataCore
from attnmux.metadata.cross import check_encoders, cross_batch, no_new_keys
from attnmux.metadata.placing import find_requests, place_in_cache, place_without_cache, unload
from attnmux.metadata.rows import Rows

_NO_REPORT = StepReport()


class _Part:
    """One metadata object's share of a step.

    Attributes:
        pages: Its transaction in the cache, if it has one and has come so far.
        report: What it tells the cache when it commits.
    """

    def __init__(self, core: MetadataCore) -> None:
        self.core = core
        self.pages: Transaction | None = None
        self.report = _NO_REPORT


class StepTransaction:
    """One `step()` of a metadata object, and of the cross-attention metadata that it carries."""

    def __init__(self, core: MetadataCore, cross: MetadataCore | None) -> None:
        self._core = core
        self._cross = cross
        self._parts: list[_Part] = []
        self._committed = False
        self._owner: weakref.ref[object] | None = None

    def begin(self, batch: Batch, owner: object) -> None:
        """Takes the pages and loads the step. If `owner` is dropped before `close` has finished, it is closed then."""
        self._owner = weakref.ref(owner, self._owner_dropped)
        del owner  # A traceback keeps this frame, which must not keep the owner alive.
        if self._cross is None:
            self._begin_part(self._core, batch)
        else:
            self._begin_part(self._core, batch._replace(seq_lens_kv=None), batch)
            self._begin_part(self._cross, cross_batch(batch))

    def commit(self) -> None:
        """Keeps the step's tokens. The reports come first, so that a failure to make one commits nothing."""
        for part in self._parts:
            part.report = _report(part.core)
        self._commit_parts()

    def close(self) -> None:
        """Ends the step. It finishes a commit that any cache has made, and otherwise rolls back."""
        if not self._committed:
            if any(part.pages is not None and part.pages.committed for part in self._parts):
                self._commit_parts()
            else:
                self._roll_back()

        problem = "its step has ended; enter step() again" if self._committed else "the last step failed"
        for part in self._parts:
            if part.core.transaction is self:
                part.core.invalidate(problem)
                part.core.transaction = None
        if not self._committed:
            for part in self._parts:
                if part.core.transaction is None and not part.core.is_prepared:
                    unload(part.core)
        self._owner = None  # This cancels the callback, so an ordinary step runs no finalizer that could eat a signal.

    def close_if_abandoned(self) -> None:
        """Closes a step whose owner is gone. That is needed only if a second interrupt has stopped the callback."""
        if self._owner is not None and self._owner() is None:
            self.close()

    def _owner_dropped(self, _: object) -> None:
        with suppress(Exception):  # A callback cannot raise, and the error that ended the step is on its way already.
            self.close()

    def _begin_part(self, core: MetadataCore, batch: Batch, with_cross: Batch | None = None) -> None:
        """`with_cross` is the caller's whole batch, if this part carries a cross-attention step."""
        if core.is_stepping():
            raise InvalidInputError("this metadata is already inside step(); use another for an overlapping batch")
        part = _Part(core)
        self._parts.append(part)
        core.transaction = self
        core.start_step()

        manager = core.manager
        seq_lens_kv = batch.seq_lens_kv
        if seq_lens_kv is None and with_cross is None and manager and manager.cache_type == CacheType.CROSS:
            seq_lens_kv = no_new_keys(batch.seq_lens)
        rows = Rows(batch.seq_lens, seq_lens_kv, batch.num_contexts, batch.num_queries)
        tables = None
        state = None
        if manager is None:
            place_without_cache(core, rows, batch)
        else:
            requests = find_requests(manager, batch.request_ids, rows, known=False)
            place_in_cache(core, manager, rows, manager.core.lengths(requests), batch, requests)
            cross_manager = self._cross_manager()
            if with_cross is not None and cross_manager is not None:
                check_encoders(manager.core, cross_manager.core, requests, with_cross.seq_lens_kv)
            part.pages = manager.core.transaction(requests, rows.totals[: rows.num_real], rows.slots[: rows.num_real])
            if rows.given_spans:
                part.pages.note_spans(rows.given_spans)
            part.pages.begin()
            state = part.pages.state
            if state is not None and core.shape is not None:  # A replay cannot ask for itself.
                state.ask()
            tables = manager.core.tables(part.pages.requests, rows.count)
            core.had_given_tables = False

        core.step_batch = Batch(
            batch.seq_lens,
            seq_lens_kv,
            batch.num_contexts,
            batch.num_queries,
            batch.request_ids,
            batch.prompt_lens,
            batch.position_ids,
            KVCacheParams(manager is not None, rows.cached[: rows.num_real]),
            batch.bidirectional_spans,
        )
        core.load(rows, tables, batch.position_ids, state)
        if core.resources.log.stamps is not None:
            core.resources.log.stamps.clear()

    def _commit_parts(self) -> None:
        for part in self._parts:
            if part.pages is not None:
                part.pages.commit(part.report)
        if self._cross is not None:
            self._pair_requests()
        self._committed = True

    def _roll_back(self) -> None:
        for part in reversed(self._parts):
            if part.pages is not None:
                part.pages.rollback()

    def _pair_requests(self) -> None:
        manager = self._core.manager
        cross_manager = self._cross_manager()
        pages = self._parts[0].pages
        if manager is not None and cross_manager is not None and pages is not None and pages.committed:
            manager.core.pair(cross_manager.core, pages.requests.ids)

    def _cross_manager(self) -> KVCacheManager | None:
        if self._cross is None or self._cross.manager is self._core.manager:
            return None
        return self._cross.manager


def _report(core: MetadataCore) -> StepReport:
    """What the cache must know of a step beyond its lengths: which layers ran, and where a split context is stored."""
    manager = core.manager
    if manager is None or manager.core.closed:
        return _NO_REPORT
    step = core.latest_step()
    rows = step.rows
    is_graph = core.shape is not None
    if is_graph and isinstance(step.tables, RequestTables) and not manager.core.reuses_prefixes:
        # Without a prefix cache, no stamps tell beforehand which calls a graph has captured.
        manager.core.check_replay(step.tables.reused_prefixes(rows.cached))
    num_contexts = rows.num_contexts or 0
    if rows.shard:
        shard = ShardReport(rows.shard.context_lens, rows.shard.share.anchor, rows.shard.stores_tail)
        return StepReport(num_contexts=num_contexts, shard=shard)
    if step.state is not None and not step.state.was_asked_for:
        return StepReport(skips_state=True)
    if not manager.core.reuses_prefixes:
        return _NO_REPORT

    log = core.resources.log
    writes = log.writes()
    proof = None
    if log.stamps is not None and log.stamps.has_captures:
        core.resources.streams.enter()
        writes, proof = log.stamps.testify(writes)
    return StepReport(writes, num_contexts, proof=proof)
