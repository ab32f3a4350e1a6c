"""The seconds from starting Python to a Llama-shaped layer's first prefill and decode, with nothing compiled yet."""

import os
import subprocess
import sys
import tempfile
import time

import torch

import attnmux

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


def time_cold_start() -> dict[str, float]:
    """Runs this module twice as a process of its own: with empty kernel caches, and again with what that left."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"ATTNMUX_CACHE_DIR": f"{folder}/attnmux", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for name in ("first process", "second process"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "benchmarks.cold_start"], env=environment, check=True)
            seconds[name] = time.perf_counter() - start
    return seconds


def prefill_and_decode() -> None:
    cache = attnmux.KVCacheManager(
        attnmux.KvCacheConfig(max_tokens=4096),
        num_layers=1,
        num_kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        tokens_per_block=16,
        dtype=torch.bfloat16,
    )
    metadata = attnmux.AttentionMetadata(max_num_requests=1, max_num_tokens=2048, kv_cache_manager=cache)
    # RoPE brings in the Triton kernel that rotates and stores the keys, so both compilers run.
    rope = attnmux.PositionalEmbeddingParams(
        type=attnmux.PositionEmbeddingType.rope_gpt_neox, rope=attnmux.RopeParams(dim=HEAD_DIM)
    )
    layer = attnmux.create_attention("AUTO", 0, HEADS, HEAD_DIM, KV_HEADS, pos_embd_params=rope)
    for num_tokens in (2048, 1):
        qkv = torch.randn(num_tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM, dtype=torch.bfloat16, device="cuda")
        with metadata.step([0], [num_tokens]):
            layer(qkv, None, None, metadata)
    torch.cuda.synchronize()


if __name__ == "__main__":
    prefill_and_decode()
