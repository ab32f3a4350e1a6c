"""How the kernels find what `schedule.py` has listed for a step."""

import triton
import triton.language as tl

from attnmux.backends.triton.buffers import Buffers
from attnmux.backends.triton.work import WorkItem

# Triton's cache of compiled kernels notices when a constant changes, but not when a class does.
BUFFER_NAMES = tl.constexpr(Buffers._fields)
ITEM_FIELDS = tl.constexpr(WorkItem._fields)
ITEM_SIZE = tl.constexpr(len(WorkItem._fields))


@triton.jit
def current_buffers(given: Buffers[tl.tensor], addresses: tl.tensor) -> Buffers[tl.tensor]:
    """A graph keeps the arguments of its capture, so there `addresses` says where the buffers are in this step."""
    if addresses is not None:
        found: tl.tuple = ()
        for index in tl.static_range(len(BUFFER_NAMES.value)):
            found += (tl.multiple_of(tl.load(addresses + index).to(given[index].dtype), 16),)
        given = Buffers(*found)
    return given


@triton.jit
def find_list(lists: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns a pointer to one of the lists."""
    return lists + tl.load(lists + index)


@triton.jit
def list_length(lists: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(lists + index + 1) - tl.load(lists + index)


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> WorkItem[tl.tensor]:
    fields: tl.tuple = ()
    for field in tl.static_range(len(ITEM_FIELDS.value)):
        fields += (tl.load(items + index * ITEM_SIZE + field),)
    return WorkItem(*fields)
