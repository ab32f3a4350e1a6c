"""How busy the examples' loops keep the GPU on a small model, where the host is the bottleneck if anything is.

python -m benchmarks.busy

The model has Qwen3-0.6B's shape and random weights. It gets 128 prompts of log-normal length, with a median of 400,
and generates 64 tokens for each, in steps of up to 2,048 tokens.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from attnmux.integrations.transformers import PagedModel
from benchmarks.timing import save
from benchmarks.workloads import log_normal
from examples import generate, generate_ahead

NEW_TOKENS = 64
STEP_TOKENS = 2048
CACHE_TOKENS = 131072
_VOCABULARY = 151936


def small_model() -> Any:
    config = Qwen3Config(
        vocab_size=_VOCABULARY,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_prompts() -> list[list[int]]:
    rng = np.random.default_rng(0)
    lengths = log_normal(rng, 128, median=400, most=4096, sigma=0.8)
    return [rng.integers(_VOCABULARY, size=length).tolist() for length in lengths]


def wall_seconds(run: Callable[[], object]) -> float:
    """A loop ends by reading its last tokens, so the GPU has finished."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def kernel_seconds(profile: torch.profiler.profile) -> float:
    """How long any kernel or copy ran. The gaps between kernels count as idle, even inside a graph."""
    events = profile.profiler.kineto_results.events()
    on_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    starts, ends = np.array(sorted((event.start_ns(), event.end_ns()) for event in on_gpu)).T
    gaps = np.maximum(starts[1:] - np.maximum.accumulate(ends)[:-1], 0)
    return float(ends.max() - starts[0] - gaps.sum()) / 1e9


def measure(run: Callable[[], list[list[int]]], repeats: int) -> dict[str, float]:
    """The profiler slows a run down, so the kernels' time is set against the wall clock both without it and with it."""
    tokens = sum(map(len, run()))  # This run captures the graphs.
    seconds = statistics.median(wall_seconds(run) for _ in range(repeats))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        profiled_seconds = wall_seconds(run)
    busy = kernel_seconds(profile)
    return {
        "tokens per second": round(tokens / seconds),
        "busy share": round(busy / seconds, 3),
        "busy share while profiled": round(busy / profiled_seconds, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("results/busy.json"))
    args = parser.parse_args()
    prompts = random_prompts()
    results = {}
    with PagedModel(small_model(), max_tokens=CACHE_TOKENS) as paged:
        for example in (generate, generate_ahead):
            run = partial(example.generate, paged, prompts, NEW_TOKENS, budget=STEP_TOKENS)
            results[example.__name__] = measure(run, args.repeats)
            print(example.__name__, results[example.__name__], flush=True)
    save(args.json, results)


if __name__ == "__main__":
    main()
