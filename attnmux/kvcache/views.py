"""Views of the cache that cannot change its pages, for the code that plans and runs a step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.arrays import Ints, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache import windows
from attnmux.kvcache.ids import Requests
from attnmux.kvcache.ledger import STEPPING, SWAPPED, Ledger, not_ready
from attnmux.kvcache.provenance import Provenance, Rule
from attnmux.kvcache.saved_rules import LoadedProvenance
from attnmux.kvcache.storage import Send, Storage
from attnmux.kvcache.tables import RELEASED


class LayerLayout(NamedTuple):
    """Where one layer's keys and values are stored, and how much of a request it keeps."""

    k: torch.Tensor  # [pages, tokens_per_block, kv_heads, head_dim]
    v: torch.Tensor | None  # like k but for the size of a head, or None in a SELFKONLY cache
    group: int  # the layer group, whose layers share page tables
    steps: tuple[int, int]  # how far a page and a token advance in `token_view(k)`, and in `token_view(v)`
    num_pages: int  # in the pool
    window: int | None  # the tokens that it keeps, or None for all
    sinks: int  # the leading tokens that it keeps outside that window
    index_keys: torch.Tensor | None = None  # [pages, tokens_per_block, 1, size], if the layer has an indexer
    summaries: torch.Tensor | None = None  # [pages, kv_heads, head_dim]: the mean stored key of each full page


class PageTable(NamedTuple):
    """Page `i` of row `r` is entry `starts[r] + i`. `host` is None for a table that exists only on the device."""

    starts: Ints
    host: Ints | None
    may_share: bool  # whether two rows may hold the same page


class TrackedTable(PageTable):
    """A table of the manager, which knows where its rows can agree again after they have parted; see `Ledger`."""

    # It gives the indices of the pages that come after a joint in any of the rows. A copy by `_replace` has none.
    joints: Callable[[], frozenset[int]] | None = None


class ReusedPrefix(NamedTuple):
    """A row that continues straight from tokens which it got from the prefix cache, or from `load`."""

    row: int
    length: int
    provenance: Provenance
    last_stored_layer: int

    def check(self, layer_idx: int, rule: Rule) -> None:
        """Raises InvalidInputError unless a layer with this rule would have computed the same prefix."""
        if isinstance(self.provenance, LoadedProvenance):
            self.provenance.check(self.row, self.length, layer_idx, rule)
            return
        written = self.provenance.rules.get(layer_idx)
        if written is None:
            if layer_idx > self.last_stored_layer:
                return
            raise InvalidInputError(
                f"row {self.row} has a reused prefix of {self.length} tokens that was computed without layer "
                f"{layer_idx}; free the request, and then admit it under another namespace"
            )
        reader = rule.along_a_path()
        if rule.may_mask_as(written):
            reader = replace(reader, window=written.window, chunk=written.chunk)
        if self.length <= written.agreed_length(reader):
            return
        difference = f"this call has {rule.describe()}"
        if written.describe() == reader.describe():
            difference = "this call has other scales, biases, RoPE or options"
        raise InvalidInputError(
            f"row {self.row} has a reused prefix of {self.length} tokens that layer {layer_idx} computed with "
            f"{written.describe()}, but {difference}; free the request, and then admit it under a namespace for "
            "this rule or call reset_prefix_cache()"
        )


