"""The oracle's positional encodings, in float64. No backend shares this code."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnmux.configs.rope import RopeParams
from attnmux.device import upload


def rotate(x: Tensor, rope: RopeParams, is_neox: bool, positions: Tensor, lengths: list[int]) -> Tensor:
    """Applies RoPE, as a multiplication of complex numbers.

    Args:
        x: `[tokens, heads, size]`. The first `rope.dim` values of each head are rotated.
        rope: The frequencies.
        is_neox: Whether value `i` pairs with `i + dim / 2`, and not with its neighbour.
        positions: `[3, tokens]`: time, height and width.
        lengths: The length of each token's request.

    Returns:
        A rotated float64 copy of `x`.
    """
    axes = upload(np.array(_axes(rope)), x.device)
    return turn(x, _turns(rope, positions[axes].T, lengths), is_neox)


def turn(x: Tensor, turns: Tensor, is_neox: bool) -> Tensor:
    """Multiplies the leading pairs of each head by `[tokens, pairs]` complex numbers, in a float64 copy of `x`."""
    pairs = turns.shape[1]
    if is_neox:
        real = slice(0, pairs)
        imaginary = slice(pairs, 2 * pairs)
    else:
        real = slice(0, 2 * pairs, 2)
        imaginary = slice(1, 2 * pairs, 2)
    result = x.to(torch.float64, copy=True)
    turned = torch.complex(result[..., real], result[..., imaginary]) * turns[:, None]
    result[..., real] = turned.real
    result[..., imaginary] = turned.imag
    return result


def _axes(rope: RopeParams) -> list[int]:
    """Which of the three positions each pair follows."""
    time, height, width = rope.mrope_section or (rope.dim // 2, 0, 0)
    if not rope.mrope_interleaved:
        return [0] * time + [1] * height + [2] * width
    axes = []
    for triple in range(rope.dim // 2):
        axes += [0, 1 if triple < height else 0, 2 if triple < width else 0]
    return axes[: rope.dim // 2]


def _turns(rope: RopeParams, pair_positions: Tensor, lengths: list[int]) -> Tensor:
    """The `[tokens, pairs]` complex numbers by which the pairs are multiplied."""
    frequencies_by_length = {length: _frequencies(rope, length) for length in set(lengths)}
    frequencies = np.array([frequencies_by_length[length] for length in lengths]).reshape(pair_positions.shape)
    magnitudes = np.array([_magnitude(rope, length) for length in lengths])
    angles = pair_positions * upload(frequencies, pair_positions.device)
    return torch.complex(angles.cos(), angles.sin()) * upload(magnitudes, angles.device)[:, None]


def _frequencies(rope: RopeParams, length: int) -> NDArray[np.float64]:
    longest = rope.max_positions or 0
    original = rope.original_max_positions or 0
    theta = rope.theta
    if rope.scale_type == "dynamic" and length > longest:
        theta *= (rope.scale * length / longest - rope.scale + 1) ** (rope.dim / (rope.dim - 2))
    result: NDArray[np.float64] = theta ** (-2 * np.arange(rope.dim // 2, dtype=np.float64) / rope.dim)
    if rope.scale_type == "linear":
        result /= rope.scale
    elif rope.scale_type == "llama3":
        turns = original * result / math.tau
        blended_range = rope.high_freq_factor - rope.low_freq_factor or 1e-30
        kept = np.clip((turns - rope.low_freq_factor) / blended_range, 0, 1)
        result *= kept + (1 - kept) / rope.scale
    elif rope.scale_type == "yarn":
        ramp = _yarn_ramp(rope, original)
        result *= 1 - ramp + ramp / rope.scale
    elif rope.scale_type == "longrope":
        result /= np.array(rope.long_factor if length > original else rope.short_factor)
    if rope.rotated_pairs is not None:
        result *= np.arange(rope.dim // 2) < rope.rotated_pairs
    return result


def _yarn_ramp(rope: RopeParams, original: int) -> NDArray[np.float64]:
    """For each frequency, 0 if YaRN keeps it, 1 if it divides it by the scale, or a value in between."""

    def index_with(turns: float) -> float:
        return rope.dim * math.log(original / (math.tau * turns)) / (2 * math.log(rope.theta))

    low = max(index_with(rope.beta_fast), 0)
    high = min(index_with(rope.beta_slow), rope.dim - 1)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    index = np.arange(rope.dim // 2, dtype=np.float64)
    return np.clip((index - low) / (high - low or 1e-3), 0, 1)


def _magnitude(rope: RopeParams, length: int) -> float:
    """The factor on the cosines and sines."""
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.scale_type not in ("yarn", "longrope"):
        return 1.0
    if rope.scale_type == "yarn":
        growth = 0.1 * math.log(max(rope.scale, 1))
        return (growth * rope.mscale + 1) / (growth * rope.mscale_all_dim + 1)
    original = rope.original_max_positions or 1
    if rope.short_mscale and rope.long_mscale:
        return rope.long_mscale if length > original else rope.short_mscale
    stretch = max((rope.max_positions or 1) / original, 1)
    return math.sqrt(1 + math.log(stretch) / math.log(original))


def alibi_slopes(heads: int) -> list[float]:
    """ALiBi's slopes: a geometric series for the largest power of two, and values in between for further heads."""
    power_of_two = 1 << (heads.bit_length() - 1)
    steps = [*range(1, power_of_two + 1), *(i + 0.5 for i in range(heads - power_of_two))]
    return [2 ** (-8 * step / power_of_two) for step in steps]


def t5_buckets(distance: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    """The bucket of each `s - t`: one for each short distance, then logarithmically wider ones."""
    if not bidirectional:
        return _one_sided_buckets((-distance).clamp(min=0), buckets, max_distance)
    per_side = buckets // 2
    return _one_sided_buckets(distance.abs(), per_side, max_distance) + per_side * (distance > 0)


def _one_sided_buckets(magnitude: Tensor, buckets: int, max_distance: int) -> Tensor:
    table = upload(np.array(_bucket_table(buckets, max_distance)), magnitude.device)
    return table[magnitude.clamp(max=max_distance)]


@lru_cache
def _bucket_table(buckets: int, max_distance: int) -> list[int]:
    exact = buckets // 2
    wide = buckets - exact
    table = []
    for n in range(max_distance + 1):
        if n < exact:
            table.append(n)
            continue
        # Distance n has passed edge j if (n / exact)**wide >= (max_distance / exact)**j. The test is made in integers,
        # so that no rounding moves a distance that lies on an edge.
        edges_passed = sum(n**wide * exact**j >= max_distance**j * exact**wide for j in range(1, wide))
        table.append(exact + edges_passed)
    return table
