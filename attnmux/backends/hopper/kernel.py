"""HOPPER's kernel as the forward path sees it: one plan for each step, and one launch for each layer."""

import torch

from attnmux.arrays import ceil_div
from attnmux.backends.hopper.driver import Launcher, ensure_context
from attnmux.backends.hopper.layout import Arguments, QuerySource
from attnmux.backends.hopper.planner import Planner
from attnmux.backends.hopper.tensor_maps import describe_inputs, describe_pool, is_within_reach, pool_has_map
from attnmux.backends.hopper.variant import BOX_KEYS, Scheduler, Variant
from attnmux.backends.hopper.work_list import DeviceWorkList
from attnmux.errors import InvalidInputError
from attnmux.forward.kernel import BatchKernel, Inputs, Operands
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.private_torch import current_device_index
from attnmux.routing.card import card_of

_SINK_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # SinkType in cuda/arguments.cuh
_MOST_QUERY_ELEMENTS = 8 * 2**32  # The kernel counts their chunks of 8 in 32 bits.


class HopperKernel(BatchKernel):
    """Has the device make each step's work list, and launches the variant that the layers need.

    The kernel reads the list and the pages before it waits for the kernel that precedes it. So a step's first launch,
    which may come straight after the scheduler's, does not overlap its predecessor.
    """

    applies_epilogue = True
    takes_any_groups = True

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._planner = Planner(params, card_of(device))
        geometry = self._planner.geometry
        self._scheduler = Launcher(Scheduler(), device, blocks=1)
        self._launcher = Launcher(Variant.of(params), device, geometry.processors)
        self._work_list = DeviceWorkList(params, geometry, device)
        self._arguments: dict[tuple[object, ...], Arguments] = {}  # by pool, so one for each layer
        self._has_work = False
        self._inputs_need_maps = False
        self._follows_scheduler = False

    def plan(self, groups: list[Group], step: Step, num_tokens: int, steady: bool) -> None:
        params = self.params
        self._has_work = num_tokens > 0
        self.writes_cache = False
        if not self._has_work:
            return
        self._planner.plan(groups, step, num_tokens, steady)
        self.writes_cache = self._planner.stores_keys
        # TMA copies any whole box of new keys. Encoding maps costs time, so eager decode has none.
        self._inputs_need_maps = params.graph or step.rows.cross or not step.rows.single
        self._work_list.stage(self._planner, step)
        step.uploads.then(self._schedule)

    def run(self, operands: Operands) -> None:
        ensure_context()
        inputs = operands.inputs
        arguments = self._arguments_for(inputs)
        arguments.likely_slices_per_item = self._planner.slices_per_item
        arguments.scale = self.params.scale
        arguments.value_scale = 1.0
        if self.params.paged or self._planner.reads_copy:
            arguments.scale = self.params.scale * inputs.k_scale
            arguments.value_scale = inputs.v_scale
        _set_queries(arguments.queries[0], operands.q)
        if self.params.sink_tokens:
            _set_queries(arguments.queries[1], operands.sink_q)
        arguments.mask = _address(inputs.mask)
        if inputs.page_mask is not None:
            arguments.page_mask = inputs.page_mask.data_ptr()
            arguments.page_mask_words = inputs.page_mask.shape[2]
            arguments.token_tiles = _address(inputs.token_tiles)
        arguments.out = operands.out.data_ptr()
        arguments.lse = _address(operands.lse)
        parts = self._work_list.borrow_parts()
        arguments.borrowed_parts = _address(parts)
        # The launch takes only addresses, so what is allocated for it must live until it is queued.
        temporaries = (parts, self._set_new_keys(arguments, operands), _set_epilogue(arguments, operands))
        self._launcher.launch(arguments, overlaps=not self._follows_scheduler)
        self._follows_scheduler = False
        del temporaries

    def explain(self) -> list[str]:
        if not self._has_work:
            return []
        planner = self._planner
        teams = planner.geometry.processors // planner.slices_per_item
        facts = [f"{len(planner.segments) - 1} segments on {teams} teams of {planner.slices_per_item} processors"]
        if planner.num_shared_prefixes:
            facts.append(f"{planner.num_shared_prefixes} shared prefixes read once")
        if planner.stores_keys:
            facts.append("it writes the cache unless keys need a rotation or a bias")
        return [f"one launch: {', '.join(facts)}"]

    def _schedule(self) -> None:
        if self.device.index != current_device_index():
            with torch.cuda.device(self.device):
                return self._schedule()
        ensure_context()
        self._scheduler.launch(self._work_list.job, overlaps=False)
        self._follows_scheduler = True

    def _arguments_for(self, inputs: Inputs) -> Arguments:
        """The layer's arguments, with those that never change already set."""
        params = self.params
        key: tuple[object, ...] = ()
        if params.paged:
            key = (inputs.k_pool.data_ptr(), inputs.v_pool.data_ptr(), inputs.k_pool.stride())
        arguments = self._arguments.get(key)
        if arguments is not None:
            return arguments
        slice_heads = self._planner.geometry.slice_heads
        page_shift = (params.page_size - 1).bit_length()
        arguments = Arguments(
            work=self._work_list.address,
            page_size=params.page_size,
            page_multiplier=ceil_div(2 ** (31 + page_shift), params.page_size),
            page_shift=page_shift,
            num_heads=params.num_heads,
            num_kv_heads=params.num_kv_heads,
            slice_heads=slice_heads,
            slice_reciprocal=ceil_div(2**16, slice_heads),
            slices_per_kv_head=params.group_size // slice_heads,
            soft_cap=params.soft_cap or 0.0,
        )
        if params.paged:
            with_map = pool_has_map(inputs.k_pool) and pool_has_map(inputs.v_pool)
            arguments.pool_has_map = with_map
            arguments.pool[0] = describe_pool(inputs.k_pool, with_map)
            arguments.pool[1] = describe_pool(inputs.v_pool, with_map)
        self._arguments[key] = arguments
        return arguments

    def _set_new_keys(self, arguments: Arguments, operands: Operands) -> list[torch.Tensor]:
        """Lets the kernel read the step's own keys from the inputs, unless they are in the pool already."""
        slots = operands.slots
        reads_inputs = slots is not None or not self.params.paged
        arguments.reads_inputs = reads_inputs
        arguments.slots = _address(slots)
        arguments.num_keys_to_store = 0 if slots is None else slots.shape[0]
        if not reads_inputs:
            return []
        tensors = [operands.inputs.k, operands.inputs.v]
        for index, tensor in enumerate(tensors):
            with_map = self._inputs_need_maps and tensor.shape[0] >= BOX_KEYS
            if with_map and not is_within_reach(tensor):
                tensors[index] = tensor.clone(memory_format=torch.contiguous_format)
            arguments.inputs[index] = describe_inputs(tensors[index], with_map)
        return tensors


