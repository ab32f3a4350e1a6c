"""A plan: the launches of one step, and the merges between them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from attnmux.arrays import Bools, Ints
from attnmux.device import Scratch, Uploader, upload
from attnmux.errors import InvalidInputError
from attnmux.forward.kernel import Inputs, Kernel
from attnmux.forward.rules import visible_groups
from attnmux.forward.segments import Group, Segments
from attnmux.forward.visibility import visibility_of
from attnmux.limits import MAX_MASK_ELEMENTS
from attnmux.metadata.params import PlanParams
from attnmux.metadata.plans import Planned
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step
from attnmux.metadata.tables import ManagedTables
from attnmux.ops.merge import Merge, MergeSpec, merger

_STEADY_STEPS = 64  # after so many, the lengths may call for another route

Queries = tuple[torch.Tensor, torch.Tensor | None]  # q, and MLA's q_pe


@dataclass
class _Launch:
    kernel: Kernel
    uploader: Uploader
    group: Group
    parts: Scratch
    part_lse: Scratch
    queries: slice | torch.Tensor | None = None  # None: all of them
    merge: Merge | None = None  # None: the kernel writes straight into the output
    grows: Bools | None = None  # the segments that end at their row's last key


class Plan(Planned):
    params: PlanParams

    def __init__(self, params: PlanParams, device: torch.device) -> None:
        super().__init__()
        self.params, self._device = params, device
        self._keeps_route = visibility_of(params).keeps_route and params.backend.keeps_route
        self.mask_capacity: int | None = None  # the size of the custom mask that a graph has captured
        self._lse = self._scratch(torch.float32)  # for the merges, where the caller wants none
        self._kernels: dict[tuple[str, str, int], _Launch] = {}
        self._steady: Rows | None = None  # the rows planned last, if their route can serve the next step too

    def update(self, step: Step) -> None:
        last, self._steady = self._steady, None
        if last is not None and last is step.continues and self._age < _STEADY_STEPS:
            self._advance(last, step)
        else:
            self._route(step)
        if self._keeps_route and not self.reads_inputs:
            self._steady = step.rows

    def _advance(self, last: Rows, step: Step) -> None:
        """A steady decode step keeps the route: the last segment of each row gains a key."""
        self._age += 1
        for launch in self._launches:
            row, q_start, q_len, k_start, k_len, offset = launch.group.segments
            if launch.grows is None:
                launch.grows = (k_len > 0) & (k_start + k_len == last.slots[row])
            segments = Segments(row, q_start, q_len, k_start, k_len + launch.grows, offset + 1)
            launch.group = Group(segments, *launch.group[1:])
            launch.kernel.plan(launch.group, step)

    def _route(self, step: Step) -> None:
        params, rows, self._age = self.params, step.rows, 0
        if step.kind != (params.cross, params.layer_group is not None):
            raise InvalidInputError("this plan is for another kind of step")
        first, last = self.row_range = step.row_range(params.input_type)
        self.tokens = slice(int(rows.q_starts[first]), int(rows.q_starts[last]))
        self.keys = slice(int(rows.kv_starts[first]), int(rows.kv_starts[last]))
        self.num_tokens = self.tokens.stop - self.tokens.start
        self._check(step, first, last)
        groups = visible_groups(rows, first, last, params)
        groups = [routed for group in groups for routed in params.backend.route(group, step, params)]
        self.reads_inputs = any(group.source != "pages" for group in groups)
        done = np.zeros(self.num_tokens, bool)
        seen: Counter[tuple[str, str]] = Counter()
        self._launches = []
        for group in groups:
            key = (group.kernel, group.source, seen[group.kernel, group.source])
            seen[key[:2]] += 1
            if key not in self._kernels:
                kernel = params.backend.make_kernel(group, params, step.device)
                parts = self._scratch(params.dtype), self._scratch(torch.float32)
                self._kernels[key] = _Launch(kernel, Uploader(step.device), group, *parts)
            self._launches.append(launch := self._kernels[key])
            launch.group, launch.grows = group, None
            launch.kernel.plan(group, step)
            self._place(launch, done)
        self._blind = None if np.count_nonzero(done) == len(done) else upload((~done).nonzero()[0], step.device)
        self._merges = any(launch.merge for launch in self._launches)
        if self._merges:
            self._lse.resize(self.num_tokens, params.num_heads)

    def run(
        self, queries: Queries, sink_queries: Queries, inputs: Inputs, out: torch.Tensor, want_lse: bool
    ) -> torch.Tensor | None:
        """Fills `out`. The log-sum-exp, if wanted, is a natural logarithm."""
        lse = out.new_empty(out.shape[:2], dtype=torch.float32) if want_lse else None
        if self._merges and lse is None:
            lse = self._lse.get()
        for launch in self._launches:
            q, q_pe = sink_queries if launch.group.sink_queries else queries
            where = launch.queries
            if where is not None and not (launch.kernel.indexes_queries and launch.group.tokens is None):
                q, q_pe = _select(q, where), None if q_pe is None else _select(q_pe, where)
            given = inputs if q_pe is None else inputs._replace(q_pe=q_pe)
            if launch.merge and lse is not None:
                parts, part_lse = launch.parts.get(), launch.part_lse.get()
                launch.kernel.run(q, given, parts, part_lse)
                launch.merge(out, lse, parts, part_lse)
            elif where is None:
                launch.kernel.run(q, given, out, lse)
            else:
                launch.kernel.run(q, given, out[where], None if lse is None else lse[where])
        if self._blind is not None:
            out.index_fill_(0, self._blind, 0)
            if lse is not None:
                lse.index_fill_(0, self._blind, -torch.inf)
        if lse is None or not want_lse:
            return None
        return lse.mul_(np.log(2)) if self.params.backend.log2_lse else lse

    def explain(self) -> list[str]:
        lines = [self.params.describe()]
        for launch in self._launches:
            group, segments = launch.group, launch.group.segments
            kernel = f"{group.kernel or self.params.backend.name.lower()} on {group.source}"
            work = f"{segments.size} segments, {segments.q_len.sum()} queries, up to {segments.k_len.max()} keys"
            notes = [f"split every {group.split}" * bool(group.split), "merged" * bool(launch.merge)]
            lines.append(f"  {kernel}: {', '.join(filter(None, [work, *notes]))}" + f" ({group.why})" * bool(group.why))
        return lines

    def _check(self, step: Step, first: int, last: int) -> None:
        params, rows, manager = self.params, step.rows, step.resources.manager
        if params.latent == "context" and (rows.cached[first:last].any() or rows.shard):
            place = "within num_contexts, with context_only or mixed" if params.star else "after num_contexts"
            raise InvalidInputError(
                "MLA's context layer has no expanded keys for cached tokens: give a row that continues on the cache "
                f"to the generation layer, and count it {place}"
            )
        if params.mask == "custom":
            self.mask_size = int(rows.q_lens[first:last] @ rows.totals[first:last])
            if self.mask_size > (most := MAX_MASK_ELEMENTS if self.mask_capacity is None else self.mask_capacity):
                raise InvalidInputError(f"this step's custom masks have {self.mask_size} entries; {most} fit")
        if manager and manager.config.enable_block_reuse and isinstance(step.tables, ManagedTables):
            assumed = manager.mapping and manager.mapping.cp_config
            if params.star != assumed and step.tables.has_reused_prefix():
                raise InvalidInputError(
                    f"a reused prefix was computed with cp_config={assumed}, but this layer has {params.star}; "
                    "give the KVCacheManager the same mapping as the layers that use it"
                )

    def _place(self, launch: _Launch, done: Bools) -> None:
        """Decides how a launch gets its queries and where its results go. `done` marks tokens that have one."""
        run = launch.group.token_range()
        launch.queries, launch.merge = None if run == slice(0, len(done)) else run, None
        if run is not None and not np.count_nonzero(done[run]):
            done[run] = True
            return
        params, tokens = self.params, launch.group.token_list()
        order = np.argsort(tokens, kind="stable")
        bounds: Ints = np.flatnonzero(np.diff(tokens[order], prepend=-1, append=-1))
        targets = tokens[order[bounds[:-1]]]
        index, *spec = launch.uploader(tokens, targets, done[targets], bounds, order)
        most = len(tokens) - len(targets) + 1 if params.graph else int(np.diff(bounds).max())
        heads, size = params.num_heads, params.v_head_dim
        launch.merge = merger(MergeSpec(spec[0], spec[1], spec[2], spec[3], most), heads, size, params.backend.log2_lse)
        launch.parts.resize(len(tokens), heads, size)
        launch.part_lse.resize(len(tokens), heads)
        if run is None:
            launch.queries = index
        done[targets] = True

    def _scratch(self, dtype: torch.dtype) -> Scratch:
        return Scratch(dtype, self._device, keep=not self.params.graph)  # a replay allocates nothing anyway


def _select(tensor: torch.Tensor, where: slice | torch.Tensor) -> torch.Tensor:
    return tensor[where] if isinstance(where, slice) else tensor.index_select(0, where)
