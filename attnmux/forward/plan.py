"""A plan: what like layers work out once in a step, before any of them runs.

`Plan` finds the call's rows and their segments. `BatchPlan` hands those to one kernel, and `executor.LaunchPlan` routes
them to several.
"""

from abc import abstractmethod
from collections.abc import Callable

from attnmux.arrays import Bools
from attnmux.errors import InvalidInputError
from attnmux.forward.kernel import BatchKernel, Operands
from attnmux.forward.rules import check_contexts_are_marked, visible_groups
from attnmux.forward.segments import Group, Segments
from attnmux.forward.visibility import visibility_of
from attnmux.kvcache.provenance import Provenance
from attnmux.kvcache.views import RequestTables, ReusedPrefix
from attnmux.limits import MAX_MASK_ELEMENTS
from attnmux.metadata.params import PlanParams
from attnmux.metadata.plans import Planned
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step


class Plan(Planned):
    """The work of one kind of call in the current step.

    Attributes:
        first_row: The first of the step's rows that the call brings.
        last_row: The row after its last.
        tokens: Its queries among the step's, `num_tokens` in all.
        keys: Its new keys among the step's, `num_keys` in all.
        mask_size: The entries of its custom masks together.
        mask_capacity: The size of the custom mask that a graph has captured.
        reused_prefixes: What its rows got from the prefix cache, which each layer must check against its own rule.
        reads_inputs: Whether a kernel reads the step's own keys, which must then be rotated outside the cache too.
        writes_cache: Whether the kernel offers to store the step's keys and values.
        applies_sinks: Whether the kernels can apply `attention_sinks`.
        applies_out_scale: Whether they can apply `out_scale`.
        run: Fills a layer's output and LSE.
    """

    params: PlanParams
    run: Callable[[Operands], None]

    def __init__(self, params: PlanParams) -> None:
        super().__init__()
        self.params = params
        self.visibility = visibility_of(params)
        self.mask_capacity: int | None = None
        self.reused_prefixes: list[ReusedPrefix] = []
        self.reads_inputs = False
        self.writes_cache = False
        self.applies_sinks = False
        self.applies_out_scale = False
        self._planned_rows: Rows | None = None
        self._takes_any_groups = False

    def update(self, step: Step) -> None:
        params = self.params
        previous_rows = self._planned_rows
        self._planned_rows = None  # A plan that fails half-way must not be advanced later.
        if params.star:
            check_contexts_are_marked(step.rows, params, params.star)
        if previous_rows is not None and previous_rows is step.continues and self._may_advance():
            self.reused_prefixes = []  # Every row has had a token of its own since.
            self._advance(previous_rows, step)
        else:
            self._find_rows(step)
            self._check_rows(step.rows)
            self.reused_prefixes = self._find_reused_prefixes(step)
            groups = visible_groups(
                step.rows, self.first_row, self.last_row, params, takes_any_groups=self._takes_any_groups
            )
            self._plan_groups(groups, step)
        if self.visibility.keeps_route:
            self._planned_rows = step.rows

    @abstractmethod
    def _plan_groups(self, groups: list[Group], step: Step) -> None:
        """Plans a step from scratch."""

    @abstractmethod
    def _advance(self, previous_rows: Rows, step: Step) -> None:
        """Plans a steady decode step, in which the last segment of each row gains a key."""

    def _may_advance(self) -> bool:
        return True

    def _find_rows(self, step: Step) -> None:
        params = self.params
        rows = step.rows
        if step.kind != (params.cross, params.layer_group is not None):
            raise InvalidInputError("this plan is for another kind of step")
        self.first_row, self.last_row = step.row_range(params.input_type)
        self.tokens = slice(int(rows.q_starts[self.first_row]), int(rows.q_starts[self.last_row]))
        self.keys = slice(int(rows.kv_starts[self.first_row]), int(rows.kv_starts[self.last_row]))
        self.num_tokens = self.tokens.stop - self.tokens.start
        self.num_keys = self.keys.stop - self.keys.start

    def _check_rows(self, rows: Rows) -> None:
        params = self.params
        own = slice(self.first_row, self.last_row)
        if params.latent == "context" and (rows.cached[own].any() or rows.shard):
            place = "within num_contexts, with context_only or mixed" if params.star else "after num_contexts"
            raise InvalidInputError(
                "MLA's context layer has no expanded keys for cached tokens: give a row that continues on the cache "
                f"to the generation layer, and count it {place}"
            )
        if params.mask == "custom":
            self.mask_size = int(rows.q_lens[own] @ rows.totals[own])
            capacity = MAX_MASK_ELEMENTS if self.mask_capacity is None else self.mask_capacity
            if self.mask_size > capacity:
                raise InvalidInputError(f"this step's custom masks have {self.mask_size} entries; {capacity} fit")

    def _find_reused_prefixes(self, step: Step) -> list[ReusedPrefix]:
        """Keeps only the longest prefix of each provenance, since a rule that suits it suits the shorter ones too."""
        if not isinstance(step.tables, RequestTables):
            return []
        longest: dict[Provenance, ReusedPrefix] = {}
        for prefix in step.tables.reused_prefixes(step.rows.cached):
            if not self.first_row <= prefix.row < self.last_row:
                continue
            known = longest.get(prefix.provenance)
            if known is None or prefix.length > known.length:
                longest[prefix.provenance] = prefix
        return list(longest.values())