def _set_queries(source: QuerySource, q: torch.Tensor) -> None:
    token_stride, head_stride, _ = q.stride()
    tokens, heads, _ = q.shape
    if (tokens - 1) * token_stride + (heads - 1) * head_stride >= _MOST_QUERY_ELEMENTS:
        raise InvalidInputError(
            f"HOPPER takes queries that span less than 64 GiB, got {list(q.shape)} and {q.stride()}"
        )
    source.base = q.data_ptr()
    source.token_chunks = token_stride // 8
    source.head_chunks = head_stride // 8


def _set_epilogue(arguments: Arguments, operands: Operands) -> list[torch.Tensor | None]:
    sinks = operands.inputs.attention_sinks
    arguments.sink_type = _SINK_TYPES[torch.float32]
    if sinks is not None:
        if sinks.dtype not in _SINK_TYPES:
            sinks = sinks.float()
        arguments.sink_type = _SINK_TYPES[sinks.dtype]
    arguments.sink_logits = _address(sinks)

    out_scale = operands.out_scale
    scale_tensor = None
    if isinstance(out_scale, torch.Tensor):
        scale_tensor = out_scale.float()
    elif out_scale is not None:
        arguments.out_scale = out_scale
    arguments.fp8_output = out_scale is not None
    arguments.out_scale_tensor = _address(scale_tensor)
    return [sinks, scale_tensor]


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
