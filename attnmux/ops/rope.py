"""Rotary embeddings: the angles of a step, and the rotation."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.configs.rope import RopeParams
from attnmux.device import allocate, upload
from attnmux.errors import InvalidInputError
from attnmux.metadata.plans import Planned
from attnmux.metadata.step import Step


class Rotation(NamedTuple):
    table: torch.Tensor  # float32 [tokens, dim]: the cosines, then the sines
    neox: bool
    at_end: bool  # rotates the last values of a head, not the first


class RotaryTable(Planned):
    """The cosines and sines of one step's tokens, for all the layers with these parameters.

    Computing them per step, not per position, bounds memory at any length and lets the angles be float64.
    """

    def __init__(self, rope: RopeParams, max_position: int | None, device: torch.device) -> None:
        super().__init__()
        self._rope, self._max_position, self._gain = rope, max_position, gain(rope)
        self._frequencies = upload(frequencies(rope), device)
        if rope.scale_type == "longrope":
            self._long = upload(frequencies(rope, long=True), device)
        if rope.scale_type == "dynamic":
            self._exponents = upload(-np.arange(0, rope.dim, 2) / max(rope.dim - 2, 1), device)
        if rope.mrope_section:
            self._axis = upload(np.repeat(np.arange(3), rope.mrope_section), device)
        self.table = allocate((0, rope.dim), torch.float32, device)

    def update(self, step: Step) -> None:
        rope, positions = self._rope, step.axes
        if len(positions) == 3:
            if not rope.mrope_section:
                raise InvalidInputError("position_ids has three rows, but this layer's RoPE has no mrope_section")
            positions = positions[self._axis]
        if self._max_position is not None:
            positions = positions.clamp(max=self._max_position)
        angles = positions.T * self._step_frequencies(step)
        if len(self.table) != len(angles):  # so a graph's table never moves
            self.table = allocate((len(angles), rope.dim), torch.float32, step.device)
        values = torch.cat([angles.cos(), angles.sin()], 1)
        self.table.copy_(values if self._gain == 1 else values * self._gain)

    def _step_frequencies(self, step: Step) -> torch.Tensor:
        rope, rows = self._rope, step.rows
        if rope.scale_type not in ("dynamic", "longrope"):
            return self._frequencies
        whole = rows.shard.context_lens if rows.shard else rows.prompt_lens
        lengths = rows.totals if whole is None else np.maximum(rows.totals, whole)
        lengths = lengths.repeat(rows.q_lens)[:, None]
        if rope.scale_type == "longrope":
            is_long = upload(lengths > (rope.original_max_positions or 0), step.device)
            return torch.where(is_long, self._long, self._frequencies)
        stretch = rope.scale * np.maximum(lengths / (rope.max_positions or 1), 1) - rope.scale + 1
        return self._frequencies * upload(stretch, step.device).pow(self._exponents)


def frequencies(rope: RopeParams, *, long: bool = False) -> NDArray[np.float64]:
    plain: NDArray[np.float64] = rope.theta ** (-np.arange(0, rope.dim, 2) / rope.dim)
    original = rope.original_max_positions or 1
    match rope.scale_type:
        case "linear":
            return plain / rope.scale
        case "longrope":
            return plain / np.array(rope.long_factor if long else rope.short_factor, np.float64)
        case "llama3":
            turns = original * plain / (2 * math.pi)
            stretched = 1 - (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":
            low, high = (
                rope.dim * math.log(original / (2 * math.pi * beta)) / (2 * math.log(rope.theta))
                for beta in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, rope.dim - 1)
            stretched = (np.arange(rope.dim // 2) - low) / (high - low or 1e-3)
        case _:
            return plain
    return plain * (1 + np.clip(stretched, 0, 1) * (1 / rope.scale - 1))


def gain(rope: RopeParams) -> float:
    """The factor on the cosines and sines."""
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.scale_type == "yarn":
        slope = 0.1 * math.log(max(rope.scale, 1))
        return (slope * rope.mscale + 1) / (slope * rope.mscale_all_dim + 1)
    if rope.scale_type == "longrope" and rope.max_positions and rope.original_max_positions:
        ratio = rope.max_positions / rope.original_max_positions
        return math.sqrt(1 + math.log(ratio) / math.log(rope.original_max_positions)) if ratio > 1 else 1.0
    return 1.0


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """A float32 copy of `[tokens, heads, size]`, rotated."""
    x, dim = x.to(torch.float32, copy=True), rotation.table.shape[1]
    part = x[..., -dim:] if rotation.at_end else x[..., :dim]
    first, second = part.chunk(2, -1) if rotation.neox else (part[..., 0::2], part[..., 1::2])
    cos, sin = rotation.table[:, None].chunk(2, -1)
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
    return x
