"""Launching attnmux's Triton kernels with little work on the host, and letting one overlap the kernel before it."""

from collections.abc import Hashable, Sequence
from math import gcd

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnmux.ops.dispatch import capability, private_name_problems
from attnmux.ops.kernels import private
from attnmux.ops.kernels.private import Grid, Launch
from attnmux.private_torch import current_device_index

__all__ = ["Grid", "Launch", "Launcher", "relaunch", "wait_for_inputs"]

_REMEMBERED = 1024  # Strides may follow the lengths, so there is no end to the launches that could be remembered.


class Launcher:
    """Launches a kernel whose parameters are tensors, integers, floats and constants, in that order.

    Triton's search for the compiled variant takes longer than the launch, so the answer is remembered.

    Args:
        kernel: A `triton.jit` function.
        overlaps: Whether it ends in one more constant, `OVERLAP`, which it gives to `wait_for_inputs`. On Hopper and
            later it then starts while the kernel before it finishes.
    """

    def __init__(self, kernel: triton.JITFunction, *, overlaps: bool = False) -> None:
        self._kernel = kernel
        self._overlaps = overlaps
        self._launches: dict[Hashable, Launch] = {}

    def __call__(
        self,
        device: torch.device,
        grid: Grid,
        tensors: Sequence[torch.Tensor | None],
        integers: tuple[int, ...],
        floats: tuple[float, ...],
        constants: tuple[Hashable, ...],
        warps: int = 4,
        stages: int = 3,
    ) -> Launch | None:
        """Launches the kernel on the device's current stream.

        Returns:
            A function that repeats the launch on the current device, for other tensors of the same dtypes. None if
            only Triton can repeat it.
        """
        index = device.index
        if index is not None and index != current_device_index():
            with torch.cuda.device(index):  # Triton launches on the current device.
                return self(device, grid, tensors, integers, floats, constants, warps, stages)

        pointers = []
        dtypes: list[torch.dtype | None] = []
        address_bits = 0
        for tensor in tensors:
            if tensor is None:
                pointers.append(0)
                dtypes.append(None)
            else:
                address = tensor.data_ptr()
                address_bits |= address
                pointers.append(address)
                dtypes.append(tensor.dtype)
        key = (index, integers, floats, constants, warps, stages, *dtypes)
        aligned = address_bits % 16 == 0  # Triton compiles a variant for each pointer's alignment.
        launch = self._launches.get(key)
        if aligned and launch is not None:
            launch(grid, pointers)
            return launch

        scalars = (*integers, *map(float, floats), *constants)
        overlap = self._overlaps and capability(device) >= (9, 0)
        if self._overlaps:
            scalars += (overlap,)
        # Not every version of Triton fuses multiplications with additions by default.
        compiled = self._kernel[grid](
            *tensors, *scalars, num_warps=warps, num_stages=stages, launch_pdl=overlap, enable_fp_fusion=True
        )
        # The interpreter compiles nothing.
        if compiled is None or not aligned or private_name_problems("Triton", private.__name__):
            return None
        if len(self._launches) == _REMEMBERED:
            self._launches.clear()
        launch = self._launches[key] = private.bind(compiled, index, scalars)
        return launch


def relaunch(launch: Launch | None, grid: Grid, tensors: Sequence[torch.Tensor | None]) -> bool:
    """Repeats a launch that a `Launcher` returned. Returns False if there is none, or if a tensor is misaligned."""
    pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if launch is None or gcd(16, *pointers) != 16:
        return False
    launch(grid, pointers)
    return True


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Waits for the kernel before this one. Nothing that another kernel writes may be touched earlier."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
