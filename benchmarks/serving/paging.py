"""The peers' block manager. It keeps its arrays between steps, and shares pages just where attnmux does."""

from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, ranges
from benchmarks.serving.engine import Model
from benchmarks.serving.trace import MAX_LENGTH, MAX_ROWS, PAGE_SIZE, Arrival, Step

MAX_PAGES = MAX_LENGTH // PAGE_SIZE
_TABLE_ROWS = 2 * MAX_ROWS


class Batch(NamedTuple):
    """A step's rows once they have their pages."""

    table_rows: Ints
    new: Ints
    totals: Ints
    slots: Ints  # where each new token is stored

    def padded(self, num_rows: int) -> "Batch":
        """A padding row reads one key of page 0, and stores nothing."""

        def pad(values: Ints, fill: int) -> Ints:
            return np.concatenate([values, np.full(num_rows - len(values), fill)])

        return Batch(pad(self.table_rows, 0), pad(self.new, 1), pad(self.totals, 1), pad(self.slots, -1))


class Pages:
    """Reference-counted pages, and a block table on the host with a row for each request.

    A system prompt's pages are looked up by its id. So unlike attnmux, the peers pay nothing for finding a prefix.

    Attributes:
        pools: Keys and values, as `[layers, 2, pages, page_size, kv_heads, head_dim]`.
        table: The block table. Row 0 and page 0 are for padding.
        changed: Flat indices of the entries that were set. Whoever mirrors the table empties this list.
    """

    def __init__(self, model: Model, max_tokens: int) -> None:
        num_pages = max_tokens // PAGE_SIZE + 1
        shape = (model.layers, 2, num_pages, PAGE_SIZE, model.kv_heads, model.head_dim)
        self.pools = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.table = np.zeros((_TABLE_ROWS, MAX_PAGES), np.int32)
        self.changed: list[Ints] = []
        self._lengths = np.zeros(_TABLE_ROWS, np.int64)
        self._references = np.zeros(num_pages, np.int64)
        self._free_pages = list(range(num_pages - 1, 0, -1))
        self._free_rows = list(range(_TABLE_ROWS - 1, 0, -1))
        self._rows: dict[int, int] = {}

    def admit(self, arrival: Arrival) -> None:
        row = self._rows[arrival.id] = self._free_rows.pop()
        self._lengths[row] = arrival.cached
        if arrival.system_prompt is not None:
            self._share(self._rows[arrival.system_prompt], row)

    def fork(self, parent: int, child: int) -> None:
        """Whole pages are shared, and a partly filled one is copied."""
        source = self._rows[parent]
        row = self._rows[child] = self._free_rows.pop()
        self._lengths[row] = self._lengths[source]
        self._share(source, row)
        last_page, filled = divmod(int(self._lengths[row]), PAGE_SIZE)
        if filled:
            self._take_pages(np.array([row * MAX_PAGES + last_page]))
            self.pools[:, :, int(self.table[row, last_page])] = self.pools[:, :, int(self.table[source, last_page])]

    def free(self, request_id: int) -> None:
        row = self._rows.pop(request_id)
        pages = self.table[row, : ceil_div(self._lengths[row], PAGE_SIZE)]
        self._references[pages] -= 1
        self._free_pages += pages[self._references[pages] == 0].tolist()
        self._free_rows.append(row)

    def extend(self, step: Step) -> Batch:
        """Takes the pages for a step's tokens."""
        rows = np.array([self._rows[request_id] for request_id in step.ids])
        new = np.array(step.lens)
        cached = self._lengths[rows]
        totals = self._lengths[rows] = cached + new
        had = ceil_div(cached, PAGE_SIZE)
        self._take_pages(ranges(rows * MAX_PAGES + had, ceil_div(totals, PAGE_SIZE) - had))
        page, offset = np.divmod(ranges(cached, new), PAGE_SIZE)
        return Batch(rows, new, totals, self.table[rows.repeat(new), page] * PAGE_SIZE + offset)

    def _take_pages(self, entries: Ints) -> None:
        pages = [self._free_pages.pop() for _ in range(len(entries))]
        self._set(entries, np.array(pages, np.int64))

    def _share(self, source: int, row: int) -> None:
        whole_pages = self._lengths[row] // PAGE_SIZE
        self._set(row * MAX_PAGES + np.arange(whole_pages), self.table[source, :whole_pages])

    def _set(self, entries: Ints, pages: Ints) -> None:
        self._references[pages] += 1
        self.table.reshape(-1)[entries] = pages
        self.changed.append(entries)
