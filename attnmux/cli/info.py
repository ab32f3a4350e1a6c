"""Show the versions, the devices, and why each backend can or cannot run here."""

import argparse
import platform
from importlib import metadata
from typing import Any

import torch

from attnmux import __version__
from attnmux.backends.registry import backend_status
from attnmux.cli.terminal import table

_PACKAGES = ("torch", "numpy", "pydantic", "triton", "flashinfer-python", "transformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    versions = {"attnmux": __version__, "python": platform.python_version()}
    return {
        "ok": True,
        "versions": versions | {name: _version(name) for name in _PACKAGES} | {"cuda": torch.version.cuda},
        "gpus": [_gpu(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)],
        "backends": {name: {"available": not why, "reasons": why} for name, why in backend_status().items()},
    }


def render(report: dict[str, Any]) -> str:
    versions = [(name, version or "none") for name, version in report["versions"].items()]
    devices = [
        (f"cuda:{index}", f"{gpu['name']}, compute capability {gpu['capability']}, {gpu['memory_gib']} GiB")
        for index, gpu in enumerate(report["gpus"])
    ]
    backends = [
        (name, "available" if status["available"] else f"cannot run: {'; '.join(status['reasons'])}")
        for name, status in report["backends"].items()
    ]
    return table([*versions, ("", ""), *(devices or [("device", "cpu")]), ("", ""), *backends])


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _gpu(index: int) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(index)
    return {
        "name": card.name,
        "capability": f"{card.major}.{card.minor}",
        "memory_gib": round(card.total_memory / 2**30, 1),
    }
