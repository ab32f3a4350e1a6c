"""The oracle as a layer: it keeps each request's history, and adds biases, positions, 8 bits and MLA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from attnmux.device import upload
from attnmux.testing.oracle import reference_attention
from attnmux.testing.positions import alibi_slopes, rotate, t5_buckets
from attnmux.testing.spec import Event, Fork, Free, Layer, Reorder, Rewind, Row

_T = TypeVar("_T")


@dataclass
class Inputs:
    """One call's tensors, as `[tokens, heads, size]`. MLA's generation phase has no `k` or `v`."""

    q: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    latent: Tensor | None = None  # [tokens, 1, size]
    q_pe: Tensor | None = None
    position_ids: Tensor | None = None
    masks: Sequence[Tensor] | None = None
    qkv_bias: Tensor | None = None
    sinks: Tensor | None = None
    relative_bias: Tensor | None = None


class Expected(NamedTuple):
    out: Tensor
    lse: Tensor
    stored: Tensor  # what the cache gains: [tokens, 2 (1 for MLA), kv_heads, head_dim]


def follow(event: Event, state: dict[int, _T], shorten: Callable[[_T, int], _T]) -> None:
    """Applies a fork, a reorder, a rewind or a free to a value per request, which is never changed in place."""
    match event:
        case Fork(parent, child):
            state[child] = state[parent]
        case Reorder(requests, parents):
            state.update({request: state[requests[parent]] for request, parent in zip(requests, parents, strict=True)})
        case Rewind(request, tokens):
            state[request] = shorten(state[request], tokens)
        case Free(request):
            del state[request]


class ReferenceLayer:
    """`history[request]` is what the cache must hold. `star` is the block size and the anchor size of context rows."""

    def __init__(
        self,
        layer: Layer,
        dtype: torch.dtype,
        *,
        star: tuple[int, int] | None = None,
        tp_size: int = 1,
        tp_rank: int = 0,
    ) -> None:
        self.layer = layer
        self.history: dict[int, Tensor] = {}
        self._cache_dtype = layer.cache_dtype(dtype)
        self._star = star
        self._slopes = np.array(alibi_slopes(layer.heads * tp_size)).reshape(tp_size, -1, 1, 1)[tp_rank]

    def forward(self, rows: Sequence[Row], inputs: Inputs) -> Expected:
        """Appends the rows' keys and values to their histories, and attends."""
        layer, mla = self.layer, self.layer.mla
        q = self._biased(inputs)[0]
        if inputs.q_pe is not None:
            q = torch.cat([q[..., : -inputs.q_pe.shape[2]], inputs.q_pe.double()], 2)
        streaming = layer.sink_tokens and layer.window
        sink_q = self._rotate(q, rows, inputs, layer.window) if streaming else None
        q = self._rotate(q, rows, inputs)
        entries = self.entries(rows, inputs)
        stored = self.store(entries)

        outs, lses = [], []
        start = key_start = 0
        for index, row in enumerate(rows):
            own, new = slice(start, start + row.tokens), slice(key_start, key_start + row.new_keys)
            start, key_start = own.stop, new.stop
            past = self.history.get(row.request, stored[:0])
            self.history[row.request] = torch.cat([past, stored[new]])
            if mla and inputs.k is not None and inputs.v is not None:
                positional = entries[new, 0, :, mla.kv_lora_rank :].expand(-1, layer.heads, -1)
                k, v = torch.cat([inputs.k[new, :, : mla.qk_nope_head_dim].double(), positional], 2), inputs.v[new]
            else:
                known = self.load(self.history[row.request])
                k, v = known[:, 0], known[:, 0, :, : mla.kv_lora_rank] if mla else known[:, 1]
            out, lse = reference_attention(
                q[own],
                k,
                v,
                scale=self._scale(),
                causal=layer.mask == "causal",
                mask=None if inputs.masks is None else inputs.masks[index],
                window=layer.window,
                chunk=layer.chunk,
                star=self._star if row.kind == "context" and row.kv_tokens is None else None,
                sink_tokens=(layer.sink_tokens or 0) if streaming else 0,
                sink_q=None if sink_q is None else sink_q[own],
                soft_cap=layer.soft_cap,
                bias=self._position_bias(inputs),
                sinks=inputs.sinks,
            )
            outs.append(out.flatten(1))
            lses.append(lse)
        out = torch.cat(outs)
        if layer.out_scale is not None:
            out = (out * layer.out_scale).clamp(-448, 448)
        return Expected(out, torch.cat(lses), stored)

    def entries(self, rows: Sequence[Row], inputs: Inputs) -> Tensor:
        """The step's biased and rotated keys and values, not yet rounded."""
        if inputs.latent is not None:
            return self._rotate(inputs.latent.double(), rows, inputs)[:, None]
        _, k, v = self._biased(inputs)
        return torch.stack([self._rotate(k, rows, inputs), v], 1)

    def store(self, entries: Tensor) -> Tensor:
        if self._cache_dtype.itemsize > 1:
            return entries.to(self._cache_dtype)
        # The divisor is a tensor: on CUDA, torch multiplies by the reciprocal of a Python number.
        scaled = entries.float() / self._cache_scales(entries)
        scaled = scaled.round().clamp(-128, 127) if self._cache_dtype == torch.int8 else scaled.clamp(-448, 448)
        return scaled.to(self._cache_dtype)

    def load(self, stored: Tensor) -> Tensor:
        return stored.double() if stored.itemsize > 1 else stored.double() * self._cache_scales(stored)

    def _cache_scales(self, like: Tensor) -> Tensor:
        quant = self.layer.quant
        scales = np.array([quant.k_scale, quant.v_scale] if quant else [1, 1], np.float32)
        return upload(scales[: like.shape[1], None, None], like.device)

    def _scale(self) -> float:
        layer = self.layer
        size = layer.mla.qk_nope_head_dim + layer.mla.qk_rope_head_dim if layer.mla else layer.head_dim
        return layer.softmax_scale or 1 / ((layer.q_scaling or 1) * size**0.5)

    def _biased(self, inputs: Inputs) -> list[Tensor]:
        parts = [x.double() for x in (inputs.q, inputs.k, inputs.v) if x is not None]
        if inputs.qkv_bias is None:
            return parts
        biases = inputs.qkv_bias.double().split([x.shape[1] * x.shape[2] for x in parts])
        return [x + bias.view(x.shape[1:]) for x, bias in zip(parts, biases, strict=True)]

    def _rotate(self, x: Tensor, rows: Sequence[Row], inputs: Inputs, below: int | None = None) -> Tensor:
        position = self.layer.position
        if position is None or position.rope is None:
            return x
        spans = [(len(self.history.get(row.request, ())), row.tokens) for row in rows]
        ids = inputs.position_ids
        if ids is None:
            ids = upload(np.concatenate([cached + np.arange(new) for cached, new in spans]), x.device)
        if below is not None:
            ids = ids.clamp(max=below - 1)
        lengths = [cached + new for cached, new in spans for _ in range(new)]
        skip = x.shape[2] - position.rope.dim if self.layer.mla else 0
        turned = rotate(x[..., skip:], position.rope, position.is_neox, ids.expand(3, -1), lengths)
        return torch.cat([x[..., :skip], turned], 2)

    def _position_bias(self, inputs: Inputs) -> Callable[[Tensor], Tensor] | None:
        position, table = self.layer.position, inputs.relative_bias
        if position is not None and position.type == "alibi":
            return lambda distance: upload(self._slopes, distance.device) * distance
        if position is None or table is None:
            return None
        both_ways = self.layer.mask != "causal" if position.bidirectional is None else position.bidirectional
        return lambda distance: table[:, t5_buckets(distance, table.shape[1], position.max_distance, both_ways)]
