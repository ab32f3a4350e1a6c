"""What this machine can run: its GPU, Triton, and libraries whose private names attnmux uses.

Nothing here imports Triton until an operation is about to take its Triton path.
"""

import importlib.util
import logging
import os
from functools import cache
from types import ModuleType

import torch

logger = logging.getLogger(__name__)

NO_GPU = (0, 0)  # the compute capability of a CPU


@cache
def has_triton() -> bool:
    """Returns whether Triton is installed."""
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Returns whether Triton runs kernels on the CPU, which is only good for testing them."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Returns a device's compute capability, or `NO_GPU`."""
    if device.type != "cuda":
        return NO_GPU
    return torch.cuda.get_device_capability(device)


def gpu_capability() -> tuple[int, int]:
    """Returns the current GPU's compute capability, or `NO_GPU`."""
    if not torch.cuda.is_available():
        return NO_GPU
    return capability(torch.device("cuda", torch.cuda.current_device()))


@cache
def triton_twin(module: str, device: torch.device, dtype: torch.dtype | None = None) -> ModuleType | None:
    """Returns that module of `ops.kernels`, or None if the device cannot run it on this dtype."""
    needed = (8, 9) if dtype == torch.float8_e4m3fn else (8, 0)
    if not has_triton() or capability(device) < needed:
        return None
    return importlib.import_module(f"attnmux.ops.kernels.{module}")


@cache
def private_name_problems(library: str, module: str) -> tuple[str, ...]:
    """Checks that the installed version of a library has the private names that attnmux uses, and warns once if not.

    Args:
        library: The library's name, for the message.
        module: The one module that holds those names. It is imported, and its `missing_names()` lists what is gone.

    Returns:
        The reason not to rely on the library, or nothing.
    """
    try:
        missing = importlib.import_module(module).missing_names()
    except Exception as error:  # A library that has changed, or is badly installed, may fail in any way.
        problem = f"the installed {library} cannot be used: {type(error).__name__}: {error}"
    else:
        if not missing:
            return ()
        problem = f"the installed {library} has changed or dropped {', '.join(missing)}, which attnmux uses"
    logger.warning("a backend is unavailable, because %s", problem)
    return (problem,)
