"""What a backend implements, and two helpers for reading keys."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr, next_power_of_2, ranges
from attnmux.device import Uploader, allocate, upload
from attnmux.errors import InvalidInputError
from attnmux.forward.segments import Group, Segments
from attnmux.kvcache.storage import token_view
from attnmux.limits import MAX_STEP_PAGES
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.gather import gather_keys, list_pages

_GRAPH_ENTRIES = 2**22  # a graph's page list may always be this long, or twice the pool


class Inputs(NamedTuple):
    """What one call to `forward` gives its kernels, besides the queries."""

    k: torch.Tensor  # [tokens, kv_heads, head_dim], for groups whose source is "inputs"
    v: torch.Tensor
    k_pool: torch.Tensor  # [pages, page_size, kv_heads, head_dim], holding k / k_scale
    v_pool: torch.Tensor
    k_scale: float
    v_scale: float
    mask: torch.Tensor | None  # the joined custom masks; see `Segments.mask_layout`
    bias: torch.Tensor | None  # ALiBi's [heads] slopes, or [heads, 2 * n + 1] for `key - query` from -n to n
    q_pe: torch.Tensor | None  # in MLA's generation phase, the positional end of each query head


class Kernel(ABC):
    """Runs one group of segments. An instance serves step after step, so it can keep its buffers."""

    indexes_queries: ClassVar[bool] = False  # takes all the call's queries and uses `q_start`, unless given `tokens`

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self.params = params
        self.device = device

    @abstractmethod
    def plan(self, group: Group, step: Step) -> None:
        """Does the host's work for a step, once for all layers."""

    @abstractmethod
    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """`q`, `out` (`[queries, heads, size]`) and `lse` hold the segments' queries one after another."""


class PageLists:
    """Each segment's pages, joined in one device tensor. The device copies them out of the page table."""

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self._params, self._device = params, device
        self._upload = Uploader(device)
        self.pages = allocate(0, torch.int32, device)

    def bounds(self, segments: Segments, by_token: bool) -> Ints:
        """`by_token` lists the pages of `token_view(pool)`: one for each key."""
        size = self._params.page_size
        return indptr(segments.k_len if by_token else ceil_div(segments.k_start % size + segments.k_len, size))

    def fill(self, segments: Segments, step: Step, by_token: bool, bounds: Ints, *more: Ints) -> list[torch.Tensor]:
        """Fills `pages`. Returns `bounds` on the device, and `more`, which travel with them."""
        params, total, group = self._params, int(bounds[-1]), self._params.layer_group or 0
        if max(total, 1) > self.pages.shape[0]:
            self._grow(total, segments.size, step, by_token)
        firsts = segments.k_start if by_token else segments.k_start // params.page_size
        starts, *on_device = self._upload(step.page_table(group).starts[segments.row], firsts, bounds, *more)
        steps = (params.page_size, *params.pool_steps) if by_token else (1, 1, 0)
        list_pages(self.pages, step.page_entries(group), starts, on_device[0], on_device[1], total, steps)
        return on_device[1:]

    def _grow(self, total: int, count: int, step: Step, by_token: bool) -> None:
        params, manager = self._params, step.resources.manager
        capacity = min(next_power_of_2(total), MAX_STEP_PAGES)
        if params.graph and manager:
            unit = 1 if by_token else params.page_size
            pool = manager._ledger.groups[params.layer_group or 0].pool.size * params.page_size
            longest = min(filter(None, (pool, manager.max_seq_len, params.chunk, params.window)))
            most = max(2 * pool // unit + 2 * count, _GRAPH_ENTRIES)
            capacity = min(count * (longest // unit + 2) + step.rows.num_tokens, most)
        if total > capacity:
            raise InvalidInputError(f"this step reads {total} pages, more than the {capacity} that its plan can list")
        self.pages = allocate(capacity, torch.int32, self._device)


class Keys:
    """The keys and values of a group's segments, one after another, wherever they are."""

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self._params, self._device = params, device
        self._lists = PageLists(params, device)

    def plan(self, segments: Segments, step: Step, from_inputs: bool = False) -> None:
        """Sets `index`, into the tensors of `sources`, and `bounds`, where each segment begins in it."""
        self.bounds = indptr(segments.k_len)
        first_row = step.row_range(self._params.input_type)[0]
        starts = segments.input_starts(step.rows, first_row) if from_inputs or not self._params.paged else None
        self._paged = starts is None
        if starts is None:
            self._lists.fill(segments, step, True, self.bounds)
            self.index = self._lists.pages[: self.bounds[-1]]
        else:
            self.index = upload(ranges(starts, segments.k_len).astype(np.int32), self._device)

    def sources(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, tuple[float, float]]:
        """Keys and values as `[tokens, kv_heads, size]`, and their scales."""
        if not self._paged:
            return inputs.k, inputs.v, (1.0, 1.0)
        return token_view(inputs.k_pool)[:, 0], token_view(inputs.v_pool)[:, 0], (inputs.k_scale, inputs.v_scale)

    def read(self, inputs: Inputs, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Dequantised copies."""
        k, v, scales = self.sources(inputs)
        return gather_keys(k, v, self.index, scales, dtype)
