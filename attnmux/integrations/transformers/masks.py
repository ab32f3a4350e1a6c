"""Reading a layer's mask rule. Some models state their windows and chunks nowhere else."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import sdpa_mask

from attnmux.errors import UnsupportedError


class Visibility(NamedTuple):
    causal: bool
    window: int | None = None
    chunk: int | None = None


@dataclass
class MaskRule:
    """Stands in for a mask on its way to the layer that it belongs to."""

    arguments: dict[str, Any]

    @classmethod
    def record(cls, **arguments: Any) -> "MaskRule":
        return cls(arguments)

    def visibility(self) -> Visibility:
        """Evaluates the rule for a few queries around the place where a window or a chunk would end."""
        size = self.arguments.get("local_size")
        first, count = max((size or 0) - 2, 0), 5
        actual = sdpa_mask(
            batch_size=1,
            q_length=count,
            kv_length=first + count,
            q_offset=first,
            mask_function=self.arguments["mask_function"],
            allow_is_causal_skip=False,
            use_vmap=self.arguments.get("use_vmap", False),
            device=self.arguments["device"],
        )
        keys = torch.arange(first + count, device="cpu")
        queries = keys[first:, None]
        causal = keys <= queries
        candidates = {Visibility(True): causal, Visibility(False): torch.ones_like(causal)}
        if size:
            candidates[Visibility(True, window=size)] = causal & (keys > queries - size)
            candidates[Visibility(True, chunk=size)] = causal & (keys // size == queries // size)
        for visibility, expected in candidates.items():
            if actual is not None and torch.equal(actual[0, 0].cpu(), expected):
                return visibility
        raise UnsupportedError("its mask is not causal, windowed, chunked or full")
