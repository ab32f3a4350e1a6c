"""Two ways for a kernel to reach its segments' keys: as lists of pages, or as one joined copy."""

from functools import partial

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr, next_power_of_2, ranges
from attnmux.device import allocate, upload
from attnmux.errors import InvalidInputError
from attnmux.forward.kernel import Inputs
from attnmux.forward.segments import Segments
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.storage import token_view
from attnmux.limits import MAX_STEP_PAGES
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.gather import gather_keys, list_pages
from attnmux.uploads import StagedArrays

_GRAPH_ENTRIES = 2**22  # A graph's page list may always be this long, or twice as long as the pool.


class PageLists:
    """Each segment's page ids, joined in one device tensor. The device copies them out of the page table.

    Args:
        params: The kernel's parameters.
        device: Its device.

    Attributes:
        pages: The int32 page ids. It may be longer than the lists need, and under a graph of rows it never moves.
    """

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self._params = params
        self._device = device
        self._layer_group = params.layer_group or 0
        self._staged = StagedArrays()
        self.pages = allocate(0, torch.int32, device)

    def bounds(self, segments: Segments, by_token: bool) -> Ints:
        """Lays the lists out.

        Args:
            segments: The segments whose pages to list.
            by_token: Whether to list one entry for each key, in a view of the pool as pages of one token.

        Returns:
            Where each segment's list starts in `pages`, and then the total.
        """
        if by_token:
            return indptr(segments.k_len)
        page_size = self._params.page_size
        return indptr(ceil_div(segments.k_start % page_size + segments.k_len, page_size))

    def fill(self, segments: Segments, step: Step, by_token: bool, bounds: Ints, *more: Ints) -> list[torch.Tensor]:
        """Fills `pages`.

        Args:
            segments: The segments whose pages to list.
            step: The step whose page tables hold them.
            by_token: As for `bounds`.
            bounds: What `bounds` returned.
            *more: Further arrays for the device, which travel in the same copy.

        Returns:
            `bounds` and then `more`, as int32 tensors on the device.

        Raises:
            InvalidInputError: If the step reads more pages than one launch, or a captured graph, can list.
        """
        on_device = self.stage(segments, step, by_token, bounds, *more)
        step.uploads.send()
        return on_device

    def stage(self, segments: Segments, step: Step, by_token: bool, bounds: Ints, *more: Ints) -> list[torch.Tensor]:
        """Does `fill` with the step's one copy, which is cheaper. The tensors are ready for `run`, but not in `plan`.

        Args:
            segments: As for `fill`, like the other arguments.
            step: The step.
            by_token: Whether to list one entry for each key.
            bounds: What `bounds` returned.
            *more: Further arrays for the device.

        Returns:
            What `fill` does.
        """
        params = self._params
        total = int(bounds[-1])
        if max(total, 1) > self.pages.shape[0]:
            self._grow(total, segments.size, step, by_token)
        if by_token:
            firsts = segments.k_start
            steps = (params.page_size, *params.pool_steps)
        else:
            firsts = segments.k_start // params.page_size
            steps = (1, 1, 0)
        table_starts = step.page_table(self._layer_group).starts[segments.row]
        device_starts, device_firsts, *results = self._staged(step.uploads, table_starts, firsts, bounds, *more)
        entries = step.staged_page_entries(self._layer_group)
        listing = partial(list_pages, self.pages, entries, device_starts, device_firsts, results[0], total, steps)
        step.uploads.then(listing)
        return results

    def _grow(self, total: int, num_segments: int, step: Step, by_token: bool) -> None:
        manager = step.resources.manager
        # A graph of any batch has no bound on its segments, so a kernel for it cannot keep the list's address.
        if self._params.graph and not self._params.any_batch and manager:
            capacity = self._graph_capacity(manager, num_segments, step.rows.num_tokens, by_token)
        else:
            capacity = min(next_power_of_2(total), MAX_STEP_PAGES)
        if total > capacity:
            raise InvalidInputError(f"this step reads {total} pages, more than the {capacity} that its plan can list")
        self.pages = allocate(capacity, torch.int32, self._device)

    def _graph_capacity(self, manager: KVCacheManager, num_segments: int, num_tokens: int, by_token: bool) -> int:
        """A graph's list cannot grow later, so it is sized for the longest rows that could come."""
        params = self._params
        tokens_per_entry = 1 if by_token else params.page_size
        pool_tokens = manager.core.pool_sizes[self._layer_group] * params.page_size
        longest = min(limit for limit in (pool_tokens, manager.max_seq_len, params.chunk, params.window) if limit)
        if_all_longest = num_segments * (longest // tokens_per_entry + 2) + num_tokens
        affordable = max(2 * pool_tokens // tokens_per_entry + 2 * num_segments, _GRAPH_ENTRIES)
        return min(if_all_longest, affordable)


class Keys:
    """The keys and values of a group's segments, one segment after another, whether they lie in pages or the inputs.

    Args:
        params: The kernel's parameters.
        device: Its device.

    Attributes:
        index: After `plan`, each key's index into the tensors of `sources`, on the device.
        bounds: After `plan`, where each segment starts in `index`, and then the total.
    """

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        self._params = params
        self._device = device
        self._lists = PageLists(params, device)

    def plan(self, segments: Segments, step: Step, from_inputs: bool = False) -> None:
        """Sets `index` and `bounds`.

        Args:
            segments: The segments whose keys to find.
            step: The step.
            from_inputs: Whether to read the step's own keys rather than the cache, if they are all among them.
        """
        self.bounds = indptr(segments.k_len)
        input_starts = None
        if from_inputs or not self._params.paged:
            first_row, _ = step.row_range(self._params.input_type)
            input_starts = segments.input_starts(step.rows, first_row)
        self._in_pages = input_starts is None
        if input_starts is None:
            self._lists.fill(segments, step, True, self.bounds)
            self.index = self._lists.pages[: self.bounds[-1]]
        else:
            self.index = upload(ranges(input_starts, segments.k_len).astype(np.int32), self._device)

    def sources(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, tuple[float, float]]:
        """Finds the tensors that `index` points into, without a copy.

        Args:
            inputs: What the kernel's `run` was given.

        Returns:
            The keys and the values, as `[tokens, kv_heads, size]`, and then their two scales.
        """
        if not self._in_pages:
            return inputs.k, inputs.v, (1.0, 1.0)
        return token_view(inputs.k_pool)[:, 0], token_view(inputs.v_pool)[:, 0], (inputs.k_scale, inputs.v_scale)

    def read(self, inputs: Inputs, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Gathers and dequantises the segments' keys and values.

        Args:
            inputs: What the kernel's `run` was given.
            dtype: The dtype of the copies.

        Returns:
            The keys and the values, as `[keys, kv_heads, size]`.
        """
        k, v, scales = self.sources(inputs)
        return gather_keys(k, v, self.index, scales, dtype)
