"""Whether an operation takes its Triton path. Triton is imported only when one does."""

import importlib.util
import os
from functools import cache
from typing import Any

import torch


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, which is only good for testing them."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


@cache
def triton_twin(module: str, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """That module of `ops.kernels`, or None if the device cannot run it on this dtype."""
    usable = has_triton() and capability(device) >= ((8, 9) if dtype == torch.float8_e4m3fn else (8, 0))
    return importlib.import_module(f"attnmux.ops.kernels.{module}") if usable else None


def gpu_capability() -> tuple[int, int]:
    """Of the current GPU; (0, 0) if there is none."""
    return capability(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else (0, 0)
