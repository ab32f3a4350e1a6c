"""A scenario's cache: shuffled pages, NaN wherever no token lives, and block tables of its own where it asks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux import CacheType, KvCacheConfig, KVCacheManager, KVCacheParams, Mapping
from attnmux.arrays import Ints, ceil_div
from attnmux.device import upload
from attnmux.testing.spec import Event, Fork, Free, Reorder, Rewind, Row, Scenario, Step, follow, follow_lengths

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARE_PAGES = 2
_MOST_SHUFFLED_PAGES = 1024


def bits(tensor: Tensor) -> Tensor:
    """A view in which NaN equals NaN, and which every operator takes, unlike FP8."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


class Demand(NamedTuple):
    """The most that a scenario ever asks of its cache."""

    pages: int  # This counts a shared page once for each request.
    longest_request: int


def peak_demand(scenario: Scenario) -> Demand:
    """Follows the requests' lengths through a scenario's events."""
    lengths: dict[int, int] = {}
    pages = 1
    longest = 1
    for event in scenario.events:
        follow_lengths(event, lengths)
        pages = max(pages, sum(ceil_div(length, scenario.page_size) for length in lengths.values()))
        longest = max(longest, max(lengths.values(), default=0))
    return Demand(pages, longest)


class Changes(NamedTuple):
    """What a step did to one layer's pool."""

    written: Tensor  # The bits in the slots of the step's new tokens.
    strayed: Tensor  # Whether any other slot changed.


