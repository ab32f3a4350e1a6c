"""Reading which keys a layer's mask lets a query see. Some models state their windows and chunks nowhere else."""

from typing import Any, NamedTuple, NoReturn, Self, cast

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from attnmux.errors import UnsupportedError

_SAMPLE_QUERIES = 5
_OWN_USE = "its layers compute with the attention mask themselves, as those that select or bias keys do"


class MaskPattern(NamedTuple):
    """A mask that attnmux can apply without its data."""

    causal: bool
    window: int | None = None
    chunk: int | None = None

    def rows(self, first_query: int, num_keys: int) -> Tensor:
        """The boolean `[queries, keys]` mask, on the CPU, of the tokens from `first_query` up to `num_keys`."""
        keys = torch.arange(num_keys, device="cpu")
        queries = keys[first_query:, None]
        visible = (keys <= queries) | (not self.causal)
        if self.window is not None:
            visible &= keys > queries - self.window
        if self.chunk is not None:
            visible &= keys // self.chunk == queries // self.chunk
        return visible


class _TensorUseError(UnsupportedError, AttributeError):
    """A refusal if the model needs a tensor's attribute, and a plain no if it only asks with `hasattr`."""


class RecordedMask:
    """Stands in for a mask on its way to the layer that it belongs to. It keeps the mask function's arguments."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments

    def __getitem__(self, index: Any) -> Self:
        """Models slice their masks to the tokens that they keep, and a packed pass keeps all."""
        for part in index if isinstance(index, tuple) else [index]:
            if not isinstance(part, slice) or part.start or part.stop is not None or part.step is not None:
                raise UnsupportedError(_OWN_USE)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _TensorUseError(_OWN_USE)

    def _refuse_arithmetic(self, *operands: object) -> NoReturn:
        raise UnsupportedError(_OWN_USE)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = __invert__ = _refuse_arithmetic

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(_OWN_USE)

    def rows(self, first_query: int, num_queries: int, num_keys: int) -> Tensor:
        """Evaluates the mask for some consecutive queries, as boolean `[queries, keys]` on the model's device."""
        mask = sdpa_mask(
            batch_size=1,
            q_length=num_queries,
            kv_length=num_keys,
            q_offset=first_query,
            mask_function=self._arguments["mask_function"],
            allow_is_causal_skip=False,
            use_vmap=self._arguments.get("use_vmap", False),
            device=self._arguments["device"],
        )
        return cast(Tensor, mask)[0, 0]

    def pattern(self) -> MaskPattern:
        """Evaluates the mask for a few queries around the place where a window or a chunk would end.

        Raises:
            UnsupportedError: The mask follows none of the patterns.
        """
        size = self._arguments.get("local_size")
        first_query = max((size or 0) - 2, 0)
        num_keys = first_query + _SAMPLE_QUERIES
        actual = self.rows(first_query, _SAMPLE_QUERIES, num_keys).cpu()
        candidates = [MaskPattern(causal=True), MaskPattern(causal=False)]
        if size:
            candidates += [MaskPattern(causal=True, window=size), MaskPattern(causal=True, chunk=size)]
        for pattern in candidates:
            if torch.equal(actual, pattern.rows(first_query, num_keys)):
                return pattern
        raise UnsupportedError("its mask is not causal, windowed, chunked or full")
