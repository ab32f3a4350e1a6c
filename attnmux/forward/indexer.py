"""`select_keys`: the indexer of a model with sparse attention of its own, on the pages of a step."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from attnmux.arrays import as_int, zero_padded
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.keys import PageLists
from attnmux.forward.segments import Segments
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.views import LayerLayout
from attnmux.metadata.handles import METADATA_HANDLES
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.params import PlanParams
from attnmux.metadata.plans import Planned
from attnmux.metadata.step import Step
from attnmux.ops.indexer import top_keys
from attnmux.ops.write import Part, write

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# A list of pages reads only the fields that say where pages lie, so the others may have any values.
_ANY_LAYER = PlanParams(backend=AttentionBackend, num_heads=1, num_kv_heads=1, head_dim=1, v_head_dim=1, scale=1.0)


def select_keys(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, metadata: AttentionMetadata, layer_idx: int, count: int
) -> torch.Tensor:
    """Caches an indexer's new keys, and picks the keys that each token reads, as DeepSeek-V3.2 does.

    A token scores its own key and the earlier ones of its row as `sum(weights[head] * relu(q[head] · key))`. Call this
    in every step, before the layer's `forward`. It reads nothing back, its scratch memory is bounded, and a CUDA graph
    can hold it. To torch.compile it is one op, `attnmux::select_keys`.

    Args:
        q: The indexer's `[tokens, heads, size]` queries, already rotated. They are rounded to the cached keys' dtype.
        k: Its new `[tokens, size]` keys, already rotated.
        weights: `[tokens, heads]`.
        metadata: The prepared metadata. Its cache needs an `index_head_dim` of `size` for this layer.
        layer_idx: The layer whose pages hold the indexer's keys.
        count: How many keys each token reads.

    Returns:
        Int32 `[tokens, count]`, for `key_indices`: ascending positions in the row, and then -1 if it has too few keys.
        Of keys with equal scores the earlier is taken.

    Raises:
        InvalidInputError: A shape, dtype or device is wrong, no step is prepared, or the layer has no indexer's keys.
        UnsupportedError: The layer releases its pages or keeps the indexer's keys in int8, or the step is cross
            attention, is split across ranks or has bidirectional spans.
    """
    if torch.compiler.is_compiling():
        chosen: torch.Tensor = _as_op(metadata.core.handle, q.detach(), k.detach(), weights.detach(), layer_idx, count)
        return chosen
    return _select(q, k, weights, metadata, layer_idx, count)


# The compiler must not trace the planning, which changes in every step. As in `tracing.py`, a declared write to the
# metadata's handle stands for the write to the cache.
@torch.library.custom_op("attnmux::select_keys", mutates_args=["metadata"], tags=[torch.Tag.cudagraph_unsafe])
def _as_op(
    metadata: torch.Tensor, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, layer_idx: int, count: int
) -> torch.Tensor:
    return _select(q, k, weights, METADATA_HANDLES.find(metadata), layer_idx, count)


@_as_op.register_fake
def _shape_of_op(
    metadata: torch.Tensor, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, layer_idx: int, count: int
) -> torch.Tensor:
    return q.new_empty((q.shape[0], count), dtype=torch.int32)


def _select(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, metadata: AttentionMetadata, layer_idx: int, count: int
) -> torch.Tensor:
    if not isinstance(metadata, AttentionMetadata) or metadata.kv_cache_manager is None:
        raise InvalidInputError(f"select_keys needs metadata with a kv_cache_manager, got {metadata!r:.80}")
    manager = metadata.kv_cache_manager
    count = as_int(count, "count", 1)
    layout = manager.core.layout(layer_idx)
    if layout is None or layout.index_keys is None:
        raise InvalidInputError(f"layer {layer_idx} has no indexer's keys: give the cache an index_head_dim for it")
    if layout.window is not None:
        raise UnsupportedError(f"an indexer scores all keys, but layer {layer_idx} keeps only {layout.window}")
    pool = layout.index_keys
    if pool.dtype == torch.int8:
        raise UnsupportedError("select_keys has no scale for an index_dtype of int8: give the cache a floating one")
    step = metadata.core.current_step(pool.device)
    _check_tensors(q, k, weights, step.rows.num_tokens, pool)

    create = partial(_ScoredKeys, manager, layout, is_graph=metadata.core.shape is not None)
    scored = metadata.core.plans.get_or_create((_ScoredKeys, layout.group), create)
    scored.ensure(step)
    with torch.no_grad():
        write(None, Part(k.to(pool.dtype).contiguous()[:, None], pool=pool), None, None, step.slots[layout.group])
        step.resources.log.index_serials[layer_idx] = step.serial
        lists = (scored.pages, scored.list_starts, scored.lengths)
        return top_keys(q.to(pool.dtype), weights, pool[:, :, 0], *lists, count, scored.max_keys)


class _ScoredKeys(Planned):
    """The keys that each token of a step scores. Under a graph, its tensors keep their sizes and their addresses.

    Attributes:
        pages: The rows' pages, joined.
        list_starts: Where the pages of each token's row begin.
        lengths: How many keys each token scores. It is 0 for padding.
        max_keys: A bound on `lengths`.
    """

    def __init__(self, manager: KVCacheManager, layout: LayerLayout, is_graph: bool) -> None:
        super().__init__()
        page_size = manager.tokens_per_block
        params = replace(_ANY_LAYER, layer_group=layout.group, page_size=page_size, graph=is_graph)
        self._lists = PageLists(params, manager.device)
        self._is_graph = is_graph
        self._longest_possible = min(layout.num_pages * page_size, manager.max_seq_len)

    def update(self, step: Step) -> None:
        rows = step.rows
        if rows.cross or rows.shard or rows.stripes:
            raise UnsupportedError("an indexer takes neither cross attention nor a context that is split across ranks")
        if rows.bidirectional is not None:
            raise UnsupportedError("an indexer picks no key after a token's own, so it takes no bidirectional_spans")
        totals = zero_padded(rows.totals[: rows.num_real], rows.num_listed)
        self.max_keys = self._longest_possible if self._is_graph else int(totals.max(initial=0))
        if totals.max(initial=0) > self.max_keys:
            raise InvalidInputError(f"a row has {totals.max()} keys; an indexer in this graph takes {self.max_keys}")

        zeros = np.zeros_like(totals)
        row = np.arange(len(totals)) * (totals > 0)  # A graph lists more rows than the step may have.
        whole_rows = Segments(row, q_start=zeros, q_len=zeros, k_start=zeros, k_len=totals, offset=zeros)
        bounds = self._lists.bounds(whole_rows, by_token=False)
        list_starts = bounds[: rows.num_real].repeat(rows.q_lens[: rows.num_real])
        lengths = rows.positions()[: len(list_starts)] + 1
        by_token = (zero_padded(each, rows.num_tokens) for each in (list_starts, lengths))
        _, self.list_starts, self.lengths = self._lists.stage(whole_rows, step, False, bounds, *by_token)
        self.pages = self._lists.pages


def _check_tensors(q: object, k: object, weights: object, num_tokens: int, pool: torch.Tensor) -> None:
    size = pool.shape[-1]
    heads = q.shape[1] if isinstance(q, torch.Tensor) and q.ndim == 3 and q.shape[1] else "heads"
    shapes = {"q": [num_tokens, heads, size], "k": [num_tokens, size], "weights": [num_tokens, heads]}
    for (name, shape), given in zip(shapes.items(), (q, k, weights), strict=True):
        if not isinstance(given, torch.Tensor):
            raise InvalidInputError(f"{name} must be a tensor, got a {type(given).__name__}")
        if list(given.shape) != shape or given.dtype not in _DTYPES or given.device != pool.device:
            raise InvalidInputError(
                f"{name} must be {shape} in float16, bfloat16 or float32 on {pool.device}, "
                f"got {list(given.shape)} {given.dtype} on {given.device}"
            )
