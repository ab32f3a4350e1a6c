"""The positions and masks of a step in which rows are trees of draft tokens.

A row's ancestry is a square matrix that says, for each of its tokens, which of them are that token and its ancestors.
"""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnmux import tree_mask
from attnmux.arrays import Ints
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.masks import MaskPattern
from attnmux.kvcache.ids import RequestId, as_request_id

Bools = NDArray[np.bool_]


def read_trees(trees: object, row_lens: dict[RequestId, int]) -> dict[RequestId, Bools]:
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


class TreeStep(NamedTuple):
    """A token stands at its depth in its tree, and sees what it would as the last token of its path.

    Attributes:
        shifts: For each token of the step, its position less its index in its request.
        masks: For each pattern that the model's layers have, the rows' custom masks, flattened and joined.
    """

    shifts: Ints
    masks: dict[MaskPattern, Bools]

    @classmethod
    def of(cls, ancestries: list[Bools], cached: Ints, patterns: Collection[MaskPattern]) -> "TreeStep":
        """Works the step out from each row's ancestry and cached tokens."""
        shifts = np.concatenate([_depths(ancestry) - np.arange(len(ancestry)) for ancestry in ancestries])
        rows = list(zip(ancestries, cached.tolist(), strict=True))
        masks = {pattern: np.concatenate([_row_mask(*row, pattern).ravel() for row in rows]) for pattern in patterns}
        return cls(shifts, masks)


class Branches:
    """Where a request's cached tokens are not one chain, from the step with its tree until `keep_path`.

    Args:
        ancestry: The tree.
        start: The index of its first token in the request.
    """

    def __init__(self, ancestry: Bools, start: int) -> None:
        numbers = np.arange(1, len(ancestry) + 1)
        ancestor_numbers = np.tril(ancestry, -1) * numbers
        parents = start + ancestor_numbers.max(1) - 1  # A parent is the latest ancestor.
        # Only the tokens that do not follow the one before them have an entry.
        self._parents = {token: parent for token, parent in enumerate(parents.tolist(), start) if parent != token - 1}

    def begin_before(self, end: int) -> bool:
        """Whether the request's first `end` tokens are more than one chain."""
        return any(token < end for token in self._parents)

    def check_path(self, first_draft: int, accepted: Ints) -> None:
        """Raises `InvalidInputError` unless the tokens before `first_draft` and the accepted ones form a chain."""
        if self.begin_before(first_draft):
            raise InvalidInputError("num_draft must cover all the branches of the request's tree")
        kept = [first_draft - 1, *(first_draft + accepted).tolist()]
        if any(self._parents.get(token, token - 1) != previous for previous, token in pairwise(kept)):
            raise InvalidInputError(f"accepted must be a path of the tree, from its root on, got {accepted.tolist()}")


def chain(length: int) -> Bools:
    """The ancestry of a row without branches."""
    return np.tri(length, dtype=bool)


def tree_window(pattern: MaskPattern, max_draft_tokens: int) -> int | None:
    """A window that hides nothing which a tree's mask shows. A layer's window counts the other branches too."""
    reach = pattern.window or pattern.chunk
    if reach is None:
        return None
    return reach + max_draft_tokens


def _depths(ancestry: Bools) -> Ints:
    depths: Ints = ancestry.sum(1) - 1
    return depths


def _row_mask(ancestry: Bools, cached: int, pattern: MaskPattern) -> Bools:
    visible: Bools = np.concatenate([np.ones((len(ancestry), cached), bool), ancestry], axis=1)
    key_positions = np.concatenate([np.arange(cached), cached + _depths(ancestry)])
    query_positions = key_positions[cached:, None]
    if pattern.window is not None:
        visible &= key_positions > query_positions - pattern.window
    if pattern.chunk is not None:
        visible &= key_positions // pattern.chunk == query_positions // pattern.chunk
    return visible
