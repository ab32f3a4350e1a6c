"""Planning and launching the Triton attention kernel for one group."""

from collections.abc import Hashable
from math import gcd

import torch

from attnmux.arrays import next_power_of_2
from attnmux.backends.triton.kernel import PoolLayout, attend
from attnmux.backends.triton.tiles import tile_shape
from attnmux.backends.triton.work import work_list
from attnmux.device import Uploader
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.keys import PageLists
from attnmux.forward.segments import Group
from attnmux.kvcache.storage import token_stride
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.kernels.launch import Launch, Launcher, relaunch
from attnmux.routing.card import card_of

_launch = Launcher(attend, overlaps=True)


class TritonKernel(Kernel):
    """Runs a group in one launch of `kernel.attend`."""

    indexes_queries = True

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        # The executor folds sinks in only where nothing is merged, which depends on the rest of the batch.
        self.applies_sinks = not params.batch_invariant
        self._card = card_of(device)
        self._page_lists = PageLists(params, device)
        self._upload = Uploader(device)

    def plan(self, group: Group, step: Step) -> None:
        """Uploads the work list, and the page list if the keys are in the cache."""
        params = self.params
        self._group = group
        self._shape = tile_shape(group, params, self._card)
        self._paged = group.source == "pages"
        if self._paged:
            bounds = self._page_lists.bounds(group.segments, by_token=False)
            items = work_list(group, step, params, self._shape.pairs, bounds)
            _, self._work = self._page_lists.fill(group.segments, step, False, bounds, items.ravel())
        else:
            items = work_list(group, step, params, self._shape.pairs, None)
            (self._work,) = self._upload(items.ravel())
        self._grid = (len(items) * params.num_kv_heads, 1, 1)
        self._launches: dict[Hashable, Launch | None] = {}  # by what may differ between the step's layers

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Launches the kernel. A step's later layers repeat the first one's launch with their own tensors."""
        params = self.params
        if self._paged:
            k = inputs.k_pool
            v = inputs.v_pool
            pages = self._page_lists.pages
            scales = (params.scale * inputs.k_scale, inputs.v_scale)
        else:
            k = inputs.k
            v = inputs.v
            pages = None
            scales = (params.scale, 1.0)
        bias_reach = 0
        if params.bias == "relative" and inputs.bias is not None:
            bias_reach = inputs.bias.shape[1] // 2
        sinks = inputs.attention_sinks
        sinks_dtype = None if sinks is None else sinks.dtype

        tensors = (q, k, v, out, lse, self._work, pages, inputs.mask, inputs.bias, sinks)
        variant = (q.stride(), k.stride(), v.stride(), bias_reach, scales, lse is None, sinks_dtype)
        if relaunch(self._launches.get(variant), self._grid, tensors):
            return
        # The keys and values end in [tokens or slots, heads, size], in a pool or not.
        integers = (*q.stride()[:2], *k.stride()[-3:-1], *v.stride()[-3:-1], self._group.window or 0, bias_reach)
        self._launches[variant] = _launch(
            self.device,
            self._grid,
            tensors,
            integers,
            scales,
            self._constants(k),
            self._shape.warps,
            self._shape.stages,
        )

    def _constants(self, k: torch.Tensor) -> tuple[Hashable, ...]:
        params = self.params
        pool = None
        if self._paged:
            pool = PoolLayout(params.page_size, *params.pool_steps, token_stride(k))
        return (
            pool,  # POOL
            params.num_kv_heads,  # KV_HEADS
            params.group_size,  # GROUP
            params.head_dim,  # SIZE
            max(next_power_of_2(params.head_dim), 16),  # WIDTH
            _alignment(params, self.device),  # ALIGN
            self._shape.pairs,  # PAIRS
            self._shape.keys,  # KEYS
            self._group.causal,  # CAUSAL
            bool(self._group.window),  # WINDOW
            params.soft_cap,  # CAP
            params.bias,  # BIAS
        )


def _alignment(params: PlanParams, device: torch.device) -> int:
    """Returns the elements that every stride is a multiple of. `forward` sees to that only on a GPU."""
    if device.type != "cuda":
        return 1
    return gcd(params.head_dim, 16 // params.kv_dtype.itemsize)
