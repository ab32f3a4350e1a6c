"""Times Star's phase 1, with its cache write, beside dense fa3; and feeds a million tokens in chunks."""

import argparse
from pathlib import Path
from typing import Any

import torch

import attnmux
from attnmux.testing import TOLERANCES, reference_attention, relative_error
from benchmarks.timing import gpu_times, save

BLOCK, HEADS, KV_HEADS, SIZE = 16384, 32, 8, 128
CHUNK = 131072


class Context:
    def __init__(self, length: int, backend: str) -> None:
        mapping = attnmux.Mapping(cp_config={"block_size": BLOCK})
        shape = {"num_kv_heads": KV_HEADS, "head_dim": SIZE, "tokens_per_block": 16, "dtype": torch.bfloat16}
        self.cache = attnmux.KVCacheManager(attnmux.KvCacheConfig(max_tokens=length), num_layers=1, **shape)
        self.metadata = attnmux.AttentionMetadata(
            max_num_requests=1, max_num_tokens=CHUNK, kv_cache_manager=self.cache, mapping=mapping
        )
        self.layer = attnmux.StarAttention(0, HEADS, SIZE, KV_HEADS, inner_backend=backend)
        self.q, self.k, self.v = (
            torch.randn(length, heads, SIZE, dtype=torch.bfloat16, device="cuda")
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )
        self.out = torch.full_like(self.q, torch.nan)

    def feed(self, first: int, count: int) -> None:
        part = slice(first, first + count)
        with self.metadata.step([0], [count], num_contexts=1):
            self.layer(self.q[part], self.k[part], self.v[part], self.metadata, output=self.out[part])

    def phase_1(self) -> None:
        for first in range(0, len(self.q), CHUNK):
            self.feed(first, CHUNK)
        self.cache.free(0)

    def check(self) -> None:
        for position in (0, BLOCK - 1, BLOCK, 2 * BLOCK + 5, len(self.q) // 2 + 77, len(self.q) - 1):
            block = position // BLOCK * BLOCK
            seen = torch.cat([torch.arange(min(BLOCK, block)), torch.arange(block, position + 1)]).cuda()
            expected = reference_attention(self.q[position][None], self.k[seen], self.v[seen])[0]
            if not (error := relative_error(self.out[position][None], expected)) < TOLERANCES[torch.bfloat16]:
                raise AssertionError(f"position {position} of {len(self.q)} is wrong: relative error {error:.3g}")


def against_dense(length: int, backend: str) -> dict[str, float]:
    """Milliseconds from the first `step` to the last kernel. Dense fa3 is planned beforehand and writes no cache."""
    import flashinfer

    context = Context(length, backend)
    workspace, bounds = (
        torch.zeros(2**20, dtype=torch.uint8, device="cuda"),
        torch.tensor([0, length], dtype=torch.int32),
    )
    dense = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD", backend="fa3")
    dense.plan(bounds, bounds, HEADS, KV_HEADS, SIZE, causal=True, q_data_type=torch.bfloat16)
    runs = {"dense fa3": lambda: dense.run(context.q, context.k, context.v, out=context.out), "star": context.phase_1}
    times = gpu_times(runs, rounds=1, repeats=3 if length <= CHUNK else 1)
    context.phase_1()
    context.check()
    return {name: time / 1e3 for name, time in times.items()}


def in_chunks(length: int, chunk: int, backend: str) -> dict[str, Any]:
    """The time, and the most scratch memory in MiB during each eighth of the context."""
    context, scratch = Context(length, backend), []
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = torch.cuda.memory_allocated()
    start.record()
    for part in range(0, length, length // 8):
        torch.cuda.reset_peak_memory_stats()
        for first in range(part, part + length // 8, chunk):
            context.feed(first, chunk)
        scratch.append(round((torch.cuda.max_memory_allocated() - before) / 2**20))
    end.record()
    context.check()
    return {"chunk": chunk, "ms": start.elapsed_time(end), "scratch MiB": scratch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="FLASHINFER", help="STAR's inner backend")
    parser.add_argument("--json", type=Path, default=Path("results/star.json"))
    args = parser.parse_args()
    results: dict[str, Any] = {}
    for length in (131072, 524288):
        times = results[str(length)] = against_dense(length, args.backend)
        dense, star = times.values()
        print(f"{length:9,} tokens: dense fa3 {dense:.1f} ms, star {star:.1f} ms ({dense / star:.2f}x)", flush=True)
    results["1048576"] = in_chunks(2**20, 2**15, args.backend)
    print(f"{2**20:9,} tokens: {results['1048576']}")
    save(args.json, results)


if __name__ == "__main__":
    main()
