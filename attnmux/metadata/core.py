"""The state behind an `AttentionMetadata`, and the layers' only way to it."""

from typing import Any

import torch

from attnmux.device import is_capturing, resolve_device
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.metadata.plans import PlanCache
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Resources, Step, Workspace
from attnmux.metadata.tables import GivenTables, ManagedTables
from attnmux.metadata.writes import WriteLog


class MetadataCore:
    """The loaded step and its plans. It is `metadata.core`, and no part of the public API.

    Attributes:
        plans: The plan cache.
        bindings: `plans.bindings`, where each layer keeps what it has looked up for this metadata.
        handle: The tensor that names the metadata in compiled code. `handles.metadata_of` leads back.
        token_checksum: A checksum of the step's token ids for ranks to compare, set by whoever knows them.
        last: The step that was loaded last. It outlives its `with` block.
    """

    def __init__(
        self, manager: KVCacheManager | None, workspace: torch.Tensor | None, is_graph: bool, handle: torch.Tensor
    ) -> None:
        self.manager = manager
        self.handle = handle
        self.token_checksum = 0
        self._workspace = workspace
        self._is_graph = is_graph
        self._step: Step | None = None
        self._problem = "call prepare() or enter step() first"
        owner = manager or workspace
        self._settle_on(resolve_device(None if owner is None else owner.device))

    def current_step(self, device: torch.device) -> Step:
        """The prepared step, with the current stream ordered after it. Call it before reading `plans` or `bindings`.

        Raises:
            InvalidInputError: If no step is prepared, if it is stale, or if it is on another device than `device`.
        """
        step = self._step
        if step is None:
            raise InvalidInputError(f"this metadata is not prepared: {self._problem}")
        if device != step.device:
            if self.manager is not None or self._workspace is not None:
                raise InvalidInputError(f"q is on {device}, expected {step.device} like the cache and the workspace")
            self._settle_on(device)  # with no cache, only the first forward tells the device
            step = self.load(step.rows, None, step.position_ids)
        if step.tables is not None:
            step.tables.check_fresh()
        step.resources.streams.enter()
        return step

    def latest_step(self) -> Step:
        if self.last is None:
            raise InvalidInputError(f"this metadata is not prepared: {self._problem}")
        return self.last

    def start_log(self) -> None:
        self.resources.log = WriteLog(self.resources.log.serial + 1)

    def load(self, rows: Rows, tables: ManagedTables | GivenTables | None, position_ids: Any) -> Step:
        if is_capturing(self.resources.device):
            raise InvalidInputError(
                "cannot prepare during CUDA graph capture: prepare first, and capture forward alone"
            )
        step = Step(rows, tables, position_ids, self.resources)
        step.follow(self.last)
        self.plans.replan(step)
        self._step = self.last = step
        return step

    def invalidate(self, problem: str) -> None:
        self._step = None
        self._problem = problem

    def _settle_on(self, device: torch.device) -> None:
        self.resources = Resources(self.manager, device, Workspace(device, self._workspace))
        self.plans = PlanCache(device, keeps_all=self._is_graph)
        self.bindings = self.plans.bindings
        self.last: Step | None = None
