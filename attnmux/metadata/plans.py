"""What a metadata object works out once per step, for all the layers that share it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step


class Planned(ABC):
    """An attention plan, or a step's rotary table."""

    params: PlanParams | None = None  # of an attention plan

    def __init__(self) -> None:
        self.step: Step | None = None
        self.count = 0

    def ensure(self, step: Step) -> None:
        if self.step is not step:
            if is_capturing(step.device):
                raise InvalidInputError("cannot plan during CUDA graph capture: run each layer once before capturing")
            step.resources.streams.enter_to_plan()
            self.step = None
            self.update(step)
            self.step = step
            self.count += 1

    @abstractmethod
    def update(self, step: Step) -> None: ...

    def explain(self) -> list[str]:
        return []


class PlanCache(dict[Hashable, Planned]):
    def replan(self, step: Step, *, strict: bool) -> None:
        """Unless `strict`, a key that this step doesn't suit is left for its `forward`, if any comes, to report."""
        for planned in self.values():
            try:
                planned.ensure(step)
            except (InvalidInputError, UnsupportedError):
                if strict and planned.count:
                    raise

    def counts(self) -> dict[PlanParams, int]:
        return {plan.params: plan.count for plan in self.values() if plan.params and plan.count}

    def explain(self, step: Step | None) -> str:
        lines = [line for plan in self.values() if step and plan.step is step for line in plan.explain()]
        return "\n".join(lines) or "nothing is planned yet: a layer's first forward makes its plan"
