"""The tensors behind pages and state, and the device's copy of the page tables. It knows nothing of requests."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from math import gcd
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch

from attnmux.arrays import Ints, next_power_of_2
from attnmux.device import StreamOrder, allocate, upload
from attnmux.errors import UnsupportedError
from attnmux.kvcache.tables import PageTables

CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORD_BYTES = 8
_MOST_UNPADDED_CHANGES = 32
_MOST_SUMMARISED_ELEMENTS = 2**23  # at once, which bounds the scratch memory
STATES = -1  # stands for the recurrent state where a method takes a layer group

# It is called with a function and some int32 arrays, uploads the arrays, and calls the function with their tensors.
Send: TypeAlias = Callable[..., None]


class LayerShape(NamedTuple):
    """What a layer needs of the storage."""

    group: int
    num_kv_heads: int
    head_dims: tuple[int, ...]  # of the keys, and of the values if they are stored
    index_head_dim: int | None  # of its indexer's keys, if it has an indexer


class PageFormat(NamedTuple):
    """What the pages of all layers have in common."""

    page_size: int
    dtype: torch.dtype
    device: torch.device
    index_dtype: torch.dtype
    has_summaries: bool


class LayerPool(NamedTuple):
    """One layer's `[pages, tokens_per_block, kv_heads, head_dim]` tensors."""

    k: torch.Tensor
    v: torch.Tensor | None
    group: int
    index_keys: torch.Tensor | None = None
    summaries: torch.Tensor | None = None  # [pages, kv_heads, head_dim]


class Move(NamedTuple):
    """Tokens to copy in all the layers of a group. A slot is `page * page_size + offset`."""

    group: int
    source_slots: Ints
    target_slots: Ints


class SlotWrite(NamedTuple):
    """Tokens that have been read from a stack, and where in it they go."""

    stack: torch.Tensor
    pages: torch.Tensor
    offsets: torch.Tensor
    values: torch.Tensor


def token_stride(pool: torch.Tensor) -> int:
    """The largest stride that reaches every token of a pool from its first."""
    return gcd(*pool.stride()[:2])


def token_steps(pool: torch.Tensor) -> tuple[int, int]:
    """How far a page and a token advance in `token_view(pool)`."""
    unit = token_stride(pool)
    return pool.stride(0) // unit, pool.stride(1) // unit


