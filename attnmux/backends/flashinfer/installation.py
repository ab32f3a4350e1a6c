"""Whether FlashInfer and what it needs are installed. That is found without importing it, which takes seconds."""

import importlib.metadata
import importlib.util
import os
import shutil
from functools import cache
from pathlib import Path

from attnmux.ops.dispatch import has_triton

_TOO_OLD = {f"0.7.{patch}" for patch in range(6)}


@cache
def missing_software() -> tuple[str, ...]:
    """Returns what is missing, and how to get it."""
    package = importlib.util.find_spec("flashinfer")
    if package is None or package.origin is None:
        return (
            'FlashInfer is not installed (pip install "flashinfer-python>=0.7.6.post1,<0.8", our flashinfer extra)',
        )
    problems = []
    version = _installed_version()
    if version is not None and not _is_supported(version):
        problems.append(f"it needs flashinfer-python from 0.7.6.post1 and below 0.8, found {version}")
    if not _has_nvcc() and not _has_prebuilt_kernels(Path(package.origin).parent):
        problems.append(
            "it needs nvcc (install the CUDA toolkit, or set CUDA_HOME) or prebuilt kernels (flashinfer-jit-cache)"
        )
    if not has_triton():
        problems.append("it needs Triton (pip install triton; CUDA builds of torch bring it)")
    return tuple(problems)


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("flashinfer-python")
    except importlib.metadata.PackageNotFoundError:
        return None  # A source tree has no version to go by.


def _is_supported(version: str) -> bool:
    public_version, _, _ = version.partition("+")
    release = ".".join(public_version.split(".")[:3])
    return release.startswith("0.7.") and release not in _TOO_OLD


def _has_nvcc() -> bool:
    if shutil.which(os.environ.get("FLASHINFER_NVCC", "nvcc")):
        return True
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return Path(toolkit, "bin", "nvcc").exists()


def _has_prebuilt_kernels(package_folder: Path) -> bool:
    return importlib.util.find_spec("flashinfer_jit_cache") is not None or any(package_folder.glob("data/aot/*/*.so"))
