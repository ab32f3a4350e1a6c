"""The plan of a backend that runs one group at a time: its launches, and the merges between them.

A launch that covers a run of tokens which have no result yet writes straight into the output. Any other launch writes
to scratch memory, and is merged into the output by log-sum-exp (LSE).
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from attnmux.arrays import Bools, indptr
from attnmux.device import Scratch, upload
from attnmux.forward.kernel import Kernel, Operands
from attnmux.forward.plan import Plan, advanced, describe_group, ends_at_last_key
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step
from attnmux.ops.merge import Merge, MergeSpec, merger
from attnmux.uploads import StagedArrays

_STEADY_STEPS = 64  # After so many steps on one route, the lengths may call for another.


@dataclass
class _Launch:
    """A kernel with the buffers around it, which are kept from step to step, and its group in the current step."""

    kernel: Kernel
    merge_lists: StagedArrays
    part_out: Scratch  # The launch's own result, before it is merged.
    part_lse: Scratch
    group: Group
    tokens: slice | torch.Tensor | None = None  # Which of the call's tokens it serves. None is all of them.
    merge: Merge | None = None  # None if the kernel writes straight into the output.
    growing: Bools | None = None  # Which segments gain a key in a steady decode step.


class LaunchPlan(Plan):
    """Asks the backend to route each group, and plans a `Kernel` for each part."""

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__(params)
        self._device = device
        self._launches: list[_Launch] = []
        self._known_launches: dict[tuple[str, str, int], _Launch] = {}  # By kernel, source and a count among those.
        self._steps_on_route = 0
        self._merge_lse = self._scratch(torch.float32)  # The merges need an LSE even if the caller wants none.

    def run(self, operands: Operands) -> None:
        """Fills `operands.out`, and `operands.lse` with a natural logarithm."""
        out = operands.out
        lse = operands.lse
        if lse is None and self._has_merges:
            lse = self._merge_lse.get()

        for launch in self._launches:
            q = operands.q
            inputs = operands.inputs
            if launch.group.sink_queries:
                q = operands.sink_q
                inputs = inputs._replace(q_pe=operands.sink_q_pe)
            tokens = launch.tokens
            if tokens is not None and not (launch.kernel.indexes_queries and launch.group.tokens is None):
                q = _select(q, tokens)
                if inputs.q_pe is not None:
                    inputs = inputs._replace(q_pe=_select(inputs.q_pe, tokens))

            if launch.merge and lse is not None:
                part_out = launch.part_out.get()
                part_lse = launch.part_lse.get()
                launch.kernel.run(q, inputs, part_out, part_lse)
                launch.merge(out, lse, part_out, part_lse)
            elif tokens is None:
                launch.kernel.run(q, inputs, out, lse)
            else:
                launch.kernel.run(q, inputs, out[tokens], None if lse is None else lse[tokens])

        if self._blind_tokens is not None:
            out.index_fill_(0, self._blind_tokens, 0)
            if lse is not None:
                lse.index_fill_(0, self._blind_tokens, -torch.inf)
        if operands.lse is not None and self.params.backend.log2_lse:
            operands.lse.mul_(math.log(2))

    def explain(self) -> list[str]:
        lines = [self.params.describe()]
        for launch in self._launches:
            line = f"  {describe_group(launch.group, self.params)}"
            if launch.group.split:
                line += f", split every {launch.group.split}"
            if launch.merge:
                line += ", merged"
            if launch.group.why:
                line += f" ({launch.group.why})"
            lines.append(line)
        return lines

    def _may_advance(self) -> bool:
        # A segment that reads the step's own keys cannot grow, since its earlier keys are in the cache by then.
        return self._steps_on_route < _STEADY_STEPS and self.params.backend.keeps_route and not self.reads_inputs

    def _advance(self, previous_rows: Rows, step: Step) -> None:
        self._steps_on_route += 1
        for launch in self._launches:
            if launch.growing is None:
                launch.growing = ends_at_last_key(launch.group, previous_rows)
            launch.group = advanced(launch.group, launch.growing)
            launch.kernel.plan(launch.group, step)

    def _plan_groups(self, groups: list[Group], step: Step) -> None:
        params = self.params
        routed = [part for group in groups for part in params.backend.route(group, step, params)]
        self._steps_on_route = 0
        self._launches = self._assign_launches(routed)
        self._has_merges = False
        self.reads_inputs = False
        all_apply_sinks = True
        has_result = np.zeros(self.num_tokens, bool)
        for launch in self._launches:
            launch.kernel.plan(launch.group, step)
            self._place(launch, has_result, step)
            self._has_merges |= launch.merge is not None
            self.reads_inputs |= launch.group.source != "pages"
            all_apply_sinks &= launch.kernel.applies_sinks

        self._blind_tokens = None  # The tokens that see no key, if there are any.
        if np.count_nonzero(has_result) < self.num_tokens:
            self._blind_tokens = upload(np.flatnonzero(~has_result), step.device)
        if self._has_merges:
            self._merge_lse.resize(self.num_tokens, params.num_heads)
        self.applies_sinks = all_apply_sinks and not self._has_merges and self._blind_tokens is None

    def _assign_launches(self, groups: list[Group]) -> list[_Launch]:
        """Gives each group a launch of its own, reusing those of the same kind from earlier steps."""
        launches = []
        taken: Counter[tuple[str, str]] = Counter()
        for group in groups:
            kind = group.kernel, group.source
            key = (*kind, taken[kind])
            taken[kind] += 1
            launch = self._known_launches.get(key)
            if launch is None:
                launch = self._known_launches[key] = self._new_launch(group)
            launch.group = group
            launch.growing = None
            launches.append(launch)
        return launches

    def _new_launch(self, group: Group) -> _Launch:
        params = self.params
        return _Launch(
            kernel=params.backend.make_kernel(group, params, self._device),
            merge_lists=StagedArrays(),
            part_out=self._scratch(params.dtype),
            part_lse=self._scratch(torch.float32),
            group=group,
        )

    def _place(self, launch: _Launch, has_result: Bools, step: Step) -> None:
        """Decides how a launch gets its queries and where its results go, and marks its tokens in `has_result`."""
        token_range = launch.group.token_range()
        launch.tokens = None if token_range == slice(0, self.num_tokens) else token_range
        launch.merge = None
        if token_range is not None and not np.count_nonzero(has_result[token_range]):
            has_result[token_range] = True
            return
        token_index = self._plan_merge(launch, has_result, step)
        if token_range is None:
            launch.tokens = token_index

    def _plan_merge(self, launch: _Launch, has_result: Bools, step: Step) -> torch.Tensor:
        """Sorts the launch's queries by token, for its merge. Returns each query's token, on the device."""
        params = self.params
        tokens = launch.group.token_list()
        order = tokens.argsort(kind="stable")
        part_counts = np.bincount(tokens)
        targets = part_counts.nonzero()[0]
        bounds = indptr(part_counts[targets])
        # The most parts that one token has. Under a graph, the bound must hold for every replay.
        most_parts = len(tokens) - len(targets) + 1 if params.graph else int(part_counts.max())

        on_device = launch.merge_lists(step.uploads, tokens, targets, has_result[targets], bounds, order)
        token_index, device_targets, device_has_result, device_bounds, device_order = on_device
        spec = MergeSpec(device_targets, device_has_result, device_bounds, device_order, most_parts)
        launch.merge = merger(spec, params.num_heads, params.v_head_dim, params.backend.log2_lse)
        launch.part_out.resize(len(tokens), params.num_heads, params.v_head_dim)
        launch.part_lse.resize(len(tokens), params.num_heads)
        has_result[targets] = True
        return token_index

    def _scratch(self, dtype: torch.dtype) -> Scratch:
        return Scratch(dtype, self._device, keep=not self.params.graph)  # A replay allocates nothing anyway.


def _select(tensor: torch.Tensor, tokens: slice | torch.Tensor) -> torch.Tensor:
    if isinstance(tokens, slice):
        return tensor[tokens]
    return tensor.index_select(0, tokens)
