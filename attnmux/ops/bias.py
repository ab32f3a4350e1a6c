"""Biases that depend on the distance from a query to a key.

Every stream of the process shares the tables, so their one upload waits until it is done.
"""

import math
from functools import cache

import numpy as np
import torch


@cache  # never evicted, since a captured graph may point at an entry
def alibi_slopes(num_heads: int, tp_size: int, tp_rank: int, device: torch.device) -> torch.Tensor:
    """This rank's slopes, out of those of the whole model."""
    total = num_heads * tp_size
    base = 2 ** int(math.log2(total))
    exponents = np.concatenate([np.arange(1, base + 1), np.arange(total - base) + 0.5]) * (-8 / base)
    with torch.inference_mode(False):
        return torch.tensor((2**exponents)[tp_rank * num_heads :][:num_heads], dtype=torch.float32, device=device)


@cache
def relative_buckets(num_buckets: int, max_distance: int, bidirectional: bool, device: torch.device) -> torch.Tensor:
    """T5's bucket for each `key - query` from `-max_distance` to `max_distance`; farther ones share the ends'."""
    offsets = torch.arange(-max_distance, max_distance + 1, device="cpu")
    side = num_buckets // 2 if bidirectional else num_buckets
    distance = offsets.abs() if bidirectional else (-offsets).clamp(min=0)
    exact = side // 2
    # In float32, like the model's own code: where the logarithm is a whole number, its rounding picks the bucket.
    spread = (distance.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact) * (side - exact)
    buckets = torch.where(distance < exact, distance, (exact + spread.long()).clamp(max=side - 1))
    with torch.inference_mode(False):
        return (buckets + side * bidirectional * (offsets > 0)).to(device)
