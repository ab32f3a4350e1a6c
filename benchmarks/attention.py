"""Times attnmux beside FlashAttention-3 and FlashInfer wired by hand, checks every output, and writes JSON.

FA3 is loaded from an installed vLLM, or from the binary that ATTNMUX_FA3_LIBRARY names.
Without it, its column is left out.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import attnmux
from benchmarks.case import WITHOUT_SINKS, Case
from benchmarks.changing import MIXES, time_changing, time_sharing
from benchmarks.cold_start import time_cold_start
from benchmarks.fa3 import fa3_runs, with_best_fa3
from benchmarks.timing import gpu_times, save
from benchmarks.transfer import time_transfers
from benchmarks.workloads import OTHER_LAYERS, WIDE_HEADS, WORKLOADS, Workload, even, random_workload

BACKENDS = ["FLASHINFER", "TRITON", "AUTO"]
Rows = Iterator[tuple[str, dict[str, float]]]  # the first time in a row is the baseline


def against_stock(workload: Workload, backends: list[str] = BACKENDS, device_table: bool = False) -> dict[str, float]:
    from benchmarks.stock import stock

    case = Case(workload)
    runs = {"stock": stock(case), **fa3_runs(case)}
    for backend in backends:
        case.describe(metadata := case.metadata(), device_table)
        runs[backend] = case.ours(backend, metadata)
    return with_best_fa3(case.time(runs))


def workloads() -> Rows:
    for name, workload in WORKLOADS.items():
        yield name, against_stock(workload)


def random_batches() -> Rows:
    for workload in map(random_workload, range(40)):
        case = Case(workload)
        runs = fa3_runs(case) | {backend: case.ours(backend) for backend in ("FLASHINFER", "AUTO")}
        yield workload.name, with_best_fa3(case.time(runs, rounds=10))


def other_layers() -> Rows:
    for workload in OTHER_LAYERS:
        case = Case(workload)
        runs = fa3_runs(case) | {backend: case.ours(backend) for backend in ("TRITON", "AUTO")}
        if workload.sinks:
            runs[f"AUTO {WITHOUT_SINKS}"] = case.ours("AUTO", sinks=False)
        yield workload.name, with_best_fa3(case.time(runs))


def layouts() -> Rows:
    for workload in map(WORKLOADS.__getitem__, ("decode-16x2k", "decode-skewed", "chunk-512", "mixed")):
        for size in (1, 64):
            yield f"{workload.name}, pages of {size}", against_stock(replace(workload, page_size=size))
        yield f"{workload.name}, device table", against_stock(workload, device_table=True)


def under_graphs(workload: Workload, backends: list[str], with_stock: bool) -> dict[str, float]:
    """Each backend under graph metadata, captured on other lengths. The others are planned for the exact batch."""
    from benchmarks.stock import stock

    case = Case(workload)
    runs = {"stock": stock(case)} if with_stock else {}
    runs |= fa3_runs(case) | {"eager AUTO": case.ours("AUTO")}
    graphs = [case.graph_metadata() for _ in backends]
    for backend, metadata in zip(backends, graphs, strict=True):
        runs[backend] = case.ours(backend, metadata)
    return with_best_fa3(case.time(runs, rounds=15, after_capture=lambda: list(map(case.describe, graphs))))


def graph_metadata() -> Rows:
    for name, workload in WORKLOADS.items():
        yield name, under_graphs(workload, ["AUTO"], with_stock=False)


def decode_graphs() -> Rows:
    even_batches = ("decode-1x1k", "decode-1x32k", "decode-16x2k", "decode-64x4k", "decode-256x1k", "verify")
    for name in (*even_batches, "decode-skewed"):
        yield name, under_graphs(WORKLOADS[name], BACKENDS, with_stock=True)


def features() -> Rows:
    from benchmarks.latent import time_latent

    for heads in (16, 128):
        for new in (1, 4):
            yield f"MLA, {heads} heads, {new} new", time_latent(heads, new, ["FLASHINFER"])
    short, long = Case(WORKLOADS["decode-64x4k"]), Case(Workload("window", even(64, 1, 32768), window=4096))
    for backend in BACKENDS:
        times = [case.time({backend: case.ours(backend)})[backend] for case in (short, long)]
        yield f"window of 4,096 over 32,768, {backend}", dict(zip(("decode over 4,096", backend), times, strict=True))
    del short, long
    bandwidth = ceilings()["bytes_per_us"]
    for name, change in (("head size 80", {"head_dim": 80}), ("INT8 cache", {"kv_dtype": torch.int8})):
        case = Case(replace(WORKLOADS["decode-64x4k"], **change))
        yield name, {"memory floor": case.workload.bytes_read / bandwidth, **case.time({"TRITON": case.ours("TRITON")})}
    for name in ("decode-1x1k", "decode-1x32k", "decode-64x4k", "decode-skewed", "prefill-16x1k", "chunk-128"):
        case = Case(WORKLOADS[name])
        runs = {"AUTO": case.ours("AUTO"), "batch_invariant": case.ours("AUTO", batch_invariant=True)}
        yield f"batch_invariant, {name}", case.time(runs)


def host() -> Rows:
    from benchmarks.host import time_forward, time_steps

    for backend in ("FLASHINFER", "AUTO"):
        yield f"step, {backend}", time_steps(backend)
    for name in ("decode-1x1k", "decode-16x2k", "decode-skewed", "prefill-16x1k"):
        yield f"forward, {name}", time_forward(name, BACKENDS)


def changing() -> Rows:
    for name, mix in MIXES.items():
        yield name, time_changing(mix, BACKENDS)


def sharing() -> Rows:
    yield "step of 2,560 rows, AUTO", time_sharing("AUTO")


def wide() -> Rows:
    from benchmarks.latent import time_latent

    limits = ceilings()
    for workload in WIDE_HEADS:
        floor = max(workload.bytes_read / limits["bytes_per_us"], workload.flops / limits["flops_per_us"])
        case = Case(workload)
        yield workload.name, {"floor": floor, **case.time({"AUTO": case.ours("AUTO")}, rounds=10)}
    yield "MLA, 16 heads", time_latent(heads=16, new=1, backends=["FLASHINFER", "TRITON"])


def sparse() -> Rows:
    from benchmarks.sparse import time_decode, time_latent_decode, time_prefill

    for name, measure in (("decode, 16 x 131,072", time_decode), ("prefill, 131,072", time_prefill)):
        times, share = measure()
        yield f"{name}, {share:.1%} read", times
    yield "MLA decode, 2,048 of 32,768", time_latent_decode()


def scratch() -> Rows:
    """These figures are MiB, and not times."""
    from benchmarks.sparse import scratch_by_length

    yield "MiB of sparse prefill, by length", {f"{length:,}": peak for length, peak in scratch_by_length().items()}


def transfer() -> Rows:
    yield from time_transfers().items()


def cold_start() -> Rows:
    yield "AUTO", {name: seconds * 1e6 for name, seconds in time_cold_start().items()}


def ceilings() -> dict[str, float]:
    """This card's speed at a large copy and a large matrix product."""
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randn(2, 2**29, dtype=torch.bfloat16, device="cuda")
    times = gpu_times({"copy": lambda: target.copy_(source), "product": lambda: a @ b}, rounds=2)
    return {"bytes_per_us": 2 * source.nbytes / times["copy"], "flops_per_us": 2 * 8192**3 / times["product"]}


