"""FlashInfer's kernels for keys in pages and for ragged keys. Each is fa2 (FlashAttention-2) or fa3 (FlashAttention-3).

Decode runs on them too. FlashInfer's tensor-core decode is the same fa2 kernel.
"""

import math

import numpy as np
import torch

from attnmux.arrays import ceil_div, indptr
from attnmux.backends.flashinfer import private
from attnmux.backends.flashinfer.planner import MAX_ELEMENTS, Planner
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.keys import Keys, PageLists
from attnmux.forward.segments import Group, Segments
from attnmux.kvcache.storage import token_view
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import capability
from attnmux.ops.kernels.masks import MaskSegments, pack_masks
from attnmux.uploads import StagedArrays


def starts_in_mid_page(segments: Segments, params: PlanParams) -> bool:
    """Returns whether the segments need the view with pages of one token; under a graph, whether they ever could."""
    if params.graph:
        return bool(params.window or params.chunk)
    return bool(np.count_nonzero(segments.k_start % params.page_size))


class _AttentionKernel(Kernel):
    """What the two have in common: the planner, custom masks, ALiBi and the launch."""

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device)
        self._planner = Planner(name, params, device)
        self._overlap = capability(device) >= (9, 0)
        self._staged_mask_segments = StagedArrays()
        self._staged_offsets = StagedArrays()

    def _plan_mask_and_bias(self, group: Group, step: Step) -> None:
        params = self.params
        segments = group.segments
        if params.mask == "custom":
            first_row, _ = step.row_range(params.input_type)
            starts, widths = segments.mask_layout(step.rows, first_row)
            byte_bounds = indptr(ceil_div(segments.q_len * segments.k_len, 8))
            arrays = (byte_bounds, starts, widths, segments.q_len, segments.k_len, segments.offset)
            self._mask_segments = MaskSegments(*self._staged_mask_segments(step.uploads, *arrays))
            self._mask_window = group.window
        if params.bias:
            (self._query_offsets,) = self._staged_offsets(step.uploads, segments.offset.repeat(segments.q_len))

    def _launch(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layout: private.PagedLayout | private.RaggedLayout,
        inputs: Inputs,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        mask = None
        if inputs.mask is not None:
            # FlashInfer would pack it with a device sync, and gets a packed one's offsets wrong.
            bits = pack_masks(inputs.mask, self._mask_segments, self._mask_window)
            mask = private.PackedMask(bits, self._mask_segments.byte_bounds)
        params = self.params
        reads_pools = isinstance(layout, private.PagedLayout)  # Only they hold scaled keys and values.
        scale = params.scale * inputs.k_scale if reads_pools else params.scale
        logits = private.Logits(mask, inputs.bias, params.soft_cap or 0.0, scale)
        private.run(self._planner.schedule, layout, _within_reach(q), k, v, out, lse, logits, self._overlap)
        if reads_pools and inputs.v_scale != 1:
            out.mul_(inputs.v_scale)
        if inputs.bias is not None and lse is not None:
            # FlashInfer counts ALiBi's distance from a segment's first query and key, not from their positions.
            lse.addcmul_(self._query_offsets[:, None], inputs.bias, value=-1 / math.log(2))


class PagedKernel(_AttentionKernel):
    """Reads the keys and values from the cache."""

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device, name)
        self._page_lists = PageLists(params, device)

    def plan(self, group: Group, step: Step) -> None:
        """Lists the pages, and schedules the launch."""
        segments = group.segments
        self._by_token = starts_in_mid_page(segments, self.params)
        page_size = 1 if self._by_token else self.params.page_size
        page_counts = ceil_div(segments.k_len, page_size)
        page_bounds = indptr(page_counts)
        # An empty segment has no last page, so its last-page length is 0.
        last_page_len = segments.k_len - np.maximum(page_counts - 1, 0) * page_size
        query_bounds = indptr(segments.q_len)

        lists = self._page_lists
        on_device = lists.stage(segments, step, self._by_token, page_bounds, query_bounds, last_page_len)
        device_page_bounds, device_query_bounds, device_last_page_len = on_device
        self._layout = private.PagedLayout(device_query_bounds, device_page_bounds, lists.pages, device_last_page_len)
        self._planner.plan(group, step, query_bounds, page_bounds, page_size)
        self._plan_mask_and_bias(group, step)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Launches the planned kernel on one layer's pools."""
        k = inputs.k_pool
        v = inputs.v_pool
        if self._by_token:
            k = token_view(k)
            v = token_view(v)
        self._launch(q, k, v, self._layout, inputs, out, lse)


class RaggedKernel(_AttentionKernel):
    """Reads the keys and values given to `forward`, or a dequantised copy of those in the cache."""

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device, name)
        self._staged_bounds = StagedArrays()
        self._gathered = Keys(params, device)
        self._input_range: slice | None = None  # the keys among those given to `forward`, unless they are gathered

    def plan(self, group: Group, step: Step) -> None:
        """Finds the keys, and schedules the launch."""
        segments = group.segments
        query_bounds = indptr(segments.q_len)
        key_bounds = indptr(segments.k_len)
        self._layout = private.RaggedLayout(*self._staged_bounds(step.uploads, query_bounds, key_bounds))

        starts = None
        if group.source == "inputs":
            first_row, _ = step.row_range(self.params.input_type)
            starts = segments.input_starts(step.rows, first_row)
        if starts is None:
            self._input_range = None
            self._gathered.plan(segments, step)
        else:
            self._input_range = slice(int(starts[0]), int(starts[0] + key_bounds[-1]))
        self._planner.plan(group, step, query_bounds, key_bounds, page_size=1)
        self._plan_mask_and_bias(group, step)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Gathers one layer's keys and values if it must, and launches the planned kernel."""
        if self._input_range is None:
            k, v = self._gathered.read(inputs, q.dtype)
        else:
            k = _within_reach(inputs.k[self._input_range])
            v = _within_reach(inputs.v[self._input_range])
        self._launch(q, k, v, self._layout, inputs, out, lse)


def _within_reach(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a contiguous copy if its strides would take it past a 32-bit offset."""
    if tensor.is_contiguous():
        return tensor
    token_stride, head_stride, _ = tensor.stride()
    tokens, heads, _ = tensor.shape
    if max(token_stride * tokens, head_stride * heads) <= MAX_ELEMENTS:
        return tensor
    return tensor.contiguous()
