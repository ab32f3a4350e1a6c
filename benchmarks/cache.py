"""What each cache operation costs per page as the pool grows: `python -m benchmarks.cache [--json FILE]`.

It needs no GPU. Three quarters of each pool are held by requests and the rest is idle, so the prefix index is full.
"""

import argparse
import itertools
import json
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import attnmux
from attnmux.arrays import Ints
from attnmux.kvcache.provenance import LayerWrite, Rule, StepReport

PAGE = 16
PAGES = 256  # of a request
TOKENS = PAGE * PAGES
TARGET = 1.5
REPORT = StepReport([LayerWrite(layer_idx=0, rule=Rule(publishes=True), first_row=0, last_row=1)])


class FullCache:
    def __init__(self, num_pages: int) -> None:
        config = attnmux.KvCacheConfig(max_tokens=num_pages * PAGE, enable_block_reuse=True)
        self.cache = attnmux.KVCacheManager(
            config, num_layers=1, num_kv_heads=1, head_dim=1, tokens_per_block=PAGE, dtype=torch.int8, device="cpu"
        )
        self.ids = itertools.count()
        self.live: deque[int] = deque()
        self.times: dict[str, int] = {}
        for _ in range(num_pages // PAGES + 1):
            self.live.append(request := next(self.ids))
            self.cache.admit(request, prompt(request))
            self.step(request)
            if len(self.live) * PAGES > num_pages * 3 // 4:
                self.cache.free(self.live.popleft())

    def step(self, request: int) -> None:
        """Reports that the layer has written the prompt, so that only the cache's own work is timed."""
        core, tokens = self.cache.core, np.array([TOKENS])
        transaction = core.transaction(core.find([request]), tokens, tokens)
        transaction.begin()
        transaction.commit(REPORT)

    def time(self, name: str, operation: Callable[..., object], *args: object) -> None:
        start = time.process_time_ns()
        operation(*args)
        self.times[name] = self.times.get(name, 0) + time.process_time_ns() - start

    def turn_over(self) -> None:
        """The oldest request leaves and a new one comes. Each operation covers one request's pages."""
        cache, old, new = self.cache, self.live.popleft(), next(self.ids)
        old_prompt, new_prompt = prompt(old), prompt(new)
        self.time("free, to idle", cache.free, old)
        self.time("match_prefix", cache.match_prefix, old_prompt)
        self.time("admit, a hit", cache.admit, old, old_prompt)
        if cache.num_tokens(old) != TOKENS:
            raise RuntimeError("the prompt was not found again")
        self.time("fork", cache.fork, old, "beam")
        self.time("reorder", cache.reorder, [old, "beam"], [0, 0])
        self.time("swap_out", cache.swap_out, "beam")
        self.time("extend, evicting", cache.extend, "draft", TOKENS)
        self.time("rewind", cache.rewind, "draft", TOKENS)
        self.time("swap_in", cache.swap_in, "beam")
        for request in (old, "beam", "draft"):
            cache.free(request)
        cache.admit(new, new_prompt)
        self.time("step, publishing", self.step, new)
        self.live.append(new)

    def sample(self, rounds: int) -> dict[str, float]:
        """Nanoseconds per page."""
        self.times = {}
        for _ in range(rounds):
            self.turn_over()
        return {name: total / rounds / PAGES for name, total in self.times.items()}


def prompt(request: int) -> Ints:
    return np.arange(TOKENS + 1) + request  # one token more, since admission always leaves one to compute


def measure(sizes: list[int], repeats: int, rounds: int) -> dict[str, dict[int, float]]:
    """The least time of each operation at each size. The sizes take turns, so that noise meets all alike."""
    caches = {size: FullCache(size) for size in sizes}
    samples = [{size: cache.sample(rounds) for size, cache in caches.items()} for _ in range(repeats)]
    names = samples[0][sizes[0]]
    return {name: {size: min(sample[size][name] for sample in samples) for size in sizes} for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=20, help="requests timed in each repeat")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if min(args.pages) < 8 * PAGES:
        parser.error(f"--pages must be at least {8 * PAGES}")
    torch.set_num_threads(1)
    results = measure(args.pages, args.repeats, args.rounds)
    spreads = {name: max(times.values()) / min(times.values()) for name, times in results.items()}
    print(f"| ns per page | {' | '.join(f'{size:,} pages' for size in args.pages)} | slowest / fastest |")
    print("|---" + "|---:" * (len(args.pages) + 1) + "|")
    for name, times in results.items():
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in times.values())} | {spreads[name]:.2f} |")
    print(f"\nabove {TARGET}x: {'; '.join(name for name, spread in spreads.items() if spread > TARGET) or 'none'}")
    if args.json:
        args.json.write_text(json.dumps({"ns_per_page": results, "spread": spreads}, indent=2) + "\n")


if __name__ == "__main__":
    main()
