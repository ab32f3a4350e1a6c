"""Which layers form which group, how many pages each group gets, and how many slots the recurrent state gets."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from attnmux.arrays import as_int, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.config import CacheType, KvCacheConfig
from attnmux.kvcache.state_shapes import StateShape, StateShapes, read_state_shapes
from attnmux.kvcache.states import check_mapping_suits_state
from attnmux.kvcache.storage import LayerShape, PageFormat, unquantised
from attnmux.limits import MAX_POSITION
from attnmux.parallel.mapping import Mapping

logger = logging.getLogger(__name__)

_DEFAULT_FRACTION = 0.9
_DEFAULT_STATE_REQUESTS = 16
_MAX_STATE_REWIND = 1024
MOST_EMPTY_PAGES = 2**20  # of a model without attention, whose pages hold nothing but identify its prefixes
_SPARE_PAGES = 3  # for each request of a windowed group, since its sinks and its window end in mid-page

ByLayer: TypeAlias = int | Sequence[int | None]


class Grouping(NamedTuple):
    """A model's layers, grouped by their windows."""

    windows: list[int | None]  # by group
    layers: list[LayerShape | None]  # None for a layer without a cache


class Workload(NamedTuple):
    """The most that a caller will ask of a cache, if it has said so."""

    max_seq_len: int
    max_batch_size: int


def group_layers(
    config: KvCacheConfig,
    num_layers: int,
    num_kv_heads: ByLayer,
    head_dims: dict[str, ByLayer],
    has_state: bool,
    index_head_dim: ByLayer | None = None,
) -> Grouping:
    """Checks the layers' heads and windows. Groups are numbered in the order of their first layers.

    Args:
        config: The cache's configuration.
        num_layers: The model's layers.
        num_kv_heads: The manager's argument.
        head_dims: Its arguments for the size of the keys, and of the values if they are stored, by their names.
        has_state: Whether the cache keeps recurrent state, and so needs no layer with heads.
        index_head_dim: The manager's argument.
    """
    heads = _by_layer(num_kv_heads, num_layers)
    if len(heads) != num_layers or not (any(heads) or has_state):
        raise InvalidInputError(f"num_kv_heads must give heads for {num_layers} layers, got {num_kv_heads!r}")
    if all(count is None for count in heads):
        return Grouping([None], [None] * num_layers)
    sizes = {name: _by_layer(given, num_layers) for name, given in head_dims.items()}
    index_sizes = _by_layer(index_head_dim, num_layers)
    for name, by_layer in {**sizes, "index_head_dim": index_sizes}.items():
        if len(by_layer) != num_layers:
            raise InvalidInputError(f"{name} has {len(by_layer)} entries for {num_layers} layers")
    pattern = config.max_attention_window or (None,)
    if len(pattern) > num_layers:
        raise InvalidInputError(f"max_attention_window has {len(pattern)} entries for {num_layers} layers")
    windows: list[int | None] = []
    layers: list[LayerShape | None] = []
    for layer_idx, count in enumerate(heads):
        if count is None:
            layers.append(None)
            continue
        window = pattern[layer_idx % len(pattern)]
        if window not in windows:
            windows.append(window)
        dims = tuple(as_int(by_layer[layer_idx], name, 1) for name, by_layer in sizes.items())
        index_size = index_sizes[layer_idx]
        if index_size is not None:
            index_size = as_int(index_size, "index_head_dim", 1)
        layers.append(LayerShape(windows.index(window), as_int(count, "num_kv_heads", 1), dims, index_size))
    return Grouping(windows, layers)


def _by_layer(given: ByLayer | None, num_layers: int) -> list[int | None]:
    return list(given) if isinstance(given, Sequence) else [given] * num_layers


def state_shape(
    config: KvCacheConfig,
    cache_type: CacheType,
    state_shapes: StateShapes | None,
    max_batch_size: int | None,
    mapping: Mapping | None,
) -> StateShape | None:
    """Checks a model's recurrent state, and counts its slots. None means that it has none."""
    if state_shapes is None:
        return None
    tensors = read_state_shapes(state_shapes)
    if not tensors:
        return None
    if cache_type == CacheType.CROSS:
        raise InvalidInputError("a CROSS cache has no state_shapes: give them to the decoder's own cache")
    check_mapping_suits_state(mapping)
    num_kept = as_int(config.max_rewind_tokens, "max_rewind_tokens with recurrent state", 0, _MAX_STATE_REWIND) + 1
    per_request = 2 * num_kept + config.enable_block_reuse  # the kept states, a step's new ones, and a snapshot
    num_slots = config.max_state_slots or per_request * (max_batch_size or _DEFAULT_STATE_REQUESTS)
    if num_slots <= num_kept:
        raise InvalidInputError(
            f"max_state_slots={num_slots} is too few for one request, which keeps {num_kept} and needs another to step"
        )
    return StateShape(len(state_shapes), tensors, num_slots)


