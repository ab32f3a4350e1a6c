"""The oracle as a layer: it keeps each request's history, and adds biases, positions, 8-bit caches and MLA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux.device import upload
from attnmux.testing.oracle import reference_attention
from attnmux.testing.positions import alibi_slopes, rotate, t5_buckets, turn
from attnmux.testing.selection import Choice, PageChooser
from attnmux.testing.spec import Layer, Row, kind_order

_FP8_MAX = 448


@dataclass
class Inputs:
    """One call's tensors, as `[tokens, heads, size]`. MLA's generation phase and a `kv_source` need no `k` or `v`."""

    q: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    latent: Tensor | None = None  # It has one head.
    q_pe: Tensor | None = None
    position_ids: Tensor | None = None
    masks: Sequence[Tensor] | None = None  # Each row has its own matrix.
    qkv_bias: Tensor | None = None
    sinks: Tensor | None = None
    relative_bias: Tensor | None = None
    cos_sin: Tensor | None = None
    key_indices: Tensor | None = None


class Expected(NamedTuple):
    """What a call must return, and what it must add to the cache."""

    out: Tensor
    lse: Tensor
    stored: Tensor  # It is `[tokens, kv_heads, key size + value size]`, and empty in a layer with a `kv_source`.
    is_close: Tensor  # For each token, whether a sparse layer's choice of pages is too close to hold a backend to it.


class ReferenceLayer:
    """Computes what a backend's layer must give. `history[request]` is what the cache must hold for a request.

    A layer with a `kv_source` must be given that layer's `history`, and must run after it.

    Args:
        layer: The layer's options.
        dtype: The dtype of its inputs.
        star: Star's block size and anchor size, which apply to context rows, or None.
        tp_size: The number of tensor-parallel ranks.
        tp_rank: The rank whose ALiBi slopes the layer has.
        page_size: The tokens in a page, which a sparse layer chooses by.
    """

    def __init__(
        self,
        layer: Layer,
        dtype: torch.dtype,
        *,
        star: tuple[int, int] | None = None,
        tp_size: int = 1,
        tp_rank: int = 0,
        page_size: int = 16,
    ) -> None:
        self.layer = layer
        self.history: dict[int, Tensor] = {}
        self._cache_dtype = layer.cache_dtype(dtype)
        self._dtype = dtype
        self._page_size = page_size
        self._star = star
        self._slopes = np.array(alibi_slopes(layer.heads * tp_size)).reshape(tp_size, -1, 1, 1)[tp_rank]
        self._sink_tokens = (layer.sink_tokens or 0) if layer.window else 0

    def forward(self, rows: Sequence[Row], inputs: Inputs) -> Expected:
        """Appends the rows' keys and values to their histories, and attends."""
        layer = self.layer
        unrotated_q = self._queries(inputs)
        q = self._rotate(unrotated_q, rows, inputs)
        sink_q = None
        if self._sink_tokens:
            # StreamingLLM counts positions among the tokens that it keeps.
            sink_q = self._rotate(unrotated_q, rows, inputs, positions_below=layer.window)
        entries = stored = q[:0]
        if layer.kv_source is None:
            entries = self.entries(rows, inputs)
            stored = self.store(entries)

        outs = []
        lses = []
        is_close = q.new_zeros(len(q), dtype=torch.bool)
        knows_contexts = list(rows) == sorted(rows, key=kind_order)  # Only then can a step count them.
        own_queries = own_keys = slice(0, 0)
        for index, row in enumerate(rows):
            own_queries = slice(own_queries.stop, own_queries.stop + row.tokens)
            own_keys = slice(own_keys.stop, own_keys.stop + row.new_keys)
            cached = self.num_cached(row)
            if layer.kv_source is None:
                past = self.history.get(row.request, stored[:0])
                self.history[row.request] = torch.cat([past, stored[own_keys]])
            k, v = self._keys_and_values(row, inputs, entries, own_keys)
            star = self._star if row.kind == "context" and row.kv_tokens is None else None
            spans = [(cached + start, cached + end) for start, end in row.spans if layer.uses_spans]
            key_indices = None if inputs.key_indices is None else inputs.key_indices[own_queries]
            key_block = layer.key_block
            choice = self._choose_pages(row, q[own_queries], star, spans, knows_contexts)
            if choice is not None:
                page_numbers = torch.arange(choice.is_read.shape[2], device=q.device)
                key_indices = torch.where(choice.is_read, page_numbers, -1)
                key_block = self._page_size
                is_close[own_queries] = choice.is_close
            out, lse = reference_attention(
                q[own_queries],
                k,
                v,
                scale=self._scale(),
                causal=layer.mask == "causal",
                mask=None if inputs.masks is None else inputs.masks[index],
                window=layer.window,
                chunk=layer.chunk,
                star=star,
                sink_tokens=self._sink_tokens,
                sink_q=None if sink_q is None else sink_q[own_queries],
                soft_cap=layer.soft_cap,
                bias=self._position_bias(inputs),
                sinks=inputs.sinks,
                spans=spans,
                key_indices=key_indices,
                key_block=key_block,
            )
            outs.append(out.flatten(1))
            lses.append(lse)
        out = torch.cat(outs)
        if layer.out_scale is not None:
            out = (out * layer.out_scale).clamp(-_FP8_MAX, _FP8_MAX)
        return Expected(out, torch.cat(lses), stored, is_close)

    def num_cached(self, row: Row) -> int:
        """The keys that a row has from earlier steps. It must be asked before this layer runs the row."""
        length = len(self.history.get(row.request, ()))
        if self.layer.kv_source is None:
            return length
        return length - row.new_keys

    def entries(self, rows: Sequence[Row], inputs: Inputs) -> Tensor:
        """The step's biased and rotated keys and values, not yet rounded to the cache's dtype."""
        if inputs.latent is not None:
            return self._rotate(inputs.latent.double(), rows, inputs)
        _, k, v = self._biased(inputs)
        return torch.cat([self._rotate(k, rows, inputs), v], 2)

    def store(self, entries: Tensor) -> Tensor:
        """Rounds or quantises entries as the cache holds them."""
        if self._cache_dtype.itemsize > 1:
            return entries.to(self._cache_dtype)
        # The divisor is a tensor: on CUDA, torch multiplies by the reciprocal of a Python number.
        scaled = entries.float() / self._cache_scales(entries)
        if self._cache_dtype == torch.int8:
            return scaled.round().clamp(-128, 127).to(torch.int8)
        return scaled.clamp(-_FP8_MAX, _FP8_MAX).to(self._cache_dtype)

    def load(self, stored: Tensor) -> Tensor:
        """The float64 values that the cache's entries stand for."""
        if stored.itemsize > 1:
            return stored.double()
        return stored.double() * self._cache_scales(stored)

    def _choose_pages(
        self, row: Row, q: Tensor, star: tuple[int, int] | None, spans: Sequence[tuple[int, int]], knows_contexts: bool
    ) -> Choice | None:
        """The pages that a row reads, once its keys are in the history. It is None if the layer runs densely."""
        layer = self.layer
        if layer.sparse is None or layer.mask != "causal" or layer.window or layer.chunk:
            return None
        stored = self.history[row.request]
        scales = self._cache_scales(stored)[:, 0].double() * self._scale()
        chooser = PageChooser(layer, layer.sparse, self._dtype, stored[..., : layer.head_dim], scales, self._page_size)
        if row.tokens == 1 and not (knows_contexts and row.kind == "context"):
            return chooser.for_decode(q)
        return chooser.for_prompt(q, star, spans)

    def _queries(self, inputs: Inputs) -> Tensor:
        q = self._biased(inputs)[0]
        if inputs.q_pe is None:
            return q
        return torch.cat([q[..., : -inputs.q_pe.shape[2]], inputs.q_pe.double()], 2)

    def _keys_and_values(self, row: Row, inputs: Inputs, entries: Tensor, own_keys: slice) -> tuple[Tensor, Tensor]:
        """What a row attends over: its history, except that MLA's context phase brings expanded keys and values."""
        mla = self.layer.mla
        if mla and inputs.k is not None and inputs.v is not None:
            content = inputs.k[own_keys, :, : mla.qk_nope_head_dim].double()
            positional = entries[own_keys, :, mla.kv_lora_rank :].expand(-1, self.layer.heads, -1)
            return torch.cat([content, positional], 2), inputs.v[own_keys]
        history = self.load(self.history[row.request])
        if mla:
            return history, history[..., : mla.kv_lora_rank]
        key_size = self.layer.head_dim
        return history[..., :key_size], history[..., key_size:]

    def _cache_scales(self, entries: Tensor) -> Tensor:
        """The scale of each value of an entry."""
        shape = self.layer.cache_shape
        scales = np.ones((shape.kv_heads, shape.key_size + shape.value_size), np.float32)
        if self.layer.quant:
            scales[:, : shape.key_size] = np.reshape(self.layer.quant.k_scale, (-1, 1))
            scales[:, shape.key_size :] = np.reshape(self.layer.quant.v_scale, (-1, 1))
        return upload(scales, entries.device)

    def _scale(self) -> float:
        layer = self.layer
        if layer.softmax_scale:
            return layer.softmax_scale
        size = layer.head_dim
        if layer.mla:
            size = layer.mla.qk_nope_head_dim + layer.mla.qk_rope_head_dim
        return float(1 / ((layer.q_scaling or 1) * size**0.5))

    def _biased(self, inputs: Inputs) -> list[Tensor]:
        """Those of `q`, `k` and `v` that the call has, in float64 and with the QKV bias added."""
        parts = [x.double() for x in (inputs.q, inputs.k, inputs.v) if x is not None]
        if inputs.qkv_bias is None:
            return parts
        biases = inputs.qkv_bias.double().split([x.shape[1] * x.shape[2] for x in parts])
        return [x + bias.view(x.shape[1:]) for x, bias in zip(parts, biases, strict=True)]

    def _rotate(self, x: Tensor, rows: Sequence[Row], inputs: Inputs, positions_below: int | None = None) -> Tensor:
        position = self.layer.position
        if position is None or position.rope is None:
            return x
        # MLA rotates the end of a head, and other layers its start.
        start = x.shape[2] - position.rope.dim if self.layer.mla else 0
        if inputs.cos_sin is not None:
            turns = torch.complex(*inputs.cos_sin.double().chunk(2, 1))
            return torch.cat([x[..., :start], turn(x[..., start:], turns, position.is_neox)], 2)

        indices = []
        lengths = []
        for row in rows:
            cached = self.num_cached(row)
            indices.append(cached + np.arange(row.tokens))
            lengths += [cached + row.tokens] * row.tokens
        positions = inputs.position_ids
        if positions is None:
            positions = upload(np.concatenate(indices), x.device)
        if positions_below is not None:
            positions = positions.clamp(max=positions_below - 1)
        turned = rotate(x[..., start:], position.rope, position.is_neox, positions.expand(3, -1), lengths)
        return torch.cat([x[..., :start], turned], 2)

    def _position_bias(self, inputs: Inputs) -> Callable[[Tensor], Tensor] | None:
        position = self.layer.position
        if position is None:
            return None
        if position.type == "alibi":
            return lambda distance: upload(self._slopes, distance.device) * distance
        table = inputs.relative_bias
        if table is None:
            return None
        bidirectional = position.bidirectional
        if bidirectional is None:
            bidirectional = self.layer.mask != "causal"
        return lambda distance: table[:, t5_buckets(distance, table.shape[1], position.max_distance, bidirectional)]
