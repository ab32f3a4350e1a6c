"""The KV cache as its users see it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch

from attnmux.arrays import Bools, Ints, IntsLike, as_array, as_int, as_ints
from attnmux.device import resolve_device
from attnmux.errors import AttnmuxError, InvalidInputError, UnsupportedError
from attnmux.kvcache import speculation
from attnmux.kvcache.beams import gather_beams
from attnmux.kvcache.config import CacheType, KvCacheConfig
from attnmux.kvcache.core import CacheCore
from attnmux.kvcache.ledger import LayerGroup, Ledger, RequestId, as_id_list, as_request_id
from attnmux.kvcache.prefix import PrefixIndex, namespace_digest
from attnmux.kvcache.reservation import Reservation
from attnmux.kvcache.sizing import pool_sizes
from attnmux.kvcache.stats import CacheStats as CacheStats
from attnmux.kvcache.storage import CACHE_DTYPES, LayerPool, Storage
from attnmux.kvcache.swap import SwapSpace
from attnmux.limits import MAX_POSITION, MAX_ROWS
from attnmux.parallel.mapping import Mapping

_ANY_TOKEN = 2**63 - 1


class KVCacheManager:
    """Paged keys and values for all the layers of a model. A call that raises changes nothing."""

    def __init__(
        self,
        config: KvCacheConfig,
        cache_type: CacheType = CacheType.SELF,
        *,
        num_layers: int,
        num_kv_heads: int | Sequence[int | None],
        head_dim: int,
        tokens_per_block: int,
        dtype: torch.dtype,
        max_seq_len: int | None = None,
        max_batch_size: int | None = None,
        mapping: Mapping | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._configure(config, cache_type, max_seq_len, max_batch_size, mapping)
        num_layers, head_dim = as_int(num_layers, "num_layers", 1, 2**16), as_int(head_dim, "head_dim", 1)
        page_size = as_int(tokens_per_block, "tokens_per_block", 1)
        if dtype not in CACHE_DTYPES:
            raise InvalidInputError(f"dtype must be one of {CACHE_DTYPES}, got {dtype!r}")
        heads = list(num_kv_heads) if isinstance(num_kv_heads, Sequence) else [num_kv_heads] * num_layers
        pattern = config.max_attention_window or (None,)
        if len(heads) != num_layers or not any(heads):
            raise InvalidInputError(f"num_kv_heads must give heads for {num_layers} layers, got {num_kv_heads!r}")
        if len(pattern) > num_layers:
            raise InvalidInputError(f"max_attention_window has {len(pattern)} entries for {num_layers} layers")
        layers = [
            None if count is None else (pattern[i % len(pattern)], as_int(count, "num_kv_heads", 1))
            for i, count in enumerate(heads)
        ]
        parts = 1 if self.cache_type == CacheType.SELFKONLY else 2
        page_bytes: Counter[int | None] = Counter()
        for window, count in filter(None, layers):
            page_bytes[window] += parts * page_size * count * head_dim * dtype.itemsize
        windows, target = list(page_bytes), resolve_device(device)
        sizes = pool_sizes(config, page_bytes, page_size, max_seq_len, max_batch_size, mapping, target)
        grouped = [layer and (windows.index(layer[0]), layer[1]) for layer in layers]
        self._attach(Storage.allocate(grouped, sizes, (parts, page_size, head_dim), dtype, target), sizes, windows)

    @classmethod
    def from_buffers(
        cls,
        k_buffers: Sequence[torch.Tensor | None],
        v_buffers: Sequence[torch.Tensor | None] | None,
        *,
        cache_type: CacheType | None = None,
    ) -> Self:
        """Wraps per-layer `[pages, tokens_per_block, kv_heads, head_dim]` tensors. No `v_buffers` is SELFKONLY."""
        self = cls.__new__(cls)
        default = CacheType.SELFKONLY if v_buffers is None else CacheType.SELF
        self._configure(KvCacheConfig(), cache_type or default, None, None, None)
        if (self.cache_type == CacheType.SELFKONLY) != (v_buffers is None):
            raise InvalidInputError(f"v_buffers must be None exactly for a SELFKONLY cache, got {self.cache_type.name}")
        storage = Storage.wrap(k_buffers, v_buffers)
        self._attach(storage, [len(next(filter(None, storage.layers)).k)], [None])
        return self

    def _configure(
        self,
        config: KvCacheConfig,
        cache_type: CacheType,
        max_seq_len: int | None,
        max_batch_size: int | None,
        mapping: Mapping | None,
    ) -> None:
        if not isinstance(config, KvCacheConfig) or not isinstance(mapping, Mapping | None):
            raise InvalidInputError(f"expected a KvCacheConfig and a Mapping or None, got {config!r} and {mapping!r}")
        if cache_type not in list(CacheType):
            raise InvalidInputError(f"cache_type must be a CacheType, got {cache_type!r}")
        if cache_type == CacheType.CROSS and (config.max_attention_window or config.enable_block_reuse):
            raise InvalidInputError("a CROSS cache has neither max_attention_window nor enable_block_reuse")
        self.config, self.cache_type, self.mapping = config, CacheType(cache_type), mapping
        self.max_seq_len = MAX_POSITION if max_seq_len is None else as_int(max_seq_len, "max_seq_len", 1)
        self.max_batch_size = MAX_ROWS if max_batch_size is None else as_int(max_batch_size, "max_batch_size", 1)

    def _attach(self, storage: Storage, sizes: list[int], windows: list[int | None]) -> None:
        self._storage = storage
        self.num_layers, self.tokens_per_block = len(storage.layers), storage.page_size
        self.dtype, self.device = storage.dtype, storage.device
        groups = [LayerGroup(i, size, window) for i, (size, window) in enumerate(zip(sizes, windows, strict=True))]
        sinks, max_rewind = self.config.sink_token_length or 0, self.config.max_rewind_tokens
        self._ledger = Ledger(groups, storage.page_size, storage.copy_slots, sinks, max_rewind)
        self._prefixes = PrefixIndex(self._ledger)
        self._swap = SwapSpace(self._ledger, storage)
        self._admitted_tokens = self._reused_tokens = 0
        self.core = CacheCore(self)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a KVCacheManager cannot be copied or pickled; `fork` copies a request")

    # Reading

    def __contains__(self, request_id: object) -> bool:
        return as_request_id(request_id) in self._ledger.rows

    def get_buffers(self, layer_idx: int) -> torch.Tensor | None:
        """A writable `[pages, 2 (1 for SELFKONLY), tokens_per_block, kv_heads, head_dim]` view."""
        layer = self._layer(layer_idx)
        return None if layer is None else self._storage.joined(layer)

    def get_batch_cache_indices(
        self, request_ids: Sequence[RequestId], layer_idx: int | None = None
    ) -> list[list[int]]:
        """Each request's pages, with -1 for one that it has released."""
        if layer_idx is None and len(self._ledger.groups) > 1:
            raise InvalidInputError("layers with different windows have different pages: give layer_idx")
        group = self._groups(layer_idx)[0]
        rows = [self._ledger.row(request_id, Ledger.STEPPING) for request_id in as_id_list(request_ids)]
        return [self._ledger.pages(group, row).tolist() for row in rows]

    def get_num_free_blocks(self, layer_idx: int | None = None) -> int:
        """Of a layer's pool, or else of the fullest one. Pages that can be evicted count as free."""
        return min(group.pool.available for group in self._groups(layer_idx))

    def num_tokens(self, request_id: RequestId) -> int:
        return int(self._ledger.tokens[self._ledger.row(request_id, Ledger.STEPPING, Ledger.SWAPPED)])

    def can_step(self, request_ids: Sequence[RequestId], seq_lens: IntsLike) -> bool:
        """Whether a step of these lengths has the pages, and keeps within `max_seq_len` and `max_batch_size`."""
        ledger = self._ledger
        ids, rows = ledger.find(request_ids, known=False)
        new = as_ints(seq_lens, "seq_lens", len(ids))
        slots = ledger.slots[rows] + new
        if self.mapping and self.mapping.cp_config and self.mapping.cp_rank:  # the anchor's copy ends its page
            anchor = self.mapping.cp_config.cp_anchor_size
            slots += (ledger.tokens[rows] < anchor) * (-anchor % self.tokens_per_block)
        fits = len(ids) <= self.max_batch_size and (ledger.tokens[rows] + new).max(initial=0) <= self.max_seq_len
        return Reservation(ledger, ids, rows, slots).shortage() is None and bool(fits)

    def stats(self) -> CacheStats:
        pools = [group.pool for group in self._groups(None)]
        total, free = sum(pool.size for pool in pools), sum(pool.available for pool in pools)
        idle, evictions = sum(pool.num_idle for pool in pools), sum(pool.evictions for pool in pools)
        requests, reuse = (len(self._ledger.rows), len(self._swap.saved)), (self._admitted_tokens, self._reused_tokens)
        return CacheStats(*requests, total, total - free, free, idle, evictions, *reuse)

    def check_integrity(self) -> None:
        """Raises if a page has leaked or is miscounted. Call it between steps."""
        resident = [request_id for request_id, row in self._ledger.rows.items() if row not in self._swap.saved]
        self._ledger.check_ready(*self._ledger.find(resident))
        if problems := self._ledger.problems():
            raise AttnmuxError(f"the KV cache is corrupt: {'; '.join(problems)}")

    # Changing

    def extend(self, request_id: RequestId, num_tokens: int) -> None:
        """Creates a request or grows it, for an engine that then calls `prepare()`."""
        self.add_dummy_requests([request_id], [as_int(num_tokens, "num_tokens")])

    def add_dummy_requests(self, request_ids: Sequence[RequestId], token_nums: IntsLike) -> None:
        """Extends each request: all of them, or none."""
        ids, rows = self._ledger.find(request_ids, known=False)
        tokens = self._ledger.tokens[rows] + as_ints(token_nums, "token_nums", len(ids))
        self._check_unsplit(rows)
        self._reserve(ids, rows, tokens, tokens).commit(tokens)

    def fork(self, parent: RequestId, child: RequestId) -> None:
        """The child shares the parent's pages. Each copies a shared page when it first writes to it."""
        row, child = self._ledger.row(parent), self._ledger.check_new(child)
        self._ledger.bind(child, self._clone(row))

    def reorder(
        self, request_ids: Sequence[Any], parents: IntsLike | None = None, *, cache_indirection: Any = None
    ) -> None:
        """Beam `b` continues the history of `request_ids[parents[b]]`.

        Or give `request_ids[request][beam]`, and `cache_indirection[request, beam, t]`: the beam that now holds what
        is to be token `t`. Afterwards every beam holds its own tokens.
        """
        if (parents is None) == (cache_indirection is None):
            raise InvalidInputError("reorder takes either parents or cache_indirection")
        if parents is None:
            return self._reorder_tokens(request_ids, as_array(cache_indirection, "cache_indirection"))
        ids, rows = self._ledger.find(request_ids)
        self._ledger.check_ready(ids, rows)
        chosen = rows[as_ints(parents, "parents", len(ids), len(ids) - 1)]
        clones = {ids[i]: self._clone(chosen[i]) for i in (chosen != rows).nonzero()[0]}
        for request_id, row in clones.items():
            self.free(request_id)
            self._ledger.bind(request_id, row)

    def rewind(self, request_id: RequestId, num_tokens: int) -> None:
        """Drops the last tokens of a request, and their recorded ids."""
        speculation.rewind(self._ledger, self._prefixes, request_id, num_tokens)

    def keep_path(self, request_id: RequestId, num_draft: int, accepted: IntsLike) -> None:
        """Of the last `num_draft` tokens, a speculation tree, keeps those at the rising indices `accepted`."""
        speculation.keep_path(self._ledger, self._prefixes, request_id, num_draft, accepted)

    def swap_out(self, request_id: RequestId) -> None:
        """Moves a request to pinned host memory and frees its pages, without waiting for the GPU."""
        self._swap.move_out(self._ledger.row(request_id))

    def swap_in(self, request_id: RequestId) -> None:
        """Brings a request back, into pages of its own."""
        row = self._ledger.row(request_id, Ledger.SWAPPED)
        if row not in self._swap.saved:
            raise InvalidInputError(f"request {request_id!r} is not swapped out")
        self._swap.move_in(row)
        self._prefixes.republish(row)

    def free(self, request_id: RequestId) -> None:
        row = self._ledger.row(request_id, Ledger.SWAPPED)
        self._swap.saved.pop(row, None)
        self._prefixes.trails.pop(row, None)
        self._ledger.remove(as_request_id(request_id))

    def shutdown(self) -> None:
        """Lets go of the memory. Any later use raises."""
        self._ledger.closed = True
        self._ledger.rows.clear()
        self._ledger.touch(slice(None))
        self._swap.saved.clear()
        self._prefixes.trails.clear()
        self._storage.release()
        for owner, method in list(self.core._listeners.items()):
            method(owner)

    # Reuse

    def admit(self, request_id: RequestId, token_ids: IntsLike, *, namespace: Any = None) -> int:
        """Creates a request for a prompt, and says how many of its tokens are cached. One always remains to compute."""
        request_id, tokens = self._ledger.check_new(request_id), as_ints(token_ids, "token_ids", high=_ANY_TOKEN)
        if not 0 < len(tokens) <= self.max_seq_len:
            raise InvalidInputError(f"token_ids has {len(tokens)} tokens, expected 1 to {self.max_seq_len}")
        root = namespace_digest(namespace)
        found = self._prefixes.match(tokens, root) if self.config.enable_block_reuse else None
        row = self._ledger.bind(request_id, self._ledger.new_row())
        cached = self._prefixes.adopt(row, *found) if found else 0
        self._admitted_tokens += len(tokens)
        self._reused_tokens += cached
        return cached

    def match_prefix(self, token_ids: IntsLike, *, namespace: Any = None) -> int:
        """What `admit` would return."""
        self._ledger.check_open()
        _, tables = self._prefixes.match(as_ints(token_ids, "token_ids", high=_ANY_TOKEN), namespace_digest(namespace))
        return len(tables[0]) * self.tokens_per_block

    def record_tokens(self, request_id: RequestId, token_ids: IntsLike) -> None:
        """Names the tokens that follow those named so far, before or after the step that caches them."""
        row = self._ledger.row(request_id, Ledger.STEPPING, Ledger.SWAPPED)
        tokens = as_ints(token_ids, "token_ids", high=_ANY_TOKEN)
        if self.config.enable_block_reuse:
            if row not in self._prefixes.trails:
                raise InvalidInputError(f"request {request_id!r} was not admitted, so its prompt's ids are unknown")
            self._prefixes.record(row, tokens)

    def reset_prefix_cache(self) -> None:
        """Forgets every reusable prefix, as new weights require. Requests in flight go on, but publish nothing."""
        self._ledger.check_open()
        for trail in self._prefixes.trails.values():
            trail.publishes = False
        for group in self._ledger.groups:
            group.pool.unpublish_all()

    # For the metadata, the layers and the integrations

    def _notes(self, request_id: RequestId) -> dict[str, int]:
        """Facts that follow a request's history through forks, and end with it. An unknown request has none."""
        row = self._ledger.rows.get(as_request_id(request_id))
        return {} if row is None else self._ledger.notes.setdefault(row, {})

    def _layer(self, layer_idx: int) -> LayerPool | None:
        self._ledger.check_open()
        return self._storage.layers[as_int(layer_idx, "layer_idx", 0, self.num_layers - 1)]

    def _reserve(self, ids: list[RequestId], rows: Ints, tokens: Ints, slots: Ints) -> Reservation:
        if len(ids) and tokens.max() > self.max_seq_len:
            longest = f"request {ids[tokens.argmax()]!r} would have {tokens.max()} tokens"
            raise InvalidInputError(f"{longest}, past max_seq_len={self.max_seq_len}")
        reservation = Reservation(self._ledger, ids, rows, slots)
        reservation.take()
        return reservation

    def _commit(self, reservation: Reservation, tokens: Ints, reusable: Bools | bool, paths: bool) -> None:
        """Ends a step that has written its tokens; `reusable` says which rows did so as the prefix index assumes.

        `paths` says the same of a path that `keep_path` may pick from them.
        """
        ledger, rows, size = self._ledger, reservation.rows, self.tokens_per_block
        before = ledger.tokens[rows]
        reservation.commit(tokens)
        if self.config.enable_block_reuse:
            if paths:
                extends = ledger.tree_end[rows] == before
                ledger.tree_end[rows[extends]] = tokens[extends]
            advance = (ledger.reusable[rows] == before) & reusable
            ledger.reusable[rows[advance]] = tokens[advance]
            for row in rows[advance & (tokens // size > before // size)].tolist():
                self._prefixes.publish(row)
        ledger.release_unseen(rows)

    def _check_unsplit(self, rows: Ints) -> None:
        if np.count_nonzero(self._ledger.context_len[rows]):
            raise InvalidInputError("a request whose context is split across ranks grows only in steps of that mapping")

    def _groups(self, layer_idx: int | None) -> list[LayerGroup]:
        self._ledger.check_open()
        if layer_idx is None:
            return self._ledger.groups
        if (layer := self._layer(layer_idx)) is None:
            raise InvalidInputError(f"layer {layer_idx} has no cache")
        return [self._ledger.groups[layer.group]]

    def _clone(self, row: int) -> int:
        copy = self._ledger.clone(row)
        self._prefixes.inherit(copy, row)
        return copy

    def _reorder_tokens(self, request_ids: Sequence[Any], indirection: Ints) -> None:
        grid = np.array(as_id_list(request_ids), object)
        ids, rows = self._ledger.find(grid.ravel())
        self._ledger.check_ready(ids, rows)
        shape = indirection.shape
        if len(shape) != 3 or not len(rows) or grid.shape not in (shape[:2], (shape[0] * shape[1],)):
            raise InvalidInputError(
                f"cache_indirection must be [requests, beams, tokens] for request_ids of shape {list(grid.shape)}, "
                f"got {list(shape)}"
            )
        beams = rows.reshape(shape[:2])
        gather_beams(self._ledger, beams, indirection)
        self._prefixes.mix(beams)
