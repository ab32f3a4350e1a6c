"""Loading and launching a compiled kernel through CUDA's driver API."""

import ctypes
import threading
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from attnmux.backends.hopper.compiler import cubin_of
from attnmux.backends.hopper.variant import Program
from attnmux.private_torch import current_raw_stream

_thread = threading.local()


class Launcher:
    """Launches one kernel on the current stream, with so many thread blocks."""

    def __init__(self, program: Program, device: torch.device, blocks: int) -> None:
        self._device_index = device.index
        self._function = _load(program, device.index)
        may_overlap = driver.CUlaunchAttribute()
        may_overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        may_overlap.value.programmaticStreamSerializationAllowed = 1
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX = blocks
        config.blockDimX = program.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = program.shared_bytes
        config.attrs = [may_overlap]
        self._stream = 0
        self._parameters = ctypes.c_void_p()  # The driver takes an array with the address of each parameter.

    def launch(self, arguments: ctypes.Structure, overlaps: bool) -> None:
        """If it `overlaps`, the launch may begin while the kernel before it still runs."""
        self._config.numAttrs = 1 if overlaps else 0
        stream = current_raw_stream(self._device_index)
        if stream != self._stream:
            self._config.hStream = stream
            self._stream = stream
        self._parameters.value = ctypes.addressof(arguments)
        checked(driver.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(self._parameters), 0))


def ensure_context() -> None:
    """Gives a new thread the current device's context. Torch does so only at the thread's first call into CUDA."""
    if not hasattr(_thread, "has_context"):
        if not int(checked(driver.cuCtxGetCurrent())):
            context = checked(driver.cuDevicePrimaryCtxRetain(torch.cuda.current_device()))
            checked(driver.cuCtxSetCurrent(context))
        _thread.has_context = True


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if result[0]:
        raise RuntimeError(f"CUDA's driver returned {result[0].name} to HOPPER")
    return result[-1]


@cache  # A captured graph may launch the function at any time, so it is never unloaded.
def _load(program: Program, device_index: int) -> Any:
    with torch.cuda.device(device_index):
        ensure_context()
        module = checked(driver.cuModuleLoadData(cubin_of(program)))
        function = checked(driver.cuModuleGetFunction(module, program.name.encode()))
        shared_size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, shared_size, program.shared_bytes))
    return function
