"""What this machine can run: its GPU, Triton, and libraries whose private names attnmux uses.

Nothing here imports Triton until an operation is about to take its Triton path.
"""

import importlib.util
import logging
import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from attnmux.device import unusable_gpu

logger = logging.getLogger(__name__)

NO_GPU = (0, 0)  # the compute capability of a CPU


@cache
def triton_problems() -> tuple[str, ...]:
    """Returns why Triton cannot launch kernels on a GPU here, with the remedies."""
    if importlib.util.find_spec("triton") is None:
        return ("Triton is not installed (pip install triton; CUDA builds of torch bring it)",)
    knobs = sys.modules.get("triton.knobs")
    if knobs is not None and knobs.build.impl is not None:  # The program builds Triton's launchers its own way.
        return ()

    # Triton compiles a small Python extension for each kind of launch.
    problems = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        problems.append(f"Triton needs a C compiler, and found no {' or '.join(compilers)} (install gcc, or set CC)")
    if not _has_python_headers():
        problems.append("Triton needs Python's headers (install the system's python3-dev or python3-devel)")
    return tuple(problems)


def _has_python_headers() -> bool:
    folders = [sysconfig.get_paths("posix_prefix")["include"], sysconfig.get_paths()["include"]]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    return any(Path(folder, "Python.h").exists() for folder in folders if folder)


def interpreting() -> bool:
    """Returns whether Triton runs kernels on the CPU, which is only good for testing them."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Returns a device's compute capability, or `NO_GPU`. A ROCm build's numbers look like NVIDIA's, but are AMD's."""
    if device.type != "cuda" or torch.version.hip is not None:
        return NO_GPU
    return torch.cuda.get_device_capability(device)


def gpu_capability() -> tuple[int, int]:
    """Returns the current GPU's compute capability, or `NO_GPU`."""
    if not torch.cuda.is_available():
        return NO_GPU
    return capability(torch.device("cuda", torch.cuda.current_device()))


def gpu_needed(which: str) -> str:
    """Says that a backend needs an NVIDIA GPU of this compute capability, and why torch may not see one."""
    reason = f"it needs an NVIDIA GPU of compute capability {which}"
    if torch.version.hip is not None:
        return f"{reason}, and this torch is a ROCm build"
    problem = unusable_gpu()
    if problem is not None:
        return f"{reason}: {problem}"
    return reason


@cache
def triton_twin(module: str, device: torch.device, dtype: torch.dtype | None = None) -> ModuleType | None:
    """Returns that module of `ops.kernels`, or None if the device cannot run it on this dtype."""
    needed = (8, 9) if dtype == torch.float8_e4m3fn else (8, 0)
    if capability(device) < needed:
        return None
    if triton_problems():
        _warn_of_torch_operations()
        return None
    return importlib.import_module(f"attnmux.ops.kernels.{module}")


@cache
def _warn_of_torch_operations() -> None:
    logger.warning("RoPE, the cache write and merges run in torch, which is slower: %s", "; ".join(triton_problems()))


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
