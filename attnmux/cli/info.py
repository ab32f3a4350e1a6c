"""Show the versions, the devices, and why each backend can or cannot run here."""

import argparse
import platform
from importlib import metadata
from typing import Any

import torch

from attnmux import __version__
from attnmux.backends.registry import backend_status
from attnmux.cli.terminal import table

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
    return {"ok": True, "versions": versions, "gpus": [_gpu(index) for index in range(num_gpus)], "backends": backends}


def render(report: dict[str, Any]) -> str:
    """Lays the report out as one table of three sections."""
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
    return table(lines)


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
