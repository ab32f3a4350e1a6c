"""Whether FlashInfer and what it needs are installed. That is found without importing it, which takes seconds."""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from attnmux.ops.dispatch import gpu_capability, triton_problems

_VERSIONS = ">=0.7.6.post1,<0.8"

# The oldest nvcc with which FlashInfer builds for GPUs from each compute capability on, the newest GPU first.
_OLDEST_NVCC = {(12, 1): (12, 9), (12, 0): (12, 8), (10, 1): (12, 9), (10, 0): (12, 8), (0, 0): (12, 3)}


@cache
def missing_software() -> tuple[str, ...]:
    """Returns what is missing for any layer, and how to get it."""
    package = importlib.util.find_spec("flashinfer")
    if package is None or package.origin is None:
        return (f'FlashInfer is not installed (pip install "flashinfer-python{_VERSIONS}", our flashinfer extra)',)
    problems = []
    version = _installed_version()
    if version is not None and not _is_supported(version):
        problems.append(f'it needs another version than {version} (pip install "flashinfer-python{_VERSIONS}")')
    if compiler_problems() and not has_prebuilt_kernels():
        problems.append("it has no prebuilt kernels (flashinfer download-kernels)")
        problems += compiler_problems()
    return (*problems, *triton_problems())


@cache
def compiler_problems() -> tuple[str, ...]:
    """Returns why FlashInfer cannot compile a kernel here, with the remedies."""
    if os.environ.get("FLASHINFER_DISABLE_JIT"):
        return ("FLASHINFER_DISABLE_JIT keeps it from compiling (unset that)",)
    problems = []
    if shutil.which("ninja") is None:
        problems.append(
            "to compile, it needs ninja on the PATH (activate the virtual environment, or pip install ninja)"
        )
    compiler = _command(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        problems.append(f"to compile, it needs a C++ compiler, and found no {compiler[0]} (install g++, or set CXX)")

    needed = next(version for gpu, version in _OLDEST_NVCC.items() if gpu_capability() >= gpu)
    found = _nvcc_version()
    if found is None or found < needed:
        has = "none" if found is None else _dotted(found)
        problems.append(
            f"to compile, it needs nvcc {_dotted(needed)} or later, and found {has} "
            "(install the CUDA toolkit, or set CUDA_HOME)"
        )
    return tuple(problems)


@cache
def has_prebuilt_kernels() -> bool:
    """Returns whether any of FlashInfer's modules are installed ready-made."""
    if importlib.util.find_spec("flashinfer_jit_cache") is not None:
        return True
    package = importlib.util.find_spec("flashinfer")
    if package is None or package.origin is None:
        return False
    return any(Path(package.origin).parent.glob("data/aot/*/*.so"))


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("flashinfer-python")
    except importlib.metadata.PackageNotFoundError:
        return None  # A source tree has no version to go by.


def _is_supported(version: str) -> bool:
    from packaging.specifiers import SpecifierSet  # FlashInfer itself depends on it.
    from packaging.version import InvalidVersion, Version

    try:
        return SpecifierSet(_VERSIONS).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def _nvcc_version() -> tuple[int, int] | None:
    """Returns None if there is no nvcc that runs."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if os.environ.get("FLASHINFER_NVCC"):
        nvcc = _command(os.environ["FLASHINFER_NVCC"])
    elif toolkit:  # FlashInfer then ignores an nvcc on the PATH.
        nvcc = [str(Path(toolkit, "bin", "nvcc"))]
    else:
        nvcc = [shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"]
    try:
        printed = subprocess.run([*nvcc, "--version"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    release = re.search(r"release (\d+)\.(\d+)", printed)
    if release is None:
        return None
    return int(release[1]), int(release[2])


def _command(line: str) -> list[str]:
    """A variable that names a compiler may put a launcher, such as ccache, before it."""
    try:
        return shlex.split(line) or [line]
    except ValueError:
        return [line]


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
