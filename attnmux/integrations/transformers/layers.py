"""The attnmux layers that stand at a model's attention sites."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from attnmux import AttentionBackend, PositionalEmbeddingParams, PositionEmbeddingType, PredefinedAttentionMask
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.latent import LatentLayer
from attnmux.integrations.transformers.passes import Pass, SiteLayer
from attnmux.integrations.transformers.probe import Site


def packed(tensor: Tensor) -> Tensor:
    """Turns `[batch, heads, tokens, size]` into `[batch * tokens, heads, size]`. For a batch of one it is a view."""
    return tensor.transpose(1, 2).flatten(0, 1)


def relative_positions(bias_owner: Any) -> PositionalEmbeddingParams:
    """The buckets of the T5 layer that owns the bias table."""
    return PositionalEmbeddingParams(
        type=PositionEmbeddingType.relative,
        max_distance=bias_owner.relative_attention_max_distance,
        bidirectional=not bias_owner.is_decoder,
    )


def bias_table(bias_owner: Any) -> Tensor:
    """That layer's table as `[heads, buckets]`. Read it for each call, since its weight may be replaced."""
    table: Tensor = bias_owner.relative_attention_bias.weight.T
    return table


class SelfLayer:
    """Self attention. `bias_owner` is the module that has T5's bias table, or None."""

    def __init__(
        self, backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any], bias_owner: Any
    ) -> None:
        if bias_owner is not None:
            options = {**options, "pos_embd_params": relative_positions(bias_owner)}
        self._layer = _build(backend, index, site, options)
        self._mask = PredefinedAttentionMask.CAUSAL if site.mask.causal else PredefinedAttentionMask.FULL
        self._window = site.mask.window
        self._bias_owner = bias_owner

    def __call__(
        self, current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: Any
    ) -> Tensor:
        if current.fills_cross:
            return query.new_zeros(query.shape)
        bias = None if self._bias_owner is None else bias_table(self._bias_owner).detach()
        output: Tensor = self._layer.forward(
            packed(query),
            packed(key),
            packed(value),
            current.metadata,
            attention_mask=self._mask,
            attention_window_size=self._window,
            attention_sinks=keywords.get("s_aux"),
            relative_attention_bias=bias,
        )
        return output


class CrossLayer:
    """Cross attention. One pass stores the encoder's keys and values, and the later ones only read them."""

    def __init__(self, backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]) -> None:
        self._layer = _build(backend, index, site, options)

    def __call__(
        self, current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: object
    ) -> Tensor:
        if not current.fills_cross:
            return self._layer.forward(packed(query), None, None, current.metadata.cross)
        no_queries = packed(query)[:0]
        self._layer.forward(no_queries, packed(key), packed(value), current.metadata.cross)
        return query.new_zeros(query.shape)


class Stack:
    """The layers of an encoder or a decoder, in the order in which the model calls them.

    Attributes:
        self_sites: The sites of self attention. A site's place in the list is its layer's index in the cache.
        cross_sites: The same for cross attention and its cache.
    """

    def __init__(
        self,
        backend: type[AttentionBackend],
        sites: list[Site],
        options: dict[str, Any],
        *,
        is_decoder: bool,
        is_latent: bool = False,
    ) -> None:
        self.self_sites: list[Site] = []
        self.cross_sites: list[Site] = []
        self._modules = [site.module for site in sites]
        self._layers: list[SiteLayer] = []
        bias_owner = None  # T5's first layer holds the table for the whole stack.
        for site in sites:
            if getattr(site.module, "has_relative_attention_bias", False):
                bias_owner = site.module
            if is_decoder and not site.mask.causal:
                self._layers.append(CrossLayer(backend, len(self.cross_sites), site, options))
                self.cross_sites.append(site)
            elif is_latent:
                self._layers.append(LatentLayer(backend, len(self.self_sites), site.module, options))
                self.self_sites.append(site)
            else:
                self._layers.append(SelfLayer(backend, len(self.self_sites), site, options, bias_owner))
                self.self_sites.append(site)

    def walk(self) -> Callable[[nn.Module], SiteLayer]:
        """Gives the function that hands out the layers during one pass."""
        remaining = zip(self._modules, self._layers, strict=True)

        def next_layer(module: nn.Module) -> SiteLayer:
            expected_module, layer = next(remaining, (None, None))
            if layer is None or expected_module is not module:
                raise UnsupportedError("the model's attention layers ran in another order than when it was attached")
            return layer

        return next_layer


def _build(backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]) -> AttentionBackend:
    return backend(
        index,
        site.num_heads,
        site.head_dim,
        site.num_kv_heads,
        softmax_scale=site.scale,
        logits_soft_cap=site.soft_cap,
        attention_chunk_size=site.mask.chunk,
        **options,
    )
