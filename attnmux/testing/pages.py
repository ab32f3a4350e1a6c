"""A scenario's cache: shuffled pages, NaN wherever no token lives, and the caller's own tables where it asks."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnmux import CacheType, KvCacheConfig, KVCacheManager, KVCacheParams, Mapping
from attnmux.arrays import Ints, ceil_div
from attnmux.device import upload
from attnmux.testing.reference import follow
from attnmux.testing.spec import Event, Fill, Fork, Free, Reorder, Rewind, Row, Scenario, Step


def bits(tensor: Tensor) -> Tensor:
    """A view in which NaN equals NaN, and which every operator takes, unlike FP8."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def peak_demand(scenario: Scenario) -> tuple[int, int]:
    """The most pages that are ever in use if none is shared, and the longest request."""
    lengths: dict[int, int] = {}
    pages = longest = 1
    for event in scenario.events:
        if isinstance(event, Fill):
            lengths[event.request] = event.tokens
        elif isinstance(event, Step):
            lengths |= {row.request: lengths.get(row.request, 0) + row.new_keys for row in event.rows}
        follow(event, lengths, operator.sub)
        pages = max(pages, sum(ceil_div(length, scenario.page_size) for length in lengths.values()))
        longest = max(longest, max(lengths.values(), default=0))
    return pages, longest


