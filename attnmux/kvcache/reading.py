"""The methods of `KVCacheManager` that change nothing."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attnmux.arrays import IntsLike, as_int, as_ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.core import CacheCore
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import RequestId, as_id_list, as_request_id
from attnmux.kvcache.ledger import STEPPING, SWAPPED, Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.stats import CacheStats
from attnmux.kvcache.storage import Storage, joined_view
from attnmux.limits import MAX_ROWS, MAX_STEP_TOKENS
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.placement import placement_of


class CacheReading:
    """A base of `KVCacheManager`, which sets these attributes."""

    core: CacheCore
    mapping: Mapping | None
    max_seq_len: int
    max_batch_size: int
    tokens_per_block: int
    _ledger: Ledger
    _storage: Storage
    _prefixes: PrefixIndex

    def __contains__(self, request_id: object) -> bool:
        """Whether a request with this id is in the cache, in any state."""
        self._ledger.recover()
        return as_request_id(request_id) in self._ledger.records

    def get_buffers(self, layer_idx: int) -> torch.Tensor | None:
        """Returns a layer's pages, or None if it has no cache.

        Args:
            layer_idx: The layer.

        Returns:
            A writable `[pages, 2 (1 for SELFKONLY), tokens_per_block, kv_heads, head_dim]` view.

        Raises:
            UnsupportedError: No one view can show the keys and the values, because they differ in size or
                `from_buffers` was given separate tensors.
        """
        layout = self.core.layout(layer_idx)
        if layout is None:
            return None
        return joined_view(layout.k, layout.v)

    def get_kv_buffers(self, layer_idx: int) -> tuple[torch.Tensor, torch.Tensor | None] | None:
        """Returns a layer's keys and its values apart, or None if it has no cache.

        Args:
            layer_idx: The layer.

        Returns:
            Writable `[pages, tokens_per_block, kv_heads, size]` views. The values are None in a SELFKONLY cache.
        """
        layout = self.core.layout(layer_idx)
        if layout is None:
            return None
        return layout.k, layout.v

    def get_index_buffers(self, layer_idx: int) -> torch.Tensor | None:
        """Returns the keys of a layer's indexer, or None if it has none.

        From then on you are trusted to write them, so the layer no longer insists on `select_keys` in every step.

        Args:
            layer_idx: The layer.

        Returns:
            A writable `[pages, tokens_per_block, 1, index_head_dim]` view, with the same slots as the layer's keys.
        """
        layout = self.core.layout(layer_idx)
        if layout is None:
            return None
        self.core.lent_index_layers.add(layer_idx)
        return layout.index_keys

    def get_state_buffers(self, layer_idx: int) -> dict[str, torch.Tensor] | None:
        """Returns a layer's recurrent state, or None if it has none.

        Args:
            layer_idx: The layer, as an index into `state_shapes`.

        Returns:
            A `[slots, *shape]` tensor for each name. Write only to the slots that `metadata.state_slots` says to write.
        """
        self._ledger.check_open()
        states = self._storage.states
        if not states:
            return None
        return dict(states[as_int(layer_idx, "layer_idx", 0, len(states) - 1)]) or None

    def get_batch_cache_indices(
        self, request_ids: Sequence[RequestId], layer_idx: int | None = None
    ) -> list[list[int]]:
        """Returns each request's block table, with -1 for a page that a window has released.

        Args:
            request_ids: The requests, which may be inside a step.
            layer_idx: The layer whose tables are wanted. It is needed only if the layers have different windows.

        Raises:
            InvalidInputError: `layer_idx` is needed and not given, or names a layer without a cache.
        """
        groups = self._groups(layer_idx)
        if len(groups) > 1:
            raise InvalidInputError("layers with different windows have different pages: give layer_idx")
        records = [self._ledger.record_of(request_id, STEPPING) for request_id in as_id_list(request_ids)]
        return [self._ledger.pages(groups[0], record).tolist() for record in records]

    def get_num_free_blocks(self, layer_idx: int | None = None) -> int:
        """Returns the number of free pages in a pool. Those that can be evicted count.

        Args:
            layer_idx: A layer of that pool. By default it is the pool with the fewest free pages.
        """
        return min(group.pool.available for group in self._groups(layer_idx))

    def num_tokens(self, request_id: RequestId) -> int:
        """Returns a request's committed tokens, across all ranks.

        Args:
            request_id: The request, which may be swapped out or inside a step.
        """
        record = self._ledger.record_of(request_id, STEPPING, SWAPPED)
        return int(self._ledger.tokens[record])

    def can_step(self, request_ids: Sequence[RequestId], seq_lens: IntsLike) -> bool:
        """Says whether a step would find its pages and slots of state, and keep within the limits on a step.

        Args:
            request_ids: The step's requests, which may be new.
            seq_lens: The tokens that each would bring.

        Returns:
            False if the step would run out of either, or pass a limit. Nothing changes either way.
        """
        requests = self.core.find(request_ids, known=False)
        new = as_ints(seq_lens, "seq_lens", len(requests.ids))
        self._ledger.check_ready(requests)
        cached = self.core.lengths(requests)
        if len(new) > min(self.max_batch_size, MAX_ROWS) or new.sum() > MAX_STEP_TOKENS:
            return False
        if (cached + new).max(initial=0) > self.max_seq_len:
            return False
        slots = self._ledger.slots[requests.records] + new
        if self._ledger.stripes is not None:
            slots = self._ledger.slots_for(cached + new)
        placement = placement_of(self.mapping)
        if placement is not None:
            slots += placement.empty_slots_ahead(cached, self.tokens_per_block)
        return self.core.transaction(requests, cached + new, slots).fits()

    def stats(self) -> CacheStats:
        """Returns the counts of requests, pages, evictions, reused tokens and slots of state."""
        pools = [group.pool for group in self._groups(None)]
        hosts = [pool.host for pool in pools if pool.host is not None]
        stats = CacheStats(
            num_requests=len(self._ledger.records),
            num_swapped=len(self._ledger.swapped),
            total_pages=sum(pool.size for pool in pools),
            used_pages=sum(pool.size - pool.available for pool in pools),
            free_pages=sum(pool.available for pool in pools),
            idle_pages=sum(pool.num_idle for pool in pools),
            evictions=sum(pool.evictions for pool in pools),
            admitted_tokens=self._prefixes.admitted_tokens,
            reused_tokens=self._prefixes.reused_tokens,
            total_host_pages=sum(host.pool.size for host in hosts),
            host_pages=sum(len(host.pool.published) for host in hosts),
            restored_pages=sum(host.num_restored for host in hosts),
        )
        states = self._ledger.states
        if states is None:
            return stats
        return replace(
            stats,
            total_state_slots=states.num_slots,
            free_state_slots=states.pool.available,
            state_snapshots=len(states.pool.published),
        )

    def check_integrity(self) -> None:
        """Checks the page tables against the pools. Call it between steps.

        Raises:
            AttnmuxError: A page has leaked or is miscounted.
        """
        self._ledger.check_integrity()

    def _groups(self, layer_idx: int | None) -> list[LayerGroup]:
        """The group of one layer, or all groups."""
        self._ledger.check_open()
        if layer_idx is None:
            return self._ledger.groups
        layout = self.core.layout(layer_idx)
        if layout is None:
            raise InvalidInputError(f"layer {layer_idx} has no cache")
        return [self._ledger.groups[layout.group]]
