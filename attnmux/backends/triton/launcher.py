"""Turning segments into the Triton kernel's work items, and launching it."""

from math import gcd
from typing import Any

import numpy as np
import torch

from attnmux.arrays import ceil_div, indptr, next_power_of_2, ranges
from attnmux.backends.triton.kernel import attend
from attnmux.backends.triton.routes import tiles
from attnmux.device import Uploader
from attnmux.forward.costs import card_of
from attnmux.forward.kernel import Inputs, Kernel, PageLists
from attnmux.forward.segments import Group
from attnmux.kvcache.storage import token_stride
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.kernels.launch import Launch, Launcher, relaunch

_launch = Launcher(attend)


class TritonKernel(Kernel):
    indexes_queries = True

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._lists, self._upload = PageLists(params, device), Uploader(device)

    def plan(self, group: Group, step: Step) -> None:
        params, segments = self.params, group.segments
        shape, first_row = tiles(group, params, card_of(self.device)), step.row_range(params.input_type)[0]
        self._paged = group.source == "pages"
        # One row for each tile of queries; see the kernel for the columns.
        work = np.zeros((10, segments.size), np.int32)
        work[:5] = segments.q_start, indptr(segments.q_len)[:-1], segments.q_len, segments.k_len, segments.offset
        if self._paged:
            bounds = self._lists.bounds(segments, by_token=False)
            work[5], work[6] = bounds[:-1], segments.k_start % params.page_size
        else:
            work[5] = np.asarray(segments.input_starts(step.rows, first_row))
        if params.mask == "custom":
            work[7:9] = segments.mask_layout(step.rows, first_row)
        counts, keys = ceil_div(segments.q_len * params.group_size, shape.queries), segments.k_len
        if counts.sum() > segments.size:
            work = work.repeat(counts, 1)
            work[9] = ranges(0, counts)
            keys = work[3]
            if group.causal:
                keys = np.minimum(keys, work[4] + (work[9] + 1) * shape.queries // params.group_size)
        rows = work.T[np.argsort(-keys, kind="stable")].ravel()  # the longest first, so that short ones fill the tail
        if self._paged:
            _, self._work = self._lists.fill(segments, step, False, bounds, rows)
        else:
            (self._work,) = self._upload(rows)
        self._grid, self._window = (work.shape[1] * params.num_kv_heads, 1, 1), group.window or 0
        align = gcd(params.head_dim, 16 // params.kv_dtype.itemsize) if self.device.type == "cuda" else 1
        width = max(next_power_of_2(params.head_dim), 16)
        heads = params.num_kv_heads, params.group_size, params.head_dim, width, align
        masks = group.causal, bool(group.window), params.soft_cap, params.bias
        self._tiles, self._constants = shape, (*heads, shape.queries, shape.keys, *masks)
        self._known: dict[tuple[Any, ...], Launch | None] = {}  # by what may differ between a step's layers

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        params = self.params
        if self._paged:
            k, v, pages = inputs.k_pool, inputs.v_pool, self._lists.pages
            scales = params.scale * inputs.k_scale, inputs.v_scale
        else:
            k, v, pages, scales = inputs.k, inputs.v, None, (params.scale, 1.0)
        reach = inputs.bias.shape[1] // 2 if params.bias == "relative" and inputs.bias is not None else 0
        tensors = q, k, v, out, lse, self._work, pages, inputs.mask, inputs.bias
        variant = q.stride(), k.stride(), v.stride(), reach, scales, lse is None
        if relaunch(self._known.get(variant), self._grid, tensors):
            return
        integers = *q.stride()[:2], *k.stride()[-3:-1], *v.stride()[-3:-1], self._window, reach
        pool = (params.page_size, *params.pool_steps, token_stride(k)) if self._paged else None
        constants = pool, *self._constants
        self._known[variant] = _launch(self.device, self._grid, tensors, integers, scales, constants, *self._tiles[2:])