class RequestTables:
    """The page tables of a step's requests. They are looked up on each use, because a table moves when it grows."""

    is_private = False  # Other steps update the same tensor on the device, although never this step's entries.

    def __init__(self, ledger: Ledger, storage: Storage, requests: Requests, num_rows: int) -> None:
        self.ids = requests.ids
        self._ledger = ledger
        self._storage = storage
        self._records = requests.records
        if num_rows > len(self.ids):  # Padding rows get the empty record.
            self._records = np.concatenate([requests.records, np.zeros(num_rows - len(self.ids), np.int64)])
        self.made_at = ledger.epoch  # which advances whenever any request loses or shares a page
        self._checked_at = ledger.epoch

    def table(self, group: int) -> PageTable:
        """A layer group's page table on the host."""
        tables = self._ledger.groups[group].tables
        table = TrackedTable(tables.start[self._records], tables.entries, self._ledger.may_share)
        table.joints = self._joints
        return table

    def on_device(self, group: int, send: Send | None = None) -> torch.Tensor:
        """The device's copy of the entries that `table(group).starts` point into.

        For as long as `check_fresh` passes, that tensor keeps the rows' entries where they are now.

        Args:
            group: The layer group.
            send: Takes over the upload of the entries that have changed, so that they can travel with other arrays.
        """
        return self._storage.device_table(group, self._ledger.groups[group].tables, send)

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
        return isinstance(earlier, RequestTables) and earlier.ids is self.ids and earlier.made_at == self.made_at

    def reused_prefixes(self, cached: Ints) -> list[ReusedPrefix]:
        """The prefixes that each layer call must `check` if it covers their row. Ask once a step; most have none.

        A request is checked only until it has tokens of its own. By then it holds what it would hold without reuse,
        and may change its rule like any other request.

        Args:
            cached: Each row's tokens before the step, padding rows included.
        """
        ledger = self._ledger
        found = []
        if ledger.trails:  # Only admitted requests reuse anything.
            found += self._starting_from(ledger.reused, ledger.provenance, cached)
        if ledger.has_loaded:
            found += self._starting_from(ledger.loaded, ledger.loaded_provenance, cached)
        return found

    def check_explicit(self, cached: Ints, slots: Ints, write_rows: Ints | slice, write_slots: Ints) -> None:
        """Checks for an explicit `prepare()` what a transaction makes sure of by itself.

        No commit will report the writes of such a step, so the tokens that it may overwrite lose their provenance.

        Args:
            cached: Each row's tokens before the step, padding rows included.
            slots: The slots that each row needs on this rank, padding rows included.
            write_rows: The row of each key that the step stores, as an index into the rows.
            write_slots: The slot of each such key within its request.

        Raises:
            InvalidInputError: A request is swapped out or too short, or the step would read a released page or write
                to a shared one.
        """
        ledger = self._ledger
        records = self._records[: len(self.ids)]
        states = ledger.state[records]
        swapped = states == SWAPPED
        if swapped.any():
            raise not_ready(self.ids[swapped.argmax()], SWAPPED)
        if not windows.has_history(ledger, records, cached[: len(records)]).all():
            raise InvalidInputError("num_cached_tokens_per_seq reaches back to pages that the window has released")
        writers = np.arange(len(self._records))[write_rows]
        self._check_writable(writers, write_slots)
        self._check_long_enough(slots)
        overwrites = np.maximum(ledger.trusted[self._records], ledger.tree_end[self._records]) > cached
        for row in overwrites.nonzero()[0]:
            if row in writers:
                ledger.distrust_from(self._records[row], cached[row])
        if np.count_nonzero(states):  # Another metadata's step is open, and would vouch for what this one writes.
            ledger.stop_publishing(records[states == STEPPING])

    def _starting_from(self, lengths: Ints, provenances: NDArray[np.object_], cached: Ints) -> list[ReusedPrefix]:
        """The rows that have no tokens but the leading ones which these columns of the ledger describe."""
        leading = lengths[self._records]
        rows = (leading >= np.maximum(cached, 1)).nonzero()[0]
        last = self._storage.last_stored_layer
        return [ReusedPrefix(row, int(leading[row]), provenances[self._records[row]], last) for row in rows.tolist()]

    def _joints(self) -> frozenset[int]:
        return self._ledger.joints_of(self._records)

    def _check_long_enough(self, slots: Ints) -> None:
        """Having the pages is not enough, since a fork would not copy the tokens past a request's length."""
        have = self._ledger.slots[self._records]
        lacking = slots - have
        if (lacking > 0).any():
            row = lacking.argmax()
            raise InvalidInputError(
                f"row {row} has {ceil_div(have[row], self._ledger.page_size)} pages and needs {slots[row]} tokens, "
                f"but request {self.ids[row]!r} has {have[row]}; extend the request first"
            )

    def _check_writable(self, rows: Ints, slots: Ints) -> None:
        records = self._records[rows]
        indices = slots // self._ledger.page_size
        if (indices * self._ledger.page_size >= self._ledger.slots[records]).any():
            return  # There is no page to look at, which `_check_long_enough` reports.
        for group in self._ledger.groups:
            pages = group.pages_at(records, indices)
            refused = (pages == RELEASED) | group.pool.is_shared(pages)
            if refused.any():
                raise InvalidInputError(
                    f"request {self.ids[rows[refused.argmax()]]!r} would write to a page that is shared or released; "
                    "num_cached_tokens_per_seq must count the tokens that it had before `extend`"
                )
