"""What all our Triton kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnmux.ops.dispatch import capability


@cache
def overlap(device: torch.device) -> dict[str, bool]:
    """Launch options that let a kernel start, on Hopper and later, while the one before it finishes."""
    return {"OVERLAP": True, "launch_pdl": True} if capability(device) >= (9, 0) else {"OVERLAP": False}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Nothing that another kernel writes may be touched before this."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
