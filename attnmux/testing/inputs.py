"""Random inputs for a layer, and their arrangement as arguments of `forward`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnmux import AttentionInputType, CustomAttentionMask, MLAParams, PredefinedAttentionMask
from attnmux.arrays import ceil_div
from attnmux.device import upload
from attnmux.testing.pages import bits
from attnmux.testing.reference import Inputs, ReferenceLayer
from attnmux.testing.spec import Row, num_tokens

_RELATIVE_BUCKETS = 32
_ROTATION_NOISE = 4e-6  # This covers several float32 roundings of the largest values drawn.
_OVERFLOWING_INDEX = 2**30  # Times a block of 4 keys or more, it wraps round to key 0 in 32 bits.
_STRIDED_MARGIN = 16  # A strided input has so many NaN on each side of a token.


class InputSource:
    """Draws unit-variance inputs for one layer. With smaller ones the softmax is flat, and hides mistakes.

    Args:
        reference: The oracle's layer, whose histories give the sizes of masks.
        dtype: The dtype of the inputs.
        generator: The source of randomness, on the device that the inputs are for.
        cross: Whether the layer is one of cross attention.
    """

    def __init__(self, reference: ReferenceLayer, dtype: torch.dtype, generator: torch.Generator, cross: bool) -> None:
        layer = reference.layer
        self._reference = reference
        self._layer = layer
        self._dtype = dtype
        self._generator = generator
        self._device = generator.device
        self._cross = cross

        # These stand for learned weights, so every call gets the same ones.
        self._qkv_bias: Tensor | None = None
        self._sinks: Tensor | None = None
        self._relative_bias: Tensor | None = None
        if layer.qkv_bias:
            width = layer.heads * layer.head_dim
            if layer.kv_source is None:
                width += layer.kv_heads * (layer.head_dim + layer.cache_shape.value_size)
            self._qkv_bias = self._normal(width) / 2
        if layer.sinks:
            self._sinks = self._normal(layer.heads).float() + 2  # They must be large to weigh on long rows.
        if layer.position is not None and layer.position.type == "relative":
            self._relative_bias = self._normal(layer.heads, _RELATIVE_BUCKETS)

    @property
    def output_dtype(self) -> torch.dtype:
        """The dtype that the layer's output must have."""
        return self._dtype if self._layer.out_scale is None else torch.float8_e4m3fn

    def history(self, tokens: int) -> Tensor:
        """Draws the cache's entries for so many tokens."""
        shape = self._layer.cache_shape
        return self._reference.store(self._normal(tokens, shape.kv_heads, shape.key_size + shape.value_size))

    def draw(self, rows: Sequence[Row], phase: AttentionInputType, position_ids: Tensor | None = None) -> Inputs:
        """Draws the tensors of one call. Under MLA, any `phase` but the contexts' is the generation layer's."""
        layer = self._layer
        tokens = num_tokens(rows)
        if layer.mla is None:
            inputs = self._draw_qkv(rows)
        elif phase == AttentionInputType.context_only:
            inputs = self._draw_mla_context(layer.mla, tokens)
        else:
            inputs = self._draw_mla_generation(layer.mla, tokens)
        inputs.position_ids = position_ids
        inputs.qkv_bias = self._qkv_bias
        inputs.sinks = self._sinks
        inputs.relative_bias = self._relative_bias
        if layer.own_angles and layer.position is not None and layer.position.rope is not None:
            angles = self._normal(tokens, layer.position.rope.dim // 2).float() * math.tau
            inputs.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        if layer.key_indices is not None:
            inputs.key_indices = self._draw_key_indices(rows, layer.key_indices, inputs)
        if layer.mask == "custom":
            inputs.masks = [self._draw_mask(row) for row in rows]
        if rows and layer.rotates and layer.cache_dtype(self._dtype).itemsize == 1:
            self._avoid_rounding_edges(rows, inputs)
        return inputs

    def arguments(self, inputs: Inputs, padded_tokens: int = 0, mask_size: int = 0) -> dict[str, Any]:
        """Arranges inputs in the layer's layout.

        Args:
            inputs: What `draw` gave.
            padded_tokens: Under a graph, the number of tokens to which the tensors are padded, with NaN.
            mask_size: Under a graph, the size of the one buffer that holds the masks.

        Returns:
            The keywords of `forward`, but for the metadata.
        """
        layer = self._layer
        arguments = self._token_arguments(inputs, padded_tokens)
        if inputs.masks is not None:
            arguments["attention_mask"] = CustomAttentionMask.CUSTOM
            arguments["attention_mask_data"] = self._mask_data(inputs.masks, mask_size)
        elif layer.mask == "full" and not self._cross:
            arguments["attention_mask"] = PredefinedAttentionMask.FULL

        if inputs.key_indices is not None:
            arguments["key_indices"] = self._arrange_indices(inputs.key_indices, padded_tokens)
            arguments["key_block"] = layer.key_block

        optional = {
            "attention_window_size": layer.window,
            "attention_sinks": inputs.sinks,
            "relative_attention_bias": inputs.relative_bias,
            "qkv_bias": inputs.qkv_bias,
            "out_scale": self._out_scale(),
            "use_bidirectional_spans": None if layer.uses_spans else False,
        }
        arguments |= {name: value for name, value in optional.items() if value is not None}
        if layer.own_output:
            shape = (max(len(inputs.q), padded_tokens), layer.heads * self._value_size(inputs))
            arguments["output"] = inputs.q.new_full(shape, math.nan).to(self.output_dtype)
        return arguments

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.float32).to(self._dtype)

    def _draw_qkv(self, rows: Sequence[Row]) -> Inputs:
        layer = self._layer
        inputs = Inputs(self._normal(num_tokens(rows), layer.heads, layer.head_dim))
        if layer.kv_source is None:
            num_keys = sum(row.new_keys for row in rows)
            inputs.k = self._normal(num_keys, layer.kv_heads, layer.head_dim)
            inputs.v = self._normal(num_keys, layer.kv_heads, layer.cache_shape.value_size)
        return inputs

    def _draw_mla_context(self, mla: MLAParams, tokens: int) -> Inputs:
        heads = self._layer.heads
        q, k = self._normal(2, tokens, heads, mla.qk_nope_head_dim + mla.qk_rope_head_dim)
        v = self._normal(tokens, heads, mla.v_head_dim)
        return Inputs(q, k, v, latent=self._normal(tokens, 1, self._layer.cache_shape.key_size))

    def _draw_mla_generation(self, mla: MLAParams, tokens: int) -> Inputs:
        layer = self._layer
        size = layer.cache_shape.key_size
        inputs = Inputs(self._normal(tokens, layer.heads, size), latent=self._normal(tokens, 1, size))
        if mla.qk_rope_head_dim:
            inputs.q_pe = self._normal(tokens, layer.heads, mla.qk_rope_head_dim)
        return inputs

    def _draw_mask(self, row: Row) -> Tensor:
        keys = self._reference.num_cached(row) + row.new_keys
        mask = self._normal(row.tokens, keys) > -0.25
        mask[2::7] = False  # Some queries see nothing.
        return mask

    def _draw_key_indices(self, rows: Sequence[Row], count: int, inputs: Inputs) -> Tensor:
        """They come in any order. Some repeat, some lie just past the row's end, and some name nothing at all."""
        layer = self._layer
        shape = [len(inputs.q), count]
        if layer.indices_by_head:
            shape.insert(1, layer.cache_shape.kv_heads if inputs.k is None else inputs.k.shape[1])
        blocks = [ceil_div(self._reference.num_cached(row) + row.new_keys, layer.key_block) for row in rows]
        limits = upload(np.array(blocks, np.int64).repeat([row.tokens for row in rows]) + 1, self._device)
        draws, fates = torch.rand(2, *shape, generator=self._generator, device=self._device)
        indices: Tensor = (draws * limits.view(-1, *[1] * (len(shape) - 1))).int()
        indices.masked_fill_(fates < 0.15, -1)
        indices.masked_fill_(fates < 0.03, _OVERFLOWING_INDEX)
        return indices

    def _arrange_indices(self, indices: Tensor, padded_tokens: int) -> Tensor:
        """Copies them into a tensor of the layer's layout. All around them is an index that would change the result."""
        tokens, *middle, count = indices.shape
        margin = _STRIDED_MARGIN if self._layer.layout == "strided" else 0
        buffer = indices.new_zeros((max(tokens, padded_tokens), *middle, count + 2 * margin))
        result = buffer[..., margin : margin + count]
        result[:tokens] = indices
        return result

    def _avoid_rounding_edges(self, rows: Sequence[Row], inputs: Inputs) -> None:
        """Redraws the keys that a float32 rotation could rightly round to either of two 8-bit values."""
        keys = inputs.k if inputs.latent is None else inputs.latent
        if keys is None:
            return
        while True:
            rotated = self._reference.entries(rows, inputs)
            below = self._reference.store(rotated - _ROTATION_NOISE)
            above = self._reference.store(rotated + _ROTATION_NOISE)
            on_an_edge = (bits(below) != bits(above))[..., : keys.shape[2]]
            if not on_an_edge.any():
                return
            keys.copy_(torch.where(on_an_edge, self._normal(*keys.shape), keys))

    def _token_arguments(self, inputs: Inputs, padded_tokens: int) -> dict[str, Any]:
        """The arguments that have an entry for each token."""

        def arrange(*parts: Tensor) -> Tensor:
            return self._arrange(parts, padded_tokens)

        arguments: dict[str, Any] = {"k": None, "v": None}
        fused = self._layer.mla or (self._layer.layout == "fused" and not self._cross)
        if inputs.k is None or inputs.v is None or (self._cross and not len(inputs.k)):
            arguments["q"] = arrange(inputs.q)
        elif fused:
            arguments["q"] = arrange(inputs.q, inputs.k, inputs.v)
        else:
            arguments = {"q": arrange(inputs.q), "k": arrange(inputs.k), "v": arrange(inputs.v)}
        if inputs.latent is not None:
            arguments["latent_cache"] = arrange(inputs.latent).flatten(1)
        if inputs.q_pe is not None:
            arguments["q_pe"] = arrange(inputs.q_pe).flatten(1).unflatten(1, inputs.q_pe.shape[1:])
        if inputs.cos_sin is not None:
            arguments["rotary_cos_sin"] = arrange(inputs.cos_sin[:, None]).flatten(1)
        return arguments

    def _arrange(self, parts: Sequence[Tensor], padded_tokens: int) -> Tensor:
        """Copies the parts side by side into one tensor of the layer's layout, with NaN all around them."""
        joined = torch.cat([part.flatten(1) for part in parts], 1)
        tokens, width = joined.shape
        margin = _STRIDED_MARGIN if self._layer.layout == "strided" else 0
        buffer = joined.new_full((max(tokens, padded_tokens), width + 2 * margin), math.nan)
        result = buffer[:, margin : margin + width]
        result[:tokens] = joined
        if self._layer.layout == "heads" and len(parts) == 1:
            return torch.unflatten(result, 1, parts[0].shape[1:])
        return result

    def _mask_data(self, masks: Sequence[Tensor], mask_size: int) -> Tensor | list[Tensor]:
        """`forward` takes a list of matrices or one flat tensor. The layouts share out the two forms."""
        if self._layer.layout == "flat" and not mask_size:
            return list(masks)
        spare = max(mask_size - sum(mask.numel() for mask in masks), 0)
        filler = torch.ones(spare, dtype=torch.bool, device=self._device)
        return torch.cat([*(mask.flatten() for mask in masks), filler])

    def _out_scale(self) -> float | Tensor | None:
        """`forward` takes a number or a tensor. The layouts share out the two forms."""
        scale = self._layer.out_scale
        if scale is None or self._layer.layout == "flat":
            return scale
        return torch.full((1,), scale, dtype=torch.float32, device=self._device)

    def _value_size(self, inputs: Inputs) -> int:
        mla = self._layer.mla
        if mla is None:
            return self._layer.cache_shape.value_size
        if inputs.v is None:
            return mla.kv_lora_rank
        return mla.v_head_dim
