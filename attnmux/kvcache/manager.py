"""The KV cache as its users see it. This facade checks arguments and leaves the work to the files beside it.

It builds the cache and changes its requests. Its other methods are in `reading.py` and `reuse.py`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch

from attnmux.arrays import IntsLike, as_int, as_ints
from attnmux.device import resolve_device
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache import beams, export, load, sizing, speculation, swap
from attnmux.kvcache.buffers import wrap_buffers
from attnmux.kvcache.config import CacheType, KvCacheConfig
from attnmux.kvcache.core import CacheCore
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.host_tier import add_host_tier
from attnmux.kvcache.ids import RequestId, as_request_id
from attnmux.kvcache.ledger import SWAPPED, Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.request_state import RequestState
from attnmux.kvcache.reuse import PrefixReuse
from attnmux.kvcache.state_shapes import StateShapes
from attnmux.kvcache.states import StateTable
from attnmux.kvcache.stats import CacheStats as CacheStats
from attnmux.kvcache.storage import CACHE_DTYPES, PageFormat, Storage, unquantised
from attnmux.kvcache.transfer import CacheParts
from attnmux.limits import MAX_POSITION, MAX_ROWS
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.stripes import stripes_of

_MAX_LAYERS = 2**16


class KVCacheManager(PrefixReuse):
    """Paged keys and values for all the layers of a model, its recurrent state, and the requests that hold them.

    A call that raises an attnmux error changes nothing, and one that is interrupted has happened or has not. Every
    method raises InvalidInputError after `shutdown`, for a malformed argument, and for a request that is unknown,
    swapped out or inside a step, unless it says that it takes such a request.

    Args:
        config: The cache's size, windows and prefix reuse.
        cache_type: What it stores.
        num_layers: The model's layers.
        num_kv_heads: This rank's KV heads, or a list with those of each layer and None for a layer without a cache.
        head_dim: The size of a head, or a list with that of each layer; for MLA, `kv_lora_rank + qk_rope_head_dim`.
        tokens_per_block: The tokens of a page.
        dtype: float16, bfloat16, float32, float8_e4m3fn or int8.
        max_seq_len: The most tokens of one request.
        max_batch_size: The most rows of one step. With `max_seq_len`, it bounds a pool whose size is not given.
        mapping: This process's place among the ranks, and Star attention's sizes.
        device: Where the pages live. The default is the current GPU, or the CPU if there is none.
        v_head_dim: The size of a head's values, in the same form, if it is not `head_dim`.
        state_shapes: For each recurrent layer `{name: (shape, dtype)}`, the tensors of one request's state, and None
            for any other. The list may number its layers in its own way. With state, no layer needs to have heads.
        index_head_dim: For a model with sparse attention of its own, the size of the key that a layer's indexer keeps
            for each token; or a list with None for the layers that have no indexer.
        index_dtype: The dtype of those keys. The default is `dtype`, or bfloat16 if that has 8 bits.
        sizing_group: If memory is measured, all ranks of this process group size their caches by the least that any
            has free, so that they run out of pages together. They must then all build one at the same time.

    Raises:
        InvalidInputError: An argument is out of range, or the size leaves no room for one page.
        UnsupportedError: There is recurrent state, and the mapping splits contexts across ranks.
    """

    def __init__(
        self,
        config: KvCacheConfig,
        cache_type: CacheType = CacheType.SELF,
        *,
        num_layers: int,
        num_kv_heads: int | Sequence[int | None],
        head_dim: int | Sequence[int | None],
        tokens_per_block: int,
        dtype: torch.dtype,
        max_seq_len: int | None = None,
        max_batch_size: int | None = None,
        mapping: Mapping | None = None,
        device: torch.device | str | int | None = None,
        v_head_dim: int | Sequence[int | None] | None = None,
        state_shapes: StateShapes | None = None,
        index_head_dim: int | Sequence[int | None] | None = None,
        index_dtype: torch.dtype | None = None,
        sizing_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        self._configure(config, cache_type, max_seq_len, max_batch_size, mapping)
        if dtype not in CACHE_DTYPES:
            raise InvalidInputError(f"dtype must be one of {CACHE_DTYPES}, got {dtype!r}")
        if index_dtype is not None and index_dtype not in CACHE_DTYPES:
            raise InvalidInputError(f"index_dtype must be one of {CACHE_DTYPES}, got {index_dtype!r}")
        if sizing_group is not None and not isinstance(sizing_group, torch.distributed.ProcessGroup):
            raise InvalidInputError(f"sizing_group must be a process group of this rank, got {sizing_group!r:.80}")
        page = PageFormat(
            page_size=as_int(tokens_per_block, "tokens_per_block", 1),
            dtype=dtype,
            device=resolve_device(device),
            index_dtype=index_dtype or unquantised(dtype),
            has_summaries=config.page_summaries,
        )
        state = sizing.state_shape(config, self.cache_type, state_shapes, max_batch_size, mapping)
        num_layers = as_int(num_layers, "num_layers", 0 if state else 1, _MAX_LAYERS)
        head_dims = self._head_dims(head_dim, v_head_dim)
        grouping = sizing.group_layers(config, num_layers, num_kv_heads, head_dims, state is not None, index_head_dim)
        workload = None
        if max_seq_len is not None and max_batch_size is not None:
            workload = sizing.Workload(self.max_seq_len, self.max_batch_size)
        state_bytes = state.num_bytes if state else 0
        pool_sizes = sizing.pool_sizes(config, grouping, page, workload, sizing_group, state_bytes, mapping)
        storage = Storage.allocate(grouping.layers, pool_sizes, page)
        states = None
        if state is not None:
            storage.states = state.allocate(page.device)
            states = StateTable(state.num_slots, config.max_rewind_tokens)
        self._attach(storage, grouping.windows, states)

    @classmethod
    def from_buffers(
        cls,
        k_buffers: Sequence[torch.Tensor | None],
        v_buffers: Sequence[torch.Tensor | None] | None,
        *,
        cache_type: CacheType | None = None,
        page_summaries: bool = False,
    ) -> Self:
        """Builds a cache over an engine's own tensors, without copying them. It has no windows and no prefix reuse.

        Args:
            k_buffers: Each layer's `[pages, tokens_per_block, kv_heads, head_dim]` keys, or None if it has no cache.
                They may be strided views, and layers may share a tensor slot for slot.
            v_buffers: The values, or None for a SELFKONLY cache. They have the keys' shapes and strides; or else heads
                of another size, and strides for pages and tokens in the same proportion as the keys'.
            cache_type: What the cache stores. The default is SELF, or SELFKONLY without values.
            page_summaries: As in `KvCacheConfig`. If the tensors hold keys already, call `refresh_summaries`.

        Returns:
            A manager that reads and writes those tensors in place.

        Raises:
            InvalidInputError: The tensors disagree, are misaligned, or overlap.
        """
        self = cls.__new__(cls)
        default = CacheType.SELFKONLY if v_buffers is None else CacheType.SELF
        self._configure(KvCacheConfig(page_summaries=page_summaries), cache_type or default, None, None, None)
        if (self.cache_type == CacheType.SELFKONLY) != (v_buffers is None):
            raise InvalidInputError(f"v_buffers must be None exactly for a SELFKONLY cache, got {self.cache_type.name}")
        self._attach(wrap_buffers(k_buffers, v_buffers, self.config.page_summaries), windows=[None], states=None)
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a KVCacheManager cannot be copied or pickled; `fork` copies a request")

    def extend(self, request_id: RequestId, num_tokens: int) -> None:
        """Creates or grows a request, for an engine that then calls `prepare()`.

        Args:
            request_id: The request, which may be new.
            num_tokens: The tokens to add. They count as cached at once, and never enter the prefix cache.

        Raises:
            OutOfPagesError: The pool has too few pages.
            UnsupportedError: The cache has recurrent state.
        """
        self.add_dummy_requests([request_id], [as_int(num_tokens, "num_tokens")])

    def add_dummy_requests(self, request_ids: Sequence[RequestId], token_nums: IntsLike) -> None:
        """Calls `extend` for several requests: for all of them, or for none.

        Args:
            request_ids: The requests, which may be new.
            token_nums: The tokens to add to each.

        Raises:
            OutOfPagesError: The pool has too few pages.
            UnsupportedError: The cache has recurrent state.
        """
        if self.core.has_state:
            raise UnsupportedError("a request with recurrent state grows only in step(), which hands out its slots")
        requests = self.core.find(request_ids, known=False)
        tokens = self.core.lengths(requests) + as_ints(token_nums, "token_nums", len(requests.ids))
        self.core.check_unsplit(requests)
        self.core.transaction(requests, tokens, self._ledger.slots_for(tokens)).extend()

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
            UnsupportedError: `cache_indirection` is given with recurrent state or exact context parallelism.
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
            InvalidInputError: The next token would need pages that a window has released, or recurrent state that is
                not kept. Both are kept for `KvCacheConfig.max_rewind_tokens` tokens.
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
            InvalidInputError: The drafts reach pages that a window has released, or recurrent state that is not kept.
            OutOfPagesError: Tokens must move within a shared page, and there is no page for its copy.
            UnsupportedError: The path skips a draft, with recurrent state or exact context parallelism.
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

    def export(self, request_id: RequestId, *, lazy: bool = False) -> RequestState:
        """Gives a request's whole state on this rank, as it is after the work that is queued on the GPU.

        Args:
            request_id: The request, which stays in the cache.
            lazy: Whether to read the pages only when the state is read, in place of copying them all to pinned host
                memory now. That keeps memory bounded, but the request must stay as it is until then.

        Returns:
            What `load` takes, in this cache or another.

        Raises:
            InvalidInputError: The layers run Star attention, and this cache was not given their mapping.
        """
        return export.export(self._parts, request_id, lazy)

    def load(self, request_id: RequestId, state: RequestState, *, layers: Iterable[Any] | None = None) -> None:
        """Creates a request from an exported state, without waiting for the GPU. Its pages join the prefix cache.

        The page size may differ from that of the state's cache. The request's first step checks the layers' rules.

        Args:
            request_id: A new id.
            state: What `export` gave, for the same model and the same rank.
            layers: The attention layers that will continue the request. Without them, the cache knows the scales and
                the RoPE only of layers that have run in it.

        Raises:
            InvalidInputError: The id exists, or the state is damaged, is longer than `max_seq_len`, or comes from other
                shapes, dtypes, windows or ranks, or from other scales or RoPE than the layers have.
            OutOfPagesError: The pool has too few pages.
        """
        checked_id = self._ledger.check_new(request_id)
        if not isinstance(state, RequestState):
            raise InvalidInputError(f"state must be a RequestState, got {state!r:.80}")
        if state.num_tokens > self.max_seq_len:
            raise InvalidInputError(f"this state has {state.num_tokens} tokens, past max_seq_len={self.max_seq_len}")
        self.core.warn_of_two_allocators()
        load.load(self._parts, checked_id, state, layers)

    def free(self, request_id: RequestId) -> None:
        """Ends a request. Its published pages stay reusable until they are evicted.

        Args:
            request_id: The request, which may be swapped out.
        """
        self._ledger.record_of(request_id, SWAPPED)
        self._ledger.atomically(lambda: self._ledger.remove(as_request_id(request_id)))

    def refresh_summaries(self) -> None:
        """Computes every page's summary from its keys. Call it after you have written to the pools yourself."""
        for group in self._groups(None):
            self._storage.summarise(group.index, np.arange(group.pool.size))

    def shutdown(self) -> None:
        """Lets go of the memory, at once or with the last graph metadata. It may be called again."""
        self.core.shutdown()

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

    def _head_dims(self, head_dim: sizing.ByLayer, v_head_dim: sizing.ByLayer | None) -> dict[str, sizing.ByLayer]:
        """The sizes of what the cache stores for a head, by the names of their arguments."""
        if self.cache_type != CacheType.SELFKONLY:
            return {"head_dim": head_dim, "v_head_dim": head_dim if v_head_dim is None else v_head_dim}
        if v_head_dim is not None:
            raise InvalidInputError("a SELFKONLY cache stores no values, so it takes no v_head_dim")
        return {"head_dim": head_dim}

    def _attach(self, storage: Storage, windows: list[int | None], states: StateTable | None) -> None:
        self.num_layers = len(storage.layers)
        self.tokens_per_block = storage.page_size
        self.dtype = storage.dtype
        self.device = storage.device
        groups = [
            LayerGroup(index, storage.pool_sizes[index], storage.page_size, window, self.config)
            for index, window in enumerate(windows)
        ]
        self._storage = storage
        stripes = None if self.cache_type == CacheType.CROSS else stripes_of(self.mapping)
        self._ledger = Ledger(groups, states, stripes)
        self._prefixes = PrefixIndex(self._ledger, self.config.enable_block_reuse and stripes is None)
        if self.config.host_cache_size and self._prefixes.enabled:
            add_host_tier(self._ledger, storage, self.config.host_cache_size)
        self.core = CacheCore(self._ledger, storage, self._prefixes, self.mapping, self.max_seq_len)
        mapping = self.mapping or Mapping()
        self._parts = CacheParts(self._ledger, storage, self._prefixes, self.cache_type, mapping, self.core.rules_seen)
