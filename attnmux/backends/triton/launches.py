"""Launching the attention kernel and its merge. A step's later layers repeat the first one's launches."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from triton import OutOfResources

from attnmux.backends.triton import tiles
from attnmux.backends.triton.buffers import DeviceSchedule
from attnmux.backends.triton.kernels.attend import attend
from attnmux.backends.triton.kernels.merge import merge_parts
from attnmux.backends.triton.variant import PAGES_PER_ROUND, Rules, choice_of, head_layout, pool_layout
from attnmux.backends.triton.work import Tiling, queries_per_choice
from attnmux.device import allocate
from attnmux.forward.kernel import Inputs
from attnmux.metadata.params import PlanParams
from attnmux.ops.kernels.launch import Launch, Launcher, relaunch
from attnmux.ops.kernels.merge import merge_layout
from attnmux.routing.card import card_of

_attend = Launcher(attend, overlaps=True)
_merge = Launcher(merge_parts, overlaps=True)

_REMEMBERED = 64  # Strides may follow the lengths, so there is no end to the launches that could be remembered.
_PAGE_MASK_WAVES = 8  # Each program needs scratch memory for a page mask, so there are only so many.
_MANY_PARTS = 16  # A merge is laid out as if its tokens had so many, since a graph cannot know.


class LaunchKind(NamedTuple):
    """What sets one launch of a layer's attention kernel apart from another."""

    kernel: str  # one of the names in `tiles.py`
    reads_pages: bool
    limits_ahead: bool  # see `Rules` for these three
    limits_behind: bool
    lists_queries: bool = False


class _Choices(NamedTuple):
    """The kernel's arguments for sparse attention, in its order, and the most blocks in one list."""

    tensors: tuple[torch.Tensor | None, ...]
    integers: tuple[int, ...]
    most_listed: int


_NO_CHOICES = _Choices(tensors=(None, None, None), integers=(0, 0, 0), most_listed=0)


def _choices(inputs: Inputs, scratch: torch.Tensor | None) -> _Choices:
    lists = inputs.key_indices if scratch is None else inputs.page_mask
    if lists is None:
        raise AssertionError("a sparse plan is always given its choice of keys")
    _, heads, length = lists.shape
    head_stride = lists.stride(1) if heads > 1 else 0
    integers = (lists.stride(0), head_stride, length)
    if scratch is None:
        return _Choices((lists, None, None), integers, most_listed=length)
    return _Choices((lists, inputs.token_tiles, scratch), integers, most_listed=PAGES_PER_ROUND)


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
        self._tiling = Tiling(self.tile_pairs, params.group_size, queries_per_choice(params))
        self.tasks_per_item = params.num_kv_heads * self._head.value_slices
        self.wave = 1  # in Triton's interpreter
        if device.type == "cuda":
            self.wave = card.processors * tiles.tile_profile(kind.kernel, params, card).resident
        self._scratch = None
        if params.masks_pages:
            self._scratch = allocate((_PAGE_MASK_WAVES * self.wave, PAGES_PER_ROUND), torch.int32, device)

    def tasks_of(self, queries: int) -> int:
        """Returns the tasks of a segment with so many queries, if its keys are not split."""
        return self._tiling.count(queries) * self.tasks_per_item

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

        choices = _NO_CHOICES
        if self._tiling.run_queries:
            choices = _choices(inputs, self._scratch)
            if self._scratch is not None:
                programs = min(programs, self._scratch.shape[0])

        grid = (programs, 1, 1)
        optional = (lse, inputs.mask, inputs.bias, sinks, *choices.tensors)
        tensors = (q, q_pe, k, v, out, *optional, *schedule.buffers, schedule.addresses)
        strides = (q.stride(), q_pe_strides, k.stride(), v.stride())
        variant = (strides, choices.integers, bias_reach, scales, lse is None, sinks_dtype)
        if relaunch(self._launches.get(variant), grid, tensors):
            return

        # The keys and values end in [tokens or slots, heads, size], in a pool or not.
        heads = (*q.stride()[:2], *q_pe_strides, *k.stride()[-3:-1], *v.stride()[-3:-1])
        pools = (pool_layout(k), pool_layout(v)) if self._reads_pages else (None, None)
        integers = (*heads, *choices.integers, self._item_list, bias_reach)
        choice = choice_of(params, self._tiling, choices.most_listed)

        def launch_with(shape: tiles.TileShape) -> Launch | None:
            constants = (self._head, *pools, shape.pairs, shape.keys, self._rules, choice)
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
