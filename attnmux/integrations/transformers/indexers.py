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
from attnmux.integrations.transformers.masks import MaskPattern, RecordedMask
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
    indexers = {module for module in candidates if candidates.isdisjoint(module.children())}
    for module in model.modules():
        if module in indexers:
            patches.replace_forward(module, _Indexer(module))
        elif not indexers.isdisjoint(module.children()):
            patches.hook(module, _give_empty_mask)
    return bool(indexers)


def _give_empty_mask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """In Transformers 5.17 a layer slices the causal mask for its indexer, so it needs a tensor there."""
    mask = kwargs.get("attention_mask")
    if "attention_mask" not in kwargs or isinstance(mask, Tensor):
        return args, kwargs
    if isinstance(mask, RecordedMask) and mask.pattern() != MaskPattern(causal=True):
        raise UnsupportedError(OTHER_INDEXER)
    return args, {**kwargs, "attention_mask": torch.empty(1, 1, 0, 0, dtype=torch.bool, device="cpu")}


class _Indexer:
    """Stands in for an indexer's `forward`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._forward = module.forward
        self._is_checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        current_pass()  # This raises if a user calls the attached model.
        operands = _CatchOperands()
        with suppress(_Caught), operands:
            self._forward(*args, **kwargs)
        if operands.q is None or operands.k is None or operands.weights is None:
            raise UnsupportedError(OTHER_INDEXER)
        selection = Selection(operands.q, operands.k, operands.weights, self._module.index_topk)
        if not self._is_checked:
            _check_scores(self._own_scores(selection, args, kwargs), selection)
            self._is_checked = True
        return selection.as_indices()

    def _own_scores(self, selection: Selection, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Lets the indexer run on until it ranks the keys, with a mask that hides none in place of the empty one."""
        tokens = len(selection.q)
        all_visible = selection.q.new_ones((1, tokens, tokens), dtype=torch.bool)

        def filled(argument: Any) -> Any:
            return all_visible if isinstance(argument, Tensor) and not argument.numel() else argument

        scores = _CatchScores()
        with suppress(_Caught), scores:
            self._forward(*map(filled, args), **{name: filled(value) for name, value in kwargs.items()})
        return scores.ranked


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
