"""A scenario's cache: shuffled pages, NaN wherever no token lives, and block tables of its own where it asks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnmux import AttentionMetadata, CacheType, KvCacheConfig, KVCacheManager, KVCacheParams, Mapping
from attnmux.arrays import Ints, ceil_div
from attnmux.device import upload
from attnmux.testing.recurrent import STATE_SHAPE, rewind_reach
from attnmux.testing.spec import (
    Event,
    Fork,
    Free,
    Reorder,
    Rewind,
    Row,
    Scenario,
    Step,
    Swap,
    follow,
    follow_lengths,
    num_tokens,
)

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SPARE_PAGES = 3
_MOST_SHUFFLED_PAGES = 1024


def bits(tensor: Tensor) -> Tensor:
    """A view in which NaN equals NaN, and which every operator takes, unlike FP8."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


class Demand(NamedTuple):
    """The most that a scenario ever asks of its cache and its metadata."""

    pages: int  # This counts a shared page once for each request.
    requests: int
    longest_request: int
    rows: int
    tokens: int  # These are a step's, like the rows.


def peak_demand(scenario: Scenario) -> Demand:
    """Follows the requests' lengths through a scenario's events."""
    lengths: dict[int, int] = {}
    pages = 1
    requests = 1
    longest = 1
    for event in scenario.events:
        follow_lengths(event, lengths)
        pages = max(pages, sum(ceil_div(length, scenario.page_size) for length in lengths.values()))
        requests = max(requests, len(lengths))
        longest = max(longest, max(lengths.values(), default=0))
    batches = [event.rows for event in scenario.events if isinstance(event, Step)]
    return Demand(
        pages=pages,
        requests=requests,
        longest_request=longest,
        rows=max(map(len, batches), default=0),
        tokens=max(map(num_tokens, batches), default=0),
    )


