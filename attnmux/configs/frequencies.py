"""The frequencies that a `RopeParams` stands for. docs/concepts.md gives the formulas."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from attnmux.configs.rope import RopeParams


def frequencies(rope: "RopeParams", *, long: bool = False) -> NDArray[np.float64]:
    """Returns the radians per position of each pair of values. `long` takes LongRoPE's factors for long requests."""
    result = _scaled_frequencies(rope, long)
    if rope.rotated_pairs is not None:
        result[rope.rotated_pairs :] = 0
    return result


def gain(rope: "RopeParams", *, long: bool = False) -> float:
    """Returns the factor on the cosines and sines. `long` takes LongRoPE's for long requests."""
    own = rope.long_mscale if long else rope.short_mscale
    if own is not None:
        return own
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.scale_type == "yarn":
        slope = 0.1 * math.log(max(rope.scale, 1))
        return (slope * rope.mscale + 1) / (slope * rope.mscale_all_dim + 1)
    if rope.scale_type == "longrope" and rope.max_positions and rope.original_max_positions:
        ratio = rope.max_positions / rope.original_max_positions
        if ratio > 1:
            return math.sqrt(1 + math.log(ratio) / math.log(rope.original_max_positions))
    return 1.0


def axis_of_pair(rope: "RopeParams") -> NDArray[np.int64]:
    """Returns the position that each pair of values follows: 0 for time, 1 for height and 2 for width."""
    counts = rope.mrope_section or (rope.dim // 2, 0, 0)
    if not rope.mrope_interleaved:
        return np.repeat(np.arange(3), counts)
    axes = np.zeros(rope.dim // 2, np.int64)
    for axis in (1, 2):
        axes[axis : 3 * counts[axis] : 3] = axis
    return axes


def _scaled_frequencies(rope: "RopeParams", long: bool) -> NDArray[np.float64]:
    plain: NDArray[np.float64] = rope.theta ** (-np.arange(0, rope.dim, 2) / rope.dim)
    match rope.scale_type:
        case "linear":
            return plain / rope.scale
        case "longrope":
            factors = rope.long_factor if long else rope.short_factor
            return plain / np.array(factors, np.float64)
        case "llama3":
            return _scale_in_part(plain, _llama3_ramp(rope, plain), rope.scale)
        case "yarn":
            return _scale_in_part(plain, _yarn_ramp(rope), rope.scale)
        case _:
            return plain


def _scale_in_part(plain: NDArray[np.float64], ramp: NDArray[np.float64], scale: float) -> NDArray[np.float64]:
    """Keeps the frequencies whose ramp is up to 0, divides those from 1 on by `scale`, and blends those between."""
    return plain * (1 + np.clip(ramp, 0, 1) * (1 / scale - 1))


def _llama3_ramp(rope: "RopeParams", plain: NDArray[np.float64]) -> NDArray[np.float64]:
    turns = (rope.original_max_positions or 1) * plain / (2 * math.pi)
    if rope.high_freq_factor == rope.low_freq_factor:  # Nothing lies between the two, as in Llama 4 Scout.
        return np.where(turns < rope.low_freq_factor, 1.0, 0.0)
    return 1 - (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)


def _yarn_ramp(rope: "RopeParams") -> NDArray[np.float64]:
    def pair_that_turns(turns: float) -> float:
        """Returns the index of the pair that turns so often within the original context."""
        positions_per_radian = (rope.original_max_positions or 1) / (2 * math.pi * turns)
        return rope.dim * math.log(positions_per_radian) / (2 * math.log(rope.theta))

    low = pair_that_turns(rope.beta_fast)
    high = pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rope.dim - 1)
    return (np.arange(rope.dim // 2, dtype=np.float64) - low) / (high - low or 1e-3)
