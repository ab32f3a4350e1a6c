"""How compiled code names a metadata object: by a number in a host tensor.

The compiler would take the object itself, or a plain integer, for a constant, and compile again for the next one.
"""

import itertools
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch

from attnmux.device import allocate

if TYPE_CHECKING:
    from attnmux.metadata.metadata import AttentionMetadata

BY_HANDLE: "WeakValueDictionary[int, AttentionMetadata]" = WeakValueDictionary()
_numbers = itertools.count()


def new_handle(metadata: "AttentionMetadata") -> torch.Tensor:
    """Registers a metadata object for as long as it lives, and returns the tensor that names it."""
    number = next(_numbers)
    BY_HANDLE[number] = metadata
    return allocate((), torch.int64, torch.device("cpu")).fill_(number)


def metadata_of(handle: torch.Tensor) -> "AttentionMetadata":
    """The metadata object whose `core.handle` this is."""
    return BY_HANDLE[int(handle)]
