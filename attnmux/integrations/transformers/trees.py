"""The positions and masks of a step in which rows are trees of draft tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnmux import tree_mask
from attnmux.arrays import Ints
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.masks import MaskPattern
from attnmux.kvcache.ids import RequestId, as_request_id

# For each token of a row, which of the row's tokens are itself and its ancestors.
Ancestry = NDArray[np.bool_]


def read_trees(trees: object, row_lens: dict[RequestId, int]) -> dict[RequestId, Ancestry]:
    """Checks the caller's `trees` against the number of tokens in each of the step's rows."""
    if not isinstance(trees, Mapping):
        raise InvalidInputError(f"trees must be a dict of each token's parent by request, got {trees!r:.80}")
    ancestries = {}
    for key, parents in trees.items():
        request_id = as_request_id(key)
        ancestry = tree_mask(parents).numpy()
        if len(ancestry) != row_lens.get(request_id):
            raise InvalidInputError(
                f"trees[{key!r}] must name a parent for each of that request's {row_lens.get(request_id, 0)} tokens "
                f"in the step, got {len(ancestry)}"
            )
        ancestries[request_id] = ancestry
    return ancestries


class Trees:
    """A token stands at its depth in its tree, and sees what it would as the last token of its path.

    Args:
        ancestries: Each row's tree. None stands for a chain of tokens.
        lens: Each row's new tokens.
        cached: Each row's cached tokens.
        slack: The most by which a token's index in its row exceeds its depth.
        device: Where the masks go.

    Attributes:
        shifts: For each token of the step, its position less its index in its request.
    """

    def __init__(
        self, ancestries: list[Ancestry | None], lens: Ints, cached: Ints, slack: int, device: torch.device
    ) -> None:
        self._ancestries: list[Ancestry] = []
        for ancestry, length in zip(ancestries, lens.tolist(), strict=True):
            self._ancestries.append(np.tri(length, dtype=bool) if ancestry is None else ancestry)
        self._cached: list[int] = cached.tolist()
        self._slack = slack
        self._device = device
        self._masks: dict[MaskPattern, Tensor] = {}
        self.shifts: Ints = np.concatenate([_depths(each) - np.arange(len(each)) for each in self._ancestries])

    def mask(self, pattern: MaskPattern) -> Tensor:
        """The rows' custom masks, flattened and joined, for the layers that otherwise have this pattern."""
        if pattern not in self._masks:
            rows = zip(self._ancestries, self._cached, strict=True)
            flat = np.concatenate([_row_mask(ancestry, cached, pattern).ravel() for ancestry, cached in rows])
            self._masks[pattern] = upload(flat, self._device)
        return self._masks[pattern]

    def window(self, pattern: MaskPattern) -> int | None:
        """A window that hides nothing which that mask shows. A layer's window counts the other branches too."""
        reach = pattern.window or pattern.chunk
        if reach is None:
            return None
        return reach + self._slack


def _depths(ancestry: Ancestry) -> Ints:
    depths: Ints = ancestry.sum(1) - 1
    return depths


def _row_mask(ancestry: Ancestry, cached: int, pattern: MaskPattern) -> NDArray[Any]:
    visible = np.concatenate([np.ones((len(ancestry), cached), bool), ancestry], axis=1)
    key_positions = np.concatenate([np.arange(cached), cached + _depths(ancestry)])
    query_positions = key_positions[cached:, None]
    if pattern.window is not None:
        visible &= key_positions > query_positions - pattern.window
    if pattern.chunk is not None:
        visible &= key_positions // pattern.chunk == query_positions // pattern.chunk
    return visible
