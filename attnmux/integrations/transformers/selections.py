"""The keys that a model's indexer picks, on their way from the indexer to the attention function."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnmux import AttentionMetadata, select_keys
from attnmux.errors import UnsupportedError

_KEYWORD = "indices"
_ATTRIBUTE = "attnmux_selection"


@dataclass(eq=False)
class Selection:
    """What an attached model's indexer has computed for a step. Several layers may read the keys that it picks.

    Attributes:
        q: Its `[tokens, heads, size]` queries.
        k: Its new `[tokens, size]` keys.
        weights: The `[tokens, heads]` weights of its heads.
        count: How many keys a token reads.
    """

    q: Tensor
    k: Tensor
    weights: Tensor
    count: int
    _indices: Tensor | None = None

    def as_indices(self) -> Tensor:
        """What the model takes for the indices. It has no queries, so the dense mask made from it costs nothing."""
        stand_in = self.q.new_empty((1, 0, 0), dtype=torch.int32)
        vars(stand_in)[_ATTRIBUTE] = self
        return stand_in

    def key_indices(self, metadata: AttentionMetadata, layer_idx: int) -> Tensor:
        """Picks the keys. The first layer to ask holds the indexer's keys, and later ones get the same answer."""
        if self._indices is None:
            self._indices = select_keys(self.q, self.k, self.weights, metadata, layer_idx, self.count)
        return self._indices


def unwrap_selection(mask: Any, keywords: dict[str, Any]) -> Any:
    """Turns the stand-in among an attention function's keywords into `selection`, and gives the mask that remains."""
    selection = getattr(keywords.get(_KEYWORD), _ATTRIBUTE, None)
    if selection is None:
        return mask
    del keywords[_KEYWORD]
    keywords["selection"] = selection
    if isinstance(mask, Tensor) and not mask.numel():
        return None
    return mask


def mask_of_indices(indices: Tensor, mask: Tensor | None, num_keys: int) -> Tensor:
    """For a padded batch: hides the keys that were not picked. Without a `mask` it starts from the causal one.

    Raises:
        UnsupportedError: The indices are not one list for each query.
    """
    if indices.ndim != 3 or indices.is_floating_point():
        raise UnsupportedError(f"indices must be [batch, queries, k] integers, got {list(indices.shape)}")
    is_key = (indices >= 0) & (indices < num_keys)
    # The other indices go to one more column, which is cut off again.
    picked = indices.new_zeros((*indices.shape[:2], num_keys + 1), dtype=torch.bool)
    picked.scatter_(2, torch.where(is_key, indices, num_keys).long(), True)
    picked = picked[:, None, :, :num_keys]
    if mask is None:
        queries = torch.arange(num_keys - indices.shape[1], num_keys, device=indices.device)
        return picked & (torch.arange(num_keys, device=indices.device) <= queries[:, None])
    if mask.dtype == torch.bool:
        return picked & mask[..., :num_keys]
    return mask[..., :num_keys].masked_fill(~picked, torch.finfo(mask.dtype).min)
