"""A step as the cache sees it: pages are taken, and then kept or handed back."""

from collections.abc import Iterable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.kvcache import windows
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import Requests
from attnmux.kvcache.ledger import READY, STEPPING, Ledger
from attnmux.kvcache.prompt import Span
from attnmux.kvcache.provenance import ShardReport, StepReport
from attnmux.kvcache.publishing import Advance, Publisher
from attnmux.kvcache.state_step import StateStep
from attnmux.kvcache.storage import Move, Storage


class _Phase(Enum):
    NEW = auto()
    OPEN = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()


class _SharedPages(NamedTuple):
    """The partly filled pages of one layer group that a step would write to while others read them."""

    rows: Ints  # Each of these rows has one such page, its last.
    pages: Ints


class Transaction:
    """Room for some requests to grow. Building one changes nothing, so build it before the `try` that ends it.

    Whatever exception interrupts `begin`, `commit` or `rollback`, the call has happened or it has not, and it may be
    repeated. An interrupt can arrive before `rollback` has started, so a careful caller calls it again in a `finally`.

    Attributes:
        requests: The step's requests. After `begin`, those that were new have records too.
        state: The slots of recurrent state that it reads and writes, or None if the cache has no state.
    """

    def __init__(
        self,
        ledger: Ledger,
        storage: Storage,
        publisher: Publisher,
        requests: Requests,
        tokens: Ints,
        slots: Ints,
        state: StateStep | None,
    ) -> None:
        ledger.check_ready(requests)
        self.requests = requests
        self.state = state
        self._short_rows: list[int] = []  # those that commit only some of their tokens
        self._spans: dict[int, list[Span]] = {}  # by row
        self._ledger = ledger
        self._storage = storage
        self._publisher = publisher
        self._phase = _Phase.NEW
        self._records_before = requests.records
        self._tokens = tokens
        self._slots = slots
        self._slots_before = ledger.slots[requests.records]
        self._pages_before = ceil_div(self._slots_before, ledger.page_size)
        self._growth = ceil_div(slots, ledger.page_size) - self._pages_before
        self._num_new_pages = int(np.add.reduce(self._growth))
        self._may_copy = bool(np.count_nonzero(ledger.shared_tail[requests.records]))
        self._shared = [self._find_shared_pages(group) for group in ledger.groups]

    @property
    def committed(self) -> bool:
        """Whether the step's tokens were kept. Ask it after an exception in `commit`."""
        self._ledger.recover()
        return self._phase is _Phase.COMMITTED

    def fits(self) -> bool:
        """Whether `begin` would find the pages, and the slots of state."""
        if self.state is not None and self.state.num_needed > self.state.table.pool.available:
            return False
        return all(self._pages_needed(group) <= group.pool.available for group in self._ledger.groups)

    def note_spans(self, spans: Iterable[tuple[int, int, int]]) -> None:
        """Takes the row, the start and the end of each of the step's bidirectional spans. Call it before `begin`.

        Raises:
            InvalidInputError: A row's reused prefix was computed without one of them.
        """
        for row, start, end in spans:
            if end - start > 1:  # A single token sees itself anyway.
                self._spans.setdefault(row, []).append(Span(start, end))
        self._publisher.check_spans(self.requests.records, self._spans)

    def begin(self) -> None:
        """Creates the new requests and takes the pages. Does nothing if the step has begun already.

        Raises:
            OutOfPagesError: A pool has too few pages. Nothing has changed.
        """
        if self._phase is _Phase.NEW:
            self._require_pages()
            self._ledger.atomically(self._open, repair=self._undo)

    def commit(self, report: StepReport) -> None:
        """Keeps the step's tokens and publishes what the report allows. Does nothing unless the step is open."""
        if self._is_open():
            if self._ledger.to_keep:
                self._cut_short()
            advances = self._publisher.plan(report, self.requests.records, self._tokens, self._spans)
            keep = partial(self._keep, report, advances)
            self._ledger.atomically(keep, repair=keep)

    def rollback(self) -> None:
        """Hands the pages back and forgets the new requests. Does nothing unless the step is open."""
        if self._is_open():
            self._ledger.atomically(self._undo, repair=self._undo)

    def extend(self) -> None:
        """Begins and keeps the tokens in one go, before any layer writes them. It neither publishes nor releases."""

        def change() -> None:
            self._open()
            self._keep_tokens()

        def repair() -> None:
            if self._phase is _Phase.COMMITTED:
                self._keep_tokens()
            else:
                self._undo()

        self._require_pages()
        self._ledger.atomically(change, repair)

    def _is_open(self) -> bool:
        self._ledger.recover()
        return self._phase is _Phase.OPEN and not self._ledger.closed

    # Counting

    def _require_pages(self) -> None:
        for group in self._ledger.groups:
            group.require(self._pages_needed(group))
        if self.state is not None:
            self.state.table.require(self.state.num_needed)

    def _pages_needed(self, group: LayerGroup) -> int:
        shared = self._shared[group.index]
        if shared is None:
            return self._num_new_pages
        return self._num_new_pages + len(shared.rows)

    def _find_shared_pages(self, group: LayerGroup) -> _SharedPages | None:
        """The pages that must be copied before the step writes to them, or None if there are none."""
        if not self._may_copy:
            return None
        ends_in_mid_page = self._slots_before % group.page_size > 0
        rows = (ends_in_mid_page & (self._slots > self._slots_before)).nonzero()[0]
        pages = group.pages_at(self.requests.records[rows], self._pages_before[rows] - 1)
        shared = group.pool.is_shared(pages).nonzero()[0]
        if not len(shared):
            return None
        if len(shared) > 1:
            # When all the holders of a page write, one may stay. It must be the longest: it writes past the others'
            # tokens, which a rollback gives back to them.
            shared = shared[np.lexsort((-self._slots_before[rows[shared]], pages[shared]))]
            distinct, longest, num_writers = np.unique(pages[shared], return_index=True, return_counts=True)
            one_stays = (num_writers == group.pool.refs[distinct]) & ~group.pool.is_published(distinct)
            shared = np.sort(np.delete(shared, longest[one_stays]))
        return _SharedPages(rows[shared], pages[shared])

    # Beginning

    def _open(self) -> None:
        ledger = self._ledger
        self._phase = _Phase.OPEN
        if np.count_nonzero(self._records_before) < len(self._records_before):
            self._create_requests()
        for group, shared in zip(ledger.groups, self._shared, strict=True):
            if shared is not None:
                self._copy_shared_pages(group, shared)
            if self._num_new_pages:
                self._append_pages(group)
        if self.state is not None:
            self.state.begin(self.requests.records)
        ledger.slots[self.requests.records] = self._slots
        ledger.state[self.requests.records] = STEPPING

    def _create_requests(self) -> None:
        ids = self.requests.ids
        records = self._records_before.copy()
        created = {}
        for row in (records == 0).nonzero()[0]:
            created[ids[row]] = self._ledger.new_record()
            records[row] = created[ids[row]]
        self._ledger.bind(created)
        self.requests = Requests(ids, records)

    def _copy_shared_pages(self, group: LayerGroup, shared: _SharedPages) -> None:
        size = group.page_size
        copies = group.pool.take(len(shared.rows))
        filled = self._slots_before[shared.rows] % size
        move = Move(group.index, ranges(shared.pages * size, filled), ranges(copies * size, filled))
        self._storage.copy_slots([move])
        self._ledger.touch(self.requests.records[shared.rows])
        group.replaced[self] = shared.pages
        group.tables.write(self._last_entries(group, shared.rows), copies)

    def _append_pages(self, group: LayerGroup) -> None:
        rows = self._growth.nonzero()[0]
        records = self.requests.records[rows]
        had = self._pages_before[rows]
        growth = self._growth[rows]
        group.tables.make_room(records, had + growth)
        where = group.tables.start[records] + had
        if self._num_new_pages > len(rows):  # In decode, no row gains more than one page.
            where = ranges(where, growth)
        group.tables.write(where, group.pool.take(self._num_new_pages))

    def _last_entries(self, group: LayerGroup, rows: Ints) -> Ints:
        """Where the tables name the pages that were the last of these rows before the step."""
        entries: Ints = group.tables.start[self.requests.records[rows]] + self._pages_before[rows] - 1
        return entries

    # Ending. Both ways are safe to repeat from any point.

    def _cut_short(self) -> None:
        """Lowers the lengths that will be committed to those that `CacheCore.keep_only` was given."""
        to_keep = self._ledger.to_keep
        records = self.requests.records.tolist()
        self._short_rows = [row for row, record in enumerate(records) if record in to_keep]
        self._tokens = self._tokens.copy()
        for row in self._short_rows:
            self._tokens[row] = to_keep[records[row]]

    def _keep(self, report: StepReport, advances: list[Advance]) -> None:
        self._keep_tokens()
        for row in self._short_rows:
            self._ledger.truncate(self.requests.records[row], self._tokens[row])
            self._ledger.to_keep.pop(self.requests.records.item(row), None)
        if self.state is not None:
            self.state.keep(report.skips_state)
        for advance in advances:
            self._publisher.apply(advance)
        if self.state is not None:
            self.state.publish()
            self.state.end()
        if report.shard is None:
            windows.release_unseen(self._ledger, self.requests.records)
        else:  # Windows would release pages by positions that are not this rank's.
            self._keep_shard(report.shard, report.num_contexts)

    def _keep_tokens(self) -> None:
        ledger = self._ledger
        self._phase = _Phase.COMMITTED
        ledger.tokens[self.requests.records] = self._tokens
        ledger.state[self.requests.records] = READY
        if self._may_copy:
            ledger.shared_tail[self.requests.records[self._slots > self._slots_before]] = 0
        for group in ledger.groups:
            if self in group.replaced:
                group.pool.release_each(group.replaced.pop(self))

    def _keep_shard(self, shard: ShardReport, num_contexts: int) -> None:
        """Notes how the contexts are split. The anchor's copy serves only the context, so the first query drops it."""
        ledger = self._ledger
        records = self.requests.records
        ledger.context_len[records] = shard.context_lens[: len(records)]
        ledger.remote_tail[records] = not shard.stores_tail
        anchor_pages = ceil_div(shard.anchor_lens[: len(records)], ledger.page_size)
        anchor_pages[:num_contexts] = 0
        for group in ledger.groups:
            for row in (anchor_pages > group.released[records]).nonzero()[0]:
                windows.release(ledger, group, records[row], 0, anchor_pages[row])

    def _undo(self) -> None:
        ledger = self._ledger
        self._phase = _Phase.ROLLED_BACK
        records = self.requests.records
        ledger.touch(records[records > 0])
        # An interrupted `begin` has not raised `slots`, and the pages that it took are free again already.
        gained = ceil_div(ledger.slots[records], ledger.page_size) - self._pages_before
        for group, shared in zip(ledger.groups, self._shared, strict=True):
            group.give_back_entries(ranges(group.tables.start[records] + self._pages_before, gained))
            if shared is not None and self in group.replaced:
                self._restore_shared_pages(group, shared)
        if self.state is not None:
            self.state.end()
        for record in ledger.to_keep.keys() & records.tolist():
            del ledger.to_keep[record]
        ledger.slots[records] = self._slots_before
        ledger.state[records] = READY
        for row in (self._records_before == 0).nonzero()[0]:
            if self.requests.ids[row] in ledger.records:
                ledger.remove(self.requests.ids[row])

    def _restore_shared_pages(self, group: LayerGroup, shared: _SharedPages) -> None:
        where = self._last_entries(group, shared.rows)
        copies = group.tables.entries[where]
        group.tables.write(where, shared.pages)
        del group.replaced[self]
        group.pool.release_each(copies)
