"""What all our Triton kernels share."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnmux.ops.dispatch import capability

_REMEMBERED = 1024  # strides may follow the lengths


class Launcher:
    """Launches a kernel whose parameters are tensors, integers, floats, constants and perhaps `OVERLAP`, in that order.

    Triton's search for the compiled variant takes longer than the launch, so the answer is remembered.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...], tuple[bool, ...]]] = {}

    def __call__(
        self,
        device: torch.device,
        grid: tuple[int, int, int],
        tensors: Sequence[torch.Tensor | None],
        integers: tuple[int, ...],
        floats: Sequence[float],
        constants: tuple[Any, ...],
        warps: int = 4,
        stages: int = 3,
    ) -> None:
        index = device.index
        if index is not None and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):  # Triton launches on the current device
                return self(device, grid, tensors, integers, floats, constants, warps, stages)
        key: list[Any] = [index, integers, constants, warps, stages]
        pointers, offsets = [], 0
        for tensor in tensors:
            pointers.append(pointer := 0 if tensor is None else tensor.data_ptr())
            key.append(None if tensor is None else tensor.dtype)
            offsets |= pointer
        aligned = not offsets % 16  # Triton compiles for each pointer's alignment
        if aligned and (known := self._compiled.get(tuple(key))):
            run, handles, overlap = known
            stream = torch._C._cuda_getCurrentRawStream(index)
            run(*grid, stream, *handles, *pointers, *integers, *floats, *constants, *overlap)
            return None
        # On Hopper and later, a kernel can start while the one before it finishes.
        overlap = (capability(device) >= (9, 0),) * ("OVERLAP" in self._kernel.arg_names)
        options = {"num_warps": warps, "num_stages": stages, "launch_pdl": any(overlap)}
        compiled = self._kernel[grid](*tensors, *integers, *map(float, floats), *constants, *overlap, **options)
        if aligned and compiled is not None:  # the interpreter compiles nothing
            if len(self._compiled) == _REMEMBERED:
                self._compiled.clear()
            handles = compiled.function, compiled.packed_metadata, None, None, None  # and no profiler hooks
            self._compiled[tuple(key)] = compiled.run, handles, overlap
        return None


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Nothing that another kernel writes may be touched before this."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
