"""Having FlashInfer's planner schedule a launch of fa2 (FlashAttention-2) or fa3 (FlashAttention-3)."""

from collections.abc import Hashable

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr, next_power_of_2
from attnmux.backends.flashinfer import private
from attnmux.backends.flashinfer.profiles import FA2_RESIDENT, fa2_profile, graph_spare_blocks, may_split
from attnmux.device import allocate
from attnmux.errors import InvalidInputError
from attnmux.forward.segments import Group
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing.card import card_of

MAX_ELEMENTS = 2**31  # of a launch's queries, since the kernels have 32-bit offsets

# CUDA takes so much out of memory that is not pinned at the call itself, without waiting for the stream.
_IMMEDIATE_COPY_BYTES = 2**16
_SLACK_BYTES = 2**12  # for a schedule's padding, and its few entries for each processor


def on_host(array: Ints) -> torch.Tensor:
    """Returns a copy as the int32 CPU tensor that FlashInfer's planners take."""
    return torch.from_numpy(array.astype(np.int32))


class Planner:
    """Plans one kernel's launches, and keeps their memory from step to step.

    Args:
        name: "fa2" or "fa3".
        params: The layer.
        device: Its device.

    Attributes:
        schedule: The latest plan, for `private.run`.
    """

    schedule: private.Schedule

    def __init__(self, name: str, params: PlanParams, device: torch.device) -> None:
        self._name = name
        self._params = params
        self._device = device
        self._card = card_of(device)
        self._workspace = allocate(0, torch.uint8, device)  # for the partial results of split keys
        self._work_list = allocate(0, torch.uint8, device)
        self._small_staging = torch.empty(_IMMEDIATE_COPY_BYTES, dtype=torch.uint8, device="cpu")
        self._spare_byte = allocate(1, torch.uint8, device)
        self._modules: dict[tuple[bool, torch.dtype], private.CompiledModule] = {}
        self._planned_for: Hashable = None

    def plan(self, group: Group, step: Step, query_bounds: Ints, key_bounds: Ints, page_size: int) -> None:
        """Schedules a group, unless the last schedule still holds.

        Args:
            group: The launch.
            step: The step, whose workspace all its kernels share.
            query_bounds: Where each segment's queries begin, and the total.
            key_bounds: The same for its pages.
            page_size: The keys in a page as the kernel sees it.
        """
        params = self._params
        num_queries = int(query_bounds[-1])
        most_queries = MAX_ELEMENTS // (params.num_heads * params.head_dim)
        if num_queries > most_queries:
            raise InvalidInputError(
                f"FlashInfer takes up to {most_queries} tokens in a step of this layer, got {num_queries}"
            )
        if self._name == "fa2":
            self._plan_fa2(group, step, query_bounds)
            return
        segments = group.segments
        tiles = num_queries // 128 + segments.size
        self._reserve(step, workspace_bytes=256, work_list_bytes=32 * params.num_heads * tiles)
        lengths = {"kv_indptr": on_host(key_bounds), "kv_len_arr": on_host(segments.k_len), "page_size": page_size}
        self._call_planner(group, query_bounds, lengths)

    def _plan_fa2(self, group: Group, step: Step, query_bounds: Ints) -> None:
        """Its planner only counts pages, and splits between them. So it is told that each piece is one page."""
        params = self._params
        segments = group.segments
        piece_size = group.split or MAX_POSITION
        pieces = np.maximum(ceil_div(segments.k_len, piece_size), 1)
        shape = (group.causal, group.window, piece_size, query_bounds.tobytes(), pieces.tobytes())
        if shape == self._planned_for:
            return
        self._planned_for = None  # until the new plan is whole

        num_queries = int(query_bounds[-1])
        tile = fa2_profile(num_queries * params.group_size // segments.size, params).tile
        tiles = ceil_div(segments.q_len * params.group_size, tile)
        piece_bounds = on_host(indptr(pieces))
        arguments: dict[str, object] = {"kv_indptr": piece_bounds, "kv_len_arr": piece_bounds, "page_size": piece_size}
        if params.graph and may_split(group, params):
            splits = True
            items = int(tiles.sum()) + graph_spare_blocks(self._card) // params.num_kv_heads
            arguments |= self._graph_arguments(items, int(segments.q_len[0]))
        else:
            splits = group.split > 0
            items = int(tiles.dot(pieces))
            arguments["fixed_split_size"] = 1

        workspace_bytes = 256
        if splits:
            # On a card with little shared memory, the smallest tile is 64.
            partial_results = ceil_div(items * max(tile, 64), params.group_size) * params.num_heads
            workspace_bytes += 4 * partial_results * (params.v_head_dim + 1)
        self._reserve(step, workspace_bytes, work_list_bytes=16 * (items + num_queries) + 4 * segments.size)
        self._call_planner(group, query_bounds, arguments)
        self._planned_for = shape

    def _graph_arguments(self, items: int, queries_per_segment: int) -> dict[str, object]:
        """For a graph it pads the launch to the blocks that it thinks the card has room for, and always merges.

        It takes the smallest pieces that fit those blocks. Left alone it counts one wave, and so would never split a
        long row of a large batch. Blocks of another kernel are taken off that count, and a negative number adds to it.
        """
        wave = FA2_RESIDENT * self._card.processors
        return {
            "enable_cuda_graph": True,
            "uniform_q_len": queries_per_segment,
            "num_colocated_ctas": wave - items * self._params.num_kv_heads,
        }

    def _reserve(self, step: Step, workspace_bytes: int, work_list_bytes: int) -> None:
        """Under a graph the sizes never change, so neither buffer moves."""
        work_list_bytes += _SLACK_BYTES
        if workspace_bytes > self._workspace.shape[0]:
            self._workspace = step.resources.workspace.get(workspace_bytes)
        if work_list_bytes > self._work_list.shape[0]:
            self._work_list = allocate(next_power_of_2(work_list_bytes), torch.uint8, self._device)

    def _call_planner(self, group: Group, query_bounds: Ints, arguments: dict[str, object]) -> None:
        params = self._params
        window = None if params.mask == "custom" else group.window  # The packed mask takes the window in.
        window_left = window - 1 if window else -1
        module = self._module(bool(window), params.kv_dtype if group.source == "pages" else params.dtype)
        arguments |= {
            "float_workspace_buffer": self._workspace,
            "int_workspace_buffer": self._work_list,
            "qo_indptr": on_host(query_bounds),
            "total_num_rows": int(query_bounds[-1]),
            "batch_size": group.segments.size,
            "num_qo_heads": params.num_heads,
            "num_kv_heads": params.num_kv_heads,
            "head_dim_qk": params.head_dim,
            "head_dim_vo": params.v_head_dim,
            "causal": group.causal,
            "window_left": window_left,
        }
        plan_info = self._plan_and_upload(module, arguments)
        self.schedule = private.Schedule(module, self._workspace, self._work_list, plan_info, group.causal, window_left)

    def _plan_and_upload(self, module: private.CompiledModule, arguments: dict[str, object]) -> object:
        """The planner writes its schedule on the host and queues a copy, whose source must last until it has run."""
        size = self._work_list.shape[0]
        if size <= _IMMEDIATE_COPY_BYTES:
            return private.plan(self._name, module, self._small_staging, arguments)
        staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        try:
            return private.plan(self._name, module, staging, arguments)
        finally:
            # Torch knows nothing of the planner's copy. After one of its own, it keeps `staging` until both are done.
            self._spare_byte.copy_(staging[:1], non_blocking=True)

    def _module(self, has_window: bool, kv_dtype: torch.dtype) -> private.CompiledModule:
        key = (has_window, kv_dtype)
        if key not in self._modules:
            private.announce_compilation(self._name, self._params, has_window)
            self._modules[key] = private.prefill_module(self._name, self._params, kv_dtype, has_window)
        return self._modules[key]
