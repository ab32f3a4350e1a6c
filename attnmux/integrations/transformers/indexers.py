"""Models whose indexer picks the keys that each token reads, as in DeepSeek-V3.2 and GLM-5.

The model's own indexer runs until it has its queries, keys and weights, and is stopped before it scores every pair of
tokens. Those tensors travel to the attention function in place of the indices, and `select_keys` does the rest.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.masks import RecordedMask
from attnmux.integrations.transformers.mixers import cache_parameter
from attnmux.integrations.transformers.passes import current_pass
from attnmux.integrations.transformers.patches import Patches
from attnmux.integrations.transformers.selections import Selection

OTHER_INDEXER = "its indexer does not score single keys as that of DeepSeek-V3.2 does"

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_RANKINGS = (torch.topk, Tensor.topk, torch.sort, Tensor.sort)


def attach_indexers(model: nn.Module, patches: Patches) -> bool:
    """Redirects a patched model's indexers until the patches are undone, and says whether it has any.

    An indexer is a module that takes a cache and has an `index_topk`. Its first call checks how it scores.
    """
    candidates = {module for module in model.modules() if hasattr(module, "index_topk") and cache_parameter(module)}
    for module in candidates:
        if not any(inner in candidates for inner in module.modules() if inner is not module):
            patches.replace_forward(module, _Indexer(module))
    return bool(candidates)


class _Indexer:
    """Stands in for an indexer's `forward`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._forward = module.forward
        self._is_checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        current_pass()  # This raises if a user calls the attached model.
        args = tuple(map(_without_mask, args))
        kwargs = {name: _without_mask(value) for name, value in kwargs.items()}
        operands = _CatchOperands()
        with suppress(_Caught), operands:
            self._forward(*args, **kwargs)
        if operands.q is None or operands.k is None or operands.weights is None:
            raise UnsupportedError(OTHER_INDEXER)
        selection = Selection(operands.q, operands.k, operands.weights, self._module.index_topk)
        if not self._is_checked:
            scores = _CatchScores()
            with suppress(_Caught), scores:
                self._forward(*args, **kwargs)
            _check_scores(scores.ranked, selection)
            self._is_checked = True
        return selection.as_indices()


def _without_mask(argument: Any) -> Any:
    return None if isinstance(argument, RecordedMask) else argument


class _Caught(Exception):
    """Ends the indexer's own code, once it has shown all that is needed."""


class _CatchOperands(TorchFunctionMode):
    """Catches the two products of the scores: queries by keys, and then weights by the result. Neither is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.q: Tensor | None = None
        self.k: Tensor | None = None
        self.weights: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].ndim != 4:
            return func(*args, **(kwargs or {}))
        left, right = args
        _, tokens, heads, size = left.shape
        if self.q is None and right.shape == (1, 1, size, tokens):
            self.q = left[0]
            self.k = right[0, 0].T
            return left.new_empty(1, tokens, heads, 0)
        if self.q is not None and left.shape == (1, len(self.q), 1, self.q.shape[1]):
            self.weights = left[0, :, 0]
        raise _Caught


class _CatchScores(TorchFunctionMode):
    """Catches the scores that the indexer ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.ranked: Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RANKINGS:
            self.ranked = args[0]
            raise _Caught
        return func(*args, **(kwargs or {}))


def _check_scores(ranked: Tensor | None, selection: Selection) -> None:
    """The indexer must rank a token's own key and the earlier ones by a positive multiple of our scores."""
    tokens = len(selection.q)
    if ranked is None or ranked.shape != (1, tokens, tokens):
        raise UnsupportedError(OTHER_INDEXER)
    by_head = (selection.q.float() @ selection.k.float().T).relu()
    ours = (selection.weights.float()[:, :, None] * by_head).sum(1).tril()
    theirs = ranked[0].float().tril()
    ours, theirs = (nn.functional.normalize(scores.flatten(), dim=0, eps=1e-30) for scores in (ours, theirs))
    if not (ours - theirs).norm() <= 0.02:
        raise UnsupportedError(OTHER_INDEXER)
