"""Moving a context of 1 GiB between the GPU and the host, beside a plain copy to and from pinned memory."""

import statistics
import time
from collections.abc import Callable

import torch

import attnmux

LAYERS = 32
TOKENS = 8192  # With 8 KV heads of 128 in bfloat16, these take 1 GiB.
_BYTES = 2**30


def _microseconds(run: Callable[[], object], reset: Callable[[], object] = list) -> float:
    """The median by the wall clock, until the GPU has finished. The first run, which may allocate, is left out."""
    seconds = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        reset()
    return 1e6 * statistics.median(seconds[1:])


def _cache_with(prompt: list[int]) -> attnmux.KVCacheManager:
    """A cache in which request 0 has computed the prompt, and which has room for little else."""
    config = attnmux.KvCacheConfig(max_tokens=TOKENS + 16, enable_block_reuse=True, host_cache_size=2 * _BYTES)
    cache = attnmux.KVCacheManager(
        config, num_layers=LAYERS, num_kv_heads=8, head_dim=128, tokens_per_block=16, dtype=torch.bfloat16
    )
    metadata = attnmux.AttentionMetadata(max_num_requests=1, max_num_tokens=TOKENS, kv_cache_manager=cache)
    qkv = torch.randn(TOKENS, 48 * 128, dtype=torch.bfloat16, device="cuda")
    cache.admit(0, prompt)
    with metadata.step([0], [TOKENS]):
        for index in range(LAYERS):
            attnmux.AutoAttention(index, 32, 128, 8).forward(qkv, None, None, metadata)
    return cache


def time_transfers() -> dict[str, dict[str, float]]:
    """Microseconds of `export`, `load` and a hit in the host tier, each after those of a plain copy the same way."""
    on_host = torch.empty(_BYTES, dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty(_BYTES, dtype=torch.uint8, device="cuda")
    to_host = _microseconds(lambda: on_host.copy_(on_gpu, non_blocking=True))
    to_gpu = _microseconds(lambda: on_gpu.copy_(on_host, non_blocking=True))

    prompt = list(range(TOKENS + 1))
    cache = _cache_with(prompt)
    export = _microseconds(lambda: cache.export(0))
    state = cache.export(0)

    def evict() -> None:
        cache.free(0)
        cache.add_dummy_requests([1], [TOKENS + 16])
        cache.free(1)

    def hit() -> None:
        if cache.admit(0, prompt) != TOKENS:
            raise AssertionError("the host tier has lost pages")

    def forget() -> None:
        cache.free(0)
        cache.reset_prefix_cache()

    evict()
    host_hit = _microseconds(hit, evict)
    cache.reset_prefix_cache()
    load = _microseconds(lambda: cache.load(0, state), forget)
    return {
        "export": {"plain copy": to_host, "attnmux": export},
        "load": {"plain copy": to_gpu, "attnmux": load},
        "host hit": {"plain copy": to_gpu, "attnmux": host_hit},
    }
