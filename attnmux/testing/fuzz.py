"""Compares backends with the oracle on random scenarios: `python -m attnmux.testing.fuzz --cases 2000`."""

import argparse
import functools
import math
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from attnmux import AttentionBackend, AttnmuxError, UnsupportedError, available_backends, get_attention_backend
from attnmux.device import resolve_device
from attnmux.testing.random_cases import Space, random_scenario
from attnmux.testing.runner import ConformanceError, run_scenario

_OUTCOMES = ("passed", "refused", "failed")


def fuzz(
    seeds: Sequence[int],
    backends: Sequence[str],
    space: Space = "all",
    device: str | None = None,
    deadline: float = math.inf,
) -> Counter[tuple[str, str]]:
    """Counts the outcomes by backend, and prints each failure. No case starts after `deadline`, a `time.time()`."""
    counts: Counter[tuple[str, str]] = Counter()
    for seed in seeds:
        if time.time() > deadline:
            break
        scenario = random_scenario(seed, space)
        for backend in backends:
            try:
                run_scenario(_factory(backend), scenario, device)
                counts[backend, "passed"] += 1
            except UnsupportedError:
                counts[backend, "refused"] += 1
            except Exception as error:
                counts[backend, "failed"] += 1
                detail = str(error) if isinstance(error, ConformanceError) else traceback.format_exc(-3).rstrip()
                options = f"--seed {seed} --cases 1 --backends {backend} --space {space}"
                options += f" --device {device}" if device else ""
                _say(f"FAILED python -m attnmux.testing.fuzz {options}\n{detail}")
                if not _device_works(device):
                    return counts
    return counts


def _factory(backend: str) -> Callable[..., AttentionBackend]:
    name, _, inner = backend.partition(":")
    factory: Callable[..., AttentionBackend] = get_attention_backend(name)
    return functools.partial(factory, inner_backend=inner) if inner else factory


def _device_works(device: str | None) -> bool:
    """After an illegal access every CUDA call fails, and further reports would only bury the first."""
    try:
        torch.ones(1, device=resolve_device(device)).item()
    except RuntimeError:
        return False
    return True


def _say(text: str) -> None:
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m attnmux.testing.fuzz", description=__doc__)
    parser.add_argument("--cases", type=int, default=200, help="how many scenarios each backend runs")
    parser.add_argument("--seed", type=int, default=0, help="the first case's seed; the others count up from it")
    parser.add_argument("--backends", nargs="+", help="default: all available; STAR:TRITON names STAR's inner one")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument(
        "--space",
        choices=("all", "few", "tiny"),
        default="all",
        help="few: only a small set of kernels to compile; tiny: for Triton's interpreter",
    )
    parser.add_argument("--device", help="default: CUDA if there is one")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--show", action="store_true", help="print each scenario first")
    args = parser.parse_args(argv)
    if args.cases < 1 or args.jobs < 1 or args.seed < 0:
        parser.error("--cases and --jobs must be positive, and --seed not negative")
    backends = args.backends or available_backends()
    try:
        resolve_device(args.device)
        for backend in backends:
            _factory(backend)(layer_idx=0, num_heads=1, head_dim=128)
    except (AttnmuxError, TypeError) as error:
        parser.error(str(error))

    seeds = range(args.seed, args.seed + args.cases)
    for seed in seeds if args.show else ():
        _say(str(random_scenario(seed, args.space)))
    deadline = time.time() + args.seconds
    work = functools.partial(fuzz, backends=backends, space=args.space, device=args.device, deadline=deadline)
    if args.jobs == 1:
        counts = work(seeds)
    else:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        with ProcessPoolExecutor(args.jobs, context, torch.set_num_threads, (1,)) as pool:
            counts = sum(pool.map(work, [seeds[job :: args.jobs] for job in range(args.jobs)]), Counter())
    for backend in backends:
        _say(f"{backend}: " + ", ".join(f"{counts[backend, outcome]} {outcome}" for outcome in _OUTCOMES))
    return int(any(outcome == "failed" for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