class Pages:
    """`lengths` counts each request's tokens, without those of a step in progress."""

    def __init__(self, scenario: Scenario, mapping: Mapping, device: torch.device, rng: np.random.Generator) -> None:
        self.lengths: dict[int, int] = {}
        self._scenario = scenario
        self._device = device
        self._size = scenario.page_size
        self._tables: dict[int, list[int]] | None = None if scenario.tables == "manager" else {}
        pages, longest = peak_demand(scenario)
        self._order = rng.permutation(pages + 2)

        first = scenario.first_layer
        windows = tuple(layer and layer.window for layer in scenario.layers)
        release: dict[str, Any] = {"max_attention_window": windows, "sink_token_length": first.sink_tokens}
        self.cache = KVCacheManager(
            KvCacheConfig(max_tokens=len(self._order) * self._size, **(release if scenario.release_pages else {})),
            CacheType.SELFKONLY if first.mla else CacheType.CROSS if scenario.cross else CacheType.SELF,
            num_layers=len(scenario.layers),
            num_kv_heads=[layer.cache_shape[0] if layer else None for layer in scenario.layers],
            head_dim=first.cache_shape[1],
            tokens_per_block=self._size,
            dtype=first.cache_dtype(scenario.dtype),
            max_seq_len=max(longest, 1 + scenario.draft_tokens) if scenario.graph_batch else None,
            mapping=mapping,
            device=device,
        )
        if self._tables is None:
            self._shuffle_free_pages(rng)

    def _shuffle_free_pages(self, rng: np.random.Generator) -> None:
        holders = min(len(self._order), 1024)  # of one page each
        self.cache.add_dummy_requests(range(holders), [1] * holders)
        for holder in rng.permutation(holders).tolist():
            self.cache.free(holder)

    def apply(self, event: Event) -> None:
        """Carries out a fork, a reorder, a rewind or a free."""
        follow(event, self.lengths, operator.sub)
        if self._tables is not None:
            follow(event, self._tables, lambda table, _: table)
            self._tables = {
                key: table[: ceil_div(self.lengths[key], self._size)] for key, table in self._tables.items()
            }
            return
        match event:
            case Fork(parent, child):
                self.cache.fork(parent, child)
            case Reorder(requests, parents):
                self.cache.reorder(list(requests), list(parents))
            case Rewind(request, tokens):
                self.cache.rewind(request, tokens)
            case Free(request):
                self.cache.free(request)

    def fill(self, request: int, histories: dict[int, Tensor]) -> None:
        """Starts a request with the given entries for each layer."""
        tokens = len(next(iter(histories.values())))
        if self._tables is None:
            self.cache.extend(request, tokens)
        else:
            self._grow(self._tables, request, tokens)
        self.lengths[request] = tokens
        for layer, history in histories.items():
            slots = self._slots(request, layer, 0, tokens)
            kept = np.flatnonzero(slots >= 0)
            self._pool(layer)[self._index(slots[kept])] = bits(history)[upload(kept, self._device)]

    def own_params(self, rows: Sequence[Row]) -> KVCacheParams:
        """Makes room for the rows in the caller's own tables, and hands these over."""
        own = self._tables if self._tables is not None else {}
        tables: Any = [self._grow(own, row.request, row.new_keys) for row in rows]
        if self._scenario.tables != "lists":
            width = max(map(len, tables)) + 1
            # What lies past a row's length must be ignored, even if it names no page.
            tables = np.array([table + [-1] * (width - len(table)) for table in tables], np.int32)
            if self._scenario.tables == "device":
                tables = upload(tables, self._device)
        cached = [self.lengths.get(row.request, 0) for row in rows]
        return KVCacheParams(use_cache=True, num_cached_tokens_per_seq=cached, block_ids_per_seq=tables)

    def _grow(self, tables: dict[int, list[int]], request: int, tokens: int) -> list[int]:
        table, length = list(tables.pop(request, [])), self.lengths.get(request, 0)
        others = {page for other in tables.values() for page in other}
        free = iter(self._order[~np.isin(self._order, [*others, *table])].tolist())
        if tokens and length % self._size and table[-1] in others:
            shared, table[-1] = table[-1], next(free)
            for layer in self._scenario.attention_layers:
                self._pool(layer)[table[-1]] = self._pool(layer)[shared]
        table += [next(free) for _ in range(ceil_div(length + tokens, self._size) - len(table))]
        tables[request] = table
        return table

    def poison(self, layer: int) -> Tensor:
        """Puts NaN (127 for INT8) in every slot that holds no token, and returns a copy of the pool."""
        pool = self._pool(layer)
        unused = np.ones(len(pool) * self._size, np.bool_)
        for request, length in self.lengths.items():
            slots = self._slots(request, layer, 0, length)
            unused[slots[slots >= 0]] = False
        pool.masked_fill_(upload(unused, self._device).view(-1, 1, self._size, 1, 1), torch.iinfo(pool.dtype).max)
        return pool.clone()

    def changes(self, layer: int, rows: Sequence[Row], before: Tensor) -> tuple[Tensor, Tensor]:
        """The bits in the rows' new slots, and whether any other slot differs from `before`, which is used up."""
        pool = self._pool(layer)
        slots = [self._slots(row.request, layer, self.lengths.get(row.request, 0), row.new_keys) for row in rows]
        index = self._index(np.concatenate(slots))
        before[index] = written = pool[index]
        return written, (pool != before).any()

    def commit(self, rows: Sequence[Row]) -> None:
        self.lengths |= {row.request: self.lengths.get(row.request, 0) + row.new_keys for row in rows}

    def _pool(self, layer: int) -> Tensor:
        pool = self.cache.get_buffers(layer)
        if pool is None:
            raise LookupError(f"the cache has no pool for layer {layer}")
        return bits(pool)

    def _slots(self, request: int, layer: int, start: int, count: int) -> Ints:
        """`page * page_size + offset` for each token; negative where the page was released."""
        if not count:
            return np.zeros(0, np.int64)
        own = self._tables
        table = self.cache.get_batch_cache_indices([request], layer)[0] if own is None else own[request]
        page, offset = np.divmod(np.arange(start, start + count), self._size)
        slots: Ints = np.array(table, np.int64)[page] * self._size + offset
        return slots

    def _index(self, slots: Ints) -> tuple[Tensor, slice, Tensor]:
        page, offset = upload(np.stack(np.divmod(slots, self._size)), self._device)
        return page, slice(None), offset
