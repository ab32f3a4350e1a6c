"""Helpers that turn padded batches and trees of draft tokens into what `forward` takes."""

import numpy as np
import torch

from attnmux.arrays import IntsLike, as_array, as_int
from attnmux.errors import InvalidInputError


def pack_padded(padded: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """Drops the padding from a batch, on whichever side it is. It reads `mask` on the host.

    Args:
        padded: A `[batch, length, ...]` tensor.
        mask: A `[batch, length]` tensor, with ones for real tokens and zeros for padding.

    Returns:
        The real tokens as `[tokens, ...]`, row after row, and their `seq_lens`.

    Raises:
        InvalidInputError: The mask has other values, or the shapes disagree.
    """
    real = _real_tokens(mask)
    if padded.shape[:2] != real.shape:
        raise InvalidInputError(f"padded has shape {list(padded.shape)}, expected it to begin with {list(real.shape)}")
    return padded[real.to(padded.device)], real.sum(1).tolist()


def unpack_padded(packed: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Undoes `pack_padded`.

    Args:
        packed: A `[tokens, ...]` tensor.
        mask: A `[batch, length]` tensor, with a one for each of those tokens and zeros for padding.

    Returns:
        A `[batch, length, ...]` tensor, with zeros for padding.

    Raises:
        InvalidInputError: The mask has other values, or another number of ones.
    """
    real = _real_tokens(mask)
    if len(packed) != real.sum():
        raise InvalidInputError(f"packed has {len(packed)} tokens, expected {int(real.sum())} like the mask")
    padded = packed.new_zeros(*real.shape, *packed.shape[1:])
    padded[real.to(packed.device)] = packed
    return padded


def _real_tokens(mask: torch.Tensor) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        raise InvalidInputError(f"mask must be a [batch, length] tensor of ones and zeros, got {mask!r:.80}")
    return mask.bool()


def tree_mask(parents: IntsLike, num_cached: int = 0, device: torch.device | str | None = None) -> torch.Tensor:
    """Makes the custom mask of a row of draft tokens. Each sees the cache, its ancestors and itself.

    With `parents=[-1, 0, 0, 2]` and `num_cached=2`:

        cache   draft
        1 1     1 . . .
        1 1     1 1 . .
        1 1     1 . 1 .
        1 1     1 . 1 1

    Args:
        parents: For each draft token the index of its parent, which comes before it, or -1 for a root.
        num_cached: The row's tokens before the draft.
        device: Where the mask goes. The default is the CPU.

    Returns:
        A boolean `[len(parents), num_cached + len(parents)]` tensor.

    Raises:
        InvalidInputError: A parent is not an earlier token or -1, or `num_cached` is not a count.
    """
    parent_of = as_array(parents, "parents")
    cached = as_int(num_cached, "num_cached")
    if parent_of.ndim != 1 or ((parent_of < -1) | (parent_of >= np.arange(len(parent_of)))).any():
        raise InvalidInputError(f"each of parents must be -1 or an earlier index, got {parent_of.tolist()!r:.80}")
    visible = np.eye(len(parent_of), dtype=bool)
    for token, parent in enumerate(parent_of.tolist()):
        if parent >= 0:
            visible[token] |= visible[parent]
    return torch.nn.functional.pad(torch.from_numpy(visible).to(device), (cached, 0), value=True)


def tree_positions(parents: IntsLike, num_cached: int = 0) -> torch.Tensor:
    """Makes the `position_ids` that go with `tree_mask`.

    Args:
        parents: For each draft token the index of its parent, which comes before it, or -1 for a root.
        num_cached: The row's tokens before the draft.

    Returns:
        A CPU tensor with `num_cached` plus each token's depth in the tree.

    Raises:
        InvalidInputError: A parent is not an earlier token or -1, or `num_cached` is not a count.
    """
    depths = tree_mask(parents).sum(1) - 1
    return depths + as_int(num_cached, "num_cached")
