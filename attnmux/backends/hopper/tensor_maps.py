"""Describing keys or values to the kernel and to TMA, the card's engine for copying boxes out of tensors.

A map has five dimensions, which TMA writes to shared memory from the first to the last:

    0  columns, 64 at a time. The coordinate is the head's offset, so heads need no dimension of their own.
    1  tokens, 8 at a time. The coordinate is the box's first token within its page.
    2  the next 64 columns
    3  the next 8 tokens
    4  pages

One copy thus lays 16 tokens out as the tensor cores read them (cuda/wgmma.cuh), whatever the pool's strides. FP8 rows
are copied whole and unswizzled, since the kernel converts them anyway.
"""

import ctypes
from functools import lru_cache
from math import gcd

import torch
from cuda.bindings import driver

from attnmux.backends.hopper.driver import checked
from attnmux.backends.hopper.layout import Source
from attnmux.backends.hopper.variant import BOX_KEYS

_MOST_COORDINATE = 2**31 - 1  # Coordinates have 32 bits and a sign.
_MOST_STRIDE_BYTES = 2**40 - 1


def pool_has_map(pool: torch.Tensor) -> bool:
    """Whether TMA can read a `[pages, page_size, kv_heads, size]` pool. The kernel copies others row by row."""
    return pool.shape[1] % BOX_KEYS == 0 and is_within_reach(pool)


def is_within_reach(tensor: torch.Tensor) -> bool:
    """Whether a tensor whose last dimensions are `[tokens, kv_heads, size]` has strides that a map can hold."""
    strides = tensor.stride()
    if strides[-2] * tensor.shape[-2] > _MOST_COORDINATE:
        return False
    return 8 * max(strides) * tensor.element_size() <= _MOST_STRIDE_BYTES


def describe_pool(pool: torch.Tensor, with_map: bool) -> Source:
    """Describes `[pages, page_size, kv_heads, size]` keys or values."""
    return _describe(pool.data_ptr(), tuple(pool.shape), pool.stride(), pool.element_size(), with_map)


def describe_inputs(tensor: torch.Tensor, with_map: bool) -> Source:
    """Describes `[tokens, kv_heads, size]` keys or values as a pool with one page."""
    _, heads, size = tensor.shape
    strides = tensor.stride()
    # The kernel asks only for tokens that exist. Claiming more lets one map serve a buffer in steps of any length.
    return _describe(tensor.data_ptr(), (1, _MOST_COORDINATE, heads, size), (strides[0], *strides), 2, with_map)


@lru_cache(maxsize=1024)  # Torch's allocator hands out the same few addresses layer after layer.
def _describe(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int, with_map: bool
) -> Source:
    page_stride, token_stride, head_stride, _ = (stride * element_bytes for stride in strides)
    source = Source(base=address, page_stride=page_stride, token_stride=token_stride, head_stride=head_stride)
    if not with_map:
        source.unit_bytes = gcd(page_stride, token_stride)
        source.page_units = page_stride // source.unit_bytes
        source.token_units = token_stride // source.unit_bytes
        return source

    pages, page_size, heads, size = shape
    if element_bytes == 1:
        element_type = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8
        swizzle = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE
        columns = size
    else:
        element_type = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
        swizzle = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B
        columns = 64
    extents = ((heads - 1) * strides[2] + columns, page_size, size // columns, BOX_KEYS // 8, pages)
    byte_strides = (token_stride, columns * element_bytes, 8 * token_stride, page_stride)
    box = (columns, 8, size // columns, BOX_KEYS // 8, 1)
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            element_type,
            len(extents),
            address,
            [driver.cuuint64_t(extent) for extent in extents],
            [driver.cuuint64_t(stride) for stride in byte_strides],
            [driver.cuuint32_t(length) for length in box],
            [driver.cuuint32_t(1)] * len(extents),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(source.map, encoded.getPtr(), ctypes.sizeof(source.map))
    return source
