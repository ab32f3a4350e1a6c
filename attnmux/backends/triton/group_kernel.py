"""TRITON's kernel for one group, which serves eager steps, and the graphs of a subclass with its own route."""

import torch

from attnmux.backends.triton.buffers import DeviceSchedule
from attnmux.backends.triton.launches import AttendLaunch, LaunchKind, MergeLaunch
from attnmux.backends.triton.schedule import FIRST_ITEM_LIST, schedule_group
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step


class TritonKernel(Kernel):
    """Runs a group in one launch. If the route splits its keys, a second launch merges the pieces."""

    indexes_queries = True

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params, device)
        self._schedule = DeviceSchedule(params, device)
        self._known_launches: dict[LaunchKind, AttendLaunch] = {}

    def plan(self, group: Group, step: Step) -> None:
        """Uploads the work items and the merges."""
        params = self.params
        reads_pages = group.source == "pages"
        has_window = bool(group.window)
        kind = LaunchKind(group.kernel, reads_pages, limits_ahead=group.causal or has_window, limits_behind=has_window)
        if kind not in self._known_launches:
            self._known_launches[kind] = AttendLaunch(kind, FIRST_ITEM_LIST, params, self.device)
        self._attend = self._known_launches[kind]

        schedule = schedule_group(group, self._attend.tile_pairs, step, params)
        self._schedule.stage(schedule, step, reads_pages)
        if params.graph:
            # The launches must serve any lengths. A wave of spare programs takes the pieces of long rows.
            segments = group.segments
            self._programs = segments.size * self._attend.tasks_of(int(segments.q_len[0])) + self._attend.wave
            merged_tokens = int(segments.q_len.sum())
        else:
            self._programs = schedule.num_items(0) * self._attend.tasks_per_item
            merged_tokens = len(schedule.merges.targets)
        self._merge = MergeLaunch(merged_tokens, params) if merged_tokens else None
        # The executor folds sinks in only where nothing is merged, which depends on the rest of the batch.
        self.applies_sinks = self._merge is None and not params.batch_invariant

    def run(self, q: torch.Tensor, inputs: Inputs, out: torch.Tensor, lse: torch.Tensor | None) -> None:
        """Launches the kernel, and the merge if there is one."""
        self._attend(self._programs, self._schedule, q, inputs, out, lse)
        if self._merge is not None:
            self._merge(self._schedule, out, lse)
