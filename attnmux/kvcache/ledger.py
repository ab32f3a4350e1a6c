"""Which request holds which pages, and how a change to that survives an interrupt. It touches no tensor.

Each request has a record: one index into the ledger's columns, dicts and page tables. Those records, the map from ids
to them, and each pool's published pages are the facts. Reference counts, free lists and spare records only follow from
the facts. Every change runs under `Ledger.atomically`, which derives them anew if an exception cuts the change short.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.errors import AttnmuxError, InvalidInputError
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import RequestId, Requests, as_distinct_ids, as_id_list, as_request_id
from attnmux.kvcache.states import StateTable
from attnmux.kvcache.tables import RELEASED, grown
from attnmux.kvcache.trail import Trail
from attnmux.parallel.stripes import Stripes

# The states of a request.
READY = 0
STEPPING = 1
SWAPPED = 2

# The columns that describe a request's tokens, and that a fork therefore copies.
_HISTORY = (
    "tokens",
    "slots",
    "context_len",
    "remote_tail",
    "trusted",
    "provenance",
    "proof",
    "tree_end",
    "reused",
    "spans_end",
    "loaded",
    "loaded_provenance",
)
# The columns that match a request with its twin in another cache; see `pairing.py`.
_PAIRING = ("lineage", "partner_cache", "partner_lineage")
_COLUMNS = (*_HISTORY, *_PAIRING, "joints", "shared_tail", "state")
_FIRST_CAPACITY = 64
_serials = itertools.count(1)


class _Lookup(NamedTuple):
    """The last list of ids that was found whole."""

    types: list[type]  # of the ids as they were given, since 1.0 and True also equal 1
    requests: Requests


def _no_repair() -> None:
    """Serves a change whose facts are consistent after each of its writes."""


class Ledger:
    """The records of all requests. Record 0 stays empty, and stands for a padding row or a request not yet known.

    A page follows the same page in every table that has it, except at that table's joints. Those arise where a prefix
    hit, or a beam, strings together pages of different writers. So two tables that have the same page at some index,
    and before each of their joints, are the same up to that index. That is how a step finds its shared prefixes.
    """

    tokens: Ints  # committed, and counted across all ranks
    slots: Ints  # stored or reserved on this rank
    context_len: Ints  # of a context that is split across ranks, and otherwise 0
    remote_tail: Ints  # 1 if another rank stores the tokens after that context
    trusted: Ints  # the leading tokens that every layer wrote as `provenance` says
    provenance: NDArray[np.object_]  # a Provenance, wherever `trusted` or `reused` is above 0
    proof: Ints  # the number of the last proof that the trusted tokens depend on, or 0
    tree_end: Ints  # if above `trusted`, the tokens between the two are one step's speculation tree
    reused: Ints  # the leading tokens that came from the prefix cache
    spans_end: Ints  # where the last of the bidirectional spans that it was admitted with ends
    loaded: Ints  # the leading tokens that came from `load`
    loaded_provenance: NDArray[np.object_]  # a LoadedProvenance, wherever `loaded` is above 0
    lineage: Ints  # a number that a new request draws, and that its forks inherit
    partner_cache: Ints  # in a cross cache, the `serial` of the cache that the request last stepped with, or 0
    partner_lineage: Ints  # the request's lineage in that cache
    joints: NDArray[np.object_]  # a frozenset of the indices of the pages that come after a joint, or 0
    shared_tail: Ints  # 1 if others may read its last page, so that its next step must look for a copy to make
    state: Ints  # READY, STEPPING or SWAPPED
    changed: Ints  # the `epoch` at which the record last lost or shared a page

    def __init__(self, groups: list[LayerGroup], states: StateTable | None, stripes: Stripes | None) -> None:
        self.groups = groups
        self.states = states
        self.stripes = stripes  # the tokens that this rank stores, under exact context parallelism
        self.pools = [group.pool for group in groups]
        if states is not None:
            self.pools.append(states.pool)
        self.page_size = groups[0].page_size
        self.serial = next(_serials)
        self.records: dict[RequestId, int] = {}
        self.trails: dict[int, Trail] = {}  # by record
        self.notes: dict[int, dict[str, Any]] = {}  # by record: what an integration knows about its history
        self.swapped: dict[int, Any] = {}  # by record: its pages in host memory, as `swap.py` saved them
        self.to_keep: dict[int, int] = {}  # by record: the tokens that its open step is to commit, if not all
        self.epoch = 0
        self.closed = False
        self.may_share = False  # Until a page is shared, steps need not look for shared prefixes.
        self.has_loaded = False  # Until a request is loaded, steps need not look for one.
        self._lineages = itertools.count(1)
        self._last_lookup: _Lookup | None = None
        self._pending_repair: Callable[[], None] | None = None
        for name in (*_COLUMNS, "changed"):
            setattr(self, name, np.zeros(1, np.int64))
        self.provenance = np.zeros(1, object)
        self.loaded_provenance = np.zeros(1, object)
        self.joints = np.zeros(1, object)
        self._capacity = 1
        self._spare_records: list[int] = []
        self._grow(_FIRST_CAPACITY)

    # Surviving interrupts

    def atomically(self, change: Callable[[], None], repair: Callable[[], None] = _no_repair) -> None:
        """Runs a change so that any exception, such as KeyboardInterrupt at any line, leaves it done or not done.

        After an exception, all derived state is rebuilt, which also frees the records that have no id and the pages
        that are in no table. That costs a pass over the pools, so check the caller's input beforehand.

        Args:
            change: Writes the facts, and keeps the derived state in step.
            repair: Then finishes or undoes the change from wherever it stopped, and must be safe to repeat. A change
                that only assigns values which were computed beforehand is its own repair.
        """
        try:
            change()
        except BaseException:
            self._pending_repair = repair
            self.recover()
            raise

    def recover(self) -> None:
        """Completes the repair of an interrupted change. If this is interrupted too, the next call tries again."""
        if self._pending_repair is not None:
            self._rebuild()
            self._pending_repair()
            self._pending_repair = None

    def check_open(self) -> None:
        """Begins every use of the cache. Raises InvalidInputError if it has been shut down."""
        if self.closed:
            raise InvalidInputError("this KV cache has been shut down")
        if self._pending_repair is not None:
            self.recover()

    def close(self) -> None:
        """Forgets all requests, and makes every later use raise."""
        self.touch(slice(None))
        self.closed = True
        self._pending_repair = None
        for table in (self.records, self.trails, self.notes, self.swapped):
            table.clear()

    # Finding requests

    def find(self, request_ids: object, *, known: bool = True) -> Requests:
        """Checks a list of ids and looks them up. With `known=False`, a new id gets record 0."""
        self.check_open()
        given = request_ids if type(request_ids) is list else as_id_list(request_ids)
        last = self._last_lookup
        if last is not None and given is last.requests.ids:
            return last.requests
        types = list(map(type, given))
        if last is not None and types == last.types and given == last.requests.ids:
            return last.requests  # A decode batch rarely changes.
        ids = as_distinct_ids(given, types)
        requests = Requests(ids, np.fromiter(map(self.records.get, ids, itertools.repeat(0)), np.int64, len(ids)))
        if np.count_nonzero(requests.records) == len(ids):
            self._last_lookup = _Lookup(types, requests)
        elif known:
            raise _unknown(ids[requests.records.argmin()])
        return requests

    def record_of(self, request_id: object, *states: int) -> int:
        """The record of a request, which must be ready or in one of `states`."""
        self.check_open()
        checked = as_request_id(request_id)
        record = self.records.get(checked)
        if record is None:
            raise _unknown(checked)
        state = self.state[record]
        if state != READY and state not in states:
            raise not_ready(checked, state)
        return record

    def check_ready(self, requests: Requests) -> None:
        """Raises InvalidInputError if a request is swapped out or inside a step."""
        states = self.state[requests.records]
        if np.count_nonzero(states):
            raise not_ready(requests.ids[states.argmax()], states.max())

    def check_new(self, request_id: object) -> RequestId:
        """The checked id, which must not be in the cache."""
        self.check_open()
        checked = as_request_id(request_id)
        if checked in self.records:
            raise InvalidInputError(f"request {checked!r} is already in the cache")
        return checked

    # Making and dropping records

    def new_record(self) -> int:
        """An empty record. It becomes a request only through `bind`, so it can be filled at leisure."""
        if not self._spare_records:
            self._grow(2 * self._capacity)
        record = self._spare_records.pop()
        self.lineage[record] = next(self._lineages)
        return record

    def copy_history(self, source: int) -> int:
        """A new record with all that is known of another's tokens, but with no page tables yet."""
        record = self.new_record()
        for name in _HISTORY:
            column = getattr(self, name)
            column[record] = column[source]
        for group in self.groups:
            group.released[record] = group.released[source]
            if source in group.holes:
                group.holes[record] = group.holes[source]
        self.copy_identity(source, record)
        if source in self.trails:
            self.trails[record] = self.trails[source].copy()
            self.forget_from(record, self.tokens[record])  # It may not be fed the ids that its source named ahead.
        return record

    def copy_identity(self, source: int, record: int) -> None:
        """Gives a new record the lineage and the notes of another."""
        self.lineage[record] = self.lineage[source]
        if source in self.notes:
            self.notes[record] = self.notes[source].copy()

    def clone(self, source: int) -> int:
        """A new record that shares all of another's pages, and its recurrent state."""
        record = self.copy_history(source)
        self.touch(source)
        self.shared_tail[source] = 1
        for group in self.groups:
            self.share(group, record, self.pages(group, source))
        self.joints[record] = self.joints[source]
        if self.states is not None:
            self.states.assign(record, self.states.histories[source])
        return record

    def bind(self, records: dict[RequestId, int]) -> None:
        """Gives these ids these records, all in one write, and drops the records that they had."""
        old_records = []
        for request_id, record in records.items():
            old = self.records.get(request_id)
            if old is not None:
                old_records.append(old)
                for name in _PAIRING:  # These follow the id, as its twin in the other cache does.
                    column = getattr(self, name)
                    column[record] = column[old]
        self._last_lookup = None
        self.records.update(records)
        for old in old_records:
            self._drop(old)

    def remove(self, request_id: RequestId) -> None:
        """Forgets a request and lets go of its pages."""
        self._last_lookup = None
        self._drop(self.records.pop(request_id))

    def forget_from(self, record: int, position: int) -> None:
        """Forgets the ids and the provenance of a record's tokens from this position on, before those change."""
        self.distrust_from(record, position)
        if record in self.trails:
            self.trails[record].cut(position, self.tokens[record])

    def distrust_from(self, record: int, position: int) -> None:
        """Forgets the provenance of a record's tokens from this position on."""
        # The tree goes first: it is measured from `trusted`, and must never seem to begin earlier than it does.
        for column in (self.tree_end, self.trusted, self.reused, self.loaded):
            column[record] = min(column[record], position)

    def stop_publishing(self, records: Ints) -> None:
        """Makes these records, and their later forks, offer no more pages to the prefix index."""
        for record in records.tolist():
            if record in self.trails:
                self.trails[record].publishes = False

    def touch(self, records: Ints | slice | int) -> None:
        """Marks metadata that was prepared for these records as stale."""
        self.epoch += 1
        self.changed[records] = self.epoch

    # Pages

    def slots_for(self, tokens: Ints) -> Ints:
        """The slots that requests of these lengths fill on this rank, unless Star attention has split them."""
        if self.stripes is None:
            return tokens
        slots: Ints = self.stripes.count_before(tokens)
        return slots

    def num_pages(self, record: int) -> int:
        """The length of a record's page tables, released entries included."""
        return int(ceil_div(self.slots[record], self.page_size))

    def pages(self, group: LayerGroup, record: int) -> Ints:
        """A copy of a record's page table."""
        return group.tables.get(record, self.num_pages(record))

    def share(self, group: LayerGroup, record: int, pages: Ints) -> None:
        """Gives a new record a table of pages that others hold, or that are idle."""
        self.may_share = True
        self.shared_tail[record] = 1
        group.pool.retain(pages[pages != RELEASED])
        group.tables.put(record, pages)

    def add_joints(self, record: int, indices: Iterable[int]) -> None:
        """Notes that a record's pages at these indices may follow other pages than they do in other tables."""
        self.joints[record] = frozenset(indices).union(self.joints[record] or ()) or 0

    def joints_of(self, records: Ints) -> frozenset[int]:
        """The indices of the pages that come after a joint in any of these records."""
        return frozenset().union(*set(self.joints[records].tolist()) - {0})

    def truncate(self, record: int, slots: int) -> None:
        """Shortens a record to so many slots, and lets go of the pages after them."""
        self.touch(record)
        self.shared_tail[record] = 1
        keep = ceil_div(slots, self.page_size)
        for group in self.groups:
            group.give_back(record, keep, self.num_pages(record))
            only_sinks = keep <= group.sink_pages and not self.context_len[record]
            if only_sinks or not slots:
                group.released[record] = 0
            if record in group.holes and slots <= group.holes[record].start:
                del group.holes[record]
        self.slots[record] = slots

    def check_integrity(self) -> None:
        """Raises AttnmuxError if the page tables and the pools disagree, or InvalidInputError inside a step."""
        self.check_open()
        for request_id in self.records:
            self.record_of(request_id, SWAPPED)
        problems = []
        for group in self.groups:
            problems += group.pool.problems(self._held_pages(group))
            for request_id, record in self.records.items():
                kept = self.pages(group, record)[group.released[record] :]
                if self.state[record] == READY and (kept == RELEASED).any():
                    problems.append(f"request {request_id!r} has lost a page")
        if self.states is not None:
            problems += self.states.pool.problems(self.states.held_slots())
        if problems:
            raise AttnmuxError(f"the KV cache is corrupt: {'; '.join(problems)}")

    def _held_pages(self, group: LayerGroup) -> Ints:
        """Each page of a group, once for each request or open transaction that holds it."""
        records = np.array(list(self.records.values()), np.int64)
        where = ranges(group.tables.start[records], ceil_div(self.slots[records], self.page_size))
        pages = group.tables.entries[where]
        return np.concatenate([pages[pages != RELEASED], *group.replaced.values()])

    def _drop(self, record: int) -> None:
        """Makes a record spare once it has lost its id."""
        self.truncate(record, 0)
        for group in self.groups:
            group.tables.clear(record)
        if self.states is not None:
            self.states.clear(record)
        for table in (self.trails, self.notes, self.swapped):
            table.pop(record, None)
        for name in _COLUMNS:
            getattr(self, name)[record] = 0
        self._spare_records.append(record)

    def _grow(self, capacity: int) -> None:
        for name in (*_COLUMNS, "changed"):
            setattr(self, name, grown(getattr(self, name), capacity))
        for group in self.groups:
            group.grow(capacity)
        if self.states is not None:
            self.states.grow(capacity)
        self._spare_records += reversed(range(self._capacity, capacity))
        self._capacity = capacity

    def _rebuild(self) -> None:
        """Derives all else from the facts."""
        self._last_lookup = None
        unused = np.setdiff1d(np.arange(1, self._capacity), list(self.records.values()))
        self.touch(unused)
        for name in _COLUMNS:
            getattr(self, name)[unused] = 0
        for table in (self.trails, self.notes, self.swapped):
            for record in table.keys() - self.records.values():
                del table[record]
        self._spare_records = unused[::-1].tolist()
        for group in self.groups:
            group.released[unused] = 0
            for record in group.holes.keys() - self.records.values():
                del group.holes[record]
            group.tables.rebuild(unused)
            group.pool.rebuild(self._held_pages(group))
        if self.states is not None:
            self.states.rebuild(unused)


def not_ready(request_id: RequestId, state: int) -> InvalidInputError:
    """The error for a request that is swapped out or inside a step."""
    if state == SWAPPED:
        return InvalidInputError(f"request {request_id!r} is swapped out; swap it in first")
    return InvalidInputError(f"request {request_id!r} is in a step that has not ended")


def _unknown(request_id: RequestId) -> InvalidInputError:
    return InvalidInputError(f"request {request_id!r} is not in the cache: never added, or freed")
