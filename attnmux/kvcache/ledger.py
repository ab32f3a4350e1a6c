"""Which request holds which pages. Integers only: tensors are reached through one callback."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.errors import InvalidInputError, OutOfPagesError
from attnmux.kvcache.pool import PagePool
from attnmux.kvcache.tables import RELEASED, PageTables

RequestId: TypeAlias = int | str
CopySlots: TypeAlias = Callable[[list[tuple[int, Ints, Ints]]], None]  # layer group, source slots, target slots


class Requests(NamedTuple):
    """Some requests, and where the ledger keeps them."""

    ids: list[RequestId]
    records: Ints  # 0 for a request that is not in the cache


class LayerGroup:
    """The pages of the layers that have one window."""

    def __init__(self, index: int, num_pages: int, window: int | None = None) -> None:
        self.index = index
        self.window = window
        self.pool = PagePool(num_pages)
        self.tables = PageTables()
        self.released = np.zeros(0, np.int64)  # by row: the index of the first page after those given back

    def require(self, count: int) -> None:
        if count > self.pool.available:
            raise OutOfPagesError(count, self.pool.available)


class Ledger:
    """Each request has a row in these columns. Row 0 stays empty and stands for a request not yet known."""

    tokens: Ints  # committed, counted across all ranks
    slots: Ints  # stored or reserved on this rank
    context_len: Ints  # of a context that is split across ranks, else 0
    remote_tail: Ints  # 1 if another rank stores the tokens after that context
    reusable: Ints  # leading tokens that committed steps wrote in the way that the prefix index assumes
    tree_end: Ints  # leading tokens that are reusable, or would be as a path of a tree
    reused: Ints  # leading tokens that came from the prefix index
    changed: Ints  # the `epoch` at which the request last lost or shared a page
    state: Ints
    _HISTORY = ("tokens", "slots", "context_len", "remote_tail", "reusable", "tree_end", "reused")
    READY, STEPPING, SWAPPED = range(3)

    def __init__(
        self, groups: list[LayerGroup], page_size: int, copy_slots: CopySlots, sinks: int = 0, max_rewind: int = 0
    ) -> None:
        self.groups = groups
        self.page_size = page_size
        self.copy_slots = copy_slots
        self.sinks = sinks
        self.max_rewind = max_rewind
        self.rows: dict[RequestId, int] = {}
        self.notes: dict[int, dict[str, int]] = {}  # by row: what an integration knows about its history
        self.epoch = 0
        self.closed = False
        self.may_share = False  # until a page is shared, steps need not look for copies to make
        self._spare_rows: list[int] = []
        self._last_found: tuple[list[Any], Ints] | None = None
        for name in (*self._HISTORY, "changed", "state"):
            setattr(self, name, np.zeros(0, np.int64))
        self._add_rows(64)
        self._spare_rows.remove(0)

    @property
    def sink_pages(self) -> int:
        return int(ceil_div(self.sinks, self.page_size))

    def check_open(self) -> None:
        if self.closed:
            raise InvalidInputError("this KV cache has been shut down")

    def find(self, request_ids: Any, *, known: bool = True) -> tuple[list[RequestId], Ints]:
        """The ids as a list, and their rows. With `known=False`, a new id gets row 0."""
        self.check_open()
        ids = request_ids if type(request_ids) is list else as_id_list(request_ids)
        if self._last_found is not None and ids == self._last_found[0]:
            return self._last_found  # a decode batch rarely changes
        ids = [each if type(each) is int else as_request_id(each) for each in ids]
        if len(set(ids)) != len(ids):
            raise InvalidInputError(f"request_ids repeats {Counter(ids).most_common(1)[0][0]!r}")
        rows = np.array([self.rows.get(each, 0) for each in ids], np.int64)
        if rows.all():
            self._last_found = ids, rows
        elif known:
            raise InvalidInputError(f"request {ids[rows.argmin()]!r} is not in the cache: never added, or freed")
        return ids, rows

    def row(self, request_id: Any, *states: int) -> int:
        """The row of a request, which must be ready or in one of `states`."""
        request_id = as_request_id(request_id)
        if request_id not in self.rows:
            self.find([request_id])
        row = self.rows[request_id]
        if self.state[row] and self.state[row] not in states:
            self.check_ready([request_id], np.array([row]))
        return row

    def check_ready(self, ids: list[RequestId], rows: Ints) -> None:
        if np.count_nonzero(states := self.state[rows]):
            i = states.argmax()
            why = "swapped out; swap it in first" if states[i] == self.SWAPPED else "in a step that has not ended"
            raise InvalidInputError(f"request {ids[i]!r} is {why}")

    def check_new(self, request_id: Any) -> RequestId:
        self.check_open()
        if (checked := as_request_id(request_id)) in self.rows:
            raise InvalidInputError(f"request {checked!r} is already in the cache")
        return checked

    def new_row(self) -> int:
        if not self._spare_rows:
            self._add_rows(len(self.tokens))
        return self._spare_rows.pop()

    def bind(self, request_id: RequestId, row: int) -> int:
        self.rows[request_id], self._last_found = row, None
        return row

    def clone(self, row: int) -> int:
        """A new row that shares all of this one's pages."""
        copy = self.new_row()
        for name in self._HISTORY:
            getattr(self, name)[copy] = getattr(self, name)[row]
        for group in self.groups:
            self.share(group, copy, self.pages(group, row))
            group.released[copy] = group.released[row]
        if row in self.notes:
            self.notes[copy] = self.notes[row].copy()
        self.touch(row)
        return copy

    def share(self, group: LayerGroup, row: int, pages: Ints) -> None:
        group.pool.retain(pages[pages != RELEASED])
        group.tables.put(row, pages)
        self.may_share = True

    def remove(self, request_id: RequestId) -> None:
        row, self._last_found = self.rows.pop(request_id), None
        self.truncate(row, 0)
        self.notes.pop(row, None)
        for group in self.groups:
            group.tables.clear(row)
        for name in (*self._HISTORY, "state"):
            getattr(self, name)[row] = 0
        self._spare_rows.append(row)

    def pages(self, group: LayerGroup, row: int) -> Ints:
        return group.tables.get(row, ceil_div(self.slots[row], self.page_size))

    def locate(self, group: LayerGroup, row: int, tokens: Ints) -> Ints:
        """The slots in the pool of these tokens of a row."""
        index, offset = np.divmod(tokens, self.page_size)
        slots: Ints = group.tables.entries[group.tables.start[row] + index].astype(np.int64) * self.page_size + offset
        return slots

    def truncate(self, row: int, slots: int) -> None:
        keep, have = ceil_div(slots, self.page_size), ceil_div(self.slots[row], self.page_size)
        for group in self.groups:
            self.give_back(group, row, keep, have)
            if not slots or (keep <= self.sink_pages and not self.context_len[row]):
                group.released[row] = 0
        self.slots[row] = slots
        self.touch(row)

    def give_back(self, group: LayerGroup, row: int, first: int, last: int) -> None:
        if first < last:
            where = group.tables.start[row] + np.arange(first, last)
            pages = group.tables.entries[where]
            group.pool.release(pages[pages != RELEASED])
            group.tables.write(where, RELEASED)

    def release_unseen(self, rows: Ints) -> None:
        """Gives back the pages that have left their group's window."""
        for group in self.groups:
            if group.window:
                first = np.maximum(group.released[rows], self.sink_pages)
                last = self.first_page_kept(group, self.tokens[rows])
                for i in ((last > first) & (self.context_len[rows] == 0)).nonzero()[0]:
                    self.release(group, rows[i], first[i], last[i])

    def release(self, group: LayerGroup, row: int, first: int, last: int) -> None:
        self.give_back(group, row, first, last)
        group.released[row] = last
        self.touch(row)

    def first_page_seen(self, group: LayerGroup, position: Any) -> Any:
        """The first page, other than the sinks', that a token at this position can see."""
        return np.maximum(position - group.window + 1, 0) // self.page_size if group.window else position * 0

    def first_page_kept(self, group: LayerGroup, length: Any) -> Any:
        """The first page, other than the sinks', that a request of this length keeps, so that it can be rewound."""
        return self.first_page_seen(group, length - self.max_rewind)

    def has_history(self, rows: Any, positions: Any) -> Any:
        """Whether each row still holds all that a token at that position can see."""
        held = np.ones(np.shape(rows), bool)
        for group in self.groups:
            if group.window:
                held &= group.released[rows] <= np.maximum(self.first_page_seen(group, positions), self.sink_pages)
        return held | (positions <= self.sink_pages * self.page_size) | (self.context_len[rows] > 0)

    def holds_from(self, row: int, position: int) -> bool:
        """Whether no window has released a page of the row from this token on."""
        first = max(position // self.page_size, self.sink_pages)
        return all(group.released[row] <= first for group in self.groups)

    def touch(self, rows: Any) -> None:
        """Marks metadata that was prepared for these rows as stale."""
        self.epoch += 1
        self.changed[rows] = self.epoch

    def problems(self) -> list[str]:
        found = []
        for group in self.groups:
            tables = [self.pages(group, row) for row in self.rows.values()]
            held = np.concatenate([np.zeros(0, np.int32), *tables])
            found += group.pool.problems(held[held != RELEASED])
            for (request_id, row), pages in zip(self.rows.items(), tables, strict=True):
                if self.state[row] != self.SWAPPED and (pages[group.released[row] :] == RELEASED).any():
                    found.append(f"request {request_id!r} has lost a page")
        return found

    def _add_rows(self, count: int) -> None:
        first = len(self.tokens)
        for name in (*self._HISTORY, "changed", "state"):
            setattr(self, name, np.pad(getattr(self, name), (0, count)))
        for group in self.groups:
            group.tables.add_rows(count)
            group.released = np.pad(group.released, (0, count))
        self._spare_rows += range(first + count - 1, first - 1, -1)


def as_id_list(request_ids: Any) -> list[Any]:
    ids = request_ids.tolist() if hasattr(request_ids, "tolist") else request_ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
        raise InvalidInputError(f"request_ids must be a list, got {request_ids!r:.80}")
    return list(ids)


def as_request_id(value: Any) -> RequestId:
    try:
        return value if isinstance(value, str) else operator.index(value)
    except TypeError:
        raise InvalidInputError(f"a request id must be an integer or a string, got {value!r:.80}") from None
