"""How many pages each layer group gets."""

import torch
import torch.distributed as dist

from attnmux.arrays import ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.config import KvCacheConfig
from attnmux.limits import MAX_POSITION
from attnmux.parallel.mapping import Mapping

_DEFAULT_FRACTION = 0.9


def pool_sizes(
    config: KvCacheConfig,
    page_bytes: dict[int | None, int],
    page_size: int,
    max_seq_len: int | None,
    max_batch_size: int | None,
    mapping: Mapping | None,
    device: torch.device,
) -> list[int]:
    """`page_bytes` has the size of one page across a group's layers, by the group's window."""
    max_tokens, fraction = config.max_tokens, config.free_gpu_memory_fraction
    if max_tokens is None and fraction is None:
        if max_seq_len and max_batch_size:
            max_tokens = ceil_div(max_seq_len, page_size) * page_size * max_batch_size
        fraction = _DEFAULT_FRACTION
    if max_tokens is None and device.type != "cuda":
        raise InvalidInputError(
            "a cache on the CPU needs KvCacheConfig(max_tokens=...): it has no GPU memory to measure"
        )

    def limit(window: int | None) -> int:
        tokens = max_tokens or MAX_POSITION
        if window and config.max_window_tokens:
            tokens = config.max_window_tokens
        elif window and config.max_tokens is None and max_seq_len and max_batch_size:
            # A window for each request, and one whole prompt, which releases nothing until it commits.
            kept = window + (config.sink_token_length or 0) + config.max_rewind_tokens + 3 * page_size
            tokens = min(tokens, kept * max_batch_size + max_seq_len)
        return min(tokens, MAX_POSITION) // page_size

    limits = [limit(window) for window in page_bytes]
    if fraction and device.type == "cuda":
        budget = int(_free_bytes(device, mapping) * fraction)
        sizes = list(page_bytes.values())
        # Groups grow evenly; one that reaches its limit leaves its share to the others.
        order = sorted(range(len(limits)), key=limits.__getitem__)
        for done, i in enumerate(order):
            limits[i] = min(limits[i], budget // sum(sizes[j] for j in order[done:]))
            budget -= limits[i] * sizes[i]
    if min(limits) < 1:
        raise InvalidInputError(f"{config!r} leaves no room for one page of tokens_per_block={page_size}")
    return limits


def _free_bytes(device: torch.device, mapping: Mapping | None) -> int:
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    if mapping is None or mapping.world_size == 1 or not dist.is_initialized():
        return free
    least = torch.tensor(free, device=device)  # so that all ranks run out of pages together
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)
