"""The attnmux layers that stand at a model's attention sites."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnmux import (
    AttentionBackend,
    CustomAttentionMask,
    PositionalEmbeddingParams,
    PositionEmbeddingType,
    PredefinedAttentionMask,
)
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.latent import LatentLayer
from attnmux.integrations.transformers.passes import Pass, SiteLayer
from attnmux.integrations.transformers.patches import TUNES_TEMPERATURE
from attnmux.integrations.transformers.sites import Site
from attnmux.integrations.transformers.trees import tree_window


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
    embedding = bias_owner.relative_attention_bias
    table: Tensor = embedding.weight
    if type(embedding) is not nn.Embedding:  # The weight of an adapted table lacks what the adapter adds.
        table = embedding(torch.arange(len(table), device=table.device))
    return table.T


class SelfLayer:
    """Self attention. `bias_owner` is the module that has T5's bias table, or None."""

    def __init__(
        self,
        backend: type[AttentionBackend],
        index: int,
        site: Site,
        options: dict[str, Any],
        bias_owner: Any,
        max_draft_tokens: int,
    ) -> None:
        if isinstance(options.get("quant_config"), list | tuple):
            storing_layer = index if site.kv_source is None else site.kv_source
            options = {**options, "quant_config": options["quant_config"][storing_layer]}
        if bias_owner is not None:
            options = {**options, "pos_embd_params": relative_positions(bias_owner)}
        self._layer = _build(backend, index, site, {**options, "attention_chunk_size": site.mask.chunk})
        # A tree's mask holds the chunks, since they go by a token's depth and not by its index.
        self._tree_layer = self._layer if site.mask.chunk is None else _build(backend, index, site, options)
        self._tree_window = tree_window(site.mask, max_draft_tokens)
        self._index = index
        self._site = site
        self._mask = PredefinedAttentionMask.CAUSAL if site.mask.causal else PredefinedAttentionMask.FULL
        self._bias_owner = bias_owner
        self._tunes_temperature = hasattr(site.module, TUNES_TEMPERATURE)

    def __call__(
        self, current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: Any
    ) -> Tensor:
        if current.fills_cross:
            return query.new_zeros(query.shape)
        site = self._site
        q = packed(query)
        if self._tunes_temperature and current.positions is not None:
            q = _with_temperature(q, site.module, current.positions)

        options: dict[str, Any] = {"attention_sinks": keywords.get("s_aux")}
        if self._bias_owner is not None:
            options["relative_attention_bias"] = bias_table(self._bias_owner).detach()
        if "selection" in keywords:
            options["key_indices"] = keywords["selection"].key_indices(current.metadata, self._index)
        if site.ignores_spans:
            options["use_bidirectional_spans"] = False
        if current.tree_masks is None:
            layer = self._layer
            options["attention_mask"] = self._mask
            options["attention_window_size"] = site.mask.window
        else:
            layer = self._tree_layer
            options["attention_mask"] = CustomAttentionMask.CUSTOM
            options["attention_mask_data"] = current.tree_masks[site.mask]
            options["attention_window_size"] = self._tree_window

        output: Tensor
        if isinstance(layer, LatentLayer):
            output = layer.attend(current, q, packed(key), packed(value), **options)
        elif site.kv_source is None:
            output = layer.forward(q, packed(key), packed(value), current.metadata, **options)
        else:
            output = layer.forward(q, None, None, current.metadata, **options)
        return output


class CrossLayer:
    """Cross attention. One pass stores the encoder's keys and values, and the later ones only read them."""

    def __init__(self, backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]) -> None:
        self._layer = _build_plain(backend, index, site, options)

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
        max_draft_tokens: int = 0,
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
            else:
                index = len(self.self_sites)
                self._layers.append(SelfLayer(backend, index, site, options, bias_owner, max_draft_tokens))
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


def _build(
    backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]
) -> AttentionBackend | LatentLayer:
    if site.latent is None:
        return _build_plain(backend, index, site, options)
    return LatentLayer(backend, index, site.num_heads, site.latent, _with_logit_options(options, site))


def _build_plain(backend: type[AttentionBackend], index: int, site: Site, options: dict[str, Any]) -> AttentionBackend:
    options = _with_logit_options(options, site)
    # These two are given only where they matter, since a plug-in's constructor may not know them.
    if site.value_dim != site.head_dim:
        options["v_head_dim"] = site.value_dim
    if site.kv_source is not None:
        options["kv_source_layer"] = site.kv_source
    return backend(index, site.num_heads, site.head_dim, site.num_kv_heads, **options)


def _with_logit_options(options: dict[str, Any], site: Site) -> dict[str, Any]:
    return {**options, "softmax_scale": site.scale, "logits_soft_cap": site.soft_cap}


def _with_temperature(q: Tensor, module: Any, positions: Tensor) -> Tensor:
    """Llama 4 scales the queries of its layers without RoPE up, by the logarithm of their position."""
    steps = torch.floor((positions.float() + 1) / module.floor_scale)
    scales = 1 + module.attn_scale * torch.log1p(steps)
    scaled: Tensor = q * scales[:, None, None]
    return scaled.to(q.dtype)
