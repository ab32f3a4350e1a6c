"""What is known of each place at which a model calls its attention function. `probe.py` finds it out."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from attnmux import MLAParams
from attnmux.integrations.transformers.masks import MaskPattern


@dataclass
class Latent:
    """How a layer with multi-head latent attention (MLA) makes its keys and values.

    Attributes:
        expander: The linear module that turns the compressed latent into each head's unrotated key and its value.
        sizes: The sizes of those parts.
    """

    expander: nn.Module
    sizes: MLAParams

    @property
    def cached_size(self) -> int:
        """How many values the cache holds for a token: the compressed latent, and then the positional key."""
        return self.sizes.kv_lora_rank + self.sizes.qk_rope_head_dim


@dataclass
class Site:
    """One call of the attention function. Sites are told apart by their order, as `layer_idx` is not unique.

    Attributes:
        module: The attention module that calls.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads.
        head_dim: The size of a query or key head.
        value_dim: The size of a value head.
        dtype: The dtype of the values.
        scale: The factor on the logits.
        soft_cap: The cap on the logits, or None.
        mask: Which keys a query sees.
        kv_source: The index of the earlier site whose keys and values this one attends over, or None for its own.
        latent: How its keys and values follow from a latent, or None if they are cached as they are.
        index_head_dim: The size of the keys of its indexer, or None if it has no indexer of its own.
        ignores_spans: Whether it stays causal within the bidirectional spans of a picture.
    """

    module: Any
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    scale: float
    soft_cap: float | None
    mask: MaskPattern
    kv_source: int | None = None
    latent: Latent | None = None
    index_head_dim: int | None = None
    ignores_spans: bool = False


@dataclass
class Sites:
    """What the probe found.

    Attributes:
        decoder: The decoder's calls of the attention function, in order.
        encoder: The encoder's, if there is one.
        host_sync: An operation of the decoder that a CUDA graph cannot hold, or None.
    """

    decoder: list[Site] = field(default_factory=list)
    encoder: list[Site] = field(default_factory=list)
    host_sync: str | None = None

    @property
    def is_latent(self) -> bool:
        """Whether the decoder caches latents. Either all of its layers do, or none."""
        return any(site.latent is not None for site in self.decoder)

    @property
    def is_indexed(self) -> bool:
        """Whether an indexer picks the keys that some of the decoder's layers read."""
        return any(site.index_head_dim for site in self.decoder)

    @property
    def has_local_layers(self) -> bool:
        """Whether any of the decoder's layers has a window or chunks."""
        return any(site.mask.window or site.mask.chunk for site in self.decoder)
