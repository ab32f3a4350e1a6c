"""The tables of biases that depend on the distance from a query to a key.

Every stream of the process shares a table, so its one upload waits until it is done. None is ever evicted, since a
captured graph may point at it.
"""

import math
from functools import cache

import numpy as np
import torch


@cache
def alibi_slopes(num_heads: int, tp_size: int, tp_rank: int, device: torch.device) -> torch.Tensor:
    """Returns the float32 slopes of one rank's `num_heads` heads, out of those of the whole model."""
    model_heads = num_heads * tp_size
    # The largest power of two of the heads form a geometric series, and the others fall between its terms.
    series_heads = 2 ** int(math.log2(model_heads))
    terms = np.concatenate([np.arange(1, series_heads + 1), np.arange(model_heads - series_heads) + 0.5])
    slopes = 2 ** (terms * (-8 / series_heads))
    first = tp_rank * num_heads
    with torch.inference_mode(False):
        return torch.tensor(slopes[first : first + num_heads], dtype=torch.float32, device=device)


@cache
def relative_buckets(num_buckets: int, max_distance: int, bidirectional: bool, device: torch.device) -> torch.Tensor:
    """Returns T5's bucket for each `key - query` from `-max_distance` to `max_distance`.

    Keys that are farther away share the buckets of the two ends.
    """
    ahead = torch.arange(-max_distance, max_distance + 1, device="cpu")
    if bidirectional:
        per_side = num_buckets // 2
        distance = ahead.abs()
    else:
        per_side = num_buckets
        distance = (-ahead).clamp(min=0)

    # The nearest distances have a bucket each, and the rest share theirs on a logarithmic scale. That is computed in
    # float32, like the model's own code: where the logarithm is a whole number, its rounding picks the bucket.
    exact = per_side // 2
    fraction = (distance.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    far_buckets = exact + (fraction * (per_side - exact)).long()
    buckets = torch.where(distance < exact, distance, far_buckets.clamp(max=per_side - 1))
    if bidirectional:
        buckets = torch.where(ahead > 0, buckets + per_side, buckets)
    with torch.inference_mode(False):
        return buckets.to(device, copy=True)
