"""Long prefill on an FP8 cache: widening the keys once, into a copy.

The FP8 variant widens a block in every tile that reads it. Where many tiles read each key, it is faster to copy the
keys to 16 bits first and run the plain variant on the copy. The copy is exact, since the scales are applied later.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from attnmux.arrays import indptr
from attnmux.backends.hopper.variant import TILE_PAIRS
from attnmux.forward.kernel import BatchKernel, Operands
from attnmux.forward.keys import Keys
from attnmux.forward.segments import Group, join
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.gather import gather_keys

_LEAST_READS = 32  # of each key, as a mean. At 16, the copy costs a long chunk more than it saves.
_MOST_COPY_BYTES = 2**28


def may_widen_first(params: PlanParams) -> bool:
    """Whether such layers can choose in each step.

    A graph's launches are fixed, batch invariance forbids a choice by the batch, and a page mask hides most keys.
    """
    if params.graph or params.batch_invariant or params.masks_pages:
        return False
    return params.paged and params.quantized


def pays_to_widen_first(groups: list[Group], params: PlanParams) -> bool:
    """Whether a copy of each segment's keys is small enough, and would be read often enough."""
    num_keys = sum(int(group.segments.k_len.sum()) for group in groups)
    key_bytes = params.num_kv_heads * (params.head_dim + params.v_head_dim) * params.dtype.itemsize
    if num_keys == 0 or num_keys * key_bytes > _MOST_COPY_BYTES:
        return False
    reads = sum(map(_count_visible_pairs, groups)) * params.group_size / TILE_PAIRS
    return reads >= _LEAST_READS * num_keys


def _count_visible_pairs(group: Group) -> int:
    """An estimate, in which every query sees as many keys as its segment's middle one."""
    segments = group.segments
    visible = segments.k_len
    if group.causal:
        visible = np.minimum(visible, segments.offset + segments.q_len // 2)
    if group.window:
        visible = np.minimum(visible, group.window)
    return int(segments.q_len @ visible)


class WideningKernel(BatchKernel):
    """Runs each step either on the FP8 cache or on a widened copy of its keys.

    Args:
        params: The static facts of the layers, which `may_widen_first` accepts.
        device: The device of their tensors.
        make_kernel: Makes the kernel for the cache, and the one for the copy.
    """

    applies_epilogue = True
    takes_any_groups = True

    def __init__(
        self, params: PlanParams, device: torch.device, make_kernel: Callable[[PlanParams, torch.device], BatchKernel]
    ) -> None:
        super().__init__(params, device)
        self._on_cache = make_kernel(params, device)
        # Without a layer group, a kernel reads its keys from the inputs. It compiles now, and not in mid-service.
        self._on_copy = make_kernel(replace(params, kv_dtype=params.dtype, layer_group=None), device)
        self._keys = Keys(params, device)
        self._widens_first = False

    def plan(self, groups: list[Group], step: Step, num_tokens: int, steady: bool) -> None:
        # A steady step and the one before it only decode, so both reach the same kernel.
        self._widens_first = not step.rows.single and pays_to_widen_first(groups, self.params)
        if self._widens_first:
            self._keys.plan(join([group.segments for group in groups]), step)
            self._on_copy.plan(_in_the_copy(groups), step, num_tokens, steady)
        else:
            self._on_cache.plan(groups, step, num_tokens, steady)

    def run(self, operands: Operands) -> None:
        if not self._widens_first:
            self._on_cache.run(operands)
            return
        k, v, _ = self._keys.sources(operands.inputs)
        k, v = gather_keys(k, v, self._keys.index, (1.0, 1.0), self.params.dtype)  # The kernel applies the scales.
        self._on_copy.run(replace(operands, inputs=operands.inputs._replace(k=k, v=v)))

    def explain(self) -> list[str]:
        if not self._widens_first:
            return self._on_cache.explain()
        return [f"{self._keys.bounds[-1]} keys widened into a copy", *self._on_copy.explain()]


def _in_the_copy(groups: list[Group]) -> list[Group]:
    """The same groups, with their keys counted in a copy that has one segment's after another's.

    Their source is "gathered", from which `Planner` knows that the inputs are that copy.
    """
    moved = []
    start = 0
    for group in groups:
        bounds = start + indptr(group.segments.k_len)
        moved.append(group._replace(segments=group.segments._replace(k_start=bounds[:-1]), source="gathered"))
        start = bounds[-1]
    return moved
