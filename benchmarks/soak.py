"""A long run of everything that a scheduler does, to see that results stay right and memory stays flat.

    python -m benchmarks.soak --steps 20000 --backend AUTO [--json FILE]

It exits with 1 if a check fails. Without a GPU it runs a small layer on the CPU.
"""

import argparse
import json
import random
import resource
import sys
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import attnmux
from attnmux.device import upload
from attnmux.testing import TOLERANCES, reference_attention
from attnmux.testing.oracle import output_error

HEADS, KV_HEADS = 8, 2
VECTORS = 8191  # each token's Q, K and V are one of these, picked by its whole prefix
READINGS, WARM_UP = 20, 6
MIB = 2**20
# Allocators round up, and a rare batch may be the first to need a kernel or a larger workspace.
SLACK = {"device": 32 * MIB, "device reserved": 64 * MIB, "pinned": 32 * MIB, "host": 64 * MIB, "plans": 0}
EVENTS = (
    *("arrivals", "prefix hits", "forks", "reorders", "rewinds", "full pool", "swaps out", "swaps in"),
    *("evictions", "eager steps", "graph steps", "samples"),
)
MIXED_EVENTS = ("mixed graph steps", "steps too large for a graph")  # on a backend that has graphs of any batch


@dataclass
class Request:
    pending: list[int]  # what is left of the prompt
    end: int
    named: int
    tokens: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)

    def append(self, tokens: list[int]) -> None:
        for token in tokens:
            self.hashes.append(hash((self.hashes[-1] if self.hashes else 0, token)))
        self.tokens += tokens
        del self.pending[: len(tokens)]

    def copy(self) -> "Request":
        return replace(self, pending=self.pending[:], tokens=self.tokens[:], hashes=self.hashes[:])


