"""Every use of torch's private names.

The CUDA functions run in every layer, where their public equivalents cost several microseconds. A build of torch that
lacks one gets the public equivalent, so a renamed function costs time and nothing else.
"""

from collections.abc import Callable
from operator import attrgetter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "TorchDispatchMode",
    "current_device_index",
    "current_raw_stream",
    "delay_gpu",
    "own_buffers",
    "own_children",
    "own_parameters",
    "tensor_version",
]


def delay_gpu(cycles: int) -> None:
    """Keeps the current stream busy for so many clock cycles, so that a test's host runs ahead of it."""
    torch.cuda._sleep(cycles)


def _public_raw_stream(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)


# The index of the current CUDA device. CUDA must be initialised, as it is once a tensor is on the GPU.
current_device_index: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

# The `cudaStream_t` of the current stream on the device with this index.
current_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)

# A count that grows whenever a tensor is changed in place. It raises RuntimeError for one made in inference mode.
tensor_version: Callable[[torch.Tensor], int] = attrgetter("_version")

# The live dicts in which a module keeps its own parameters, buffers and children. The public iterators walk the whole
# tree of modules, which takes a millisecond for a model.
own_parameters: Callable[[torch.nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
own_children: Callable[[torch.nn.Module], dict[str, torch.nn.Module | None]] = attrgetter("_modules")
