"""Read-only views of the cache, for the code that plans and runs a step."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import Ledger, Requests
from attnmux.kvcache.provenance import Provenance, Rule
from attnmux.kvcache.storage import Storage


class LayerLayout(NamedTuple):
    """Where one layer's keys and values are stored, and how much of a request it keeps."""

    k: torch.Tensor  # [pages, tokens_per_block, kv_heads, head_dim]
    v: torch.Tensor | None  # like k, or None in a SELFKONLY cache
    group: int  # the layer group, whose layers share page tables
    steps: tuple[int, int]  # how far a page and a token advance in `token_view(k)`
    num_pages: int  # in the pool
    window: int | None  # the tokens that it keeps, or None for all
    sinks: int  # the leading tokens that it keeps outside that window


class PageTable(NamedTuple):
    """Page `i` of row `r` is entry `starts[r] + i`. `host` is None for a table that exists only on the device."""

    starts: Ints
    host: Ints | None
    may_share: bool  # whether two rows may hold the same page


class ReusedPrefix(NamedTuple):
    """A row that continues straight from tokens which it got from the prefix cache."""

    row: int
    length: int
    provenance: Provenance

    def check(self, layer_idx: int, rule: Rule) -> None:
        """Raises InvalidInputError unless a layer with this rule would have computed the same prefix."""
        written = self.provenance.rules[layer_idx]
        if written.agrees_with(rule.along_a_path(), self.length):
            return
        difference = f"this call has {rule.describe()}"
        if written.describe() == rule.describe():
            difference = "this call has other scales, biases, RoPE or options"
        raise InvalidInputError(
            f"row {self.row} has a reused prefix of {self.length} tokens that layer {layer_idx} computed with "
            f"{written.describe()}, but {difference}; free the request, and then admit it under a namespace for "
            "this rule or call reset_prefix_cache()"
        )


class RequestTables:
    """The page tables of a step's requests. They are looked up on each use, because a table moves when it grows."""

    def __init__(self, ledger: Ledger, storage: Storage, requests: Requests, num_rows: int) -> None:
        self.ids = requests.ids
        self._ledger = ledger
        self._storage = storage
        self._records = requests.records
        if num_rows > len(self.ids):  # Padding rows get the empty record.
            self._records = np.concatenate([requests.records, np.zeros(num_rows - len(self.ids), np.int64)])
        self._made_at = ledger.epoch
        self._checked_at = ledger.epoch

    def table(self, group: int) -> PageTable:
        """A layer group's page table on the host."""
        tables = self._ledger.groups[group].tables
        return PageTable(tables.start[self._records], tables.entries, self._ledger.may_share)

    def on_device(self, group: int) -> torch.Tensor:
        """The device's copy of the entries that `table(group).starts` point into."""
        return self._storage.device_table(group, self._ledger.groups[group].tables)

    def check_fresh(self) -> None:
        """Raises InvalidInputError if a request has lost or shared a page since this view was made."""
        ledger = self._ledger
        if ledger.epoch == self._checked_at:
            return
        ledger.check_open()
        stale = ledger.changed[self._records] > self._checked_at
        if stale.any():
            raise InvalidInputError(
                f"request {self.ids[stale.argmax()]!r} was freed or changed after prepare(); prepare again"
            )
        self._checked_at = ledger.epoch

    def continues(self, earlier: object) -> bool:
        """Whether `earlier` is a view of the same requests, which have only grown since."""
        return isinstance(earlier, RequestTables) and earlier.ids is self.ids and earlier._made_at == self._made_at

    def reused_prefixes(self, cached: Ints) -> list[ReusedPrefix]:
        """The prefixes that each layer call must `check` if it covers their row. Ask once a step; most have none.

        A request is checked only until it has tokens of its own. By then it holds what it would hold without reuse,
        and may change its rule like any other request.

        Args:
            cached: Each row's tokens before the step, padding rows included.
        """
        return []

    def check_explicit(self, cached: Ints, slots: Ints, write_rows: Ints | slice, write_slots: Ints) -> None:
        """Checks for an explicit `prepare()` what a transaction makes sure of by itself.

        Args:
            cached: Each row's tokens before the step, padding rows included.
            slots: The slots that each row needs on this rank, padding rows included.
            write_rows: The row of each key that the step stores, as an index into the rows.
            write_slots: The slot of each such key within its request.

        Raises:
            InvalidInputError: A request is swapped out or too short, or the step would read a released page or write
                to a shared one.
        """
        ledger, size, real = self._ledger, self._ledger.page_size, self._records[: len(self.ids)]
        swapped = (ledger.state[real] == Ledger.SWAPPED).nonzero()[0]
        ledger.check_ready([self.ids[i] for i in swapped], real[swapped])
        if (short := slots > ledger.slots[self._records]).any():
            i = short.argmax()
            have = ledger.slots[real[i]]
            raise InvalidInputError(
                f"row {i} has {ceil_div(have, size)} pages and needs {slots[i]} tokens, "
                f"but request {self.ids[i]!r} has {have}; extend the request first"
            )
        if not ledger.has_history(real, cached[: len(real)]).all():
            raise InvalidInputError("num_cached_tokens_per_seq reaches back to pages that the window has released")
        for group in ledger.groups:
            pages = group.tables.entries[group.tables.start[self._records[write_rows]] + write_slots // size]
            if (bad := (pages < 0) | group.pool.is_shared(pages)).any():
                request_id = self.ids[np.arange(len(cached))[write_rows][bad.argmax()]]
                raise InvalidInputError(
                    f"request {request_id!r} would write to a page that is shared or released; "
                    "num_cached_tokens_per_seq must count the tokens that it had before `extend`"
                )
