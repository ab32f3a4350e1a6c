"""Cutting a step's packed rows into the rectangular batches that a mixer takes.

A mixer gives its state only where a call ends. A row is therefore cut into pieces at its checkpoints, which are the
places at which the cache wants a state. Each piece reads one slot and writes another, and pieces of one length form a
batch. So all decode rows are one batch.

    row 0: 1 token                    a            batch 0: a d
    row 1: 6 tokens, checkpoint at 4  b b b b c c  batch 1: b
    row 2: 1 token                    d            batch 2: c
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux import AttentionMetadata
from attnmux.arrays import ranges
from attnmux.device import upload


class MixerBatch(NamedTuple):
    """Pieces of rows that go through a mixer together.

    Attributes:
        length: The tokens in each piece.
        is_fresh: Whether every piece is known to start its request.
        read: The slot that holds each piece's state before its tokens.
        write: The slot that gets the state after them.
    """

    length: int
    is_fresh: bool
    read: Tensor
    write: Tensor


class MixerBatches(NamedTuple):
    """A step's batches, in the order in which they must run.

    Attributes:
        batches: The batches.
        sources: For each token of the batches, its index in the step. It is None if the order is the step's own.
        places: The inverse: for each token of the step, its index among those of the batches.
    """

    batches: list[MixerBatch]
    sources: Tensor | None = None
    places: Tensor | None = None

    def split(self, packed: Tensor) -> list[Tensor]:
        """Turns the step's `[1, tokens, ...]` into `[pieces, length, ...]` for each batch."""
        tokens = packed[0]
        if self.sources is not None:
            tokens = tokens.index_select(0, self.sources)
        parts = tokens.split([len(batch.read) * batch.length for batch in self.batches])
        return [part.unflatten(0, (-1, batch.length)) for part, batch in zip(parts, self.batches, strict=True)]

    def pack(self, parts: tuple[Tensor, ...]) -> Tensor:
        """The inverse of `split`."""
        flat = [part.flatten(0, 1) for part in parts]
        tokens = flat[0] if len(flat) == 1 else torch.cat(flat)
        if self.places is not None:
            tokens = tokens.index_select(0, self.places)
        return tokens[None]


class _Kind(NamedTuple):
    """What the pieces of a batch have in common. Sorted by this, a row's pieces run in their order."""

    number_in_row: int
    length: int
    is_fresh: bool


class _Piece(NamedTuple):
    """Its slots are indices into the list of all rows' read slots, their write slots, and the checkpoints' slots."""

    first_token: int
    read: int
    write: int


def cut_rows(metadata: AttentionMetadata) -> MixerBatches:
    """Cuts the step in progress. A step of decode rows needs no upload, so a CUDA graph can hold it."""
    slots = metadata.state_slots
    rows = metadata.core.latest_step().rows
    if (rows.q_lens == 1).all() and rows.cached[: rows.num_real].all():
        return MixerBatches([MixerBatch(1, False, slots.read, slots.write)])

    checkpoints = slots.checkpoints()
    # These map the number of a row's new tokens at which a piece ends to the slot that it writes.
    ends: list[dict[int, int]] = [{} for _ in range(rows.count)]
    for number, checkpoint in enumerate(checkpoints):
        ends[checkpoint.row][checkpoint.num_tokens] = 2 * rows.count + number
    pieces: dict[_Kind, list[_Piece]] = defaultdict(list)
    for row, length in enumerate(rows.q_lens.tolist()):
        ends[row][length] = rows.count + row
        start = 0
        read = row
        for number_in_row, (end, write) in enumerate(ends[row].items()):
            # Even a single first token stays apart from the decode rows, as a mixer need not start from zeros.
            is_fresh = rows.cached[row] + start == 0
            piece = _Piece(int(rows.q_starts[row]) + start, read, write)
            pieces[_Kind(number_in_row, end - start, bool(is_fresh))].append(piece)
            start = end
            read = write
    return _upload_batches(pieces, slots.read, slots.write, [checkpoint.slot for checkpoint in checkpoints])


def _upload_batches(
    pieces: dict[_Kind, list[_Piece]], read: Tensor, write: Tensor, checkpoint_slots: list[int]
) -> MixerBatches:
    kinds = sorted(pieces)
    counts = [len(pieces[kind]) for kind in kinds]
    first_tokens, reads, writes = np.array([piece for kind in kinds for piece in pieces[kind]]).T
    sources = ranges(first_tokens, np.repeat([kind.length for kind in kinds], counts))
    arrays = [sources, sources.argsort(), reads, writes, np.array(checkpoint_slots, np.int64)]
    uploaded = upload(np.concatenate(arrays), read.device).split([len(array) for array in arrays])
    device_sources, places, read_indices, write_indices, checkpoints = uploaded

    all_slots = torch.cat([read, write, checkpoints])
    read_slots = all_slots[read_indices].split(counts)
    write_slots = all_slots[write_indices].split(counts)
    batches = [
        MixerBatch(kind.length, kind.is_fresh, read_slots[index], write_slots[index])
        for index, kind in enumerate(kinds)
    ]
    return MixerBatches(batches, device_sources, places)
