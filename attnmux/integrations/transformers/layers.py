"""The attnmux layers that stand at a model's attention sites."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from attnmux import AttentionBackend, PositionalEmbeddingParams, PositionEmbeddingType, PredefinedAttentionMask
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.latent import LatentLayer
from attnmux.integrations.transformers.passes import Layer, Pass
from attnmux.integrations.transformers.probe import Site


def packed(tensor: Tensor) -> Tensor:
    """`[batch, heads, tokens, size]` as `[batch * tokens, heads, size]`: a view for a batch of one."""
    return tensor.transpose(1, 2).flatten(0, 1)


def relative_positions(owner: Any) -> PositionalEmbeddingParams:
    """The buckets of the T5 layer that owns the bias table."""
    return PositionalEmbeddingParams(
        type=PositionEmbeddingType.relative,
        max_distance=owner.relative_attention_max_distance,
        bidirectional=not owner.is_decoder,
    )


def _build(backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]) -> AttentionBackend:
    return backend(
        index,
        site.num_heads,
        site.head_dim,
        site.num_kv_heads,
        softmax_scale=site.scale,
        logits_soft_cap=site.soft_cap,
        attention_chunk_size=site.visibility.chunk,
        **options,
    )


class SelfLayer:
    def __init__(
        self, backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any], bias_owner: Any
    ) -> None:
        causal, window, _ = site.visibility
        self._keywords: dict[str, Any] = {
            "attention_mask": PredefinedAttentionMask.CAUSAL if causal else PredefinedAttentionMask.FULL,
            "attention_window_size": window,
        }
        if bias_owner is not None:
            options = {**options, "pos_embd_params": relative_positions(bias_owner)}
            self._keywords["relative_attention_bias"] = bias_owner.relative_attention_bias.weight.detach().T
        self._layer = _build(backend, index, site, options)

    def __call__(
        self, run: Pass, query: Tensor, key: Tensor, value: Tensor, mask: Any, s_aux: Tensor | None = None, **_: Any
    ) -> Tensor:
        if run.fills_cross:
            return query.new_zeros(query.shape)
        output: Tensor = self._layer.forward(
            packed(query), packed(key), packed(value), run.metadata, attention_sinks=s_aux, **self._keywords
        )
        return output


class CrossLayer:
    def __init__(self, backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]) -> None:
        self._layer = _build(backend, index, site, options)

    def __call__(self, run: Pass, query: Tensor, key: Tensor, value: Tensor, mask: Any, **_: Any) -> Tensor:
        if not run.fills_cross:
            return self._layer.forward(packed(query), None, None, run.metadata.cross)
        self._layer.forward(packed(query)[:0], packed(key), packed(value), run.metadata.cross)
        return query.new_zeros(query.shape)


class Stack:
    """The layers of an encoder or a decoder, in the order that the model calls them."""

    def __init__(
        self, backend: type[AttentionBackend], sites: list[Site], options: dict[str, Any], decoder: bool, latent: bool
    ) -> None:
        self._latent = latent
        self.self_sites: list[Site] = []
        self.cross_sites: list[Site] = []
        self._layers: list[tuple[nn.Module, Layer]] = []
        bias_owner = None  # T5's first layer holds the table for the whole stack
        for site in sites:
            layer: Layer
            if getattr(site.module, "has_relative_attention_bias", False):
                bias_owner = site.module
            is_cross = decoder and not site.visibility.causal
            peers = self.cross_sites if is_cross else self.self_sites
            if is_cross:
                layer = CrossLayer(backend, len(peers), site, options)
            elif latent:
                layer = LatentLayer(backend, len(peers), site.module, options)
            else:
                layer = SelfLayer(backend, len(peers), site, options, bias_owner)
            peers.append(site)
            self._layers.append((site.module, layer))

    def cache_shape(self, sites: list[Site]) -> dict[str, Any]:
        if self._latent:
            module = sites[0].module
            heads, size = [1] * len(sites), module.kv_lora_rank + module.qk_rope_head_dim
        else:
            heads, size = [site.num_kv_heads for site in sites], sites[0].head_dim
        return {"num_layers": len(sites), "num_kv_heads": heads, "head_dim": size}

    def walk(self) -> Callable[[nn.Module], Layer]:
        """Hands out the layers for one pass."""
        remaining = iter(self._layers)

        def next_layer(module: nn.Module) -> Layer:
            expected, layer = next(remaining, (None, None))
            if layer is None or expected is not module:
                raise UnsupportedError("the model's attention layers ran in another order than when it was attached")
            return layer

        return next_layer
