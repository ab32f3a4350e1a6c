"""TRITON's kernel for CUDA graphs. Its launches depend only on the number of tokens."""

import math
from dataclasses import dataclass

import torch

from attnmux.backends.triton.buffers import DeviceSchedule
from attnmux.backends.triton.launches import AttendLaunch, LaunchKind, MergeLaunch
from attnmux.backends.triton.routes import route_step
from attnmux.backends.triton.schedule import FIRST_ITEM_LIST, LaunchWork, schedule_batch
from attnmux.backends.triton.tiles import DECODE, KERNELS, kernel_index
from attnmux.forward.kernel import BatchKernel, Operands
from attnmux.forward.plan import describe_group
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

# A program without a task still costs time, so a step that has more than this gives each program several.
_MOST_WAVES = 4
_MOST_MERGE_PROGRAMS = 256  # for each tile of heads


@dataclass(frozen=True)
class _FixedLaunch:
    """A launch that every step makes, for whichever of its groups have this kernel and these queries."""

    kernel: str
    sink_queries: bool
    attend: AttendLaunch
    programs: int


class TritonBatchKernel(BatchKernel):
    """Makes one launch for each size of tile and one merge. Each reads from the device how much work it has."""

    takes_any_groups = True

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._schedule = DeviceSchedule(params, device)
        self._num_tokens: int | None = None
        self._routed: list[Group] = []

    def plan(self, groups: list[Group], step: Step, num_tokens: int, steady: bool) -> None:
        """Routes the groups as an eager step would, and uploads one schedule for them all."""
        params = self.params
        self._routed = []
        if not num_tokens:
            return
        if num_tokens != self._num_tokens:
            self._fix_launches(num_tokens)

        routed = [part for group in groups for part in route_step(group, step, params, may_share=True)]
        work = {(each.kernel, each.sink_queries): LaunchWork([], each.attend.tile_pairs) for each in self._launches}
        for group in routed:
            work[group.kernel, group.sink_queries].groups.append(group)
        schedule = schedule_batch(list(work.values()), num_tokens, step, params)
        self._schedule.stage(schedule, step, params.paged)
        self._routed = routed

    def run(self, operands: Operands) -> None:
        """Makes all the launches, including those that have no work in this step."""
        for launch in self._launches:
            q = operands.q
            inputs = operands.inputs
            if launch.sink_queries:
                q = operands.sink_q
                inputs = inputs._replace(q_pe=operands.sink_q_pe)
            launch.attend(launch.programs, self._schedule, q, inputs, operands.out, operands.lse)
        self._merge(self._schedule, operands.out, operands.lse)
        if operands.lse is not None:
            operands.lse.mul_(math.log(2))

    def explain(self) -> list[str]:
        """Says which launch runs which segments."""
        return [f"{describe_group(group, self.params)} ({group.why})" for group in self._routed]

    def _fix_launches(self, num_tokens: int) -> None:
        params = self.params
        has_window = bool(params.window)
        limits_ahead = params.mask == "causal" or has_window
        kernels = KERNELS[: kernel_index(num_tokens * params.group_size) + 1]
        if params.key_block:  # Each query has tiles of its own.
            kernels = (KERNELS[kernel_index(params.group_size)],)
        launches: list[_FixedLaunch] = []
        for sink_queries in (False, True) if params.sink_tokens else (False,):
            for kernel in reversed(kernels):
                kind = LaunchKind(kernel, params.paged, limits_ahead, has_window, lists_queries=True)
                attend = AttendLaunch(kind, FIRST_ITEM_LIST + len(launches), params, self.device)
                tasks = num_tokens * attend.tasks_of(1) if kernel == DECODE else attend.tasks_of(num_tokens)
                # A wave of spare programs takes the pieces of long rows.
                programs = min(tasks, _MOST_WAVES * attend.wave) + attend.wave
                launches.append(_FixedLaunch(kernel, sink_queries, attend, programs))
        self._launches = launches
        self._merge = MergeLaunch(min(num_tokens, _MOST_MERGE_PROGRAMS), params)
        self._num_tokens = num_tokens
