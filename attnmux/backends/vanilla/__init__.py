"""Attention in plain torch, in float32, on any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnmux.arrays import Ints, indptr, ranges
from attnmux.device import upload
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import Inputs, Kernel, Keys
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.gather import take

_SCORES = 2**25  # the most scores, and the most gathered values of a batch, that exist at once
_QUERIES = 256  # in a tile; smaller ones skip more of what a causal mask hides


class _Batch(NamedTuple):
    """Segments with equally many queries and about as many keys, which are computed together."""

    queries: torch.Tensor  # [segments, queries]
    keys: torch.Tensor  # [segments, keys]; a short segment repeats its last key
    geometry: torch.Tensor  # [4, segments, 1, 1]: k_len, offset, and the custom mask's start and width
    offsets: tuple[int, int]  # the least and the greatest
    masks: dict[int, torch.Tensor]  # of a batch that is one small tile, kept for the next layers


class VanillaKernel(Kernel):
    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._keys = Keys(params, device)

    def plan(self, group: Group, step: Step) -> None:
        segments, params = group.segments, self.params
        self._causal, self._window = group.causal, group.window
        self._keys.plan(segments, step)
        layout = segments.mask_layout(step.rows, step.row_range(params.input_type)[0])
        geometry, q_starts = np.stack([segments.k_len, segments.offset, *layout]), indptr(segments.q_len)
        self._blind = bool((segments.k_len == 0).any())
        self._batches = []
        for members in self._alike(segments.q_len, segments.k_len):
            k_len, offset = segments.k_len[members], segments.offset[members]
            queries = ranges(q_starts[members], segments.q_len[members]).reshape(len(members), -1)
            keys = self._keys.bounds[members, None] + np.minimum(np.arange(k_len.max()), k_len[:, None] - 1)
            on_device = [upload(x, self.device) for x in (queries, keys, geometry[:, members, None, None])]
            index = self._keys.index[on_device[1]]
            self._batches.append(_Batch(on_device[0], index, on_device[2], (int(offset.min()), int(offset.max())), {}))

    def _alike(self, q_len: Ints, k_len: Ints) -> list[list[int]]:
        params = self.params
        batches: list[list[int]] = []
        for i in np.lexsort((-k_len, q_len)).tolist():
            if not k_len[i]:
                continue
            if batches and q_len[head := batches[-1][0]] == q_len[i] and k_len[head] <= 1.5 * k_len[i] + 64:
                width = max(params.num_heads * min(q_len[i], _QUERIES), params.num_kv_heads * params.head_dim)
                if (len(batches[-1]) + 1) * k_len[head] * width <= _SCORES:
                    batches[-1].append(i)
                    continue
            batches.append([i])
        return batches

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        if inputs.q_pe is not None:
            q = torch.cat([q, inputs.q_pe], 2)
        if self._blind:
            out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
        *sources, scales = self._keys.sources(inputs)
        with torch.autocast(self.device.type, enabled=False):
            for batch in self._batches:
                k, v = (
                    take(source, batch.keys.flatten(), scale, torch.float32)
                    .unflatten(0, batch.keys.shape)
                    .transpose(1, 2)
                    for source, scale in zip(sources, scales, strict=True)
                )
                size = min(max(_SCORES // (batch.keys.numel() * self.params.num_heads), 1), _QUERIES)
                for first in range(0, batch.queries.shape[1], size):
                    tokens = batch.queries[:, first : first + size]
                    tile_out, tile_lse = self._tile(q[tokens].float(), k, v, inputs, batch, first, lse is not None)
                    out[tokens] = tile_out.to(out.dtype)
                    if lse is not None and tile_lse is not None:
                        lse[tokens] = tile_lse

    def _tile(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, inputs: Inputs, batch: _Batch, first: int, lse: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`q` is `[segments, queries, heads, size]`; `k` and `v` are `[segments, kv_heads, keys, size]`."""
        params, count, window = self.params, q.shape[1], self._window
        low, high = max(first + batch.offsets[0] - window + 1, 0) if window else 0, k.shape[2]
        if self._causal or window:
            high = min(high, first + count + batch.offsets[1] + (0 if self._causal else (window or 0) - 1))
        low = min(low, k.shape[2] - 1)
        high = max(high, low + 1)
        k, v = k[:, :, low:high], v[:, :, low:high]
        # The query heads of a KV head become more queries, so that keys are never repeated.
        grouped = (params.num_kv_heads, params.group_size)
        q = q.transpose(1, 2).unflatten(1, grouped).flatten(2, 3)
        visible = batch.masks.get(first)
        if visible is None:
            visible = self._visible(inputs, batch, first, count, low, high)[:, None]
            if inputs.mask is None and count == batch.queries.shape[1] and visible.numel() < 2**20:
                batch.masks[first] = visible
        if not (lse or params.soft_cap or params.bias or inputs.mask is not None):
            mask = visible if visible.shape[2] == 1 else visible.repeat(1, 1, params.group_size, 1)
            out, total = scaled_dot_product_attention(q, k, v, mask, scale=params.scale), None
        else:
            scores = (q @ k.mT).unflatten(2, (-1, count)).flatten(1, 2).mul_(params.scale)
            if params.soft_cap:
                scores.div_(params.soft_cap).tanh_().mul_(params.soft_cap)
            if inputs.bias is not None:
                scores += self._bias(inputs.bias, -self._distance(batch, first, count, low, high))
            total = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1)
            weights = scores.sub_(total.masked_fill(total == -torch.inf, 0)[..., None]).exp_()
            out, total = weights.unflatten(1, grouped).flatten(2, 3) @ v, total.transpose(1, 2)
        return out.unflatten(2, (-1, count)).flatten(1, 2).transpose(1, 2), total

    def _distance(self, batch: _Batch, first: int, count: int, low: int, high: int) -> torch.Tensor:
        """`[segments, queries, keys]`: the query's position less the key's."""
        queries = batch.geometry[1] + torch.arange(first, first + count, device=self.device)[:, None]
        return queries.int() - torch.arange(low, high, dtype=torch.int32, device=self.device)

    def _visible(self, inputs: Inputs, batch: _Batch, first: int, count: int, low: int, high: int) -> torch.Tensor:
        k_len, _, mask_start, mask_width = batch.geometry
        keys = torch.arange(low, high, device=self.device)
        visible: torch.Tensor = keys < k_len
        if self._causal or self._window:
            distance = self._distance(batch, first, count, low, high)
            visible = visible & (distance >= 0) if self._causal else visible
            visible = visible & (distance.abs() < self._window) if self._window else visible
        if inputs.mask is not None:
            rows = mask_start + mask_width * torch.arange(first, first + count, device=self.device)[:, None]
            visible = visible & inputs.mask[rows + torch.minimum(keys, k_len - 1)]
        return visible

    def _bias(self, bias: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        if self.params.bias == "alibi":
            return bias[:, None, None] * offsets[:, None]
        reach = bias.shape[1] // 2
        return bias[:, offsets.clamp(-reach, reach) + reach].transpose(0, 1)


class VanillaAttention(AttentionBackend):
    """Runs everywhere. It is the backend for CPUs, and the last resort on GPUs."""

    name = "VANILLA"
    kernel = VanillaKernel
    features = frozenset(
        ["window", "custom mask", "soft cap", "ALiBi", "relative bias", "FP8 cache", "INT8 cache", "MLA"]
    )
