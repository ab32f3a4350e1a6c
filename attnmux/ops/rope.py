"""Rotary position embeddings (RoPE): the angles of a step's tokens, and the rotation."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.arrays import Ints
from attnmux.configs.frequencies import axis_of_pair, frequencies, gain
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


class _Waves(NamedTuple):
    """The sine waves that a table's columns follow. Either field may have a row for each token."""

    frequencies: torch.Tensor  # They are float64, with one for each column.
    gain: torch.Tensor | float | None  # None stands for 1.


class RotaryTable(Planned):
    """The cosines and sines of one step's tokens, for all the layers with these parameters.

    Computing them per step, not per position, bounds memory at any length and lets the angles be float64. Every step
    pays for it on the host, so the usual one takes two launches: a cosine is the sine of a quarter turn more.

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
        self._device = device
        self._short = self._waves(long=False)
        if rope.scale_type == "longrope":
            self._long = self._waves(long=True)
        if rope.scale_type == "dynamic":
            self._stretch_exponents = self._per_column(-np.arange(0, rope.dim, 2) / max(rope.dim - 2, 1))
        if rope.mrope_section:
            self._axis_of_column = self._per_column(axis_of_pair(rope))
        self._phases = upload(np.repeat([math.pi / 2, 0], rope.dim // 2), device)
        self.table = allocate((0, rope.dim), torch.float32, device)

    def update(self, step: Step) -> None:
        """Computes the table for a step's positions.

        Raises:
            InvalidInputError: The step has three axes of positions, and the embedding only one.
        """
        positions = self._positions(step)
        num_tokens = positions.shape[0]
        if self.table.shape[0] != num_tokens:  # A graph's table thus never moves.
            with torch.inference_mode(False):
                self.table = self.table.new_empty(num_tokens, self._rope.dim)
        waves = self._waves_of_step(step.rows)
        torch.sin(torch.addcmul(self._phases, positions, waves.frequencies), out=self.table)
        if waves.gain is not None:
            self.table.mul_(waves.gain)

    def _positions(self, step: Step) -> torch.Tensor:
        """Returns `[tokens, 1]` positions, or `[tokens, dim]` if the table's columns follow different axes."""
        positions = step.axes.T
        if positions.shape[1] == 3:
            if not self._rope.mrope_section:
                raise InvalidInputError("position_ids has three rows, but this layer's RoPE has no mrope_section")
            positions = positions.index_select(1, self._axis_of_column)
        if self._max_position is not None:
            positions = positions.clamp(max=self._max_position)
        return positions

    def _waves_of_step(self, rows: Rows) -> _Waves:
        """Only if the requests' lengths set them apart do tokens have waves of their own."""
        rope = self._rope
        if not rope.follows_length or not rows.num_real:
            return self._short
        lengths = _request_lengths(rows)
        if rope.scale_type == "longrope":
            return self._longrope_waves(lengths > (rope.original_max_positions or 0), rows)
        longest = rope.max_positions or 1
        if lengths.max() <= longest:
            return self._short
        stretch = rope.scale * np.maximum(lengths / longest, 1) - rope.scale + 1
        factors = self._per_token(stretch, rows).pow(self._stretch_exponents)
        return self._short._replace(frequencies=self._short.frequencies * factors)

    def _longrope_waves(self, is_long: NDArray[np.bool_], rows: Rows) -> _Waves:
        num_long = np.count_nonzero(is_long)
        if not num_long:
            return self._short
        if num_long == rows.num_real:
            return self._long
        token_is_long = self._per_token(is_long, rows)
        step_gain = self._short.gain
        if self._long.gain != step_gain:
            step_gain = torch.where(token_is_long, self._long.gain or 1.0, step_gain or 1.0)
        return _Waves(torch.where(token_is_long, self._long.frequencies, self._short.frequencies), step_gain)

    def _waves(self, long: bool) -> _Waves:
        factor = gain(self._rope, long=long)
        return _Waves(self._per_column(frequencies(self._rope, long=long)), None if factor == 1 else factor)

    def _per_column(self, per_pair: NDArray[np.generic]) -> torch.Tensor:
        return upload(np.tile(per_pair, 2), self._device)

    def _per_token(self, per_row: NDArray[np.generic], rows: Rows) -> torch.Tensor:
        return upload(per_row.repeat(rows.q_lens)[:, None], self._device)


def _request_lengths(rows: Rows) -> Ints:
    """Returns each row's length. A prompt counts in full where its length is known, so that its chunks agree."""
    prompt_lens = rows.shard.context_lens if rows.shard else rows.prompt_lens
    if prompt_lens is None:
        return rows.totals
    lengths: Ints = np.maximum(rows.totals, prompt_lens)
    return lengths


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
