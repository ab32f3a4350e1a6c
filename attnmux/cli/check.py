"""Run the conformance scenarios on this machine, against the float64 oracle."""

import argparse
import itertools
import textwrap
import time
from typing import Any

import torch

from attnmux import InvalidInputError, UnsupportedError, available_backends, get_attention_backend
from attnmux.cli.terminal import Progress, table
from attnmux.device import resolve_device
from attnmux.testing import Scenario, run_scenario, scenarios

_OUTCOMES = ("passed", "refused", "failed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backends", nargs="+", metavar="NAME", help="default: all that are available")
    parser.add_argument("--size", choices=["tiny", "small", "full"], default="small", help="default: small")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--match", default="", metavar="TEXT", help="only scenarios whose name contains this")


def run(args: argparse.Namespace) -> dict[str, Any]:
    given = [name.strip().upper() for names in args.backends or () for name in names.split(",")]
    names = list(dict.fromkeys(given)) or available_backends()
    for name in names:
        get_attention_backend(name)  # a wrong name stops the command before any work
    device = resolve_device(args.device)
    if not (chosen := [scenario for scenario in scenarios(args.size) if args.match in scenario.name]):
        raise InvalidInputError(f"no {args.size} scenario has {args.match!r} in its name")
    results = []
    with Progress(len(names) * len(chosen)) as progress:
        for done, (name, scenario) in enumerate(itertools.product(names, chosen)):
            progress.show(done, f"{name} {scenario.name}")
            start, result = time.perf_counter(), _try(name, scenario, device)
            seconds = round(time.perf_counter() - start, 3)
            results.append({"backend": name, "scenario": scenario.name, **result, "seconds": seconds})
    backends = {name: _summary([result for result in results if result["backend"] == name]) for name in names}
    # A run in which everything was refused has checked nothing.
    ok = not any(each["failed"] for each in backends.values()) and any(each["passed"] for each in backends.values())
    return {"ok": ok, "device": str(device), "size": args.size, "backends": backends, "results": results}


def render(report: dict[str, Any]) -> str:
    failures = [
        f"FAILED {result['backend']} {result['scenario']}\n{textwrap.indent(result['message'], '  ')}\n"
        for result in report["results"]
        if result["outcome"] == "failed"
    ]
    rows = [
        (name, *(each[outcome] for outcome in _OUTCOMES), f"{each['seconds']:.1f}")
        for name, each in report["backends"].items()
    ]
    verdict = "OK" if report["ok"] else f"{len(failures)} FAILED" if failures else "NOTHING RAN: all were refused"
    closing = f"\n{verdict} ({report['size']} scenarios on {report['device']})"
    return "\n".join([*failures, table([("backend", *_OUTCOMES, "seconds"), *rows]), closing])


def _try(backend: str, scenario: Scenario, device: torch.device) -> dict[str, Any]:
    try:
        return {"outcome": "passed", "relative_error": run_scenario(backend, scenario, device)}
    except UnsupportedError as error:
        return {"outcome": "refused", "message": str(error)}
    except Exception as error:  # a crash is a finding too, and the other scenarios still run
        return {"outcome": "failed", "message": f"{type(error).__name__}: {error}"}


def _summary(results: list[dict[str, Any]]) -> dict[str, float]:
    counts = {outcome: sum(result["outcome"] == outcome for result in results) for outcome in _OUTCOMES}
    return counts | {"seconds": round(sum(result["seconds"] for result in results), 3)}
