"""Random inputs for a layer, and their arrangement as arguments of `forward`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux import CustomAttentionMask, PredefinedAttentionMask
from attnmux.testing.pages import bits
from attnmux.testing.reference import Inputs, ReferenceLayer
from attnmux.testing.spec import Row

_BUCKETS = 32
_ROTATION_NOISE = 4e-6  # several float32 roundings of the largest values drawn


class InputSource:
    """Draws unit-variance inputs for `reference`'s layer. With smaller ones the softmax is flat and hides mistakes."""

    def __init__(self, reference: ReferenceLayer, dtype: torch.dtype, generator: torch.Generator, cross: bool) -> None:
        self._reference = reference
        self._layer = layer = reference.layer
        self._dtype = dtype
        self._generator = generator
        self._device = generator.device
        self._cross = cross
        self._weights: dict[str, Any] = {}
        if layer.qkv_bias:
            self._weights["qkv_bias"] = self._normal((layer.heads + 2 * layer.kv_heads) * layer.head_dim) / 2
        if layer.sinks:
            self._weights["sinks"] = self._normal(layer.heads).float() + 2  # large enough to weigh on long rows
        if layer.position is not None and layer.position.type == "relative":
            self._weights["relative_bias"] = self._normal(layer.heads, _BUCKETS)

    def history(self, tokens: int) -> Tensor:
        return self._reference.store(self._normal(tokens, 1 if self._layer.mla else 2, *self._layer.cache_shape))

    def draw(self, rows: Sequence[Row], position_ids: Tensor | None = None) -> Inputs:
        layer, mla = self._layer, self._layer.mla
        tokens, keys = sum(row.tokens for row in rows), sum(row.new_keys for row in rows)
        if mla is None:
            k, v = self._normal(2, keys, layer.kv_heads, layer.head_dim)
            inputs = Inputs(self._normal(tokens, layer.heads, layer.head_dim), k, v, **self._weights)
        elif rows and rows[0].kind == "context":
            q, k = self._normal(2, tokens, layer.heads, mla.qk_nope_head_dim + mla.qk_rope_head_dim)
            v = self._normal(tokens, layer.heads, mla.v_head_dim)
            inputs = Inputs(q, k, v, latent=self._normal(tokens, *layer.cache_shape), **self._weights)
        else:
            inputs = Inputs(
                self._normal(tokens, layer.heads, layer.cache_shape[1]),
                latent=self._normal(tokens, *layer.cache_shape),
                q_pe=self._normal(tokens, layer.heads, mla.qk_rope_head_dim),
                **self._weights,
            )
        inputs.position_ids = position_ids
        if layer.mask == "custom":
            inputs.masks = [self._mask(row) for row in rows]
        if rows and layer.rotates and layer.cache_dtype(self._dtype).itemsize == 1:
            self._avoid_rounding_edges(rows, inputs)
        return inputs

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.float32).to(self._dtype)

    def _mask(self, row: Row) -> Tensor:
        keys = len(self._reference.history.get(row.request, ())) + row.new_keys
        mask = self._normal(row.tokens, keys) > -0.25
        mask[2::7] = False  # some queries see nothing
        return mask

    def _avoid_rounding_edges(self, rows: Sequence[Row], inputs: Inputs) -> None:
        """Redraws the keys that a float32 rotation could rightly round to either of two 8-bit values."""
        store, keys = self._reference.store, inputs.k if inputs.latent is None else inputs.latent
        while keys is not None:
            entries = self._reference.entries(rows, inputs)[:, :1]
            close = (bits(store(entries - _ROTATION_NOISE)) != bits(store(entries + _ROTATION_NOISE)))[:, 0]
            if not close.any():
                return
            keys.copy_(torch.where(close, self._normal(*keys.shape), keys))

    def arguments(self, inputs: Inputs, padded_tokens: int = 0, mask_size: int = 0) -> dict[str, Any]:
        """The keywords of `forward`. A graph pads the tokens with NaN, and its masks to one buffer of `mask_size`."""
        layer, tokens = self._layer, max(len(inputs.q), padded_tokens)

        def arrange(*parts: Tensor) -> Tensor:
            joined = torch.cat([part.flatten(1) for part in parts], 1)
            count, width = joined.shape
            margin = 16 if layer.layout == "strided" else 0
            result = joined.new_full((max(count, padded_tokens), width + 2 * margin), math.nan)
            result = result[:, margin : margin + width]
            result[:count] = joined
            return result.unflatten(1, parts[0].shape[1:]) if layer.layout == "heads" and len(parts) == 1 else result

        result: dict[str, Any] = {"k": None, "v": None}
        if inputs.k is None or inputs.v is None or (self._cross and not len(inputs.k)):
            result["q"] = arrange(inputs.q)
        elif layer.mla or (layer.layout == "fused" and not self._cross):
            result["q"] = arrange(inputs.q, inputs.k, inputs.v)
        else:
            result = {"q": arrange(inputs.q), "k": arrange(inputs.k), "v": arrange(inputs.v)}
        if inputs.latent is not None:
            result["latent_cache"] = arrange(inputs.latent).flatten(1)
        if inputs.q_pe is not None:
            result["q_pe"] = arrange(inputs.q_pe).flatten(1).unflatten(1, inputs.q_pe.shape[1:])

        if inputs.masks is not None:
            result["attention_mask"] = CustomAttentionMask.CUSTOM
            result["attention_mask_data"] = list(inputs.masks)
            if mask_size or layer.layout != "flat":
                spare = max(mask_size - sum(mask.numel() for mask in inputs.masks), 0)
                filler = torch.ones(spare, dtype=torch.bool, device=self._device)
                result["attention_mask_data"] = torch.cat([*(mask.flatten() for mask in inputs.masks), filler])
        elif layer.mask == "full" and not self._cross:
            result["attention_mask"] = PredefinedAttentionMask.FULL

        optional = {
            "attention_window_size": layer.window,
            "attention_sinks": inputs.sinks,
            "relative_attention_bias": inputs.relative_bias,
            "qkv_bias": inputs.qkv_bias,
            "out_scale": layer.out_scale,
        }
        result |= {name: value for name, value in optional.items() if value is not None}
        if layer.out_scale is not None and layer.layout != "flat":
            result["out_scale"] = torch.full((1,), layer.out_scale, dtype=torch.float32, device=self._device)
        if layer.own_output:
            size = layer.head_dim
            if layer.mla:
                size = layer.mla.kv_lora_rank if inputs.v is None else layer.mla.v_head_dim
            result["output"] = inputs.q.new_full((tokens, layer.heads * size), math.nan).to(self.output_dtype)
        return result

    @property
    def output_dtype(self) -> torch.dtype:
        return self._dtype if self._layer.out_scale is None else torch.float8_e4m3fn
