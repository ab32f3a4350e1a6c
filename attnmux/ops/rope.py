"""Rotary position embeddings (RoPE): the frequencies, the angles of a step's tokens, and the rotation."""

import math
from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints
from attnmux.configs.frequencies import frequencies
from attnmux.configs.rope import RopeParams
from attnmux.device import allocate, upload
from attnmux.errors import InvalidInputError
from attnmux.metadata.plans import Planned
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step


class Rotation(NamedTuple):
    """How to rotate the heads of some tokens.

    Attributes:
        table: A float32 `[tokens, dim]` tensor of each token's cosines, and then its sines.
        neox: Whether value `i` pairs with `i + dim / 2`, as in GPT-NeoX, and not with its neighbour, as in GPT-J.
        at_end: Whether the last `dim` values of a head are rotated, and not the first.
    """

    table: torch.Tensor
    neox: bool
    at_end: bool


class RotaryTable(Planned):
    """The cosines and sines of one step's tokens, for all the layers with these parameters.

    Computing them per step, not per position, bounds memory at any length and lets the angles be float64.

    Args:
        rope: The embedding.
        max_position: A limit that greater positions are lowered to, or None.
        device: Where the table is.

    Attributes:
        table: See `Rotation.table`.
    """

    def __init__(self, rope: RopeParams, max_position: int | None, device: torch.device) -> None:
        super().__init__()
        self._rope = rope
        self._max_position = max_position
        self._gain = gain(rope)
        self._frequencies = upload(frequencies(rope), device)
        if rope.scale_type == "longrope":
            self._long_frequencies = upload(frequencies(rope, long=True), device)
        if rope.scale_type == "dynamic":
            self._stretch_exponents = upload(-np.arange(0, rope.dim, 2) / max(rope.dim - 2, 1), device)
        if rope.mrope_section:
            self._axis_of_frequency = upload(np.repeat(np.arange(3), rope.mrope_section), device)
        self.table = allocate((0, rope.dim), torch.float32, device)

    def update(self, step: Step) -> None:
        """Computes the table for a step's positions.

        Raises:
            InvalidInputError: The step has three axes of positions, and the embedding only one.
        """
        positions = step.axes
        if len(positions) == 3:
            if not self._rope.mrope_section:
                raise InvalidInputError("position_ids has three rows, but this layer's RoPE has no mrope_section")
            positions = positions[self._axis_of_frequency]
        if self._max_position is not None:
            positions = positions.clamp(max=self._max_position)
        angles = positions.T * self._step_frequencies(step)

        values = torch.cat([angles.cos(), angles.sin()], 1)
        if self._gain != 1:
            values *= self._gain
        if len(self.table) != len(values):  # A graph's table thus never moves.
            self.table = allocate(values.shape, torch.float32, step.device)
        self.table.copy_(values)

    def _step_frequencies(self, step: Step) -> torch.Tensor:
        """Returns `[dim / 2]` frequencies, or `[tokens, dim / 2]` if they follow the length of each token's request."""
        rope = self._rope
        if not rope.follows_length:
            return self._frequencies
        lengths = _request_lengths(step.rows).repeat(step.rows.q_lens)[:, None]
        if rope.scale_type == "longrope":
            is_long = upload(lengths > (rope.original_max_positions or 0), step.device)
            return torch.where(is_long, self._long_frequencies, self._frequencies)
        excess = np.maximum(lengths / (rope.max_positions or 1), 1)
        stretch = rope.scale * excess - rope.scale + 1
        return self._frequencies * upload(stretch, step.device).pow(self._stretch_exponents)


def _request_lengths(rows: Rows) -> Ints:
    """Returns each row's length. A prompt counts in full where its length is known, so that its chunks agree."""
    prompt_lens = rows.shard.context_lens if rows.shard else rows.prompt_lens
    if prompt_lens is None:
        return rows.totals
    lengths: Ints = np.maximum(rows.totals, prompt_lens)
    return lengths


def gain(rope: RopeParams) -> float:
    """Returns the factor on the cosines and sines."""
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


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """Returns a rotated float32 copy of a `[tokens, heads, size]` tensor."""
    result = x.to(torch.float32, copy=True)
    dim = rotation.table.shape[1]
    rotated = result[..., -dim:] if rotation.at_end else result[..., :dim]
    if rotation.neox:
        real, imaginary = rotated.chunk(2, -1)
    else:
        real = rotated[..., 0::2]
        imaginary = rotated[..., 1::2]
    cos, sin = rotation.table[:, None].chunk(2, -1)
    new_real = real * cos - imaginary * sin
    imaginary[...] = imaginary * cos + real * sin
    real[...] = new_real
    return result
