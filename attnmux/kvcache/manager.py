"""The KV cache as its users see it. This facade checks arguments and leaves the work to the files beside it."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch

from attnmux.arrays import IntsLike, as_int, as_ints
from attnmux.device import resolve_device
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache import beams, sizing, speculation, swap
from attnmux.kvcache.buffers import wrap_buffers
from attnmux.kvcache.config import CacheType, KvCacheConfig
from attnmux.kvcache.core import CacheCore
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import RequestId, as_id_list, as_request_id
from attnmux.kvcache.ledger import STEPPING, SWAPPED, Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.stats import CacheStats as CacheStats
from attnmux.kvcache.storage import CACHE_DTYPES, PageShape, Storage, joined_view
from attnmux.limits import MAX_POSITION, MAX_ROWS, MAX_STEP_TOKENS
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.placement import placement_of

_MAX_LAYERS = 2**16
_MAX_TOKEN_ID = 2**63 - 1


class KVCacheManager:
    """Paged keys and values for all the layers of a model, and the requests that hold the pages.

    A call that raises an attnmux error changes nothing, and one that is interrupted has happened or has not. Every
    method raises InvalidInputError after `shutdown`, for a malformed argument, and for a request that is unknown,
    swapped out or inside a step, unless it says that it takes such a request.

    Args:
        config: The cache's size, windows and prefix reuse.
        cache_type: What it stores.
        num_layers: The model's layers.
        num_kv_heads: This rank's KV heads, or a list with those of each layer and None for a layer without a cache.
        head_dim: The size of a head; for MLA, `kv_lora_rank + qk_rope_head_dim`.
        tokens_per_block: The tokens of a page.
        dtype: float16, bfloat16, float32, float8_e4m3fn or int8.
        max_seq_len: The most tokens of one request.
        max_batch_size: The most rows of one step. With `max_seq_len`, it bounds a pool whose size is not given.
        mapping: This process's place among the ranks, and Star attention's sizes.
        device: Where the pages live. The default is the current GPU, or the CPU if there is none.

    Raises:
        InvalidInputError: An argument is out of range, or the size leaves no room for one page.
    """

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
        page = PageShape(
            parts=1 if self.cache_type == CacheType.SELFKONLY else 2,
            page_size=as_int(tokens_per_block, "tokens_per_block", 1),
            head_dim=as_int(head_dim, "head_dim", 1),
        )
        if dtype not in CACHE_DTYPES:
            raise InvalidInputError(f"dtype must be one of {CACHE_DTYPES}, got {dtype!r}")
        grouping = sizing.group_layers(config, as_int(num_layers, "num_layers", 1, _MAX_LAYERS), num_kv_heads)
        workload = None
        if max_seq_len is not None and max_batch_size is not None:
            workload = sizing.Workload(self.max_seq_len, self.max_batch_size)
        target = resolve_device(device)
        pool_sizes = sizing.pool_sizes(config, grouping, page, dtype, workload, mapping, target)
        self._attach(Storage.allocate(grouping.layers, pool_sizes, page, dtype, target), grouping.windows)

    @classmethod
    def from_buffers(
        cls,
        k_buffers: Sequence[torch.Tensor | None],
        v_buffers: Sequence[torch.Tensor | None] | None,
        *,
        cache_type: CacheType | None = None,
    ) -> Self:
        """Builds a cache over an engine's own tensors, without copying them. It has no windows and no prefix reuse.

        Args:
            k_buffers: Each layer's `[pages, tokens_per_block, kv_heads, head_dim]` keys, or None if it has no cache.
                They may be strided views, and layers may share a tensor slot for slot.
            v_buffers: The values, with the keys' shapes and strides; or None for a SELFKONLY cache.
            cache_type: What the cache stores. The default is SELF, or SELFKONLY without values.

        Returns:
            A manager that reads and writes those tensors in place.

        Raises:
            InvalidInputError: The tensors disagree, are misaligned, or overlap.
        """
        self = cls.__new__(cls)
        default = CacheType.SELFKONLY if v_buffers is None else CacheType.SELF
        self._configure(KvCacheConfig(), cache_type or default, None, None, None)
        if (self.cache_type == CacheType.SELFKONLY) != (v_buffers is None):
            raise InvalidInputError(f"v_buffers must be None exactly for a SELFKONLY cache, got {self.cache_type.name}")
        self._attach(wrap_buffers(k_buffers, v_buffers), windows=[None])
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a KVCacheManager cannot be copied or pickled; `fork` copies a request")

    # Reading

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
            UnsupportedError: `from_buffers` was given keys and values that no one view can show.
        """
        layout = self.core.layout(layer_idx)
        if layout is None:
            return None
        return joined_view(layout.k, layout.v)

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
        """Says whether a step would find its pages, and keep within this cache's limits and those of any step.

        Args:
            request_ids: The step's requests, which may be new.
            seq_lens: The tokens that each would bring.

        Returns:
            False if the step would run out of pages or pass a limit. Nothing changes either way.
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
        placement = placement_of(self.mapping)
        if placement is not None:
            slots += placement.empty_slots_ahead(cached, self.tokens_per_block)
        return self.core.transaction(requests, cached + new, slots).fits()

    def stats(self) -> CacheStats:
        """Returns the counts of requests, pages, evictions and reused tokens."""
        pools = [group.pool for group in self._groups(None)]
        return CacheStats(
            num_requests=len(self._ledger.records),
            num_swapped=len(self._ledger.swapped),
            total_pages=sum(pool.size for pool in pools),
            used_pages=sum(pool.size - pool.available for pool in pools),
            free_pages=sum(pool.available for pool in pools),
            idle_pages=sum(pool.num_idle for pool in pools),
            evictions=sum(pool.evictions for pool in pools),
            admitted_tokens=self._prefixes.admitted_tokens,
            reused_tokens=self._prefixes.reused_tokens,
        )

    def check_integrity(self) -> None:
        """Checks the page tables against the pools. Call it between steps.

        Raises:
            AttnmuxError: A page has leaked or is miscounted.
        """
        self._ledger.check_integrity()

    # Changing requests

    def extend(self, request_id: RequestId, num_tokens: int) -> None:
        """Creates or grows a request, for an engine that then calls `prepare()`.

        Args:
            request_id: The request, which may be new.
            num_tokens: The tokens to add. They count as cached at once, and never enter the prefix cache.

        Raises:
            OutOfPagesError: The pool has too few pages.
        """
        self.add_dummy_requests([request_id], [as_int(num_tokens, "num_tokens")])

    def add_dummy_requests(self, request_ids: Sequence[RequestId], token_nums: IntsLike) -> None:
        """Calls `extend` for several requests: for all of them, or for none.

        Args:
            request_ids: The requests, which may be new.
            token_nums: The tokens to add to each.

        Raises:
            OutOfPagesError: The pool has too few pages.
        """
        requests = self.core.find(request_ids, known=False)
        tokens = self.core.lengths(requests) + as_ints(token_nums, "token_nums", len(requests.ids))
        self.core.check_unsplit(requests)
        self.core.transaction(requests, tokens, tokens).extend()

    def fork(self, parent: RequestId, child: RequestId) -> None:
        """Creates a request with another's history. They share pages, and each copies one before writing to it.

        Args:
            parent: A known request.
            child: A new id.

        Raises:
            InvalidInputError: `child` is in the cache already.
        """
        beams.fork(self._ledger, self._ledger.record_of(parent), self._ledger.check_new(child))

    def reorder(
        self, request_ids: Sequence[Any], parents: IntsLike | None = None, *, cache_indirection: Any = None
    ) -> None:
        """Gives beams one another's histories. Afterwards every beam holds its own tokens.

        Args:
            request_ids: The beams. With `cache_indirection`, they are indexed by request and then by beam.
            parents: Beam `b` continues the history of `request_ids[parents[b]]`. No keys are copied.
            cache_indirection: In place of `parents`, a `[requests, beams, tokens]` array on the host that names the
                beam which now holds what is to be each token. Only pages of mixed origin are copied.

        Raises:
            OutOfPagesError: The pool has too few pages for those copies.
        """
        if (parents is None) == (cache_indirection is None):
            raise InvalidInputError("reorder takes either parents or cache_indirection")
        if parents is None:
            beams.follow_indirection(self._ledger, self._storage, request_ids, cache_indirection)
        else:
            beams.follow_parents(self._ledger, request_ids, parents)

    def rewind(self, request_id: RequestId, num_tokens: int) -> None:
        """Drops the last tokens of a request, and their recorded ids.

        Args:
            request_id: The request.
            num_tokens: How many tokens to drop.

        Raises:
            InvalidInputError: The next token would need pages that a window has released.
        """
        speculation.rewind(self._ledger, self._ledger.record_of(request_id), num_tokens)

    def keep_path(self, request_id: RequestId, num_draft: int, accepted: IntsLike) -> None:
        """Keeps one path of a speculation tree, and drops the other drafts.

        If the tree was fed in one step with a custom mask, the path becomes reusable. The caller vouches that each
        accepted token saw exactly the tokens that now precede it, and had the position that it now has.

        Args:
            request_id: The request.
            num_draft: How many of its last tokens are drafts.
            accepted: The rising indices, among the drafts, of those to keep.

        Raises:
            InvalidInputError: The drafts reach pages that a window has released.
            OutOfPagesError: Tokens must move within a shared page, and there is no page for its copy.
        """
        record = self._ledger.record_of(request_id)
        speculation.keep_path(self._ledger, self._storage, self._prefixes, record, num_draft, accepted)

    def swap_out(self, request_id: RequestId) -> None:
        """Moves a request to pinned host memory and frees its pages, without waiting for the GPU.

        Args:
            request_id: The request. It cannot step until `swap_in` has brought it back.
        """
        swap.swap_out(self._ledger, self._storage, self._ledger.record_of(request_id))

    def swap_in(self, request_id: RequestId) -> None:
        """Brings a swapped request back into pages of its own, without waiting for the GPU.

        Args:
            request_id: A request that `swap_out` has moved to the host.

        Raises:
            OutOfPagesError: The pool has too few pages.
        """
        record = self._ledger.record_of(request_id, SWAPPED)
        if record not in self._ledger.swapped:
            raise InvalidInputError(f"request {request_id!r} is not swapped out")
        swap.swap_in(self._ledger, self._storage, self._prefixes, record)

    def free(self, request_id: RequestId) -> None:
        """Ends a request. Its published pages stay reusable until they are evicted.

        Args:
            request_id: The request, which may be swapped out.
        """
        self._ledger.record_of(request_id, SWAPPED)
        self._ledger.atomically(lambda: self._ledger.remove(as_request_id(request_id)))

    def shutdown(self) -> None:
        """Lets go of the memory, at once or with the last graph metadata. It may be called again."""
        self.core.shutdown()

    # Prefix reuse

    def admit(self, request_id: RequestId, token_ids: IntsLike, *, namespace: Any = None) -> int:
        """Creates a request for a prompt, starting it from the longest prefix that is cached.

        Args:
            request_id: A new id.
            token_ids: The whole prompt.
            namespace: A string, bytes, an integer or a tuple of them. Only requests with the same one share pages, so
                put in it whatever else changes the keys, such as an adapter or an image.

        Returns:
            How many leading tokens are cached: whole pages, and never the last token. Feed only the rest.

        Raises:
            InvalidInputError: The request exists, or the prompt is empty or longer than `max_seq_len`.
        """
        checked_id = self._ledger.check_new(request_id)
        tokens = as_ints(token_ids, "token_ids", high=_MAX_TOKEN_ID)
        if not 0 < len(tokens) <= self.max_seq_len:
            raise InvalidInputError(f"token_ids has {len(tokens)} tokens, expected 1 to {self.max_seq_len}")
        return self._prefixes.admit(checked_id, tokens, namespace)

    def match_prefix(self, token_ids: IntsLike, *, namespace: Any = None) -> int:
        """Asks what `admit` would find, without creating a request or delaying an eviction.

        Args:
            token_ids: The whole prompt.
            namespace: As for `admit`.

        Returns:
            How many leading tokens are cached.
        """
        self._ledger.check_open()
        return self._prefixes.match(as_ints(token_ids, "token_ids", high=_MAX_TOKEN_ID), namespace).length

    def record_tokens(self, request_id: RequestId, token_ids: IntsLike) -> None:
        """Names generated tokens, so that their pages can be reused. Without prefix reuse it does nothing.

        Args:
            request_id: A request that `admit` created, or a fork of one. It may be swapped out or inside a step.
            token_ids: The ids that follow those named so far, given before or after the step that caches them.

        Raises:
            InvalidInputError: Prefixes are reused, and the request did not come from `admit`.
        """
        record = self._ledger.record_of(request_id, STEPPING, SWAPPED)
        tokens = as_ints(token_ids, "token_ids", high=_MAX_TOKEN_ID)
        if not self._prefixes.enabled:
            return
        if record not in self._ledger.trails:
            raise InvalidInputError(f"request {request_id!r} was not admitted, so its prompt's ids are unknown")
        self._prefixes.name_tokens(record, tokens)

    def reset_prefix_cache(self) -> None:
        """Forgets every reusable prefix, and frees the idle pages. Call it when the model's weights have changed.

        Requests in flight go on with the pages that they have, but neither they nor their forks publish any.
        """
        self._ledger.check_open()
        self._prefixes.withdraw()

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
        self.config = config
        self.cache_type = CacheType(cache_type)
        self.mapping = mapping
        self.max_seq_len = MAX_POSITION if max_seq_len is None else as_int(max_seq_len, "max_seq_len", 1)
        self.max_batch_size = MAX_ROWS if max_batch_size is None else as_int(max_batch_size, "max_batch_size", 1)

    def _attach(self, storage: Storage, windows: list[int | None]) -> None:
        self.num_layers = len(storage.layers)
        self.tokens_per_block = storage.page_size
        self.dtype = storage.dtype
        self.device = storage.device
        groups = [
            LayerGroup(index, storage.pool_sizes[index], storage.page_size, window, self.config)
            for index, window in enumerate(windows)
        ]
        self._storage = storage
        self._ledger = Ledger(groups)
        self._prefixes = PrefixIndex(self._ledger, self.config.enable_block_reuse)
        self.core = CacheCore(self._ledger, storage, self._prefixes, self.mapping, self.max_seq_len)

    def _groups(self, layer_idx: int | None) -> list[LayerGroup]:
        """The group of one layer, or all groups."""
        self._ledger.check_open()
        if layer_idx is None:
            return self._ledger.groups
        layout = self.core.layout(layer_idx)
        if layout is None:
            raise InvalidInputError(f"layer {layer_idx} has no cache")
        return [self._ledger.groups[layout.group]]
