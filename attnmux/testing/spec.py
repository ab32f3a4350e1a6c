"""A scenario as plain data: some layers, a cache, and what happens to the requests."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams, QuantConfig


@dataclass(frozen=True)
class Layer:
    """How one layer is built and called. With `mla` it stands for both of MLA's layers, which set their own sizes."""

    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 128
    quant: QuantConfig | None = None
    q_scaling: float | None = None
    softmax_scale: float | None = None
    position: PositionalEmbeddingParams | None = None
    mla: MLAParams | None = None
    soft_cap: float | None = None
    sink_tokens: int | None = None
    chunk: int | None = None
    batch_invariant: bool = False
    # The arguments of forward. The runner draws the masks, the sinks and the biases.
    mask: Literal["causal", "full", "custom"] = "causal"
    window: int | None = None
    sinks: bool = False
    qkv_bias: bool = False
    out_scale: float | None = None
    own_output: bool = False
    layout: Literal["flat", "heads", "strided", "fused"] = "flat"

    @property
    def rotates(self) -> bool:
        return self.position is not None and self.position.rope is not None

    def cache_dtype(self, dtype: torch.dtype) -> torch.dtype:
        algo = self.quant.kv_cache_quant_algo if self.quant else None
        return dtype if algo is None else torch.int8 if algo == "INT8" else torch.float8_e4m3fn

    @property
    def cache_shape(self) -> tuple[int, int]:
        """The heads and the head size of one cached token."""
        return (1, self.mla.kv_lora_rank + self.mla.qk_rope_head_dim) if self.mla else (self.kv_heads, self.head_dim)


Kind: TypeAlias = Literal["context", "query", "generation"]
KINDS: tuple[Kind, ...] = ("context", "query", "generation")


@dataclass(frozen=True)
class Row:
    """A request's part in a step. Only cross attention gives `kv_tokens`."""

    request: int
    tokens: int = 1
    kind: Kind = "generation"
    kv_tokens: int | None = None

    @property
    def new_keys(self) -> int:
        return self.tokens if self.kv_tokens is None else self.kv_tokens


@dataclass(frozen=True)
class Step:
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Fill:
    """Starts a request with a random history, written straight into its pages."""

    request: int
    tokens: int


@dataclass(frozen=True)
class Fork:
    parent: int
    child: int


@dataclass(frozen=True)
class Reorder:
    """`requests[b]` continues the history of `requests[parents[b]]`."""

    requests: tuple[int, ...]
    parents: tuple[int, ...]


@dataclass(frozen=True)
class Rewind:
    request: int
    tokens: int


@dataclass(frozen=True)
class Free:
    request: int


Event: TypeAlias = Step | Fill | Fork | Reorder | Rewind | Free


@dataclass(frozen=True)
class Scenario:
    """Inputs are drawn from `seed`. A layer that is None has no attention.

    `tables` is "manager" for `metadata.step`, or how the caller's own page tables go to an explicit `prepare`.
    With `graph_batch`, each step of generation rows with `1 + draft_tokens` tokens replays one captured graph.
    """

    name: str
    layers: tuple[Layer | None, ...]
    events: tuple[Event, ...]
    dtype: torch.dtype = torch.bfloat16
    page_size: int = 16
    cached: bool = True
    tables: Literal["manager", "lists", "host", "device"] = "manager"
    graph_batch: int | None = None
    draft_tokens: int = 0
    star: tuple[int, int] = (48, 20)  # block and anchor; other backends than STAR attend globally
    release_pages: bool = False  # tell the cache the layers' windows
    position_ids: bool = False  # draw them, in place of cached + i
    by_phase: bool = False  # one call for the contexts and one for the rest, as MLA always has
    tp_size: int = 1
    tp_rank: int = 0
    repeat: bool = True  # call each layer again, without asking for the log-sum-exp
    seed: int = 0

    @property
    def attention_layers(self) -> dict[int, Layer]:
        return {index: layer for index, layer in enumerate(self.layers) if layer is not None}

    @property
    def first_layer(self) -> Layer:
        """It speaks for all in what they share: the cache's kind, dtype and head size."""
        return next(iter(self.attention_layers.values()))

    @property
    def cross(self) -> bool:
        return any(row.kv_tokens is not None for event in self.events if isinstance(event, Step) for row in event.rows)
