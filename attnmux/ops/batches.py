"""Helpers that turn padded batches and speculation trees into what `forward` takes."""

import numpy as np
import torch

from attnmux.arrays import IntsLike, as_array, as_int
from attnmux.errors import InvalidInputError


def pack_padded(padded: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The real tokens of `[batch, length, ...]`, padded on either side, and `seq_lens`. It reads `mask` on the host."""
    real = _check_mask(mask)
    if padded.shape[:2] != real.shape:
        raise InvalidInputError(f"padded has shape {list(padded.shape)}, expected it to begin with {list(real.shape)}")
    return padded[real.to(padded.device)], real.sum(1).tolist()


def unpack_padded(packed: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_padded`, with zeros for padding."""
    real = _check_mask(mask)
    if len(packed) != real.sum():
        raise InvalidInputError(f"packed has {len(packed)} tokens, expected {int(real.sum())} like the mask")
    padded = packed.new_zeros(*real.shape, *packed.shape[1:])
    padded[real.to(packed.device)] = packed
    return padded


def _check_mask(mask: torch.Tensor) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        raise InvalidInputError(f"mask must be a [batch, length] tensor of ones and zeros, got {mask!r:.80}")
    return mask.bool()


def tree_mask(parents: IntsLike, num_cached: int = 0, device: torch.device | str | None = None) -> torch.Tensor:
    """The custom mask of a row of draft tokens: each sees the cache, its ancestors and itself.

    `parents[i]` is the index of token `i`'s parent, which comes before it, or -1 for a root.
    """
    links, cached = as_array(parents, "parents"), as_int(num_cached, "num_cached")
    if links.ndim != 1 or ((links < -1) | (links >= np.arange(len(links)))).any():
        raise InvalidInputError(f"each of parents must be -1 or an earlier index, got {links.tolist()!r:.80}")
    visible = np.eye(len(links), dtype=bool)
    for i in (links >= 0).nonzero()[0]:
        visible[i] |= visible[links[i]]
    return torch.nn.functional.pad(torch.from_numpy(visible).to(device), (cached, 0), value=True)


def tree_positions(parents: IntsLike, num_cached: int = 0) -> torch.Tensor:
    """The `position_ids` that go with `tree_mask`."""
    return tree_mask(parents).sum(1) - 1 + as_int(num_cached, "num_cached")
