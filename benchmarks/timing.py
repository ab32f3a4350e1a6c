"""Timing on the GPU and on the host, and saving the results."""

import gc
import json
import random
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch


def capture(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    gc.disable()  # collecting an old graph or a stock wrapper would invalidate the capture
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
            gc.enable()
    return graph


def gpu_times(runs: dict[str, Callable[[], object]], rounds: int = 5, repeats: int = 3) -> dict[str, float]:
    """Each run's median in microseconds. They take turns in random order: a run's clocks depend on the one before."""
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in runs}
    order = random.Random(0)
    for _ in range(rounds):
        for name, run in order.sample(list(runs.items()), len(runs)):
            run()
            for _ in range(repeats):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                start.record()
                run()
                end.record()
                events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()}


def host_times(runs: dict[str, Callable[[], object]], rounds: int = 12, repeats: int = 16) -> dict[str, float]:
    """Each run's median host time in microseconds, with the GPU idle at the start of each call."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            for _ in range(repeats):
                torch.cuda.synchronize()
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def save(path: Path, results: dict[str, Any]) -> None:
    versions = {name: metadata.version(name) for name in ("torch", "triton", "flashinfer-python")}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"card": torch.cuda.get_device_name(), "versions": versions, **results}, indent=1) + "\n"
    )
