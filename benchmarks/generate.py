"""Times the loop of examples/generate.py beside Transformers' own, all warmed up, in one run.

python -m benchmarks.generate [--output FILE]

On a GPU: Llama-3.2-1B's shape with random weights, 64 prompts of 512 tokens, 64 new tokens each.
On a CPU: SmolLM2-135M-Instruct, 16 prompts of 8 to 512 tokens, 16 new tokens each.
Both then time the first token after a prefix of 4,096 tokens, cached and not.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from attnmux.integrations.transformers import PagedModel
from examples.generate import generate, load_model

Prompts = list[list[int]]
Timed = tuple[float, Prompts]
PREFIX_TOKENS, SUFFIX_TOKENS = 4096, 32


def timed(run: Callable[..., Prompts], *arguments: Any) -> Timed:
    """Every runner ends by reading its tokens, so the device has finished."""
    start = time.perf_counter()
    outputs = run(*arguments)
    return time.perf_counter() - start, outputs


def padded_generate(model: Any, prompts: Prompts, new_tokens: int) -> Prompts:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    return model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens)[:, width:].tolist()


def batch_generate(model: Any, prompts: Prompts, new_tokens: int) -> Timed:
    """Its manager persists, so that its cache and graphs are made in the warm-up, as ours are.

    The time runs from the first request's start to the last one's end, without starting and stopping its thread.
    """
    config = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(allow_block_sharing=False, max_memory_percent=0.4)
    results = model.generate_batch(prompts, config, batching, progress_bar=False, persistent_manager=True).values()
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    seconds = max(result.lifespan[1] for result in results) - min(result.lifespan[0] for result in results)
    return seconds, [result.generated_tokens for result in results]


def throughput(run: Callable[[], Timed], expected: int, repeats: int) -> tuple[dict[str, Any], Prompts]:
    """The median of the runs after the first."""
    seconds, outputs = statistics.median_low([run() for _ in range(1 + repeats)][1:])
    if (count := sum(map(len, outputs))) != expected:
        raise RuntimeError(f"generated {count} tokens, expected {expected}")
    return {"seconds": round(seconds, 4), "tokens_per_s": round(count / seconds, 1)}, outputs


def first_token(model: Any, backend: str, repeats: int) -> dict[str, float]:
    """Each prefix is asked twice, with different endings. The first pair is the warm-up."""
    rng = np.random.default_rng(1)

    def draw(count: int) -> list[int]:
        return rng.integers(model.config.vocab_size, size=count).tolist()

    with PagedModel(model, backend, 4 * PREFIX_TOKENS, enable_block_reuse=True) as paged:
        pairs = [
            [timed(generate, paged, [prefix + draw(SUFFIX_TOKENS)], 1)[0] for _ in range(2)]
            for prefix in [draw(PREFIX_TOKENS) for _ in range(1 + repeats)]
        ]
    cold, warm = np.median(pairs[1:], axis=0).tolist()
    return {"uncached_ms": round(cold * 1e3, 2), "cached_ms": round(warm * 1e3, 2), "ratio": round(cold / warm, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--output", type=Path, default=Path("results/generate.json"))
    parser.add_argument("--no-generate-batch", action="store_true", help="leave out Transformers' generate_batch")
    args = parser.parse_args()

    gpu = torch.cuda.is_available()
    model = load_model(None, random_weights=gpu)
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)  # no early stop
    lengths, new_tokens, repeats = ([512] * 64, 64, 3) if gpu else (np.geomspace(8, 512, 16).round(), 16, 1)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(model.config.vocab_size, size=int(length)).tolist() for length in lengths]
    expected = len(prompts) * new_tokens
    runs: dict[str, Any] = {}
    report = {
        "device": torch.cuda.get_device_name() if gpu else f"CPU, {torch.get_num_threads()} threads",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "model": "Llama-3.2-1B's shape, random weights" if gpu else model.name_or_path,
        "backend": args.backend,
        "prompt_tokens": [len(prompt) for prompt in prompts],
        "new_tokens": new_tokens,
        "runs": runs,
    }

    def save() -> None:
        best = max(run.get("tokens_per_s", 0) for name, run in runs.items() if name != "attnmux")
        report["speedup"] = round(runs["attnmux"]["tokens_per_s"] / best, 2)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(json.dumps(report, indent=1) + "\n")

    with PagedModel(model, args.backend, sum(len(prompt) + new_tokens + 16 for prompt in prompts)) as paged:
        runs["attnmux"], ours = throughput(lambda: timed(generate, paged, prompts, new_tokens), expected, repeats)
        report["cuda_graphs"] = paged.eager_reason is None
    runs["generate"], theirs = throughput(lambda: timed(padded_generate, model, prompts, new_tokens), expected, repeats)
    # Random weights in bfloat16 give near ties, so only the float32 run is expected to agree throughout.
    report["same_first_token"] = sum(a[0] == b[0] for a, b in zip(ours, theirs, strict=True))
    report["same_output"] = sum(a == b for a, b in zip(ours, theirs, strict=True))
    report["first_token"] = first_token(model, args.backend, 5 if gpu else 1)
    save()
    if gpu and not args.no_generate_batch:  # last, since it keeps its memory and the model's attention
        try:
            runs["generate_batch"], _ = throughput(lambda: batch_generate(model, prompts, new_tokens), expected, 1)
        except Exception as error:
            runs["generate_batch"] = {"error": repr(error)}
        save()
        model.destroy_cached_continuous_batching_manager()
    print(json.dumps({key: value for key, value in report.items() if key != "prompt_tokens"}, indent=1))


if __name__ == "__main__":
    main()
