"""The plan cache: what a metadata object works out once per step, for all the layers that share it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch

from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step

IDLE_STEPS = 32  # An entry that no layer has used for this many steps is dropped by the next sweep.
_MAX_BINDINGS = 4096  # Many bindings can share one plan, so dropping plans alone would not bound them.
_NEVER = -1


class Planned(ABC):
    """An entry of the plan cache, such as an attention plan or a step's rotary table.

    Attributes:
        params: The key of an attention plan, or None for any other kind of entry.
        step: The step that the entry is planned for.
        count: How often it has been planned.
        last_used: The serial number of the latest step in which a layer used it.
    """

    params: PlanParams | None = None

    def __init__(self) -> None:
        self.step: Step | None = None
        self.count = 0
        self.last_used = _NEVER
        self._used_by: Step | None = None

    def ensure(self, step: Step) -> None:
        """Notes that a layer uses the entry in this step, and plans it unless that has been done."""
        if self._used_by is not step:
            if self.step is not step:
                self._plan_late(step)
            self.last_used = step.serial
            self._used_by = step

    def plan_for(self, step: Step) -> None:
        """Plans the entry. If that fails, the entry is planned for no step."""
        self.step = None
        self._used_by = None
        if step.writes.overwritten is not None and self.params is not None:
            step.writes.overwritten.check_hidden(self.params)
        self.update(step)
        self.step = step
        self.count += 1

    def _plan_late(self, step: Step) -> None:
        """A layer that plans for itself may be on another stream than the one that loaded the step."""
        if is_capturing(step.device):
            raise _cannot_plan()
        step.resources.streams.enter_to_plan()
        try:
            self.plan_for(step)
            step.uploads.send()
        except BaseException:
            self.step = None
            step.uploads.cancel_actions()
            raise

    @abstractmethod
    def update(self, step: Step) -> None:
        """Does the entry's work for a new step."""

    def explain(self) -> list[str]:
        """The entry's lines in `AttentionMetadata.explain`."""
        return []


Entry = TypeVar("Entry", bound=Planned)


class PlanCache:
    """The entries of one metadata object. A new step plans those that the layers used last, and no others.

    Entries are dropped only when a new step is loaded, and `bindings` is emptied with them. So an entry may be held
    in a binding, or for the length of a step, but nowhere else.

    Attributes:
        bindings: What each layer has looked up for this metadata, under keys of the layers' own choosing.
    """

    def __init__(self, device: torch.device, keeps_all: bool) -> None:
        """`keeps_all` is for graph metadata: a replay runs no Python, so any entry may be in use without a sign."""
        self.bindings: dict[Hashable, Any] = {}
        self._entries: dict[Hashable, Planned] = {}
        self._device = device
        self._keeps_all = keeps_all
        self._next_sweep = IDLE_STEPS

    def get_or_create(self, key: Hashable, create: Callable[[], Entry]) -> Entry:
        """The entry under `key`, which `create` makes if there is none. Call its `ensure` before each use.

        Raises:
            InvalidInputError: The entry would have to be made during CUDA graph capture.
        """
        entry = self._entries.get(key)
        if entry is None:
            if is_capturing(self._device):
                raise _cannot_plan()
            entry = self._entries[key] = create()
        return cast(Entry, entry)

    def entries(self) -> list[Planned]:
        """Every entry, the oldest first."""
        return list(self._entries.values())

    def replan(self, step: Step) -> None:
        """Plans ahead for a new step, so that its forward calls have only to launch."""
        if self._keeps_all:
            for entry in self._in_planning_order():
                if entry.count:
                    entry.plan_for(step)
            return

        # A step in which no layer ran says nothing about use, so time is counted up to the latest one in which any did.
        latest = 0
        for entry in self._entries.values():
            if entry.last_used > latest:
                latest = entry.last_used
        if latest >= self._next_sweep:
            self._drop_idle(latest)
        for entry in self._in_planning_order():
            if entry.last_used == latest:
                try:  # noqa: SIM105 (`suppress` costs a microsecond.)
                    entry.plan_for(step)
                except (InvalidInputError, UnsupportedError):
                    pass  # The step doesn't suit this entry. If a layer uses it all the same, its forward reports why.

    def counts(self) -> dict[PlanParams, int]:
        """How often each attention plan has been planned."""
        return {entry.params: entry.count for entry in self._entries.values() if entry.params and entry.count}

    def explain(self, step: Step | None) -> str:
        """Describes the entries that are planned for this step."""
        lines = []
        for entry in self._entries.values():
            if step is not None and entry.step is step:
                lines += entry.explain()
        return "\n".join(lines) or "nothing is planned yet: a layer's first forward makes its plan"

    def _in_planning_order(self) -> list[Planned]:
        """Attention plans come first and join the step's one copy. The rest compute from it, which sends it off."""
        return sorted(self._entries.values(), key=lambda entry: entry.params is None)

    def _drop_idle(self, now: int) -> None:
        kept = {key: entry for key, entry in self._entries.items() if entry.last_used > now - IDLE_STEPS}
        if len(kept) < len(self._entries) or len(self.bindings) > _MAX_BINDINGS:
            self.bindings.clear()
            self._entries = kept
        self._next_sweep = now + IDLE_STEPS


def _cannot_plan() -> InvalidInputError:
    return InvalidInputError("cannot plan during CUDA graph capture: run each layer once before capturing")
