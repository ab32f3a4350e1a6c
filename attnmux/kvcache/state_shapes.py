"""What a caller says about the recurrent state of a model, and the tensors that this calls for."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

import torch

from attnmux.arrays import as_int
from attnmux.device import allocate
from attnmux.errors import InvalidInputError
from attnmux.kvcache.states import NUM_RESERVED_SLOTS

StateShapes: TypeAlias = Sequence[Mapping[str, tuple[Sequence[int], torch.dtype]] | None]


class StateTensor(NamedTuple):
    """One tensor of one layer's state."""

    layer_idx: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class StateShape(NamedTuple):
    """The recurrent state of a whole model, and how many copies of it a cache has room for."""

    num_layers: int
    tensors: list[StateTensor]
    num_slots: int  # without the reserved ones

    @property
    def num_bytes(self) -> int:
        """The size of all slots together."""
        slot_bytes = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in self.tensors)
        return slot_bytes * (self.num_slots + NUM_RESERVED_SLOTS)

    def allocate(self, device: torch.device) -> list[dict[str, torch.Tensor]]:
        """Each layer's zeroed `[slots, *shape]` tensors, by name."""
        layers: list[dict[str, torch.Tensor]] = [{} for _ in range(self.num_layers)]
        for tensor in self.tensors:
            shape = (self.num_slots + NUM_RESERVED_SLOTS, *tensor.shape)
            layers[tensor.layer_idx][tensor.name] = allocate(shape, tensor.dtype, device)
        return layers


def read_state_shapes(state_shapes: StateShapes) -> list[StateTensor]:
    """Checks the manager's `state_shapes`, and lists the tensors that it names."""
    if not isinstance(state_shapes, Sequence) or not all(isinstance(each, Mapping | None) for each in state_shapes):
        raise InvalidInputError(
            f"state_shapes must list None or {{name: (shape, dtype)}} for each layer, got {state_shapes!r:.80}"
        )
    tensors = []
    for layer_idx, layer in enumerate(state_shapes):
        for name, description in (layer or {}).items():
            tensors.append(_read_tensor(layer_idx, name, description))
    return tensors


def _read_tensor(layer_idx: int, name: object, description: object) -> StateTensor:
    where = f"state_shapes[{layer_idx}][{name!r}]"
    if not isinstance(name, str):
        raise InvalidInputError(f"the names in state_shapes[{layer_idx}] must be strings, got {name!r:.80}")
    match description:
        case [[*sizes], torch.dtype() as dtype]:
            return StateTensor(layer_idx, name, tuple(as_int(size, f"a size in {where}", 1) for size in sizes), dtype)
    raise InvalidInputError(f"{where} must be a pair of a shape and a torch dtype, got {description!r:.80}")