def pool_sizes(
    config: KvCacheConfig,
    grouping: Grouping,
    page: PageFormat,
    workload: Workload | None,
    sizing_group: "dist.ProcessGroup | None",
    state_bytes: int,
    mapping: Mapping | None = None,
) -> list[int]:
    """The number of pages of each layer group."""
    max_tokens = config.max_tokens
    fraction = config.free_gpu_memory_fraction
    if max_tokens is None and fraction is None:
        fraction = _DEFAULT_FRACTION
        if workload:
            max_tokens = ceil_div(workload.max_seq_len, page.page_size) * page.page_size * workload.max_batch_size
    if not any(grouping.layers):
        return [ceil_div(max_tokens, page.page_size) if max_tokens else MOST_EMPTY_PAGES]
    if max_tokens is None and page.device.type != "cuda":
        raise InvalidInputError(
            "a cache on the CPU needs KvCacheConfig(max_tokens=...): it has no GPU memory to measure"
        )
    releases_pages = mapping is None or mapping.cp_size == 1  # Across ranks, a window keeps all of its pages.
    sizes = []
    for window in grouping.windows:
        tokens = max_tokens or MAX_POSITION
        if window and config.max_window_tokens:
            tokens = config.max_window_tokens
        elif window and workload and releases_pages and config.max_tokens is None:
            tokens = min(tokens, _windowed_tokens(config, window, page.page_size, workload))
        sizes.append(min(tokens, MAX_POSITION) // page.page_size)
    if fraction and page.device.type == "cuda":
        budget = int(_free_bytes(page.device, sizing_group) * fraction) - state_bytes
        limits = sizes
        sizes = _fit_budget(limits, _page_bytes(grouping, page), budget)
        if sizes != limits and sizing_group is None and mapping is not None and mapping.world_size > 1:
            logger.warning(
                "this rank has sized its KV cache by its own free memory, so the %d ranks may run out of pages at "
                "different steps: give KVCacheManager their process group as sizing_group, or a max_tokens that fits",
                mapping.world_size,
            )
    if min(sizes) < 1:
        beside = f", beside {state_bytes} bytes of recurrent state" if state_bytes else ""
        raise InvalidInputError(f"{config!r} leaves no room for one page of tokens_per_block={page.page_size}{beside}")
    return sizes


def _windowed_tokens(config: KvCacheConfig, window: int, page_size: int, workload: Workload) -> int:
    """The most tokens that a workload holds in a windowed group."""
    # Each request needs its window. One whole prompt must fit too, as it releases nothing until it commits.
    kept = window + (config.sink_token_length or 0) + config.max_rewind_tokens + _SPARE_PAGES * page_size
    return kept * workload.max_batch_size + workload.max_seq_len


def _page_bytes(grouping: Grouping, page: PageFormat) -> Counter[int]:
    """By group, the size of one page across all of its layers."""
    page_bytes: Counter[int] = Counter()
    for layer in grouping.layers:
        if layer is not None:
            page_bytes[layer.group] += page.page_size * layer.num_kv_heads * sum(layer.head_dims) * page.dtype.itemsize
            page_bytes[layer.group] += page.page_size * (layer.index_head_dim or 0) * page.index_dtype.itemsize
            if page.has_summaries:
                page_bytes[layer.group] += layer.num_kv_heads * layer.head_dims[0] * unquantised(page.dtype).itemsize
    return page_bytes


def _fit_budget(limits: list[int], page_bytes: Counter[int], budget: int) -> list[int]:
    """Groups grow evenly until the bytes are spent. One that reaches its limit leaves its share to the others."""
    sizes = list(limits)
    growing = sorted(range(len(limits)), key=lambda group: limits[group])
    while growing:
        even_share = budget // sum(page_bytes[group] for group in growing)
        smallest = growing.pop(0)
        sizes[smallest] = min(limits[smallest], even_share)
        budget -= sizes[smallest] * page_bytes[smallest]
    return sizes


def _free_bytes(device: torch.device, group: "dist.ProcessGroup | None") -> int:
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    if group is None:
        return free
    # All ranks take the least, so that they run out of pages together.
    least = torch.tensor(free, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN, group)
    return int(least)
