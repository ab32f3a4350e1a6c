"""Times one trace on attnmux, FlashAttention-3 and stock FlashInfer by the wall clock, and compares their outputs."""

import argparse
import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from attnmux.testing import TOLERANCES, relative_error
from benchmarks import fa3
from benchmarks.serving.engine import Engine, Model, Result, time_trace
from benchmarks.serving.ours import Attnmux
from benchmarks.serving.peers import FlashAttention3, Stock
from benchmarks.serving.trace import KINDS, Step, make_trace, tokens_held
from benchmarks.timing import save

_WARM_UP_ARRIVALS = 8


def engines(backend: str) -> dict[str, Callable[[Model, int], Engine]]:
    makers: dict[str, Callable[[Model, int], Engine]] = {backend: partial(Attnmux, backend=backend), "stock": Stock}
    if fa3.library() is not None:
        for splits in fa3.SPLITS:
            makers[f"FA3/{splits}"] = partial(FlashAttention3, splits=splits)
    return makers


@torch.inference_mode()
def measure(make_engine: Callable[[Model, int], Engine], trace: list[Step], warm_up: list[Step]) -> Result:
    """Only one engine's cache fits on the card at a time."""
    gc.collect()
    torch.cuda.empty_cache()
    engine = make_engine(Model(), max(tokens_held(trace), tokens_held(warm_up)))
    time_trace(engine, warm_up)
    return time_trace(engine, trace)


def describe(trace: list[Step]) -> dict[str, int]:
    decoded = sum(len(step.ids) - step.num_prompts for step in trace)
    return {
        "steps": len(trace),
        "steps with a prompt": sum(step.num_prompts > 0 for step in trace),
        "prompt tokens": sum(sum(step.lens) for step in trace) - decoded,
        "decoded tokens": decoded,
        "most rows": max(len(step.ids) for step in trace),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arrivals", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=KINDS, help="one kind of arrival, in place of the mixture")
    parser.add_argument("--backend", default="AUTO")
    parser.add_argument("--json", type=Path, default=Path("results/serving.json"))
    args = parser.parse_args()

    trace = make_trace(args.arrivals, args.seed, {args.only: 1.0} if args.only else KINDS)
    warm_up = make_trace(_WARM_UP_ARRIVALS, args.seed + 1)
    print(describe(trace))
    results: dict[str, Result] = {}
    for name, make_engine in engines(args.backend).items():
        result = results[name] = measure(make_engine, trace, warm_up)
        error = relative_error(result.outputs, results[args.backend].outputs)
        print(f"{name:10} {result.seconds:.3f} s, relative difference of outputs {error:.2g}", flush=True)
        if not error < 2 * TOLERANCES[Model.dtype]:  # Both sides have rounded.
            raise AssertionError(f"{name} and {args.backend} disagree")

    seconds = fa3.with_best_fa3({name: result.seconds for name, result in results.items()})
    best_peer = min(time for name, time in seconds.items() if name != args.backend)
    print(f"{args.backend} is {best_peer / seconds[args.backend]:.3f}x as fast as the faster peer")
    save(args.json, {"trace": describe(trace), "seconds": seconds})


if __name__ == "__main__":
    main()
