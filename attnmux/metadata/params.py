"""The key of a plan."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from attnmux.configs.layer import AttentionInputType
from attnmux.parallel.mapping import StarConfig


@dataclass(frozen=True, kw_only=True)
class PlanParams:
    """The static facts of a call to `forward`. It has no lengths, layer index or KV scales: like layers share a plan.

    The defaults are what the most backends can do, so a partial description gets only certain refusals.
    """

    backend: type[Any]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    device_type: str = "cuda"
    mask: Literal["causal", "full", "custom"] = "causal"
    window: int | None = None
    chunk: int | None = None
    sink_tokens: int = 0  # StreamingLLM's
    star: StarConfig | None = None
    soft_cap: float | None = None
    bias: Literal["alibi", "relative"] | None = None
    latent: Literal["context", "generation"] | None = None  # the phase of multi-head latent attention
    input_type: AttentionInputType = AttentionInputType.mixed
    cross: bool = False
    layer_group: int | None = 0  # None: there is no cache
    page_size: int = 16
    pool_steps: tuple[int, int] = (16, 1)  # see `LayerPool.steps`
    graph: bool = False
    batch_invariant: bool = False

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def quantized(self) -> bool:
        return self.kv_dtype.itemsize == 1

    @property
    def paged(self) -> bool:
        """Whether attention can read its keys from the cache."""
        return self.layer_group is not None and self.latent != "context"

    @property
    def features(self) -> list[str]:
        """What a backend's kernels must do beyond plain attention. The shared path does the rest."""
        needed = {
            "window": self.window,
            "custom mask": self.mask == "custom",
            "soft cap": self.soft_cap,
            "ALiBi": self.bias == "alibi",
            "relative bias": self.bias == "relative",
            "FP8 cache": self.kv_dtype == torch.float8_e4m3fn,
            "INT8 cache": self.kv_dtype == torch.int8,
            "MLA": self.latent,
            "CUDA graphs": self.graph and self.device_type == "cuda",
            "batch invariance": self.batch_invariant,
        }
        return [feature for feature, value in needed.items() if value]

    def describe(self) -> str:
        options = {"window": self.window, "chunk": self.chunk, "sinks": self.sink_tokens, "cap": self.soft_cap}
        words = [
            f"{self.num_heads}/{self.num_kv_heads} heads of {self.head_dim}",
            "/".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in (self.dtype, self.kv_dtype))),
            self.mask,
            *(f"{name} {value}" for name, value in options.items() if value),
            *([f"star {self.star.block_size}/{self.star.cp_anchor_size}"] if self.star else []),
        ]
        return f"{self.backend.name}: {', '.join(words)}"