def token_view(pool: torch.Tensor) -> torch.Tensor:
    """The same memory as pages of one token, which lets a kernel start in mid-page."""
    unit = token_stride(pool)
    last_token = (pool.shape[0] - 1) * pool.stride(0) + (pool.shape[1] - 1) * pool.stride(1)
    return pool.as_strided((last_token // unit + 1, 1, *pool.shape[2:]), (unit, unit, *pool.stride()[2:]))


def joined_view(k: torch.Tensor, v: torch.Tensor | None) -> torch.Tensor:
    """One `[pages, parts, tokens_per_block, kv_heads, head_dim]` view of a layer's keys and values."""
    if v is None:
        return k[:, None]
    if v.shape != k.shape:
        raise UnsupportedError("these keys and values differ in size, which no one view can show; use get_kv_buffers")
    distance = int(v.storage_offset()) - int(k.storage_offset())
    if k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr() or distance <= 0:
        raise UnsupportedError(
            "these keys and values are separate tensors, which no one view can show; use get_kv_buffers"
        )
    return k.as_strided((k.shape[0], 2, *k.shape[1:]), (k.stride(0), distance, *k.stride()[1:]))


def unquantised(dtype: torch.dtype) -> torch.dtype:
    """The dtype of what is kept beside a pool of this dtype, and needs more than 8 bits."""
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as integers, since FP8 lacks indexing kernels."""
    return tensor.view(_INTEGER_OF_SIZE.get(tensor.element_size(), tensor.dtype))


def as_words(tensor: torch.Tensor, num_indexed: int) -> torch.Tensor:
    """The same bits as wide integers, which are copied faster. The leading axes that get indexed stay as they are."""
    per_word = _WORD_BYTES // tensor.element_size()
    if tensor.ndim > num_indexed and per_word > 1 and tensor.stride(-1) == 1:
        counts = (tensor.shape[-1], int(tensor.storage_offset()), *tensor.stride()[:-1])
        if gcd(*counts) % per_word == 0 and tensor.data_ptr() % _WORD_BYTES == 0:
            return tensor.view(torch.int64)
    return as_integers(tensor)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether heads are dense and, on a GPU, as aligned as their size allows: kernels load up to 16 bytes at once."""
    strides = tensor.stride()
    if strides[-1] != 1:
        return False
    if not tensor.is_cuda:
        return True
    if 0 in strides or tensor.data_ptr() % 16:
        return False
    common = gcd(*strides[:-1])
    return common % 16 == 0 or common % gcd(tensor.shape[-1], 16 // tensor.element_size()) == 0


def _allocate_alike(layer: LayerShape, count: int, num_pages: int, page: PageFormat) -> list[torch.Tensor]:
    """The pools of so many like layers, as `[layers, parts, pages, tokens_per_block, kv_heads, head_dim]` tensors.

    Keys and values of one size are the parts of one tensor, so that copying a page is one launch.
    """
    slots = (num_pages, page.page_size, layer.num_kv_heads)
    parts = Counter(layer.head_dims)
    return [allocate((count, num_parts, *slots, size), page.dtype, page.device) for size, num_parts in parts.items()]


class Storage:
    """The memory of all layers.

    Args:
        layers: Each layer's tensors, or None for a layer without a cache.
        stacks: For each layer group, all of its memory as `[any, pages, tokens_per_block, kv_heads, head_dim]` tensors.
        pool_sizes: The number of pages of each layer group.
        page: What those have in common.

    Attributes:
        states: Each layer's `[slots, *shape]` tensors of recurrent state, by name. The manager fills it in.
    """

    def __init__(
        self, layers: list[LayerPool | None], stacks: list[list[torch.Tensor]], pool_sizes: list[int], page: PageFormat
    ) -> None:
        self.layers = layers
        self.states: list[dict[str, torch.Tensor]] = []
        self.pool_sizes = pool_sizes
        self.device = page.device
        self.dtype = page.dtype
        self.page_size = page.page_size
        self.streams = StreamOrder(self.device)
        self._stacks = [[as_integers(stack) for stack in group] for group in stacks]
        self._summaries: list[list[torch.Tensor]] = [[] for _ in stacks]  # by group, as [layers, pages, heads, size]
        if page.has_summaries:
            self._allocate_summaries()
        self._device_tables: dict[int, torch.Tensor] = {}  # by layer group

    @classmethod
    def allocate(cls, layers: Sequence[LayerShape | None], pool_sizes: list[int], page: PageFormat) -> Self:
        """Zeroed pools with so many pages for each layer group."""
        pools: list[LayerPool | None] = [None] * len(layers)
        stacks: list[list[torch.Tensor]] = [[] for _ in pool_sizes]
        with torch.inference_mode(False):
            for layer, count in Counter(each for each in layers if each is not None).items():
                tensors = _allocate_alike(layer, count, pool_sizes[layer.group], page)
                stacks[layer.group] += [tensor.flatten(0, 1) for tensor in tensors]
                index_keys = None
                if layer.index_head_dim is not None:
                    shape = (count, pool_sizes[layer.group], page.page_size, 1, layer.index_head_dim)
                    index_keys = allocate(shape, page.index_dtype, page.device)
                    stacks[layer.group].append(index_keys)
                indices = [i for i, each in enumerate(layers) if each == layer]
                for place, layer_idx in enumerate(indices):
                    values = tensors[-1][place, -1] if len(layer.head_dims) == 2 else None
                    own_index_keys = None if index_keys is None else index_keys[place]
                    pools[layer_idx] = LayerPool(tensors[0][place, 0], values, layer.group, own_index_keys)
            return cls(pools, stacks, pool_sizes, page)

    @cached_property
    def last_stored_layer(self) -> int:
        """The last layer that has keys or recurrent state here. No later layer shapes anything that is cached."""
        with_keys = [index for index, layer in enumerate(self.layers) if layer is not None]
        with_state = [index for index, tensors in enumerate(self.states) if tensors]
        return max(with_keys + with_state, default=-1)

    def copy_slots(self, moves: list[Move]) -> None:
        """Reads all before it writes: layers may share a tensor, and it is the reading that can run out of memory."""
        self.write_slots(self.read_slots(moves))

    def read_slots(self, moves: list[Move]) -> list[SlotWrite]:
        """The first half of `copy_slots`. It changes nothing."""
        self.streams.enter()
        writes = []
        with torch.inference_mode():  # An engine's own tensors may have been made in it.
            for move in moves:
                sources = np.divmod(move.source_slots, self.page_size)
                targets = np.divmod(move.target_slots, self.page_size)
                where = upload(np.stack([*sources, *targets]).astype(np.int64), self.device)
                from_pages, from_offsets, to_pages, to_offsets = where
                for stack in self._stacks[move.group]:
                    writes.append(SlotWrite(stack, to_pages, to_offsets, stack[:, from_pages, from_offsets]))
        return writes

    def write_slots(self, writes: list[SlotWrite]) -> None:
        """The second half of `copy_slots`, on the same stream. It is safe to repeat."""
        with torch.inference_mode():
            for write in writes:
                write.stack[:, write.pages, write.offsets] = write.values

    def summarise(self, group: int, pages: Ints) -> None:
        """Computes the summaries of these pages from their keys, if summaries are kept. It is safe to repeat."""
        if not self._summaries[group] or not len(pages):
            return
        self.streams.enter()
        index = upload(pages.astype(np.int64), self.device)
        with torch.inference_mode():
            for layer in self.layers:
                if layer is not None and layer.group == group and layer.summaries is not None:
                    for part in index.split(max(_MOST_SUMMARISED_ELEMENTS // layer.k[0].numel(), 1)):
                        keys = as_integers(layer.k)[part].view(layer.k.dtype)
                        layer.summaries[part] = keys.float().mean(1).to(layer.summaries.dtype)

    def clear(self, group: int, pages: Ints) -> None:
        """Sets some pages to zero."""
        self.streams.enter()
        index = upload(pages.astype(np.int64), self.device)
        with torch.inference_mode():
            for stack in self._stacks[group]:
                stack.index_fill_(1, index, 0)

    def stacks(self, group: int) -> list[torch.Tensor]:
        """All that a layer group keeps for its pages, or all the tensors of state, as `[any, pages, ...]` tensors."""
        if group == STATES:
            return [as_integers(tensor)[None] for layer in self.states for tensor in layer.values()]
        return self._stacks[group] + self._summaries[group]

    def save(self, group: int, pages: Ints) -> list[torch.Tensor]:
        """Copies pages to the host, after the work already queued and before any that is queued later."""
        self.streams.enter()
        index = upload(pages.astype(np.int64), self.device)
        # It goes a layer at a time, since a cache that swaps has little device memory to spare.
        return [pool[index].to("cpu", non_blocking=True) for pool in self._pools(group)]

    def restore(self, group: int, pages: Ints, saved: list[torch.Tensor]) -> None:
        """Copies what `save` returned into these pages."""
        self.streams.enter()
        index = upload(pages.astype(np.int64), self.device)
        with torch.inference_mode():
            for pool, data in zip(self._pools(group), saved, strict=True):
                pool[index] = data.to(self.device, non_blocking=True)

    def device_table(self, group: int, tables: PageTables, send: Send | None = None) -> torch.Tensor:
        """The device's copy of `tables.entries`, brought up to date by uploading what changed.

        It keeps its address until the entries outgrow it.
        """
        changes = tables.changes
        if changes is None:
            return self._upload_table(group, tables)
        table = self._device_tables[group]
        if not changes:
            return table

        def apply(index: torch.Tensor, pages: torch.Tensor) -> None:
            table.scatter_(0, index.view(torch.int64), pages)
            tables.forget_changes()  # This comes last, in case the upload fails.

        where = changes[0] if len(changes) == 1 else np.concatenate(changes)
        if len(where) > _MOST_UNPADDED_CHANGES:  # Repeats keep the sizes few, and the uploader has a layout for each.
            where = where.take(np.arange(next_power_of_2(len(where))), mode="clip")
        where = where.astype(np.int64, copy=False)
        if send is None:
            apply(upload(where, self.device), upload(tables.entries[where], self.device))
        else:
            send(apply, where.view(np.int32), tables.entries[where])
        return table

    def release(self) -> None:
        """Lets go of all tensors."""
        self.streams.enter()
        if self.device.type == "cuda":
            for tensor in chain(*self._stacks, *self._summaries, self._pools(STATES)):
                tensor.record_stream(torch.cuda.current_stream(self.device))  # Work may still be queued.
        self.layers = [None] * len(self.layers)
        self.states = []
        self._stacks = []
        self._summaries = []
        self._device_tables = {}

    def _allocate_summaries(self) -> None:
        alike = defaultdict(list)
        for layer_idx, layer in enumerate(self.layers):
            if layer is not None:
                alike[layer.group, layer.k.shape[2:]].append((layer_idx, layer))
        with torch.inference_mode(False):
            for (group, shape), layers in alike.items():
                stack = allocate((len(layers), self.pool_sizes[group], *shape), unquantised(self.dtype), self.device)
                self._summaries[group].append(stack)
                for place, (layer_idx, layer) in enumerate(layers):
                    self.layers[layer_idx] = layer._replace(summaries=stack[place])

    def _upload_table(self, group: int, tables: PageTables) -> torch.Tensor:
        with torch.inference_mode(False):
            entries = upload(tables.entries.copy(), self.device)
        table = self._device_tables.get(group)
        if table is not None and len(table) == len(entries):
            table.copy_(entries)
        else:
            self._device_tables[group] = entries
        tables.forget_changes()
        return self._device_tables[group]

    def _pools(self, group: int) -> list[torch.Tensor]:
        """All that each layer of a group keeps for a page, or all the tensors of state."""
        return [pool for stack in self.stacks(group) for pool in stack]
