"""VANILLA's kernel.

Segments of like shape are stacked, so that a batch of many rows takes few torch calls. A stack is computed in tiles of
queries, so that memory stays bounded however long its rows are.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnmux.arrays import Ints, indptr, ranges
from attnmux.backends.vanilla.choices import count_listings, in_chosen_pages
from attnmux.device import upload
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.keys import Keys
from attnmux.forward.segments import Group, Segments
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.gather import take

_MAX_ELEMENTS = 2**25  # The most logits, and the most gathered values of a stack, that exist at once.
_MAX_TILE_QUERIES = 256  # Smaller tiles skip more of what a causal mask hides.
_MAX_KEPT_MASK = 2**20


@dataclass
class _Stack:
    """Segments with equally many queries and about as many keys, which are computed together."""

    queries: torch.Tensor  # [segments, queries], indices into the group's queries.
    keys: torch.Tensor  # [segments, keys], indices into `Keys.sources`. A short segment repeats its last key.
    k_start: torch.Tensor  # [segments, 1, 1], like the next five.
    q_start: torch.Tensor
    k_len: torch.Tensor
    offset: torch.Tensor
    mask_start: torch.Tensor  # See `Segments.mask_layout`.
    mask_width: torch.Tensor
    min_offset: int
    max_offset: int
    kept_visible: torch.Tensor | None = None  # If the stack is one small tile, its mask serves the next layers too.


class _Tile(NamedTuple):
    """A range of a stack's queries, and the range of its keys that any of them may see."""

    first_query: int
    num_queries: int
    first_key: int
    end_key: int


