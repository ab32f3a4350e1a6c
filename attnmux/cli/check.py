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
from attnmux.testing.fuzz import OUTCOMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the subcommand's options."""
    parser.add_argument("--backends", nargs="+", metavar="NAME", help="default: all that are available")
    parser.add_argument("--size", choices=["tiny", "small", "full"], default="small", help="default: small")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--match", default="", metavar="TEXT", help="only scenarios whose name contains this")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Runs each chosen scenario on each chosen backend, and reports every result and each backend's totals."""
    backends = _backend_names(args.backends)
    device = resolve_device(args.device)
    chosen = [scenario for scenario in scenarios(args.size) if args.match in scenario.name]
    if not chosen:
        raise InvalidInputError(f"no {args.size} scenario has {args.match!r} in its name")

    results: list[dict[str, Any]] = []
    with Progress(len(backends) * len(chosen)) as progress:
        for backend, scenario in itertools.product(backends, chosen):
            progress.show(len(results), f"{backend} {scenario.name}")
            results.append(_run_one(backend, scenario, device))

    outcomes = {result["outcome"] for result in results}
    return {
        # A run in which everything was refused has checked nothing.
        "ok": "passed" in outcomes and "failed" not in outcomes,
        "device": str(device),
        "size": args.size,
        "backends": {backend: _totals(backend, results) for backend in backends},
        "results": results,
    }


def render(report: dict[str, Any]) -> str:
    """Lists the failures, then a table of totals, then the verdict."""
    failures = []
    for result in report["results"]:
        if result["outcome"] == "failed":
            message = textwrap.indent(result["message"], "  ")
            failures.append(f"FAILED {result['backend']} {result['scenario']}\n{message}\n")

    lines = [["backend", *OUTCOMES, "seconds"]]
    for backend, totals in report["backends"].items():
        counts = [totals[outcome] for outcome in OUTCOMES]
        lines.append([backend, *counts, f"{totals['seconds']:.1f}"])

    if report["ok"]:
        verdict = "OK"
    elif failures:
        verdict = f"{len(failures)} FAILED"
    else:
        verdict = "NOTHING RAN: all were refused"
    return "\n".join([*failures, table(lines), "", f"{verdict} ({report['size']} scenarios on {report['device']})"])


def _backend_names(arguments: list[str] | None) -> list[str]:
    """The backends to check, each once. Spaces or commas may separate their names."""
    if not arguments:
        return available_backends()
    given = ",".join(arguments).split(",")
    names = list(dict.fromkeys(name.strip().upper() for name in given))
    for name in names:
        get_attention_backend(name)  # A wrong name stops the command before any work is done.
    return names


def _run_one(backend: str, scenario: Scenario, device: torch.device) -> dict[str, Any]:
    result: dict[str, Any] = {"backend": backend, "scenario": scenario.name}
    start = time.perf_counter()
    try:
        result.update(outcome="passed", relative_error=run_scenario(backend, scenario, device))
    except UnsupportedError as error:
        result.update(outcome="refused", message=str(error))
    except Exception as error:  # A crash is a finding too, and the other scenarios still run.
        result.update(outcome="failed", message=f"{type(error).__name__}: {error}")
    result["seconds"] = round(time.perf_counter() - start, 3)
    return result


def _totals(backend: str, results: list[dict[str, Any]]) -> dict[str, float]:
    own = [result for result in results if result["backend"] == backend]
    totals: dict[str, float] = {outcome: sum(result["outcome"] == outcome for result in own) for outcome in OUTCOMES}
    totals["seconds"] = round(sum(result["seconds"] for result in own), 3)
    return totals
