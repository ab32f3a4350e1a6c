"""Pinned memory for the pages of one pool, and the copies to and from it. The host never waits for those."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr
from attnmux.device import StreamOrder, upload
from attnmux.kvcache.storage import as_words

_BLOCK_BYTES = 2**28  # Torch rounds a pinned allocation up to a power of 2, so the memory comes in blocks of one.
_BATCH_BYTES = 2**26  # So many are packed together on the device for a copy.
_MOST_BATCHES_IN_FLIGHT = 4
_ALIGNMENT = 16


class _InFlight(NamedTuple):
    """Pages that are on their way to the host."""

    packed: torch.Tensor
    stream: torch.cuda.Stream  # which allocated them, and gets the memory back
    arrived: torch.cuda.Event


def packed_size(stacks: list[torch.Tensor]) -> int:
    """The bytes of one page of all these `[any, pages, ...]` tensors."""
    return int(_bounds(stacks)[-1])


def _bounds(stacks: list[torch.Tensor]) -> Ints:
    """Where each stack's part of a packed page begins."""
    sizes = np.array([stack[:, 0].numel() * stack.element_size() for stack in stacks], np.int64)
    return indptr(ceil_div(sizes, _ALIGNMENT) * _ALIGNMENT)


class HostMemory:
    """Each host page holds a page of all layers in one piece, so that a run of them is one copy.

    Args:
        stacks: The pool's memory on the device, as `[any, pages, ...]` tensors.
        num_pages: The pages to make room for.
        streams: The order of the work on the pool.
        device: The pool's device.

    Attributes:
        batch_size: The most pages that `store` and `fetch` take at once.
    """

    def __init__(self, stacks: list[torch.Tensor], num_pages: int, streams: StreamOrder, device: torch.device) -> None:
        self._starts: list[int] = _bounds(stacks).tolist()
        self._page_bytes = self._starts[-1]
        self._streams = streams
        self._device = device
        self.batch_size = max(_BATCH_BYTES // max(self._page_bytes, 1), 1)
        self._block_size = max(_BLOCK_BYTES // max(self._page_bytes, 1), 1)
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[_InFlight] = deque()
        self._blocks = []
        with torch.inference_mode(False):
            self._by_page = [as_words(stack, 2).transpose(0, 1) for stack in stacks]
            for first in range(0, num_pages, self._block_size):
                shape = (min(self._block_size, num_pages - first), self._page_bytes)
                self._blocks.append(
                    torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
                )

    def store(self, pages: Ints, host_pages: Ints) -> None:
        """Copies pages to the host. Later work may overwrite them at once, and does not wait for the slow part."""
        self._streams.enter()
        self._limit_in_flight(_MOST_BATCHES_IN_FLIGHT - 1)
        order = host_pages.argsort()
        index = upload(pages[order].astype(np.int64), self._device)
        packed = torch.empty(len(pages), self._page_bytes, dtype=torch.uint8, device=self._device)
        for pool, part in self._parts(packed):
            part.copy_(pool[index])
        runs = list(self._runs(host_pages[order], packed))
        if self._side_stream is None:
            for on_host, on_device in runs:
                on_host.copy_(on_device)
            return
        stream = torch.cuda.current_stream(self._device)
        self._side_stream.wait_stream(stream)
        with torch.cuda.stream(self._side_stream):
            for on_host, on_device in runs:
                on_host.copy_(on_device, non_blocking=True)
        self._in_flight.append(_InFlight(packed, stream, self._side_stream.record_event()))

    def await_stores(self) -> None:
        """Makes the device finish the copies to the host before any later work. Call it before a series of `fetch`."""
        self._streams.enter()
        if self._side_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._side_stream)
        self._limit_in_flight(0)

    def fetch(self, host_pages: Ints, pages: Ints) -> None:
        """Copies pages back to the device."""
        order = host_pages.argsort()
        packed = torch.empty(len(pages), self._page_bytes, dtype=torch.uint8, device=self._device)
        for on_host, on_device in self._runs(host_pages[order], packed):
            on_device.copy_(on_host, non_blocking=True)
        index = upload(pages[order].astype(np.int64), self._device)
        with torch.inference_mode():
            for pool, part in self._parts(packed):
                pool[index] = part

    def release(self) -> None:
        """Lets go of all tensors."""
        self._limit_in_flight(0)
        self._by_page = []
        self._blocks = []

    def _limit_in_flight(self, most: int) -> None:
        """Lets go of the batches that have arrived. If too many remain, the device waits for the oldest."""
        while self._in_flight and (len(self._in_flight) > most or self._in_flight[0].arrived.query()):
            oldest = self._in_flight[0]
            oldest.stream.wait_event(oldest.arrived)
            self._in_flight.popleft()

    def _parts(self, packed: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each stack with its pages first, and the view of some packed pages that has its shape."""
        for pool, start in zip(self._by_page, self._starts, strict=False):
            size = pool[0].numel() * pool.element_size()
            yield pool, packed[:, start : start + size].view(pool.dtype).unflatten(1, pool.shape[1:])

    def _runs(self, host_pages: Ints, packed: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each run of these rising host pages that is in one piece, and its rows of the packed pages."""
        blocks, places = np.divmod(host_pages, self._block_size)
        breaks = (np.diff(host_pages) != 1) | (places[1:] == 0)
        for first, last in pairwise([0, *(breaks.nonzero()[0] + 1).tolist(), len(host_pages)]):
            place = places.item(first)
            yield self._blocks[blocks.item(first)][place : place + last - first], packed[first:last]
