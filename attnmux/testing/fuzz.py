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
from typing import TypeAlias, get_args

import torch

from attnmux import AttnmuxError, UnsupportedError, available_backends, get_attention_backend
from attnmux.device import resolve_device
from attnmux.testing.calls import LayerFactory
from attnmux.testing.checks import ConformanceError
from attnmux.testing.dice import Space
from attnmux.testing.random_cases import random_scenario
from attnmux.testing.runner import run_scenario

OUTCOMES = ("passed", "refused", "failed")

_Counts: TypeAlias = Counter[tuple[str, str]]  # The key is a backend's name and an outcome.


def fuzz(
    seeds: Sequence[int],
    backends: Sequence[str],
    space: Space = "all",
    device: str | None = None,
    deadline: float = math.inf,
) -> _Counts:
    """Runs random scenarios, and prints each failure with the command that repeats it.

    Args:
        seeds: The scenarios' seeds.
        backends: The backends' names. "STAR:TRITON" names STAR's inner backend too.
        space: What the scenarios are drawn from, as in `random_scenario`.
        device: Where they run. The default is the GPU if there is one.
        deadline: A value of `time.time()` after which no scenario starts.

    Returns:
        How often each pair of a backend and an outcome came up. The outcomes are "passed", "refused" and "failed".
    """
    counts: _Counts = Counter()
    for seed in seeds:
        if time.time() > deadline:
            break
        for backend in backends:
            outcome = _run_case(seed, backend, space, device)
            counts[backend, outcome] += 1
            if outcome == "failed" and not _device_works(device):
                return counts
    return counts


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command on `argv`, by default the process's arguments. The exit status is 1 if any case failed."""
    args = _parse(argv)
    seeds = range(args.seed, args.seed + args.cases)
    if args.show:
        for seed in seeds:
            _say(str(random_scenario(seed, args.space)))
    deadline = time.time() + args.seconds
    work = functools.partial(fuzz, backends=args.backends, space=args.space, device=args.device, deadline=deadline)
    counts = work(seeds) if args.jobs == 1 else _in_processes(work, seeds, args.jobs)
    for backend in args.backends:
        summary = ", ".join(f"{counts[backend, outcome]} {outcome}" for outcome in OUTCOMES)
        _say(f"{backend}: {summary}")
    return int(any(counts[backend, "failed"] for backend in args.backends))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m attnmux.testing.fuzz", description=__doc__)
    parser.add_argument("--cases", type=int, default=200, help="how many scenarios each backend runs")
    parser.add_argument("--seed", type=int, default=0, help="the first case's seed; the others count up from it")
    parser.add_argument("--backends", nargs="+", help="default: all available; STAR:TRITON names STAR's inner one")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument(
        "--space",
        choices=get_args(Space),
        default="all",
        help="few: only a small set of kernels to compile; tiny: for Triton's interpreter",
    )
    parser.add_argument("--device", help="default: CUDA if there is one")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--show", action="store_true", help="print each scenario first")
    args = parser.parse_args(argv)
    if args.cases < 1 or args.jobs < 1 or args.seed < 0:
        parser.error("--cases and --jobs must be positive, and --seed not negative")
    args.backends = args.backends or available_backends()
    try:
        resolve_device(args.device)
        for backend in args.backends:
            _factory(backend)(layer_idx=0, num_heads=1, head_dim=128)
    except (AttnmuxError, TypeError) as error:
        parser.error(str(error))
    return args


def _in_processes(work: Callable[[Sequence[int]], _Counts], seeds: range, jobs: int) -> _Counts:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    shares = [seeds[job::jobs] for job in range(jobs)]
    with ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return sum(pool.map(work, shares), Counter())


def _run_case(seed: int, backend: str, space: Space, device: str | None) -> str:
    """Runs one scenario on one backend, and gives the outcome."""
    scenario = random_scenario(seed, space)
    try:
        run_scenario(_factory(backend), scenario, device)
    except UnsupportedError:
        return "refused"
    except ConformanceError as error:
        detail = str(error)
    except Exception:
        detail = traceback.format_exc(-3).rstrip()
    else:
        return "passed"
    command = f"python -m attnmux.testing.fuzz --seed {seed} --cases 1 --backends {backend} --space {space}"
    if device:
        command += f" --device {device}"
    _say(f"FAILED {command}\n{detail}")
    return "failed"


def _factory(backend: str) -> LayerFactory:
    name, _, inner = backend.partition(":")
    factory: LayerFactory = get_attention_backend(name)
    if inner:
        return functools.partial(factory, inner_backend=inner)
    return factory


def _device_works(device: str | None) -> bool:
    """After an illegal access every CUDA call fails, and further reports would only bury the first."""
    try:
        torch.ones(1, device=resolve_device(device)).item()
    except RuntimeError:
        return False
    return True


def _say(text: str) -> None:
    """Writes a report in one piece, so that those of several processes do not mix."""
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