class Engine:
    """A scheduler with one layer for a model, and a pool too small for its load. It never reads from the device."""

    def __init__(self, backend: str, device: torch.device, seed: int) -> None:
        on_gpu = device.type == "cuda"
        self.page, self.head_dim, self.max_rows = (16, 128, 48) if on_gpu else (2, 16, 8)
        self.device, self.dtype = device, torch.bfloat16 if on_gpu else torch.float32
        self.random = random.Random(seed)
        self.cache = attnmux.KVCacheManager(
            attnmux.KvCacheConfig(max_tokens=(12 * self.max_rows + 20) * self.page, enable_block_reuse=True),
            num_layers=1,
            num_kv_heads=KV_HEADS,
            head_dim=self.head_dim,
            tokens_per_block=self.page,
            dtype=self.dtype,
            device=device,
        )
        self.layer = attnmux.create_attention(backend, 0, HEADS, self.head_dim, KV_HEADS)
        self.metadata = attnmux.AttentionMetadata(
            max_num_requests=self.max_rows, max_num_tokens=8192, kv_cache_manager=self.cache
        )
        vectors = torch.randn(VECTORS, (HEADS + 2 * KV_HEADS) * self.head_dim, generator=torch.manual_seed(seed))
        self.vectors = vectors.to(device, self.dtype)
        self.all_metadata = {self.metadata}
        self.graphs = attnmux.DecodeGraphs(
            self.metadata, self.attend, [self.vectors], [self.max_rows // 2, self.max_rows]
        )
        self.graphs.capture()
        if not on_gpu:  # where nothing is captured, a size is planned by its first step
            for size in self.graphs.batch_sizes:
                self.graphs.step(ids := list(range(size)), self.vectors[:size])
                for request_id in ids:
                    self.cache.free(request_id)
        self.step_graphs = self.capture_any_batch()
        self.prefixes = [self.draw(self.random.randrange(12 * self.page)) for _ in range(8)]
        self.running: dict[int, Request] = {}
        self.swapped: dict[int, Request] = {}
        self.next_id = 0
        self.counts: Counter[str] = Counter()
        self.error = torch.zeros((), dtype=torch.float64, device=device)

    def capture_any_batch(self) -> attnmux.StepGraphs | None:
        """Gives None if the backend refuses. Steps with several prompts exceed the largest size."""
        sizes = [self.max_rows, 8 * self.page, 24 * self.page]
        graphs = attnmux.StepGraphs(self.metadata, self.attend, [self.vectors], sizes)
        try:
            for size in sizes:
                graphs.step([0], [size], self.vectors[:size])
                self.cache.free(0)
        except attnmux.UnsupportedError:
            return None
        return graphs

    def attend(self, metadata: attnmux.AttentionMetadata, qkv: torch.Tensor) -> torch.Tensor:
        self.all_metadata.add(metadata)
        return self.layer.forward(qkv, None, None, metadata)

    def draw(self, count: int) -> list[int]:
        return self.random.choices(range(50_000), k=count)

    def look_up(self, hashes: list[int]) -> torch.Tensor:
        return self.vectors.index_select(0, upload(np.array(hashes, np.int64) % VECTORS, self.device))

    def add(self, request: Request) -> int:
        self.next_id += 1
        self.running[self.next_id] = request
        return self.next_id

    def schedule(self) -> None:
        chance, cache = self.random.random, self.cache
        if self.swapped:
            request_id, request = next(iter(self.swapped.items()))
            if cache.get_num_free_blocks() > len(request.tokens) // self.page + 8:
                cache.swap_in(request_id)
                self.running[request_id] = self.swapped.pop(request_id)
                self.counts["swaps in"] += 1
        if not self.running or (self.has_room() and not self.swapped and chance() < 0.4):
            self.arrive()
        decoding = [request_id for request_id, request in self.running.items() if not request.pending]
        if decoding and self.has_room() and chance() < 0.05:
            parent = self.random.choice(decoding)
            cache.fork(parent, self.add(self.running[parent].copy()))
            self.counts["forks"] += 1
        if len(decoding) > 1 and chance() < 0.02:
            loser, winner = self.random.sample(decoding, 2)
            cache.reorder([loser, winner], [1, 1])
            self.running[loser] = self.running[winner].copy()
            self.counts["reorders"] += 1
        if decoding and chance() < 0.05:
            request = self.running[request_id := self.random.choice(decoding)]
            keep = max(len(request.tokens) - self.random.randint(1, 2 * self.page), 0)
            cache.rewind(request_id, len(request.tokens) - keep)
            del request.tokens[keep:], request.hashes[keep:]
            request.named = min(request.named, keep)
            self.counts["rewinds"] += 1

    def has_room(self) -> bool:
        return len(self.running) + len(self.swapped) < self.max_rows

    def arrive(self) -> None:
        prompt = self.random.choice(self.prefixes) + self.draw(self.random.randint(1, 24 * self.page))
        request = Request(prompt[:], len(prompt) + self.random.randint(1, 16 * self.page), len(prompt))
        cached = self.cache.admit(self.add(request), prompt)
        request.append(prompt[:cached])
        self.counts.update({"arrivals": 1, "prefix hits": int(cached > 0)})

    def fit_batch(self) -> tuple[list[int], list[int]]:
        """The running requests, prompts first and in chunks, less the youngest until their step fits."""
        while True:
            ids = sorted(self.running, key=lambda request_id: not self.running[request_id].pending)
            lens = [min(len(self.running[request_id].pending), 16 * self.page) or 1 for request_id in ids]
            if self.cache.can_step(ids, lens):
                return ids, lens
            try:
                with self.metadata.step(ids, lens):
                    raise RuntimeError("can_step refused a step that fits")
            except attnmux.OutOfPagesError:
                self.counts["full pool"] += 1
            self.cache.swap_out(youngest := max(ids))
            self.swapped[youngest] = self.running.pop(youngest)
            self.counts["swaps out"] += 1

    def step(self) -> None:
        self.schedule()
        ids, lens = self.fit_batch()
        requests, hashes = [self.running[request_id] for request_id in ids], []
        for request, count, sampled in zip(requests, lens, self.draw(len(ids)), strict=True):
            request.append(request.pending[:count] or [sampled])
            hashes += request.hashes[-count:]
        out = self.run(ids, lens, self.look_up(hashes))
        if self.random.random() < 0.1:
            row = self.random.choice([0, self.random.randrange(len(ids))])  # the first row is often a prompt
            self.compare(requests[row], out[sum(lens[:row]) :][: lens[row]])
        for request_id, request in zip(ids, requests, strict=True):
            if len(request.tokens) >= request.named + 2 * self.page:
                self.cache.record_tokens(request_id, request.tokens[request.named :])
                request.named = len(request.tokens)
            if len(request.tokens) >= request.end:
                self.cache.free(request_id)
                del self.running[request_id]

    def run(self, ids: list[int], lens: list[int], qkv: torch.Tensor) -> torch.Tensor:
        """Runs a step in one of the ways that it allows, at random."""
        is_decode = len(qkv) == len(ids)
        chance = self.random.random()
        if is_decode and chance < 0.5:
            self.counts["graph steps"] += 1
            return self.graphs.step(ids, qkv)
        if self.step_graphs is not None and chance < 0.8:
            try:
                out = self.step_graphs.step(ids, lens, qkv)
                self.counts["graph steps" if is_decode else "mixed graph steps"] += 1
                return out
            except attnmux.InvalidInputError:  # The refusal must leave the step to be run again.
                if self.step_graphs.fits(len(ids), len(qkv)):
                    raise
                self.counts["steps too large for a graph"] += 1
        self.counts["eager steps"] += 1
        with self.metadata.step(ids, lens):
            return self.attend(self.metadata, qkv)

    def compare(self, request: Request, out: torch.Tensor) -> None:
        q, k, v = self.look_up(request.hashes).unflatten(1, (-1, self.head_dim)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.error = torch.maximum(self.error, output_error(out, reference_attention(q[-len(out) :], k, v)[0]))
        self.counts["samples"] += 1

    def read_memory(self) -> dict[str, int]:
        self.cache.check_integrity()
        reading = {}
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            reading["device"], reading["device reserved"] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            pinned = torch.cuda.host_memory_stats()  # older torch calls the allocator's whole holding "reserved"
            reading["pinned"] = max(pinned["allocated_bytes.current"], pinned.get("reserved_bytes.current", 0))
        return reading | {"host": resident_bytes(), "plans": sum(len(each.plan_counts) for each in self.all_metadata)}


def resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which macOS gives in bytes


def run_stalled(engine: Engine, steps: int) -> int:
    """Stalls the GPU every 250 steps. Returns the most steps that the host issued during one stall."""
    stall, ahead, most = None, 0, 0
    for index in range(steps):
        if engine.device.type == "cuda" and index % 250 == 0:
            torch.cuda._sleep(60_000_000)  # cycles: about 35 ms
            stall, ahead = torch.cuda.Event(), 0
            stall.record()
        mixed_before = engine.counts["mixed graph steps"]
        engine.step()
        if stall is None or stall.query():
            stall = None
        else:
            engine.counts["mixed graph steps ahead"] += engine.counts["mixed graph steps"] - mixed_before
            most = max(most, ahead := ahead + 1)
    return most


def soak(steps: int, backend: str, device: torch.device, seed: int = 0) -> dict[str, Any]:
    engine, start = Engine(backend, device, seed), time.perf_counter()
    readings, ahead = [], 0
    for i in range(READINGS):
        ahead = max(ahead, run_stalled(engine, steps * (i + 1) // READINGS - steps * i // READINGS))
        readings.append(engine.read_memory())
    engine.counts["evictions"] = engine.cache.stats().evictions
    for request_id in [*engine.running, *engine.swapped]:
        engine.cache.free(request_id)
    series = {name: [reading[name] for reading in readings] for name in readings[0]}
    growth = {name: max(values[WARM_UP:]) - max(values[:WARM_UP]) for name, values in series.items()}
    error = float(engine.error)
    problems = [f"{name} grew by {amount:,}" for name, amount in growth.items() if amount > SLACK[name]]
    events = [*EVENTS]
    if engine.step_graphs is not None:
        events += MIXED_EVENTS
        if device.type == "cuda":
            events.append("mixed graph steps ahead")
    problems += [f"there were no {event}" for event in events if not engine.counts[event]]
    checks = {
        f"an output was off by {error:.2g}": not error < TOLERANCES[engine.dtype],
        "pages are in use with no request left": engine.cache.stats().used_pages > 0,
        "the host never ran ahead of the GPU": device.type == "cuda" and ahead < 2,
    }
    return {
        "backend": backend,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "steps": steps,
        "seconds": round(time.perf_counter() - start, 1),
        "counts": {event: engine.counts[event] for event in events},
        "most steps ahead": ahead,
        "worst error": error,
        "readings": series,
        "growth after warm-up": growth,
        "problems": problems + [problem for problem, found in checks.items() if found],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    report = soak(args.steps, args.backend, torch.device("cuda" if torch.cuda.is_available() else "cpu"), args.seed)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    for name, values in report.pop("readings").items():
        unit, label = (1, name) if name == "plans" else (MIB, f"{name}, MiB")
        print(f"{label}: {' '.join(f'{value / unit:.5g}' for value in values)}")
    for name, value in report.items():
        print(f"{name}: {value}")
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