class VanillaKernel(Kernel):
    """Gathers the keys, and attends with torch's own operations in float32."""

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._keys = Keys(params, device)

    def plan(self, group: Group, step: Step) -> None:
        """Stacks the group's segments."""
        segments = group.segments
        self._causal = group.causal
        self._window = group.window
        self._has_empty_segments = bool((segments.k_len == 0).any())
        self._keys.plan(segments, step)
        first_row, _ = step.row_range(self.params.input_type)
        mask_start, mask_width = segments.mask_layout(step.rows, first_row)
        geometry = np.stack(
            [segments.k_start, segments.q_start, segments.k_len, segments.offset, mask_start, mask_width]
        )
        q_starts = indptr(segments.q_len)
        self._stacks = [self._stack(members, segments, q_starts, geometry) for members in self._alike(segments)]

    def _alike(self, segments: Segments) -> list[list[int]]:
        """Sorts the segments that have keys into lists, each of which can be a stack. The longest leads its list."""
        q_lens = segments.q_len.tolist()
        k_lens = segments.k_len.tolist()
        lists: list[list[int]] = []
        for index in np.lexsort((-segments.k_len, segments.q_len)).tolist():
            if not k_lens[index]:
                continue
            if lists and not self.params.batch_invariant:  # A stack's shape decides the order of its sums.
                members = lists[-1]
                leader = members[0]
                little_padding = k_lens[leader] <= 1.5 * k_lens[index] + 64
                fits = (len(members) + 1) * k_lens[leader] * self._elements_per_key(q_lens[leader]) <= _MAX_ELEMENTS
                if q_lens[index] == q_lens[leader] and little_padding and fits:
                    members.append(index)
                    continue
            lists.append([index])
        return lists

    def _elements_per_key(self, q_len: int) -> int:
        params = self.params
        logits = params.num_heads * min(q_len, _MAX_TILE_QUERIES)
        return max(logits, params.num_kv_heads * params.head_dim)

    def _stack(self, members: list[int], segments: Segments, q_starts: Ints, geometry: Ints) -> _Stack:
        queries = ranges(q_starts[members], segments.q_len[members]).reshape(len(members), -1)
        k_lens = segments.k_len[members]
        keys = self._keys.bounds[members, None] + np.minimum(np.arange(k_lens.max()), k_lens[:, None] - 1)
        k_start, q_start, k_len, offset, mask_start, mask_width = upload(geometry[:, members, None, None], self.device)
        return _Stack(
            queries=upload(queries, self.device),
            keys=self._keys.index[upload(keys, self.device)],
            k_start=k_start,
            q_start=q_start,
            k_len=k_len,
            offset=offset,
            mask_start=mask_start,
            mask_width=mask_width,
            min_offset=int(segments.offset[members].min()),
            max_offset=int(segments.offset[members].max()),
        )

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Computes each stack, tile by tile."""
        if inputs.q_pe is not None:
            q = torch.cat([q, inputs.q_pe], 2)
        if self._has_empty_segments:
            out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
        k_source, v_source, (k_scale, v_scale) = self._keys.sources(inputs)
        with torch.autocast(self.device.type, enabled=False):
            for stack in self._stacks:
                k = _gather(k_source, k_scale, stack)
                v = _gather(v_source, v_scale, stack)
                for tile in self._tiles(stack):
                    self._run_tile(q, k, v, inputs, stack, tile, out, lse)

    def _tiles(self, stack: _Stack) -> list[_Tile]:
        num_queries = stack.queries.shape[1]
        num_keys = stack.keys.shape[1]
        affordable = _MAX_ELEMENTS // (stack.keys.numel() * self.params.num_heads)
        size = min(max(affordable, 1), _MAX_TILE_QUERIES)
        tiles = []
        for first_query in range(0, num_queries, size):
            end_query = min(first_query + size, num_queries)
            first_key = 0
            end_key = num_keys
            if self._window:
                first_key = max(first_query + stack.min_offset - self._window + 1, 0)
                end_key = min(end_key, end_query + stack.max_offset + self._window - 1)
            if self._causal:
                end_key = min(end_key, end_query + stack.max_offset)
            # A tile keeps at least one key, which the mask may then hide.
            first_key = min(first_key, num_keys - 1)
            end_key = max(end_key, first_key + 1)
            tiles.append(_Tile(first_query, end_query - first_query, first_key, end_key))
        return tiles

    def _run_tile(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        inputs: Inputs,
        stack: _Stack,
        tile: _Tile,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        """`k` and `v` are the stack's, `[segments, kv_heads, keys, size]`. The other tensors are those of `run`."""
        params = self.params
        tokens = stack.queries[:, tile.first_query : tile.first_query + tile.num_queries]
        q = self._fold_heads(q[tokens].float().transpose(1, 2))
        k = k[:, :, tile.first_key : tile.end_key]
        v = v[:, :, tile.first_key : tile.end_key]
        visible = self._visible(inputs.mask, stack, tile)
        if inputs.page_mask is not None and inputs.token_tiles is not None:
            page_masks = inputs.page_mask[inputs.token_tiles[self._call_tokens(stack, tile)]]
            visible = visible & in_chosen_pages(page_masks, params.page_size, self._row_keys(stack, tile))

        # With `batch_invariant`, other rows must not choose the arithmetic by needing an LSE for their merges.
        is_plain = not (params.soft_cap or params.bias or params.key_block or params.batch_invariant)
        if is_plain and lse is None and inputs.mask is None:
            if visible.shape[2] > 1:
                visible = visible.repeat(1, 1, params.group_size, 1)
            result = scaled_dot_product_attention(q, k, v, visible, scale=params.scale)
        else:
            logits = _unfold_heads(q @ k.mT, tile).mul_(params.scale)
            if params.soft_cap:
                logits.div_(params.soft_cap).tanh_().mul_(params.soft_cap)
            if inputs.bias is not None:
                logits += self._bias(inputs.bias, -self._distance(stack, tile))
            by_kv_head = logits.unflatten(1, (params.num_kv_heads, params.group_size))
            if inputs.key_indices is not None and params.key_block:
                lists = inputs.key_indices[self._call_tokens(stack, tile)]
                counts = count_listings(lists, params.key_block, self._row_keys(stack, tile))
                by_kv_head += counts.log()[:, :, None]
                visible = visible & (counts > 0)
            by_kv_head.masked_fill_(~visible[:, :, None], -torch.inf)
            tile_lse = logits.logsumexp(-1)
            finite_lse = tile_lse.masked_fill(tile_lse == -torch.inf, 0)  # A query that sees no key gets zeros.
            weights = logits.sub_(finite_lse[..., None]).exp_()
            result = self._fold_heads(weights) @ v
            if lse is not None:
                lse[tokens] = tile_lse.transpose(1, 2)
        out[tokens] = _unfold_heads(result, tile).transpose(1, 2).to(out.dtype)

    def _fold_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Makes the query heads of each KV head into more queries, so that keys are never repeated.

        `[segments, heads, queries, size]` becomes `[segments, kv_heads, group_size * queries, size]`.
        """
        return torch.unflatten(x, 1, (self.params.num_kv_heads, self.params.group_size)).flatten(2, 3)

    def _visible(self, custom_mask: torch.Tensor | None, stack: _Stack, tile: _Tile) -> torch.Tensor:
        """Which keys each query sees, as `[segments, 1, queries, keys]`. If all see the same, there is one query."""
        if stack.kept_visible is not None:
            return stack.kept_visible
        keys = torch.arange(tile.first_key, tile.end_key, device=self.device)
        visible: torch.Tensor = keys < stack.k_len
        if self._causal or self._window:
            distance = self._distance(stack, tile)
            if self._causal:
                visible = visible & (distance >= 0)
            if self._window:
                visible = visible & (distance.abs() < self._window)
        if custom_mask is not None:
            mask_rows = stack.mask_start + stack.mask_width * self._query_numbers(tile)
            visible = visible & custom_mask[mask_rows + torch.minimum(keys, stack.k_len - 1)]
        visible = visible[:, None]
        if custom_mask is None and tile.num_queries == stack.queries.shape[1] and visible.numel() < _MAX_KEPT_MASK:
            stack.kept_visible = visible
        return visible

    def _query_numbers(self, tile: _Tile) -> torch.Tensor:
        """Each query's index within its segment, as `[queries, 1]`."""
        return torch.arange(tile.first_query, tile.first_query + tile.num_queries, device=self.device)[:, None]

    def _call_tokens(self, stack: _Stack, tile: _Tile) -> torch.Tensor:
        """Each query's place among the call's tokens, as `[segments, queries]`."""
        return (stack.q_start + self._query_numbers(tile))[..., 0]

    def _row_keys(self, stack: _Stack, tile: _Tile) -> torch.Tensor:
        """Each key's place among those of its row, as `[segments, keys]`."""
        return stack.k_start[:, 0] + torch.arange(tile.first_key, tile.end_key, device=self.device)

    def _distance(self, stack: _Stack, tile: _Tile) -> torch.Tensor:
        """The query's position less the key's, as `[segments, queries, keys]`."""
        queries = stack.offset + self._query_numbers(tile)
        return queries.int() - torch.arange(tile.first_key, tile.end_key, dtype=torch.int32, device=self.device)

    def _bias(self, bias: torch.Tensor, key_less_query: torch.Tensor) -> torch.Tensor:
        """The position bias, as `[segments, heads, queries, keys]`. `bias` is `Inputs.bias`."""
        if self.params.bias == "alibi":
            return bias[:, None, None] * key_less_query[:, None]
        reach = bias.shape[1] // 2
        return bias[:, key_less_query.clamp(-reach, reach) + reach].transpose(0, 1)


def _gather(source: torch.Tensor, scale: float, stack: _Stack) -> torch.Tensor:
    """A stack's keys or values in float32, as `[segments, kv_heads, keys, size]`."""
    tokens = take(source, stack.keys.flatten(), scale, torch.float32)
    gathered: torch.Tensor = tokens.unflatten(0, stack.keys.shape)
    return gathered.transpose(1, 2)


def _unfold_heads(x: torch.Tensor, tile: _Tile) -> torch.Tensor:
    """The inverse of `VanillaKernel._fold_heads`."""
    return torch.unflatten(x, 2, (-1, tile.num_queries)).flatten(1, 2)
