"""Launching the attention kernel and its merge. A step's later layers repeat the first one's launches."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from triton import OutOfResources

from attnmux.arrays import ceil_div
from attnmux.backends.triton import tiles
from attnmux.backends.triton.buffers import DeviceSchedule
from attnmux.backends.triton.kernels.attend import attend
from attnmux.backends.triton.kernels.merge import merge_parts
from attnmux.backends.triton.variant import Rules, head_layout, pool_layout
from attnmux.forward.kernel import Inputs
from attnmux.metadata.params import PlanParams
from attnmux.ops.kernels.launch import Launch, Launcher, relaunch
from attnmux.ops.kernels.merge import merge_layout
from attnmux.routing.card import card_of

_attend = Launcher(attend, overlaps=True)
_merge = Launcher(merge_parts, overlaps=True)

_REMEMBERED = 64  # Strides may follow the lengths, so there is no end to the launches that could be remembered.
_MANY_PARTS = 16  # A merge is laid out as if its tokens had so many, since a graph cannot know.


class LaunchKind(NamedTuple):
    """What sets one launch of a layer's attention kernel apart from another."""

    kernel: str  # one of the names in `tiles.py`
    reads_pages: bool
    limits_ahead: bool  # see `Rules` for these three
    limits_behind: bool
    lists_queries: bool = False


class AttendLaunch:
    """One kind of launch of the attention kernel.

    Attributes:
        tile_pairs: The (query, head) pairs in a tile.
        tasks_per_item: The tasks that the kernel makes of each work item.
        wave: The programs that the device runs at once.
    """

    def __init__(self, kind: LaunchKind, item_list: int, params: PlanParams, device: torch.device) -> None:
        card = card_of(device)
        self._params = params
        self._device = device
        self._reads_pages = kind.reads_pages
        self._item_list = item_list
        self._shape = tiles.tile_shape(kind.kernel, kind.reads_pages, params, card)
        self._head = head_layout(params, self._shape)
        self._rules = Rules(
            limits_ahead=kind.limits_ahead,
            limits_behind=kind.limits_behind,
            lists_queries=kind.lists_queries,
            soft_cap=float(params.soft_cap or 0),
            bias=params.bias or "",
        )
        self._launches: dict[Hashable, Launch | None] = {}  # by what may differ between layers and steps
        self.tile_pairs = self._shape.pairs
        self.tasks_per_item = params.num_kv_heads * self._head.value_slices
        self.wave = 1  # in Triton's interpreter
        if device.type == "cuda":
            self.wave = card.processors * tiles.tile_profile(kind.kernel, params, card).resident

    def tasks_of(self, queries: int) -> int:
        """Returns the tasks of a segment with so many queries, if its keys are not split."""
        tiles_of_pairs: int = ceil_div(queries * self._params.group_size, self.tile_pairs)
        return tiles_of_pairs * self.tasks_per_item

    def __call__(
        self,
        programs: int,
        schedule: DeviceSchedule,
        q: torch.Tensor,
        inputs: Inputs,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        params = self._params
        if self._reads_pages:
            k = inputs.k_pool
            v = inputs.v_pool
            scales = (params.scale * inputs.k_scale, inputs.v_scale)
        else:
            k = inputs.k
            v = inputs.v
            scales = (params.scale, 1.0)
        bias_reach = 0
        if params.bias == "relative" and inputs.bias is not None:
            bias_reach = inputs.bias.shape[1] // 2
        sinks = inputs.attention_sinks
        sinks_dtype = None if sinks is None else sinks.dtype
        q_pe = inputs.q_pe
        q_pe_strides = (0, 0) if q_pe is None else q_pe.stride()[:2]

        grid = (programs, 1, 1)
        tensors = (q, q_pe, k, v, out, lse, inputs.mask, inputs.bias, sinks, *schedule.buffers, schedule.addresses)
        variant = (q.stride(), q_pe_strides, k.stride(), v.stride(), bias_reach, scales, lse is None, sinks_dtype)
        if relaunch(self._launches.get(variant), grid, tensors):
            return

        # The keys and values end in [tokens or slots, heads, size], in a pool or not.
        strides = (*q.stride()[:2], *q_pe_strides, *k.stride()[-3:-1], *v.stride()[-3:-1])
        pools = (pool_layout(k), pool_layout(v)) if self._reads_pages else (None, None)
        integers = (*strides, self._item_list, bias_reach)

        def launch_with(shape: tiles.TileShape) -> Launch | None:
            constants = (self._head, *pools, shape.pairs, shape.keys, self._rules)
            return _attend(self._device, grid, tensors, integers, scales, constants, shape.warps, shape.stages)

        if len(self._launches) == _REMEMBERED:
            self._launches.clear()
        try:
            self._launches[variant] = launch_with(self._shape)
        except OutOfResources:  # The shapes suit the usual cards and options. This one needs the least shared memory.
            self._shape = self._shape._replace(keys=16, stages=1)
            self._launches[variant] = launch_with(self._shape)


class MergeLaunch:
    """The launch that merges the parts, with a program for each of so many tokens. A step may have more, or fewer."""

    def __init__(self, tokens: int, params: PlanParams) -> None:
        self._layout = merge_layout(tokens, _MANY_PARTS, params.num_heads, params.v_head_dim, log2=True)
        self._launches: dict[bool, Launch | None] = {}  # by whether there is no LSE

    def __call__(self, schedule: DeviceSchedule, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        grid, tile, warps = self._layout
        tensors = (out, lse, *schedule.buffers, schedule.addresses)
        if not relaunch(self._launches.get(lse is None), grid, tensors):
            self._launches[lse is None] = _merge(out.device, grid, tensors, (), (), (tile,), warps)