class Pages:
    """The cache of one run. `lengths` counts each request's tokens, without those of a step in progress.

    Unless the scenario leaves its tables to the manager, this class allocates the pages, as an engine with block
    tables of its own does.
    """

    def __init__(self, scenario: Scenario, mapping: Mapping, device: torch.device, rng: np.random.Generator) -> None:
        demand = peak_demand(scenario)
        num_pages = demand.pages + _SPARE_PAGES
        self.lengths: dict[int, int] = {}
        self.managed = scenario.tables == "manager"
        self.cache = _build_cache(scenario, num_pages, demand.longest_request, mapping, device)
        self._scenario = scenario
        self._device = device
        self._page_size = scenario.page_size
        self._own_tables: dict[int, list[int]] = {}
        self._allocation_order = rng.permutation(num_pages)
        if self.managed:
            self._shuffle_free_pages(num_pages, rng)

    def apply(self, event: Event) -> None:
        """Carries out a fork, a reorder, a rewind or a free."""
        follow_lengths(event, self.lengths)
        if not self.managed:
            follow(event, self._own_tables, lambda table, _: table)
            for request, table in self._own_tables.items():
                self._own_tables[request] = table[: ceil_div(self.lengths[request], self._page_size)]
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
        if self.managed:
            self.cache.extend(request, tokens)
        else:
            self._grow_own_table(request, tokens)
        self.lengths[request] = tokens
        for layer, history in histories.items():
            slots = self._slots(request, layer, 0, tokens)
            kept = np.flatnonzero(slots >= 0)
            self._pool(layer)[self._index(slots[kept])] = bits(history)[upload(kept, self._device)]

    def own_params(self, rows: Sequence[Row]) -> KVCacheParams:
        """Makes room for the rows in this class's own tables, and gives these in the form that the scenario names."""
        tables = [self._grow_own_table(row.request, row.new_keys) for row in rows]
        block_ids: Any = tables
        if self._scenario.tables != "lists":
            # What lies past a row's length must be ignored, even if it names no page.
            width = max(map(len, tables)) + 1
            block_ids = np.array([table + [-1] * (width - len(table)) for table in tables], np.int32)
        if self._scenario.tables == "device":
            block_ids = upload(block_ids, self._device)
        cached = [self.lengths.get(row.request, 0) for row in rows]
        return KVCacheParams(use_cache=True, num_cached_tokens_per_seq=cached, block_ids_per_seq=block_ids)

    def poison(self, layer: int) -> Tensor:
        """Puts NaN (127 for INT8) in every slot that holds no token, and returns a copy of the pool."""
        pool = self._pool(layer)
        unused = np.ones(len(pool) * self._page_size, np.bool_)
        for request, length in self.lengths.items():
            slots = self._slots(request, layer, 0, length)
            unused[slots[slots >= 0]] = False
        nan_bits = torch.iinfo(pool.dtype).max
        pool.masked_fill_(upload(unused, self._device).view(-1, 1, self._page_size, 1, 1), nan_bits)
        return pool.clone()

    def changes(self, layer: int, rows: Sequence[Row], before: Tensor) -> Changes:
        """Compares a pool with the copy that `poison` returned, which this overwrites."""
        pool = self._pool(layer)
        slots = [self._slots(row.request, layer, self.lengths.get(row.request, 0), row.new_keys) for row in rows]
        index = self._index(np.concatenate(slots))
        written = pool[index]
        before[index] = written
        return Changes(written, strayed=(pool != before).any())

    def commit(self, rows: Sequence[Row]) -> None:
        """Counts the tokens of a step that has ended."""
        follow_lengths(Step(tuple(rows)), self.lengths)

    def _shuffle_free_pages(self, num_pages: int, rng: np.random.Generator) -> None:
        """Gives each page to a request of its own, and frees these in a random order."""
        holders = min(num_pages, _MOST_SHUFFLED_PAGES)
        self.cache.add_dummy_requests(range(holders), [1] * holders)
        for holder in rng.permutation(holders).tolist():
            self.cache.free(holder)

    def _grow_own_table(self, request: int, tokens: int) -> list[int]:
        table = list(self._own_tables.pop(request, []))
        length = self.lengths.get(request, 0)
        held_by_others = {page for other in self._own_tables.values() for page in other}
        in_use = np.isin(self._allocation_order, [*held_by_others, *table])
        free = iter(self._allocation_order[~in_use].tolist())
        writes_to_last_page = tokens > 0 and length % self._page_size > 0
        if writes_to_last_page and table[-1] in held_by_others:
            copy = next(free)
            for layer in self._scenario.attention_layers:
                pool = self._pool(layer)
                pool[copy] = pool[table[-1]]
            table[-1] = copy
        while len(table) * self._page_size < length + tokens:
            table.append(next(free))
        self._own_tables[request] = table
        return table

    def _pool(self, layer: int) -> Tensor:
        pool = self.cache.get_buffers(layer)
        if pool is None:
            raise LookupError(f"the cache has no pool for layer {layer}")
        return bits(pool)

    def _slots(self, request: int, layer: int, start: int, count: int) -> Ints:
        """`page * page_size + offset` for each token. It is negative where the page was released."""
        if not count:
            return np.zeros(0, np.int64)
        table = self.cache.get_batch_cache_indices([request], layer)[0] if self.managed else self._own_tables[request]
        page, offset = np.divmod(np.arange(start, start + count), self._page_size)
        slots: Ints = np.array(table, np.int64)[page] * self._page_size + offset
        return slots

    def _index(self, slots: Ints) -> tuple[Tensor, slice, Tensor]:
        """Selects slots in a pool of `[pages, keys and values, page_size, kv_heads, head_dim]`."""
        page, offset = upload(np.stack(np.divmod(slots, self._page_size)), self._device)
        return page, slice(None), offset


def _build_cache(
    scenario: Scenario, num_pages: int, longest_request: int, mapping: Mapping, device: torch.device
) -> KVCacheManager:
    first = scenario.first_layer
    max_tokens = num_pages * scenario.page_size
    if scenario.release_pages:
        windows = tuple(layer.window if layer else None for layer in scenario.layers)
        config = KvCacheConfig(max_tokens=max_tokens, max_attention_window=windows, sink_token_length=first.sink_tokens)
    else:
        config = KvCacheConfig(max_tokens=max_tokens)
    if first.mla:
        cache_type = CacheType.SELFKONLY
    elif scenario.cross:
        cache_type = CacheType.CROSS
    else:
        cache_type = CacheType.SELF
    return KVCacheManager(
        config,
        cache_type,
        num_layers=len(scenario.layers),
        num_kv_heads=[layer.cache_shape.kv_heads if layer else None for layer in scenario.layers],
        head_dim=first.cache_shape.head_dim,
        tokens_per_block=scenario.page_size,
        dtype=first.cache_dtype(scenario.dtype),
        max_seq_len=max(longest_request, 1 + scenario.draft_tokens) if scenario.graph_batch else None,
        mapping=mapping,
        device=device,
    )