class BatchPlan(Plan):
    """The plan of a backend whose one kernel takes the whole batch."""

    def __init__(self, params: PlanParams, kernel: BatchKernel) -> None:
        super().__init__(params)
        self.run = kernel.run
        self.applies_sinks = kernel.applies_epilogue
        self.applies_out_scale = kernel.applies_epilogue
        self._takes_any_groups = kernel.takes_any_groups
        self._kernel = kernel
        self._groups: list[Group] = []
        self._growing: list[Bools] | None = None

    def _plan_groups(self, groups: list[Group], step: Step) -> None:
        self._groups = groups
        self._growing = None
        self._plan_kernel(step, steady=False)

    def _advance(self, previous_rows: Rows, step: Step) -> None:
        if self._growing is None:
            self._growing = [ends_at_last_key(group, previous_rows) for group in self._groups]
        self._groups = list(map(advanced, self._groups, self._growing))
        self._plan_kernel(step, steady=True)

    def _plan_kernel(self, step: Step, steady: bool) -> None:
        kernel = self._kernel
        kernel.plan(list(self._groups), step, self.num_tokens, steady)
        self.reads_inputs = kernel.reads_inputs or not self.params.paged
        self.writes_cache = kernel.writes_cache and self.num_tokens > 0

    def explain(self) -> list[str]:
        lines = [self.params.describe()]
        lines += [f"  {describe_group(group, self.params)}" for group in self._groups]
        lines += [f"  {line}" for line in self._kernel.explain()]
        return lines


def ends_at_last_key(group: Group, rows: Rows) -> Bools:
    """Returns which segments end at their row's last key, and so gain one in a steady decode step."""
    segments = group.segments
    growing: Bools = (segments.k_len > 0) & (segments.k_start + segments.k_len == rows.slots[segments.row])
    return growing


def advanced(group: Group, growing: Bools) -> Group:
    """Returns the group as it is one decode step later. Every step comes here, so it avoids the slow `_replace`."""
    row, q_start, q_len, k_start, k_len, offset = group.segments
    return Group(Segments(row, q_start, q_len, k_start, k_len + growing, offset + 1), *group[1:])


def describe_group(group: Group, params: PlanParams) -> str:
    """Returns the start of a group's line in `AttentionMetadata.explain`."""
    segments = group.segments
    kernel = group.kernel or params.backend.name.lower()
    work = f"{segments.size} segments, {segments.q_len.sum()} queries, up to {segments.k_len.max()} keys"
    return f"{kernel} on {group.source}: {work}"
