"""Scales of an 8-bit cache that differ between KV heads, for kernels that know one scale for a whole layer.

Kernels get a common scale, and so read each head's keys and values too large by `common / own`. The queries are made
smaller by that ratio beforehand, and the output afterwards. The common scale is a power of two, so that dividing by
`own / common` and then by `common` rounds exactly as dividing by `own` does.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError

Scale = float | tuple[float, ...]  # One for all the KV heads, or one for each.


def common_scale(scale: Scale) -> float:
    """Returns the scale that kernels get. No head's is greater, so the queries only shrink, and cannot overflow."""
    if isinstance(scale, tuple):
        return math.ldexp(1, math.ceil(math.log2(max(scale))))
    return scale


@dataclass(frozen=True)
class HeadScales:
    """What makes up for the common scales. Each tensor is float32, or None where all heads have the same scale.

    Attributes:
        q_divisors: For each query head, what it is divided by after its rotation.
        k_divisors: The same for each head of the keys.
        v_divisors: The same for each head of the values.
        out_factors: For each query head, what its output is multiplied by, as `[heads, 1]`.
    """

    q_divisors: torch.Tensor | None = None
    k_divisors: torch.Tensor | None = None
    v_divisors: torch.Tensor | None = None
    out_factors: torch.Tensor | None = None


NO_HEAD_SCALES = HeadScales()


def head_scales(k_scale: Scale, v_scale: Scale, group_size: int, device: torch.device) -> HeadScales:
    """Returns the tensors for a layer, or `NO_HEAD_SCALES` itself if it needs none."""
    if isinstance(k_scale, tuple) or isinstance(v_scale, tuple):
        return _upload(k_scale, v_scale, group_size, device)
    return NO_HEAD_SCALES


@cache
def _upload(k_scale: Scale, v_scale: Scale, group_size: int, device: torch.device) -> HeadScales:
    """Every stream shares the result, so the copies wait until they are done. A captured graph may point at them."""
    if is_capturing(device):
        raise InvalidInputError("cannot upload scales during CUDA graph capture: run each layer once before capturing")
    ratios = {}
    if isinstance(k_scale, tuple):
        k_ratios = np.array(k_scale) / common_scale(k_scale)
        ratios["k_divisors"] = k_ratios
        ratios["q_divisors"] = 1 / k_ratios.repeat(group_size)
    if isinstance(v_scale, tuple):
        v_ratios = np.array(v_scale) / common_scale(v_scale)
        ratios["v_divisors"] = v_ratios
        ratios["out_factors"] = v_ratios.repeat(group_size)[:, None]
    with torch.inference_mode(False):
        tensors = {name: torch.tensor(each, dtype=torch.float32, device=device) for name, each in ratios.items()}
    return HeadScales(**tensors)
