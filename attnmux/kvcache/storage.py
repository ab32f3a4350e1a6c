"""The tensors behind the pages."""

from collections import Counter
from collections.abc import Sequence, Sized
from math import gcd
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np
import torch

from attnmux.arrays import Ints, next_power_of_2
from attnmux.device import StreamOrder, Uploader, allocate, upload
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.tables import PageTables

CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8)
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # FP8 lacks indexing kernels


class LayerPool(NamedTuple):
    """One layer's `[pages, tokens_per_block, kv_heads, head_dim]` tensors."""

    k: torch.Tensor
    v: torch.Tensor | None
    group: int

    @property
    def steps(self) -> tuple[int, int]:
        """How far a page and a token advance in the view with pages of one token; see `token_view`."""
        unit = token_stride(self.k)
        return self.k.stride(0) // unit, self.k.stride(1) // unit


def token_stride(pool: torch.Tensor) -> int:
    return gcd(*pool.stride()[:2])


def token_view(pool: torch.Tensor) -> torch.Tensor:
    """The same memory as pages of one token, which lets a kernel start in mid-page."""
    unit = token_stride(pool)
    count = ((pool.shape[0] - 1) * pool.stride(0) + (pool.shape[1] - 1) * pool.stride(1)) // unit + 1
    return pool.as_strided((count, 1, *pool.shape[2:]), (unit, unit, *pool.stride()[2:]))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_AS_INTEGERS[tensor.element_size()])