class Changes(NamedTuple):
    """What a step did to one layer's pools."""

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
        self.cache = _build_cache(scenario, num_pages, demand, mapping, device)
        self._scenario = scenario
        self._device = device
        self._page_size = scenario.page_size
        self._own_tables: dict[int, list[int]] = {}
        self._rng = rng
        self._dummy_page, *self._allocation_order = rng.permutation(num_pages).tolist()
        self._table_height = 2 * max(demand.rows, scenario.graph_batch or 0) + 1
        self._table_width = ceil_div(demand.longest_request, scenario.page_size) + 1 + scenario.draft_tokens
        self._lasting_table: Tensor | None = None
        if self.managed:
            self._shuffle_free_pages(num_pages, rng)

    def apply(self, event: Event) -> None:
        """Carries out a fork, a reorder, a rewind, a free or a swap."""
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
            case Swap(request):
                self.cache.swap_out(request)
                self.cache.swap_in(request)

    def fill(self, request: int, tokens: int, histories: dict[int, Tensor]) -> None:
        """Starts a request with the given entries for each layer. With recurrent state, a step has made the room."""
        if not self.managed:
            self._grow_own_table(request, tokens)
        elif not self._scenario.recurrent:
            self.cache.extend(request, tokens)
        self.lengths[request] = tokens
        for layer, history in histories.items():
            slots = self._slots(request, layer, 0, tokens)
            kept = np.flatnonzero(slots >= 0)
            entries = bits(history)[upload(kept, self._device)]
            pools = self._pools(layer)
            parts = entries.split([pool.shape[3] for pool in pools], 2)
            for pool, part in zip(pools, parts, strict=True):
                pool[self._index(slots[kept])] = part
        if self.cache.config.page_summaries:
            self.cache.refresh_summaries()

    @contextmanager
    def step_to_grow(self, requests: Sequence[int], tokens: list[int]) -> Iterator[AttentionMetadata]:
        """A step apart from the scenario's own. A request with recurrent state can grow in no other way."""
        metadata = AttentionMetadata(
            max_num_requests=len(requests), max_num_tokens=sum(tokens), kv_cache_manager=self.cache
        )
        with metadata.step(requests, tokens):
            yield metadata

    def own_params(self, rows: Sequence[Row], num_dummy_rows: int) -> KVCacheParams:
        """Makes room for the rows in this class's own tables, and gives these in the form that the scenario names."""
        tables = [self._grow_own_table(row.request, row.new_keys) for row in rows]
        cached = [self.lengths.get(row.request, 0) for row in rows]
        params = KVCacheParams(num_cached_tokens_per_seq=cached + [0] * num_dummy_rows)
        if num_dummy_rows:
            params.dummy_page = self._dummy_page
            tables += [[self._dummy_page] * (1 + self._scenario.draft_tokens)] * num_dummy_rows
        if self._scenario.table_rows:
            places = self._rng.permutation(self._table_height)[: len(tables)].tolist()
            by_place = dict(zip(places, tables, strict=True))
            tables = [by_place.get(place, []) for place in range(self._table_height)]
            params.table_rows = places
        params.block_ids_per_seq = self._in_named_form(tables)
        return params

    def poison(self, layer: int) -> Tensor:
        """Puts NaN (127 for INT8) in every slot that holds no token, and returns a copy of the layer's entries."""
        pools = self._pools(layer)
        unused = np.ones(len(pools[0]) * self._page_size, np.bool_)
        for request, length in self.lengths.items():
            slots = self._slots(request, layer, 0, length)
            unused[slots[slots >= 0]] = False
        is_unused = upload(unused, self._device).view(-1, self._page_size, 1, 1)
        for pool in pools:
            pool.masked_fill_(is_unused, torch.iinfo(pool.dtype).max)
        return torch.cat(pools, 3)

    def changes(self, layer: int, rows: Sequence[Row], before: Tensor) -> Changes:
        """Compares a layer's entries with the copy that `poison` returned, which this overwrites."""
        after = torch.cat(self._pools(layer), 3)
        slots = [self._slots(row.request, layer, self.lengths.get(row.request, 0), row.new_keys) for row in rows]
        index = self._index(np.concatenate(slots))
        written = after[index]
        before[index] = written
        if self._scenario.dummy_rows and not self.managed:
            before[self._dummy_page] = after[self._dummy_page]
        return Changes(written, strayed=(after != before).any())

    def commit(self, rows: Sequence[Row]) -> None:
        """Counts the tokens of a step that has ended."""
        follow_lengths(Step(tuple(rows)), self.lengths)

    def _shuffle_free_pages(self, num_pages: int, rng: np.random.Generator) -> None:
        """Gives each page to a request of its own, and frees these in a random order."""
        holders = min(num_pages, _MOST_SHUFFLED_PAGES)
        if self._scenario.recurrent:
            with self.step_to_grow(range(holders), [1] * holders):
                pass
        else:
            self.cache.add_dummy_requests(range(holders), [1] * holders)
        for holder in rng.permutation(holders).tolist():
            self.cache.free(holder)

    def _grow_own_table(self, request: int, tokens: int) -> list[int]:
        table = list(self._own_tables.pop(request, []))
        length = self.lengths.get(request, 0)
        held_by_others = {page for other in self._own_tables.values() for page in other}
        in_use = held_by_others.union(table)
        free = (page for page in self._allocation_order if page not in in_use)
        writes_to_last_page = tokens > 0 and length % self._page_size > 0
        if writes_to_last_page and table[-1] in held_by_others:
            copy = next(free)
            for layer in self._scenario.storing_layers:
                for pool in self._pools(layer):
                    pool[copy] = pool[table[-1]]
            table[-1] = copy
        while len(table) * self._page_size < length + tokens:
            table.append(next(free))
        self._own_tables[request] = table
        return table

    def _in_named_form(self, tables: list[list[int]]) -> list[list[int]] | NDArray[np.int32] | Tensor:
        if self._scenario.tables == "lists":
            return tables
        # What lies past a row's length must be ignored, even if it names no page.
        width = self._table_width if self._scenario.table_rows else max(map(len, tables)) + 1
        array = np.array([table + [-1] * (width - len(table)) for table in tables], np.int32)
        if self._scenario.tables == "host":
            return array
        on_device = upload(array, self._device)
        if not self._scenario.table_rows:
            return on_device
        if self._lasting_table is None:
            self._lasting_table = torch.empty_like(on_device)
        return self._lasting_table.copy_(on_device)

    def _pools(self, layer: int) -> list[Tensor]:
        """The bits of the keys and, except under MLA, of the values, each as `[pages, page_size, kv_heads, size]`."""
        pools = self.cache.get_kv_buffers(layer)
        if pools is None:
            raise LookupError(f"the cache has no pool for layer {layer}")
        return [bits(pool) for pool in pools if pool is not None]

    def _table(self, request: int, layer: int) -> Sequence[int]:
        if self.managed:
            return self.cache.get_batch_cache_indices([request], layer)[0]
        return self._own_tables[request]

    def _slots(self, request: int, layer: int, start: int, count: int) -> Ints:
        """`page * page_size + offset` for each token. It is negative where the page was released."""
        if not count:
            return np.zeros(0, np.int64)
        table = np.array(self._table(request, layer), np.int64)
        page_indices, offsets = np.divmod(np.arange(start, start + count), self._page_size)
        slots: Ints = table[page_indices] * self._page_size + offsets
        return slots

    def _index(self, slots: Ints) -> tuple[Tensor, Tensor]:
        """Selects slots in a pool, by their pages and their places in those."""
        pages, offsets = np.divmod(slots, self._page_size)
        return upload(pages, self._device), upload(offsets, self._device)


