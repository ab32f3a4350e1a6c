"""Show the versions, the devices, and why each backend can or cannot run here."""

import argparse
import platform
from importlib import metadata
from typing import Any

import torch

from attnmux import __version__
from attnmux.backends.auto import gpu_candidates
from attnmux.backends.flashinfer.installation import compiler_problems
from attnmux.backends.registry import backend_status
from attnmux.cli.terminal import table
from attnmux.device import unusable_gpu
from attnmux.ops.dispatch import NO_GPU, gpu_capability, triton_problems

_PACKAGES = ("torch", "numpy", "pydantic", "cuda-bindings", "triton", "flashinfer-python", "transformers")
_BLANK_LINE = ("", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since this subcommand has no options of its own."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Reports the installed versions, the GPUs, and what each backend lacks."""
    versions = {
        "attnmux": __version__,
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        "cuda": torch.version.cuda,
    }
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    backends = {name: {"available": not reasons, "reasons": reasons} for name, reasons in backend_status().items()}
    return {
        "ok": True,
        "versions": versions,
        "gpus": [_gpu(index) for index in range(num_gpus)],
        "backends": backends,
        "auto": _auto_order(num_gpus),
        "notes": _notes(has_flashinfer=bool(backends["FLASHINFER"]["available"])),
    }


def render(report: dict[str, Any]) -> str:
    """Lays the report out as one table of three sections, and then AUTO's choices and the notes."""
    lines = [(name, version or "none") for name, version in report["versions"].items()]

    lines.append(_BLANK_LINE)
    for index, gpu in enumerate(report["gpus"]):
        description = f"{gpu['name']}, compute capability {gpu['capability']}, {gpu['memory_gib']} GiB"
        lines.append((f"cuda:{index}", description))
    if not report["gpus"]:
        lines.append(("device", "cpu"))

    lines.append(_BLANK_LINE)
    for name, status in report["backends"].items():
        if status["available"]:
            lines.append((name, "available"))
        else:
            lines.append((name, f"cannot run: {'; '.join(status['reasons'])}"))

    auto = report["auto"]
    sentences = [f"AUTO gives each layer to the first of these that can run it: {', '.join(auto['tries'])}."]
    if auto["passes_over"]:
        sentences.append(f"It passes over {', '.join(auto['passes_over'])}, for the reasons above.")
    return "\n".join([table(lines), "", *sentences, *report["notes"]])


def _auto_order(num_gpus: int) -> dict[str, list[str]]:
    candidates = gpu_candidates()
    tries = ["VANILLA"]
    if num_gpus:
        tries = [name for name, problems in candidates.items() if not problems]
    return {"tries": tries, "passes_over": [name for name, problems in candidates.items() if problems]}


def _notes(has_flashinfer: bool) -> list[str]:
    """Returns what makes this machine slower than it could be, though no backend's line says so."""
    notes = []
    if problem := unusable_gpu():
        notes.append(f"Everything runs on the CPU: {problem}.")
    if gpu_capability() != NO_GPU and triton_problems():
        notes.append(f"RoPE, the cache write and merges run in torch: {'; '.join(triton_problems())}.")
    if has_flashinfer and compiler_problems():
        notes.append(f"FLASHINFER runs only the layers whose kernels are prebuilt: {'; '.join(compiler_problems())}.")
    return notes


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gpu(index: int) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(index)
    return {
        "name": card.name,
        "capability": f"{card.major}.{card.minor}",
        "memory_gib": round(card.total_memory / 2**30, 1),
    }
