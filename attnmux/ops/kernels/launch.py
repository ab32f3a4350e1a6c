"""What all our Triton kernels share."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnmux.ops.dispatch import capability
from attnmux.private_torch import current_device_index, current_raw_stream

_REMEMBERED = 1024  # strides may follow the lengths
Launch = Callable[[tuple[int, int, int], Sequence[int]], None]  # takes a grid and pointers, all multiples of 16


class Launcher:
    """Launches a kernel whose parameters are tensors, integers, floats, constants and perhaps `OVERLAP`, in that order.

    Triton's search for the compiled variant takes longer than the launch, so the answer is remembered.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[Any, ...], Launch] = {}

    def __call__(
        self,
        device: torch.device,
        grid: tuple[int, int, int],
        tensors: Sequence[torch.Tensor | None],
        integers: tuple[int, ...],
        floats: tuple[float, ...],
        constants: tuple[Any, ...],
        warps: int = 4,
        stages: int = 3,
    ) -> Launch | None:
        """Returns the same launch for other tensors of the same dtypes on the current device, if it can."""
        index = device.index
        if index is not None and index != current_device_index():
            with torch.cuda.device(index):  # Triton launches on the current device
                return self(device, grid, tensors, integers, floats, constants, warps, stages)
        key: list[Any] = [index, integers, floats, constants, warps, stages]
        pointers, offsets = [], 0
        for tensor in tensors:
            pointers.append(pointer := 0 if tensor is None else tensor.data_ptr())
            key.append(None if tensor is None else tensor.dtype)
            offsets |= pointer
        aligned = not offsets % 16  # Triton compiles for each pointer's alignment
        if aligned and (launch := self._compiled.get(tuple(key))):
            launch(grid, pointers)
            return launch
        # On Hopper and later, a kernel can start while the one before it finishes.
        overlap = (capability(device) >= (9, 0),) * ("OVERLAP" in self._kernel.arg_names)
        rest = *integers, *map(float, floats), *constants, *overlap
        compiled = self._kernel[grid](*tensors, *rest, num_warps=warps, num_stages=stages, launch_pdl=any(overlap))
        if compiled is None or not aligned:  # the interpreter compiles nothing
            return None
        if len(self._compiled) == _REMEMBERED:
            self._compiled.clear()
        launch = self._compiled[tuple(key)] = _bind(compiled, index, rest)
        return launch


def relaunch(launch: Launch | None, grid: tuple[int, int, int], tensors: Sequence[torch.Tensor | None]) -> bool:
    """Repeats a launch that a `Launcher` returned, unless there is none or a tensor is misaligned."""
    pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if launch is None or gcd(16, *pointers) != 16:
        return False
    launch(grid, pointers)
    return True


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Nothing that another kernel writes may be touched before this."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def _bind(compiled: Any, device: int, rest: tuple[Any, ...]) -> Launch:
    run, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)  # no profiler hooks
    return lambda grid, pointers: run(*grid, current_raw_stream(device), *handles, *pointers, *rest)