def _build_cache(
    scenario: Scenario, num_pages: int, demand: Demand, mapping: Mapping, device: torch.device
) -> KVCacheManager:
    first = scenario.first_layer
    layers = scenario.layers
    state_shapes = state_slots = None
    reach = 0
    if scenario.recurrent:
        state_shapes = [*[None] * len(layers), STATE_SHAPE]
        layers = (*layers, None)
        reach = rewind_reach(scenario)
        # Each request holds its latest states, and a step takes as many again. Shuffling holds a state for each page.
        state_slots = max(2 * demand.requests * (reach + 1), num_pages)
    windows = sink_tokens = None
    if scenario.release_pages:
        windows = tuple(layer.window if layer else None for layer in layers)
        sink_tokens = first.sink_tokens
    config = KvCacheConfig(
        max_tokens=num_pages * scenario.page_size,
        max_attention_window=windows,
        sink_token_length=sink_tokens,
        page_summaries=any(layer.sparse for layer in scenario.attention_layers.values()),
        max_rewind_tokens=reach,
        max_state_slots=state_slots,
    )
    if first.mla:
        cache_type = CacheType.SELFKONLY
    elif scenario.cross:
        cache_type = CacheType.CROSS
    else:
        cache_type = CacheType.SELF
    shapes = [layer.cache_shape if layer and layer.kv_source is None else None for layer in layers]
    value_sizes = [shape.value_size if shape else None for shape in shapes]
    return KVCacheManager(
        config,
        cache_type,
        num_layers=len(layers),
        num_kv_heads=[shape.kv_heads if shape else None for shape in shapes],
        head_dim=[shape.key_size if shape else None for shape in shapes],
        v_head_dim=None if first.mla else value_sizes,
        tokens_per_block=scenario.page_size,
        dtype=first.cache_dtype(scenario.dtype),
        max_seq_len=max(demand.longest_request, 1 + scenario.draft_tokens) if scenario.graph_batch else None,
        mapping=mapping,
        device=device,
        state_shapes=state_shapes,
    )
