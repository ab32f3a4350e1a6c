"""How compiled code names an object: by a number in a host tensor.

The compiler would take the object itself, or a plain integer, for a constant, and compile again for the next one.
"""

import itertools
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import torch

from attnmux.device import allocate

Named = TypeVar("Named")


class Handles(Generic[Named]):
    """The objects of one kind that compiled code can name. It keeps none of them alive."""

    def __init__(self) -> None:
        self._by_number: WeakValueDictionary[int, Named] = WeakValueDictionary()
        self._numbers = itertools.count()

    def new(self, named: Named) -> torch.Tensor:
        """Registers an object for as long as it lives, and returns the tensor that names it."""
        number = next(self._numbers)
        self._by_number[number] = named
        return allocate((), torch.int64, torch.device("cpu")).fill_(number)

    def find(self, handle: torch.Tensor) -> Named:
        """Returns the object that a tensor names."""
        return self._by_number[int(handle)]
