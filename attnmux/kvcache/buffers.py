"""Checking an engine's own tensors, and wrapping them as a cache's storage."""

from collections.abc import Sequence, Sized
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InvalidInputError
from attnmux.kvcache.storage import CACHE_DTYPES, LayerPool, PageFormat, Storage, is_aligned, token_steps, token_view

# NumPy decides exactly whether strided arrays overlap. Real layouts take it a few steps; one that takes more passes.
_MOST_OVERLAP_WORK = 100_000


class _Buffer(NamedTuple):
    argument: str  # "k_buffers" or "v_buffers"
    layer_idx: int
    tensor: torch.Tensor

    @property
    def name(self) -> str:
        return f"{self.argument}[{self.layer_idx}]"


def wrap_buffers(
    k_buffers: Sequence[torch.Tensor | None], v_buffers: Sequence[torch.Tensor | None] | None, has_summaries: bool
) -> Storage:
    """A storage of one layer group over these tensors. See `KVCacheManager.from_buffers`."""
    _check_lists(k_buffers, v_buffers)
    layers: list[LayerPool | None] = []
    buffers: list[_Buffer] = []
    for layer_idx, k in enumerate(k_buffers):
        v = None if v_buffers is None else v_buffers[layer_idx]
        if k is None and v is None:
            layers.append(None)
            continue
        k = _check_tensor(k, f"k_buffers[{layer_idx}]", buffers)
        buffers.append(_Buffer("k_buffers", layer_idx, k))
        if v_buffers is not None:
            v = _check_tensor(v, f"v_buffers[{layer_idx}]", buffers)
            _check_alike(k, v, layer_idx)
            buffers.append(_Buffer("v_buffers", layer_idx, v))
        layers.append(LayerPool(k, v, group=0))
    if not buffers:
        raise InvalidInputError("k_buffers has no layer with a cache")
    overlap = _find_overlap(buffers)
    if overlap is not None:
        raise InvalidInputError(overlap)
    num_pages, page_size, dtype, device = _kind(buffers[0].tensor)
    stacks = [buffer.tensor[None] for buffer in buffers]
    return Storage(layers, [stacks], [num_pages], PageFormat(page_size, dtype, device, dtype, has_summaries))


def _check_lists(k_buffers: Sized, v_buffers: Sized | None) -> None:
    if not isinstance(k_buffers, Sized):
        raise InvalidInputError(f"k_buffers must be a list with a tensor for each layer, got {k_buffers!r:.80}")
    if v_buffers is None:
        return
    if not isinstance(v_buffers, Sized):
        raise InvalidInputError(f"v_buffers must be a list with a tensor for each layer, got {v_buffers!r:.80}")
    if len(v_buffers) != len(k_buffers):
        raise InvalidInputError(f"v_buffers has {len(v_buffers)} layers, expected {len(k_buffers)} like k_buffers")


def _check_tensor(tensor: object, name: str, earlier: list[_Buffer]) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4 or not tensor.numel():
        got = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise InvalidInputError(f"{name} must be a [pages, tokens_per_block, kv_heads, head_dim] tensor, got {got}")
    if earlier and _kind(tensor) != _kind(earlier[0].tensor):
        raise InvalidInputError(
            f"{name} has pages, page size, dtype and device {_kind(tensor)}, expected {_kind(earlier[0].tensor)}"
        )
    if tensor.dtype not in CACHE_DTYPES:
        raise InvalidInputError(f"{name} has dtype {tensor.dtype}, expected one of {CACHE_DTYPES}")
    if 0 in tensor.stride() or not is_aligned(tensor):
        raise InvalidInputError(
            f"{name} has strides {tensor.stride()}; its heads must be dense, distinct and, on a GPU, 16-byte aligned"
        )
    if len(token_view(tensor)) > 2**31:
        raise InvalidInputError(f"{name} has strides {tensor.stride()}, which spread its tokens past 32-bit indices")
    return tensor.detach()


def _kind(tensor: torch.Tensor) -> tuple[int, int, torch.dtype, torch.device]:
    """What all of a cache's tensors must have in common."""
    return tensor.shape[0], tensor.shape[1], tensor.dtype, tensor.device


def _check_alike(k: torch.Tensor, v: torch.Tensor, layer_idx: int) -> None:
    if v.shape[:-1] == k.shape[:-1] and v.shape[-1] != k.shape[-1]:
        if token_steps(v) != token_steps(k):
            raise InvalidInputError(
                f"v_buffers[{layer_idx}] has strides {v.stride()}, and k_buffers[{layer_idx}] has {k.stride()}; "
                "their first two must be in the same proportion"
            )
    elif v.shape != k.shape or v.stride() != k.stride():
        raise InvalidInputError(
            f"v_buffers[{layer_idx}] has shape {list(v.shape)} and strides {v.stride()}, "
            f"expected those of k_buffers[{layer_idx}]: {list(k.shape)} and {k.stride()}"
        )


def _find_overlap(buffers: list[_Buffer]) -> str | None:
    """Describes a place where writing one slot would change another, or writing keys would change values.

    It doesn't raise, since a traceback that prints its local variables would read the arrays of addresses.
    """
    addresses = [_addresses(buffer.tensor) for buffer in buffers]
    for buffer, own in zip(buffers, addresses, strict=True):
        if _overlaps_itself(own):
            return f"{buffer.name} has strides {buffer.tensor.stride()}, with which its elements overlap one another"
    for i, j in combinations(range(len(buffers)), 2):
        if not _is_one_tensor(buffers[i], buffers[j]) and _overlap(addresses[i], addresses[j]):
            return (
                f"{buffers[i].name} and {buffers[j].name} overlap in memory; keys and values must lie apart, "
                "and two layers may share a tensor only slot for slot"
            )
    return None


def _is_one_tensor(first: _Buffer, second: _Buffer) -> bool:
    """Whether two layers share their keys, or their values, slot for slot. They may view a slot as different heads."""
    return (
        first.argument == second.argument
        and first.tensor.data_ptr() == second.tensor.data_ptr()
        and first.tensor.stride()[:2] == second.tensor.stride()[:2]
    )


def _addresses(tensor: torch.Tensor) -> NDArray[Any]:
    """An array with the tensor's addresses, for NumPy to compare. Never read it: they may be the device's."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(first: NDArray[Any], second: NDArray[Any]) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MOST_OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return False


def _overlaps_itself(array: NDArray[Any]) -> bool:
    """Two elements at one address first differ along some axis, so compare each axis's first slice with the others."""
    while True:
        if _overlap(array[:1], array[1:]):
            return True
        if array.ndim == 1:
            return False
        array = array[0]
