"""FlashInfer's paged and ragged wrappers, as kernels. Each runs fa2 (FlashAttention-2) or fa3 (FlashAttention-3).

Decode runs through the paged prefill wrapper too. The tensor-core decode wrapper launches the same fa2 kernel, but
stages its plan in a pinned buffer that the next plan may overwrite in mid-copy.
"""

import math
from collections.abc import Hashable
from typing import ClassVar

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr, next_power_of_2
from attnmux.backends.flashinfer import private
from attnmux.backends.flashinfer.profiles import fa2_profile
from attnmux.device import Uploader, allocate
from attnmux.errors import InvalidInputError
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.keys import Keys, PageLists
from attnmux.forward.segments import Group, Segments
from attnmux.kvcache.storage import token_view
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import capability
from attnmux.ops.kernels.masks import MaskSegments, pack_masks

_MAX_ELEMENTS = 2**31  # of a launch's queries, since the kernels have 32-bit offsets


def on_host(array: Ints) -> torch.Tensor:
    """Returns a copy as the int32 CPU tensor that FlashInfer's planners take."""
    return torch.from_numpy(array.astype(np.int32))


def starts_in_mid_page(segments: Segments, params: PlanParams) -> bool:
    """Returns whether the segments need the view with pages of one token; under a graph, whether they ever could."""
    if params.graph:
        return bool(params.window or params.chunk)
    return bool(np.count_nonzero(segments.k_start % params.page_size))


