"""Reading which keys a layer's mask lets a query see. Some models state their windows and chunks nowhere else."""

from typing import Any, NamedTuple

import torch
from transformers.masking_utils import sdpa_mask

from attnmux.errors import UnsupportedError

_SAMPLE_QUERIES = 5


class MaskPattern(NamedTuple):
    """A mask that attnmux can apply without its data."""

    causal: bool
    window: int | None = None
    chunk: int | None = None


class RecordedMask:
    """Stands in for a mask on its way to the layer that it belongs to. It keeps the mask function's arguments."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments

    def pattern(self) -> MaskPattern:
        """Evaluates the mask for a few queries around the place where a window or a chunk would end.

        Raises:
            UnsupportedError: The mask follows none of the patterns.
        """
        size = self._arguments.get("local_size")
        first_query = max((size or 0) - 2, 0)
        num_keys = first_query + _SAMPLE_QUERIES
        actual = sdpa_mask(
            batch_size=1,
            q_length=_SAMPLE_QUERIES,
            kv_length=num_keys,
            q_offset=first_query,
            mask_function=self._arguments["mask_function"],
            allow_is_causal_skip=False,
            use_vmap=self._arguments.get("use_vmap", False),
            device=self._arguments["device"],
        )
        keys = torch.arange(num_keys, device="cpu")
        queries = keys[first_query:, None]
        causal = keys <= queries
        candidates = {MaskPattern(causal=True): causal, MaskPattern(causal=False): torch.ones_like(causal)}
        if size:
            candidates[MaskPattern(causal=True, window=size)] = causal & (keys > queries - size)
            candidates[MaskPattern(causal=True, chunk=size)] = causal & (keys // size == queries // size)
        for pattern, expected in candidates.items():
            if actual is not None and torch.equal(actual[0, 0].cpu(), expected):
                return pattern
        raise UnsupportedError("its mask is not causal, windowed, chunked or full")