SUITES: dict[str, Callable[[], Rows]] = {
    "workloads": workloads,
    "random": random_batches,
    "layers": other_layers,
    "layouts": layouts,
    "graphs": graph_metadata,
    "decode-graphs": decode_graphs,
    "features": features,
    "wide": wide,
    "sparse": sparse,
    "scratch": scratch,
    "transfer": transfer,
    "host": host,
    "changing": changing,
    "sharing": sharing,
    "cold": cold_start,
}


def print_means(rows: list[dict[str, float]]) -> None:
    for peer in (name for name in rows[0] if name not in BACKENDS):
        for backend in (name for name in rows[0] if name in BACKENDS):
            ratios = [times[peer] / times[backend] for times in rows]
            print(f"  {backend} over {peer}: geometric mean {geometric_mean(ratios):.3f}x, least {min(ratios):.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--json", type=Path, default=Path("results/attention.json"))
    args = parser.parse_args()
    try:
        attnmux.get_attention_backend("FLASHINFER")
    except attnmux.BackendUnavailableError as error:
        sys.exit(str(error))
    results: dict[str, Any] = {"ceilings": ceilings()}
    for suite in args.suites:
        print(f"\n{suite}: microseconds, and the speed relative to the first")
        rows = results[suite] = {}
        with torch.inference_mode():
            for name, times in SUITES[suite]():
                rows[name], (first, baseline) = times, next(iter(times.items()))
                others = [f"{key} {time:.1f} ({baseline / time:.2f}x)" for key, time in times.items() if key != first]
                print(f"  {name:30} {first} {baseline:.1f}  {'  '.join(others)}", flush=True)
                torch.cuda.empty_cache()  # Each graph has a memory pool of its own, which only this gives back.
        if suite in ("workloads", "random", "graphs"):
            print_means(list(rows.values()))
        save(args.json, results)


if __name__ == "__main__":
    main()
