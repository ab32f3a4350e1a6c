"""The state behind an `AttentionMetadata`, and the layers' only way to it: `metadata.core`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from attnmux.device import is_capturing, resolve_device
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.state_step import StateStep
from attnmux.kvcache.views import RequestTables
from attnmux.limits import MAX_POSITION
from attnmux.metadata.batch import Batch
from attnmux.metadata.plans import PlanCache
from attnmux.metadata.resources import Resources, Workspace
from attnmux.metadata.rows import Rows
from attnmux.metadata.shape import GraphShape
from attnmux.metadata.step import Step
from attnmux.metadata.tables import Tables
from attnmux.metadata.writes import check_reads
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.placement import placement_of
from attnmux.parallel.stripes import stripes_of

if TYPE_CHECKING:
    from attnmux.metadata.transaction import StepTransaction

_Result = TypeVar("_Result")


class MetadataCore:
    """A metadata object's batch, its loaded step and its plans. It is not part of the public API.

    Attributes:
        shape: The shape that steps are padded to, or None for ordinary metadata.
        placement: Where this rank stores each token, if Star's contexts are split across ranks.
        stripes: The same under exact context parallelism.
        assigned: The fields as the caller has assigned them, which `prepare()` reads.
        transaction: The `step()` that the metadata is inside, if any.
        step_batch: The fields of that step. Inside it, the metadata shows these instead of `assigned`.
        last: The step that was loaded last. It outlives its `with` block.
        had_given_tables: Whether a step has used the caller's own block tables since the last `step()`.
        max_seq_len: A length that no row exceeds. It is the cache's, until the caller's own tables bring a longer row.
        relies_on_max_seq_len: Whether a layer has left out a window or a chunk because of it.
        plans: The plan cache.
        bindings: `plans.bindings`, where each layer keeps what it has looked up for this metadata.
        handle: The tensor that names the metadata in compiled code. `METADATA_HANDLES` leads back.
        token_checksum: A checksum of the step's token ids for ranks to compare, set by whoever knows them.
    """

    def __init__(
        self,
        manager: KVCacheManager | None,
        mapping: Mapping,
        shape: GraphShape | None,
        workspace_buffer: torch.Tensor | None,
        handle: torch.Tensor,
    ) -> None:
        self.manager = manager
        self.mapping = mapping
        self.shape = shape
        self.placement = placement_of(mapping)
        self.stripes = stripes_of(mapping)
        self.assigned = Batch()
        self.transaction: StepTransaction | None = None
        self.step_batch = Batch()
        self.last: Step | None = None
        self.had_given_tables = False
        self.max_seq_len = MAX_POSITION if manager is None else manager.max_seq_len
        self.relies_on_max_seq_len = False
        self.handle = handle
        self.token_checksum = 0
        self._workspace_buffer = workspace_buffer
        self._step: Step | None = None
        self._problem = "call prepare() or enter step() first"
        owner = manager or workspace_buffer
        self._settle_on(resolve_device(None if owner is None else owner.device))
        if manager is not None and shape is None:  # A graph must keep the memory that a replay would write to.
            manager.core.on_shutdown(self._drop_bindings)

    # What the layers call

    def current_step(self, device: torch.device) -> Step:
        """The prepared step, with the current stream ordered after it. Call it before reading `plans` or `bindings`.

        Raises:
            InvalidInputError: No step is prepared, or it is stale, or it is on another device than `device`.
        """
        step = self._step
        if step is None:
            raise self._not_prepared()
        if device != step.device:
            if self.manager is not None or self._workspace_buffer is not None:
                raise InvalidInputError(f"q is on {device}, expected {step.device} like the cache and the workspace")
            self._settle_on(device)  # With no cache, only the first forward tells the device.
            step = self.load(step.rows, None, step.position_ids)
        if step.tables is not None:
            step.tables.check_fresh()
        resources = step.resources
        resources.streams.enter()
        resources.last_use = resources.streams.checkpoints
        return step

    @property
    def any_batch(self) -> bool:
        """Whether this is graph metadata that is sized by tokens."""
        return self.shape is not None and self.shape.any_batch

    # The batch

    @property
    def batch(self) -> Batch:
        """The fields that the metadata shows."""
        return self.assigned if self.transaction is None else self.step_batch

    def assign(self, name: str, value: object) -> None:
        """Changes one field of the batch, which must then be prepared again."""
        if self.is_stepping():
            raise InvalidInputError(f"{name} cannot be assigned inside step()")
        self.invalidate(f"{name} was assigned; call prepare() again")
        self.assigned = self.assigned._replace(**{name: value})  # type: ignore[arg-type]

    def assign_all(self, batch: Batch) -> None:
        """Replaces the whole batch, which must then be prepared."""
        if self.is_stepping():
            raise InvalidInputError("prepare() takes no arguments inside step()")
        self.invalidate("the last prepare() failed")
        self.assigned = batch

    def is_stepping(self) -> bool:
        """Whether the metadata is inside `step()`. A step whose clean-up was itself interrupted is ended here."""
        if self.transaction is not None:
            self.transaction.close_if_abandoned()
        return self.transaction is not None

    # The step

    @property
    def is_prepared(self) -> bool:
        """Whether layers may run."""
        return self._step is not None

    def latest_step(self) -> Step:
        """The step that was loaded last, even if it has ended."""
        if self.last is None:
            raise self._not_prepared()
        return self.last

    def start_step(self) -> None:
        """Starts the record of a new step's writes."""
        if is_capturing(self.resources.device):
            raise _cannot_prepare()
        log = self.resources.log
        log.start_step()
        if log.stamps is not None and log.stamps.has_captures and self.shape is None:
            self.resources.streams.enter()
            log.stamps.forget_captures()  # A graph of ordinary metadata is good only until its next step.

    def load(self, rows: Rows, tables: Tables | None, position_ids: object, state: StateStep | None = None) -> Step:
        """Plans a step for the layers that are in use, uploads it, and makes it the current one."""
        resources = self.resources
        streams = resources.streams
        # The manager's tables are one tensor on the device, which the running step reads too.
        if isinstance(tables, RequestTables) or not streams.is_elsewhere():
            streams.enter_to_plan()
            step = self._plan_and_send(Step(rows, tables, position_ids, resources, state))
        else:
            with streams.aside(resources.last_use if self.shape is None else None):  # A replay leaves no sign.
                step = self._plan_and_send(Step(rows, tables, position_ids, resources, state))
        resources.last_use = streams.checkpoints
        self.last = step
        self._step = step
        return step

    def reload(self) -> None:
        """Loads the latest step again, and keeps the record of what its layers have written."""
        if is_capturing(self.resources.device):
            raise _cannot_prepare()
        step = self.latest_step()
        self.load(step.rows, step.tables, step.position_ids, step.state)

    def invalidate(self, problem: str) -> None:
        """Makes every forward raise, with this reason, until the next step is loaded."""
        self._problem = problem
        self._step = None

    def call_unprepared(self, problem: str, function: Callable[[], _Result]) -> _Result:
        """Calls a function that must not use this metadata's step. Any use of it raises, with this reason."""
        step = self._step
        last = self.last
        earlier_problem = self._problem
        try:
            self.invalidate(problem)
            self.last = None
            return function()
        finally:
            if self.last is None:  # Otherwise the function has loaded another step into the same buffers.
                self.last = last
                self._problem = earlier_problem
                self._step = step

    def _plan_and_send(self, step: Step) -> Step:
        step.follow(self.last)
        self.plans.replan(step)
        if self.shape is not None:
            self._check_captured_reads(step)
        step.uploads.send()
        return step

    def _check_captured_reads(self, step: Step) -> None:
        """A replay cannot check its own rule. Which graph will run is unknown, so one of the fullest must suit."""
        stamps = self.resources.log.stamps
        if stamps is None or not stamps.has_captures or not isinstance(step.tables, RequestTables):
            return
        prefixes = step.tables.reused_prefixes(step.rows.cached)
        if not prefixes:
            return
        *others, oldest = stamps.fullest_passes()
        for calls in others:
            try:
                check_reads(prefixes, calls.values())
            except InvalidInputError:
                continue
            return
        check_reads(prefixes, oldest.values())

    def _settle_on(self, device: torch.device) -> None:
        self.resources = Resources(self.manager, device, Workspace(device, self._workspace_buffer))
        self.plans = PlanCache(device, keeps_all=self.shape is not None)
        self.bindings = self.plans.bindings
        self.last = None

    def _drop_bindings(self) -> None:
        """The bindings hold views of the pools, which would keep a cache's memory after its shutdown."""
        self.bindings.clear()

    def _not_prepared(self) -> InvalidInputError:
        return InvalidInputError(f"this metadata is not prepared: {self._problem}")


def _cannot_prepare() -> InvalidInputError:
    return InvalidInputError("cannot prepare during CUDA graph capture: prepare first, and capture forward alone")
