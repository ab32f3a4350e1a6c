"""FlashInfer's paged and ragged wrappers, as kernels.

Decode runs through the paged prefill wrapper too. The tensor-core decode wrapper launches the same fa2 kernel, but
stages its plan in a pinned buffer that the next plan may overwrite in mid-copy.
"""

import math
from typing import Any

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr, next_power_of_2
from attnmux.backends.flashinfer import private
from attnmux.backends.flashinfer.routes import fa2_engine
from attnmux.device import Uploader, allocate
from attnmux.errors import InvalidInputError
from attnmux.forward.kernel import Inputs, Kernel, Keys, PageLists
from attnmux.forward.segments import Group, Segments
from attnmux.kvcache.storage import token_view
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import capability
from attnmux.ops.kernels.masks import pack_masks

_MAX_ELEMENTS = 2**31  # of a launch's queries: the kernels have 32-bit offsets


def on_host(array: Ints) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int32))


def starts_in_mid_page(segments: Segments, params: PlanParams) -> bool:
    """Whether the segments need the view with pages of one token. Under a graph: whether they ever could."""
    if params.graph:
        return bool(params.window or params.chunk)
    return bool(np.count_nonzero(segments.k_start % params.page_size))


class _WrapperKernel(Kernel):
    wrapper_class: Any

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device)
        self._name, self._overlap = name, capability(device) >= (9, 0)
        self._wrapper: Any = None
        self._floats = self._ints = allocate(0, torch.uint8, device)
        self._upload_mask, self._upload_offsets = Uploader(device), Uploader(device)

    def _options(self, group: Group, step: Step, pieces: Ints, page_size: int) -> dict[str, Any]:
        """Makes sure of the workspaces, and returns the arguments of `plan` that both wrappers share."""
        params, segments = self.params, group.segments
        queries = int(segments.q_len.sum())
        if queries * params.num_heads * params.head_dim > _MAX_ELEMENTS:
            most = _MAX_ELEMENTS // (params.num_heads * params.head_dim)
            raise InvalidInputError(f"FlashInfer takes up to {most} tokens in a step of this layer, got {queries}")
        if self._name == "fa3":
            floats, ints = 0, 32 * params.num_heads * (queries // 128 + segments.size)
        else:
            tile = fa2_engine(queries * params.group_size // segments.size, params).tile
            items = int(ceil_div(segments.q_len * params.group_size, tile) @ pieces)
            rows = ceil_div(items * max(tile, 64), params.group_size)  # a card with little shared memory starts at 64
            floats, ints = (
                4 * rows * params.num_heads * (params.v_head_dim + 1) * bool(group.split),
                16 * (items + queries),
            )
        self._reserve(step, floats + 256, ints + 2**16)
        window = group.window if params.mask != "custom" else None
        private.announce_compilation(self._name, params, bool(window))
        options = {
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
            options |= {"fixed_split_size": group.split // page_size or None, "disable_split_kv": not group.split}
        return options

    def _reserve(self, step: Step, floats: int, ints: int) -> None:
        if floats <= len(self._floats) and ints <= len(self._ints):
            return
        workspace, schedule = step.resources.workspace.get(floats), self._ints
        if ints > len(schedule):
            schedule = allocate(next_power_of_2(ints), torch.uint8, self.device)
        with torch.inference_mode(False):
            # A new wrapper, as resetting a used one waits for its last plan to reach the GPU.
            wrapper = self.wrapper_class(workspace, "NHD", backend=self._name)
            wrapper.reset_workspace_buffer(workspace, schedule)
        self._wrapper, self._floats, self._ints = wrapper, workspace, schedule  # together, if nothing has failed

    def _plan_extras(self, group: Group, step: Step) -> None:
        params, segments = self.params, group.segments
        if params.mask == "custom":
            starts, widths = segments.mask_layout(step.rows, step.row_range(params.input_type)[0])
            sizes = indptr(ceil_div(segments.q_len * segments.k_len, 8))
            self._mask_plan = self._upload_mask(sizes, starts, widths, segments.q_len, segments.k_len, segments.offset)
            self._mask_window = group.window
        if params.bias:
            (self._offsets,) = self._upload_offsets(segments.offset.repeat(segments.q_len))

    def _run(
        self,
        qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        page_lists: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
        inputs: Inputs,
        out: torch.Tensor,
        lse: torch.Tensor | None,
    ) -> None:
        mask = None
        if inputs.mask is not None:  # `plan` would pack it with a device sync, and gets a packed one's offsets wrong
            mask = pack_masks(inputs.mask, self._mask_plan, self._mask_window), self._mask_plan[0]
        scale = self.params.scale * (inputs.k_scale if page_lists else 1.0)
        private.run(self._wrapper, qkv, page_lists, out, lse, mask, inputs.bias, scale, self._overlap)
        if page_lists and inputs.v_scale != 1:
            out.mul_(inputs.v_scale)
        if inputs.bias is not None and lse is not None:
            # FlashInfer counts ALiBi's distance from a segment's first query and key, not from their positions.
            lse.addcmul_(self._offsets[:, None], inputs.bias, value=-1 / math.log(2))


def _within_reach(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor
    (token, head, _), (tokens, heads, _) = tensor.stride(), tensor.shape
    return tensor if max(token * tokens, head * heads) <= _MAX_ELEMENTS else tensor.contiguous()


class PagedKernel(_WrapperKernel):
    wrapper_class = private.PagedWrapper

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device, name)
        self._lists = PageLists(params, device)
        self._schedule: tuple[Any, ...] | None = None

    def plan(self, group: Group, step: Step) -> None:
        segments = group.segments
        self._by_token = starts_in_mid_page(segments, self.params)
        size = 1 if self._by_token else self.params.page_size
        pages = ceil_div(segments.k_len, size)
        bounds = indptr(pages)
        last = (segments.k_len - (pages - 1) * size) * (pages > 0)  # an empty segment has no pages, and none of a last
        on_device = self._lists.fill(segments, step, self._by_token, bounds, last)
        pieces = np.maximum(ceil_div(segments.k_len, group.split), 1) if group.split else None
        counts = segments.q_len.tobytes(), None if pieces is None else pieces.tobytes()
        schedule = group.causal, group.window, group.split, size, *counts
        # fa2's schedule depends only on the queries and the pieces per row.
        if schedule != self._schedule or self._name == "fa3":
            self._schedule = None
            options = self._options(group, step, np.ones_like(pages) if pieces is None else pieces, size)
            self._wrapper.plan(
                on_host(indptr(segments.q_len)),
                on_host(bounds),
                self._lists.pages,
                on_host(last),
                page_size=size,
                **options,
            )
            self._schedule = schedule
        self._page_lists = on_device[0], self._lists.pages, on_device[1]
        self._plan_extras(group, step)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        pools = inputs.k_pool, inputs.v_pool
        if self._by_token:
            pools = token_view(inputs.k_pool), token_view(inputs.v_pool)
        self._run((_within_reach(q), *pools), self._page_lists, inputs, out, lse)


class RaggedKernel(_WrapperKernel):
    """Reads the tensors given to `forward`, or a dequantised copy of the keys."""

    wrapper_class = private.RaggedWrapper

    def __init__(self, params: PlanParams, device: torch.device, name: str) -> None:
        super().__init__(params, device, name)
        self._keys = Keys(params, device)

    def plan(self, group: Group, step: Step) -> None:
        segments, self._run_of_keys = group.segments, None
        bounds = indptr(segments.k_len)
        starts = segments.input_starts(step.rows, step.row_range(self.params.input_type)[0])
        if group.source == "inputs" and starts is not None:
            self._run_of_keys = slice(int(starts[0]), int(starts[0] + bounds[-1]))
        else:
            self._keys.plan(segments, step)
        options = self._options(group, step, ceil_div(segments.k_len, group.split or int(bounds[-1])), 1)
        self._wrapper.plan(on_host(indptr(segments.q_len)), on_host(bounds), **options)
        self._plan_extras(group, step)

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        if self._run_of_keys is None:
            k, v = self._keys.read(inputs, q.dtype)
        else:
            k, v = _within_reach(inputs.k[self._run_of_keys]), _within_reach(inputs.v[self._run_of_keys])
        self._run((_within_reach(q), k, v), None, inputs, out, lse)