class Storage:
    def __init__(self, layers: list[LayerPool | None], stacks: list[list[torch.Tensor]]) -> None:
        """`stacks` lists each group's memory as `[any, pages, tokens_per_block, kv_heads, head_dim]` tensors."""
        self.layers = layers
        self._stacks = [[as_integers(stack) for stack in group] for group in stacks]
        self.device, self.dtype, self.page_size = stacks[0][0].device, stacks[0][0].dtype, stacks[0][0].shape[2]
        self.streams = StreamOrder(self.device)
        self._tables: dict[int, torch.Tensor] = {}
        self._upload_changes = Uploader(self.device)
        self.borrowers: WeakSet[Any] = WeakSet()  # of the pools' tensors

    @classmethod
    def allocate(
        cls,
        layers: Sequence[tuple[int, int] | None],
        num_pages: Sequence[int],
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        """`layers` has each layer's group and KV heads; `shape` is (2 or 1 parts, page size, head size)."""
        parts, page_size, head_dim = shape
        # Like layers share a tensor, so that copying a page is one launch.
        tensors = {
            (group, heads): allocate((count, parts, num_pages[group], page_size, heads, head_dim), dtype, device)
            for (group, heads), count in Counter(layer for layer in layers if layer).items()
        }
        with torch.inference_mode(False):
            unused = {kind: [tensor[i] for i in reversed(range(len(tensor)))] for kind, tensor in tensors.items()}
            pools: list[LayerPool | None] = [None] * len(layers)
            for i, layer in enumerate(layers):
                if layer:
                    kv = unused[layer].pop()
                    pools[i] = LayerPool(kv[0], kv[1] if parts == 2 else None, layer[0])
            stacks = [
                [tensor.flatten(0, 1) for (group, _), tensor in tensors.items() if group == index]
                for index in range(len(num_pages))
            ]
            return cls(pools, stacks)

    @classmethod
    def wrap(cls, k_buffers: Sequence[torch.Tensor | None], v_buffers: Sequence[torch.Tensor | None] | None) -> Self:
        for name, buffers in (("k_buffers", k_buffers), ("v_buffers", [] if v_buffers is None else v_buffers)):
            if not isinstance(buffers, Sized):
                raise InvalidInputError(f"{name} must be a list with a tensor for each layer, got {buffers!r:.80}")
        if v_buffers is not None and len(v_buffers) != len(k_buffers):
            raise InvalidInputError(f"v_buffers has {len(v_buffers)} layers, expected {len(k_buffers)} like k_buffers")
        layers: list[LayerPool | None] = []
        tensors: list[torch.Tensor] = []
        for i, k in enumerate(k_buffers):
            v = None if v_buffers is None else v_buffers[i]
            if k is None and v is None:
                layers.append(None)
                continue
            tensors.append(k := _check_buffer(k, f"k_buffers[{i}]", tensors))
            if v_buffers is not None:
                tensors.append(v := _check_buffer(v, f"v_buffers[{i}]", tensors))
                if (v.shape, v.stride()) != (k.shape, k.stride()):
                    raise InvalidInputError(
                        f"v_buffers[{i}] has shape {list(v.shape)} and strides {v.stride()}, "
                        f"expected those of k_buffers[{i}]: {list(k.shape)} and {k.stride()}"
                    )
            layers.append(LayerPool(k, v, 0))
        if not tensors:
            raise InvalidInputError("k_buffers has no layer with a cache")
        return cls(layers, [[tensor[None] for tensor in tensors]])

    def joined(self, layer: LayerPool) -> torch.Tensor:
        k, v, _ = layer
        if v is None:
            return k[:, None]
        distance = int(v.storage_offset()) - int(k.storage_offset())
        if k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr() or distance <= 0:
            raise UnsupportedError("these keys and values are separate tensors, which no one view can show; use them")
        return k.as_strided((k.shape[0], 2, *k.shape[1:]), (k.stride(0), distance, *k.stride()[1:]))

    def copy_slots(self, moves: list[tuple[int, Ints, Ints]]) -> None:
        """Reads all before it writes: layers may share a tensor, and it is the reading that can run out of memory."""
        self.streams.enter()
        writes = []
        with torch.inference_mode():  # an engine's own tensors may have been made in it
            for group, *slots in moves:
                where = np.stack([part for each in slots for part in np.divmod(each, self.page_size)]).astype(np.int64)
                from_page, from_offset, *to = upload(where, self.device)
                writes += [(stack, to, stack[:, from_page, from_offset]) for stack in self._stacks[group]]
            for stack, (page, offset), values in writes:
                stack[:, page, offset] = values

    def save(self, group: int, pages: Ints) -> list[torch.Tensor]:
        """Copies pages to the host, after the work already queued and before any that is queued later."""
        self.streams.enter()
        index = upload(pages.astype(np.int64), self.device)
        # A layer at a time, since a cache that swaps has little device memory to spare.
        return [pool[index].to("cpu", non_blocking=True) for stack in self._stacks[group] for pool in stack]

    def restore(self, group: int, pages: Ints, saved: list[torch.Tensor]) -> None:
        self.streams.enter()
        index = upload(pages.astype(np.int64), self.device)
        with torch.inference_mode():
            for pool, data in zip((pool for stack in self._stacks[group] for pool in stack), saved, strict=True):
                pool[index] = data.to(self.device, non_blocking=True)

    def device_table(self, group: int, tables: PageTables) -> torch.Tensor:
        """The device's copy of `tables.entries`, brought up to date by uploading what changed."""
        if (changes := tables.changes) is None:
            with torch.inference_mode(False):
                self._tables[group] = upload(tables.entries.copy(), self.device)
        elif changes:
            where = changes[0] if len(changes) == 1 else np.concatenate(changes)
            # Padded with repeats, so that most steps reuse the uploader's layout.
            where = where.take(np.arange(next_power_of_2(max(len(where), 64))), mode="clip").astype(np.int64)
            index, pages = self._upload_changes(where.view(np.int32), tables.entries[where])
            self._tables[group].scatter_(0, index.view(torch.int64), pages)
        tables.forget_changes()  # only now, in case the upload fails
        return self._tables[group]

    def release(self) -> None:
        self.streams.enter()
        for stack in (stack for group in self._stacks for stack in group if stack.is_cuda):
            stack.record_stream(torch.cuda.current_stream(self.device))  # work may still be queued
        for borrower in list(self.borrowers):
            borrower._drop_pools()
        self.layers, self._stacks, self._tables = [None] * len(self.layers), [], {}


def _check_buffer(tensor: object, name: str, earlier: list[torch.Tensor]) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4 or not tensor.numel():
        got = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise InvalidInputError(f"{name} must be a [pages, tokens_per_block, kv_heads, head_dim] tensor, got {got}")
    first = earlier[0] if earlier else tensor
    got_kind, expected = ((*t.shape[:2], t.dtype, t.device) for t in (tensor, first))
    if got_kind != expected:
        raise InvalidInputError(f"{name} has pages, page size, dtype and device {got_kind}, expected {expected}")
    if tensor.dtype not in CACHE_DTYPES:
        raise InvalidInputError(f"{name} has dtype {tensor.dtype}, expected one of {CACHE_DTYPES}")
    if 0 in tensor.stride() or not is_aligned(tensor):
        raise InvalidInputError(
            f"{name} has strides {tensor.stride()}; its heads must be dense, distinct and, on a GPU, 16-byte aligned"
        )
    if len(token_view(tensor)) > 2**31:
        raise InvalidInputError(f"{name} has strides {tensor.stride()}, which spread its tokens past 32-bit indices")
    return tensor.detach()


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether heads are dense and, on a GPU, as aligned as their size allows: kernels load up to 16 bytes at once."""
    strides = tensor.stride()
    if strides[-1] != 1 or not tensor.is_cuda:
        return strides[-1] == 1
    common = gcd(*strides[:-1])
    if 0 in strides or tensor.data_ptr() % 16:
        return False
    return not common % 16 or not common % gcd(tensor.shape[-1], 16 // tensor.element_size())