class _WrapperKernel(Kernel):
    """What the two wrappers share: workspaces, the options of `plan`, custom masks and ALiBi."""

    wrapper_class: ClassVar[type[private.Wrapper]]

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device)
        self._name = name
        self._overlap = capability(device) >= (9, 0)
        self._wrapper: private.Wrapper = None
        self._workspace = allocate(0, torch.uint8, device)  # for the partial results of split keys
        self._schedule = allocate(0, torch.uint8, device)
        self._upload_mask_segments = Uploader(device)
        self._upload_offsets = Uploader(device)

    def _prepare(self, group: Group, step: Step, pieces: Ints, page_size: int) -> dict[str, object]:
        """Readies a wrapper with room for the group, and returns the options that both kinds of `plan` take.

        Args:
            group: The launch.
            step: The step, whose workspace all its kernels share.
            pieces: Into how many pieces fa2 will split each segment's keys.
            page_size: The keys in a page as the wrapper sees it.
        """
        params = self.params
        self._reserve(group, step, pieces)
        window = None if params.mask == "custom" else group.window  # The packed mask takes the window in.
        private.announce_compilation(self._name, params, bool(window))
        options: dict[str, object] = {
            "num_qo_heads": params.num_heads,
            "num_kv_heads": params.num_kv_heads,
            "head_dim_qk": params.head_dim,
            "head_dim_vo": params.v_head_dim,
            "causal": group.causal,
            "window_left": window - 1 if window else -1,
            "sm_scale": params.scale,
            "logits_soft_cap": params.soft_cap,
            "pos_encoding_mode": "ALIBI" if params.bias else "NONE",
            "q_data_type": params.dtype,
            "kv_data_type": params.kv_dtype if group.source == "pages" else params.dtype,
        }
        if self._name == "fa2":
            options["fixed_split_size"] = group.split // page_size or None
            options["disable_split_kv"] = not group.split
        return options

    def _reserve(self, group: Group, step: Step, pieces: Ints) -> None:
        workspace_bytes, schedule_bytes = self._bytes_needed(group, pieces)
        if workspace_bytes <= len(self._workspace) and schedule_bytes <= len(self._schedule):
            return
        workspace = step.resources.workspace.get(workspace_bytes)
        schedule = self._schedule
        if schedule_bytes > len(schedule):
            schedule = allocate(next_power_of_2(schedule_bytes), torch.uint8, self.device)
        with torch.inference_mode(False):
            # The wrapper is a new one, since resetting a used one waits for its last plan to reach the GPU.
            wrapper = self.wrapper_class(workspace, "NHD", backend=self._name)
            wrapper.reset_workspace_buffer(workspace, schedule)
        # These change only now that nothing can fail.
        self._wrapper = wrapper
        self._workspace = workspace
        self._schedule = schedule

    def _bytes_needed(self, group: Group, pieces: Ints) -> tuple[int, int]:
        """Returns the sizes of the workspace and of the schedule, with some room for FlashInfer's padding."""
        params = self.params
        segments = group.segments
        queries = int(segments.q_len.sum())
        most_queries = _MAX_ELEMENTS // (params.num_heads * params.head_dim)
        if queries > most_queries:
            raise InvalidInputError(
                f"FlashInfer takes up to {most_queries} tokens in a step of this layer, got {queries}"
            )

        workspace_bytes = 256
        schedule_bytes = 2**16
        if self._name == "fa3":
            schedule_bytes += 32 * params.num_heads * (queries // 128 + segments.size)
            return workspace_bytes, schedule_bytes
        tile = fa2_profile(queries * params.group_size // segments.size, params).tile
        items = int(ceil_div(segments.q_len * params.group_size, tile) @ pieces)
        schedule_bytes += 16 * (items + queries)
        if group.split:
            # On a card with little shared memory, the smallest tile is 64.
            partial_results = ceil_div(items * max(tile, 64), params.group_size) * params.num_heads
            workspace_bytes += 4 * partial_results * (params.v_head_dim + 1)
        return workspace_bytes, schedule_bytes

    def _plan_mask_and_bias(self, group: Group, step: Step) -> None:
        params = self.params
        segments = group.segments
        if params.mask == "custom":
            first_row, _ = step.row_range(params.input_type)
            starts, widths = segments.mask_layout(step.rows, first_row)
            byte_bounds = indptr(ceil_div(segments.q_len * segments.k_len, 8))
            arrays = (byte_bounds, starts, widths, segments.q_len, segments.k_len, segments.offset)
            self._mask_segments = MaskSegments(*self._upload_mask_segments(*arrays))
            self._mask_window = group.window
        if params.bias:
            (self._query_offsets,) = self._upload_offsets(segments.offset.repeat(segments.q_len))

    def _launch(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        paged_keys: private.PagedKeys | None,
        inputs: Inputs,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        mask = None
        if inputs.mask is not None:
            # The wrapper's `plan` would pack it with a device sync, and gets a packed one's offsets wrong.
            bits = pack_masks(inputs.mask, self._mask_segments, self._mask_window)
            mask = private.PackedMask(bits, self._mask_segments.byte_bounds)
        scale = self.params.scale
        if paged_keys is not None:  # Only the pools hold scaled keys and values.
            scale *= inputs.k_scale
        private.run(
            self._wrapper, _within_reach(q), k, v, paged_keys, out, lse, mask, inputs.bias, scale, self._overlap
        )
        if paged_keys is not None and inputs.v_scale != 1:
            out.mul_(inputs.v_scale)
        if inputs.bias is not None and lse is not None:
            # FlashInfer counts ALiBi's distance from a segment's first query and key, not from their positions.
            lse.addcmul_(self._query_offsets[:, None], inputs.bias, value=-1 / math.log(2))


class PagedKernel(_WrapperKernel):
    """Reads the keys and values from the cache."""

    wrapper_class = private.PagedWrapper

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device, name)
        self._page_lists = PageLists(params, device)
        self._planned_for: Hashable = None

    def plan(self, group: Group, step: Step) -> None:
        """Lists the pages. It plans the wrapper again only if the last schedule does not hold."""
        segments = group.segments
        self._by_token = starts_in_mid_page(segments, self.params)
        page_size = 1 if self._by_token else self.params.page_size
        page_counts = ceil_div(segments.k_len, page_size)
        bounds = indptr(page_counts)
        # An empty segment has no last page, so its last-page length is 0.
        last_page_len = (segments.k_len - (page_counts - 1) * page_size) * (page_counts > 0)
        bounds_on_device, last_on_device = self._page_lists.fill(segments, step, self._by_token, bounds, last_page_len)
        self._paged_keys = private.PagedKeys(bounds_on_device, self._page_lists.pages, last_on_device)

        # The schedule of fa2 depends on the lengths only through the queries and the pieces of each segment.
        pieces = None
        shape: tuple[Hashable, ...] = (group.causal, group.window, group.split, page_size, segments.q_len.tobytes())
        if group.split:
            pieces = np.maximum(ceil_div(segments.k_len, group.split), 1)
            shape += (pieces.tobytes(),)
        if shape != self._planned_for or self._name == "fa3":
            self._planned_for = None  # until the new plan is whole
            if pieces is None:
                pieces = np.ones_like(page_counts)
            options = self._prepare(group, step, pieces, page_size)
            self._wrapper.plan(
                on_host(indptr(segments.q_len)),
                on_host(bounds),
                self._page_lists.pages,
                on_host(last_page_len),
                page_size=page_size,
                **options,
            )
            self._planned_for = shape
        self._plan_mask_and_bias(group, step)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Launches the planned kernel on one layer's pools."""
        k = inputs.k_pool
        v = inputs.v_pool
        if self._by_token:
            k = token_view(k)
            v = token_view(v)
        self._launch(q, k, v, self._paged_keys, inputs, out, lse)


class RaggedKernel(_WrapperKernel):
    """Reads the keys and values given to `forward`, or a dequantised copy of those in the cache."""

    wrapper_class = private.RaggedWrapper

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device, name)
        self._gathered = Keys(params, device)
        self._input_range: slice | None = None  # the keys among those given to `forward`, unless they are gathered

    def plan(self, group: Group, step: Step) -> None:
        """Finds the keys, and plans the wrapper."""
        segments = group.segments
        bounds = indptr(segments.k_len)
        total_keys = int(bounds[-1])
        first_row, _ = step.row_range(self.params.input_type)
        starts = segments.input_starts(step.rows, first_row)
        if group.source == "inputs" and starts is not None:
            self._input_range = slice(int(starts[0]), int(starts[0]) + total_keys)
        else:
            self._input_range = None
            self._gathered.plan(segments, step)

        pieces = ceil_div(segments.k_len, group.split or total_keys)
        options = self._prepare(group, step, pieces, page_size=1)
        self._wrapper.plan(on_host(indptr(segments.q_len)), on_host(bounds), **options)
        self._plan_mask_and_bias(group, step)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Gathers one layer's keys and values if it must, and launches the planned kernel."""
        if self._input_range is None:
            k, v = self._gathered.read(inputs, q.dtype)
        else:
            k = _within_reach(inputs.k[self._input_range])
            v = _within_reach(inputs.v[self._input_range])
        self._launch(q, k, v, None, inputs, out, lse)


def _within_reach(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a contiguous copy if its strides would take it past a 32-bit offset."""
    if tensor.is_contiguous():
        return tensor
    token_stride, head_stride, _ = tensor.stride()
    tokens, heads, _ = tensor.shape
    if max(token_stride * tokens, head_stride * heads) <= _MAX_ELEMENTS:
        return tensor
    return tensor.contiguous()
