"""Compiling HOPPER's kernels with NVRTC, and keeping the result on disk."""

import hashlib
import logging
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from attnmux.backends.hopper.variant import Program
from attnmux.errors import BackendUnavailableError

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "cuda"
_ARCHITECTURE = "--gpu-architecture=sm_90a"
_DIGEST_BYTES = 32


class Compiled(NamedTuple):
    """What NVRTC made of a kernel."""

    cubin: bytes
    log: str  # The assembler's report of registers, spills and serialised products.


def compile_program(program: Program) -> Compiled:
    """Compiles a kernel, which needs no GPU."""
    headers = dict(_sources())
    main = headers.pop(f"{program.name}.cu".encode())
    return _compile(main, headers, _options(program), f"HOPPER's kernel for {program}")


def check_compiler() -> None:
    """Raises BackendUnavailableError if NVRTC loads but cannot compile, as when its builtins are not installed."""
    _compile(b"__global__ void nothing() {}", {}, [_ARCHITECTURE.encode()], "an empty kernel")


def _compile(main: bytes, headers: dict[bytes, bytes], options: list[bytes], name: str) -> Compiled:
    program = _checked(nvrtc.nvrtcCreateProgram(main, b"main.cu", len(headers), [*headers.values()], [*headers]))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BackendUnavailableError(f"NVRTC could not compile {name}:\n{report}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(bytes(cubin), report)


def cubin_of(program: Program) -> bytes:
    """The kernel's machine code: from the disk if it is there and whole, and otherwise compiled and saved."""
    path = cache_path(program)
    cubin = _read(path)
    if cubin is None:
        cubin = compile_program(program).cubin
        try:
            _write(path, cubin)
        except OSError as error:
            logger.warning(
                "cannot keep HOPPER's kernel on disk (%s); set ATTNMUX_CACHE_DIR to a writable folder", error
            )
    return cubin


def cache_path(program: Program) -> Path:
    """The file's name covers the source, the options and the compiler, so a stale kernel is never found."""
    identity = repr((_sources(), program.name, _options(program), nvrtc.nvrtcVersion()[1:]))
    folder = os.environ.get("ATTNMUX_CACHE_DIR")
    if not folder:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attnmux")
    return Path(folder) / f"hopper-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"


def _read(path: Path) -> bytes | None:
    """A file holds a checksum and then the code, because the driver would run a damaged kernel."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    cubin = content[_DIGEST_BYTES:]
    if hashlib.sha256(cubin).digest() != content[:_DIGEST_BYTES]:
        return None
    return cubin


def _write(path: Path, cubin: bytes) -> None:
    """Ranks that start together each compile, and each renames a whole file into place, so none needs a lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        unfinished = Path(folder) / path.name
        unfinished.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        unfinished.replace(path)


@cache
def _sources() -> tuple[tuple[bytes, bytes], ...]:
    return tuple((path.name.encode(), path.read_bytes()) for path in sorted(SOURCES.glob("*.cu*")))


def _options(program: Program) -> list[bytes]:
    macros = [f"-D{name}={int(value)}" for name, value in program.macros().items()]
    options = [_ARCHITECTURE, "--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"]
    return [option.encode() for option in (*options, *program.options, *macros)]


def _checked(result: tuple[Any, ...]) -> Any:
    """The value of an NVRTC call, which returns its status first."""
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BackendUnavailableError(f"NVRTC failed with {result[0].name}")
    return result[-1]
