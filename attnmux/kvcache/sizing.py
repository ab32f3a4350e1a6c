"""Which layers form which group, and how many pages each group gets."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from attnmux.arrays import as_int, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.config import KvCacheConfig
from attnmux.kvcache.storage import LayerShape, PageShape
from attnmux.limits import MAX_POSITION
from attnmux.parallel.mapping import Mapping

_DEFAULT_FRACTION = 0.9
_SPARE_PAGES = 3  # for each request of a windowed group, since its sinks and its window end in mid-page


class Grouping(NamedTuple):
    """A model's layers, grouped by their windows."""

    windows: list[int | None]  # by group
    layers: list[LayerShape | None]  # None for a layer without a cache


class Workload(NamedTuple):
    """The most that a caller will ask of a cache, if it has said so."""

    max_seq_len: int
    max_batch_size: int


def group_layers(config: KvCacheConfig, num_layers: int, num_kv_heads: int | Sequence[int | None]) -> Grouping:
    """Checks the layers' heads and windows. Groups are numbered in the order of their first layers."""
    heads = list(num_kv_heads) if isinstance(num_kv_heads, Sequence) else [num_kv_heads] * num_layers
    pattern = config.max_attention_window or (None,)
    if len(heads) != num_layers or not any(heads):
        raise InvalidInputError(f"num_kv_heads must give heads for {num_layers} layers, got {num_kv_heads!r}")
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
        layers.append(LayerShape(windows.index(window), as_int(count, "num_kv_heads", 1)))
    return Grouping(windows, layers)


def pool_sizes(
    config: KvCacheConfig,
    grouping: Grouping,
    page: PageShape,
    dtype: torch.dtype,
    workload: Workload | None,
    mapping: Mapping | None,
    device: torch.device,
) -> list[int]:
    """The number of pages of each layer group."""
    max_tokens = config.max_tokens
    fraction = config.free_gpu_memory_fraction
    if max_tokens is None and fraction is None:
        fraction = _DEFAULT_FRACTION
        if workload:
            max_tokens = ceil_div(workload.max_seq_len, page.page_size) * page.page_size * workload.max_batch_size
    if max_tokens is None and device.type != "cuda":
        raise InvalidInputError(
            "a cache on the CPU needs KvCacheConfig(max_tokens=...): it has no GPU memory to measure"
        )
    sizes = []
    for window in grouping.windows:
        tokens = max_tokens or MAX_POSITION
        if window:
            tokens = _windowed_tokens(config, window, tokens, page.page_size, workload)
        sizes.append(min(tokens, MAX_POSITION) // page.page_size)
    if fraction and device.type == "cuda":
        budget = int(_free_bytes(device, mapping) * fraction)
        sizes = _fit_budget(sizes, _page_bytes(grouping, page, dtype), budget)
    if min(sizes) < 1:
        raise InvalidInputError(f"{config!r} leaves no room for one page of tokens_per_block={page.page_size}")
    return sizes


def _windowed_tokens(config: KvCacheConfig, window: int, tokens: int, page_size: int, workload: Workload | None) -> int:
    """The size of a windowed group's pool, where a group without a window would get `tokens`."""
    if config.max_window_tokens:
        return config.max_window_tokens
    if config.max_tokens is not None or workload is None:
        return tokens
    # Each request needs its window. One whole prompt must fit too, as it releases nothing until it commits.
    kept = window + (config.sink_token_length or 0) + config.max_rewind_tokens + _SPARE_PAGES * page_size
    return min(tokens, kept * workload.max_batch_size + workload.max_seq_len)


def _page_bytes(grouping: Grouping, page: PageShape, dtype: torch.dtype) -> Counter[int]:
    """By group, the size of one page across all of its layers."""
    head_bytes = page.parts * page.page_size * page.head_dim * dtype.itemsize
    page_bytes: Counter[int] = Counter()
    for layer in grouping.layers:
        if layer is not None:
            page_bytes[layer.group] += layer.num_kv_heads * head_bytes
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


def _free_bytes(device: torch.device, mapping: Mapping | None) -> int:
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    if mapping is None or mapping.world_size == 1 or not dist.is_initialized():
        return free
    # All ranks take the least, so that they run out of pages together.
    least = torch.tensor(free, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)
