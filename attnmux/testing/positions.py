"""The oracle's positional encodings, in float64."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnmux.configs.rope import RopeParams
from attnmux.device import upload


def rotate(x: Tensor, rope: RopeParams, is_neox: bool, positions: Tensor, lengths: list[int]) -> Tensor:
    """Rotates the first `rope.dim` values of `x [tokens, heads, size]`.

    `positions` is `[3, tokens]`: time, height and width. `lengths` has the length of each token's row.
    """
    half = rope.dim // 2
    distinct, which = np.unique(np.array(lengths, np.int64), return_inverse=True)
    table = np.array([_frequencies(rope, int(length)) for length in distinct]).reshape(-1, half)
    axis = np.repeat(np.arange(3), rope.mrope_section or (half, 0, 0))
    angles = positions[upload(axis, x.device)].T * upload(table[which], x.device)
    turn = torch.complex(angles.cos(), angles.sin())[:, None] * _magnitude(rope)

    first, second = (slice(half), slice(half, rope.dim)) if is_neox else (slice(0, rope.dim, 2), slice(1, rope.dim, 2))
    result = x.to(torch.float64, copy=True)
    turned = torch.complex(result[..., first], result[..., second]) * turn
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def _frequencies(rope: RopeParams, length: int) -> NDArray[np.float64]:
    dim, factor, theta = rope.dim, rope.scale, rope.theta
    longest, original = rope.max_positions or 0, rope.original_max_positions or 0
    if rope.scale_type == "dynamic" and length > longest:
        theta *= (factor * length / longest - factor + 1) ** (dim / (dim - 2))
    index = np.arange(dim // 2, dtype=np.float64)
    result: NDArray[np.float64] = theta ** (-2 * index / dim)
    if rope.scale_type == "linear":
        result /= factor
    elif rope.scale_type == "llama3":
        low, high = rope.low_freq_factor, rope.high_freq_factor
        kept = np.clip((original * result / math.tau - low) / (high - low), 0, 1)
        result *= kept + (1 - kept) / factor
    elif rope.scale_type == "yarn":
        low, high = (
            dim * math.log(original / (math.tau * turns)) / (2 * math.log(theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        ramp = np.clip((index - low) / (high - low or 1e-3), 0, 1)
        result *= 1 - ramp + ramp / factor
    elif rope.scale_type == "longrope":
        result /= np.array(rope.long_factor if length > original else rope.short_factor)
    return result


def _magnitude(rope: RopeParams) -> float:
    if rope.scale_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.scale_type == "yarn":
        growth = 0.1 * math.log(max(rope.scale, 1))
        return (growth * rope.mscale + 1) / (growth * rope.mscale_all_dim + 1)
    longest, original = rope.max_positions or 1, rope.original_max_positions or 1
    return math.sqrt(1 + math.log(max(longest / original, 1)) / math.log(original))


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two; further heads take the values in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(i + 0.5 for i in range(heads - whole))]
    return [2 ** (-8 * step / whole) for step in steps]


def t5_buckets(distance: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    """The bucket of each `s - t`: one for each short distance, then logarithmically wider ones."""
    buckets //= 1 + bidirectional
    magnitude = distance.abs() if bidirectional else (-distance).clamp(min=0)
    result = upload(np.array(_bucket_table(buckets, max_distance)), distance.device)[magnitude.clamp(max=max_distance)]
    return result + buckets * (distance > 0) if bidirectional else result


@lru_cache
def _bucket_table(buckets: int, max_distance: int) -> list[int]:
    exact = buckets // 2
    wide = buckets - exact
    # In integers, so that no rounding moves a distance that lies on an edge: (n / exact)**wide >= (max / exact)**j.
    return [
        n if n < exact else exact + sum(n**wide * exact**j >= max_distance**j * exact**wide for j in range(1, wide))
        for n in range(max_distance + 1)
    ]
