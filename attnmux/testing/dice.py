"""The random generator from which the fuzzer draws its scenarios."""

import random
from typing import Literal, TypeAlias, TypeVar

Space: TypeAlias = Literal["all", "few", "tiny"]

_T = TypeVar("_T")


class Dice(random.Random):
    """A random generator that knows the space of scenarios that it draws from.

    Attributes:
        few: Whether the scenario must keep to a small set of compiled kernels.
        tiny: Whether it must suit Triton's interpreter.
    """

    def __init__(self, seed: int, space: Space) -> None:
        super().__init__(seed)
        self.few = space == "few"
        self.tiny = space == "tiny"
        self._longest = 20 if self.tiny else self.choice([20, 80, 80, 400])

    def chance(self, probability: float) -> bool:
        """True with that probability."""
        return self.random() < probability

    def maybe(self, probability: float, *values: _T) -> _T | None:
        """One of the values, with that probability, or else None."""
        return self.choice(values) if self.chance(probability) else None

    def length(self) -> int:
        """A number of tokens. It is mostly short, and often beside a power of two, where tiles and pages end."""
        edge = 2 ** self.randint(1, self._longest.bit_length()) + self.randint(-1, 1)
        if self.chance(0.3):
            return min(edge, self._longest)
        return round(float(self._longest ** self.random()))
