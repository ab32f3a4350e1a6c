"""The structures that the kernels read. work.cuh, tiles.cuh and arguments.cuh in cuda/ explain their fields."""

from ctypes import Structure, c_float, c_int32, c_int64, c_ubyte, c_uint32, c_void_p
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Records: TypeAlias = NDArray[np.void]


def _integers(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int32) for name in names])


SEGMENT = _integers(
    "first_query",
    "num_queries",
    "key_begin",
    "num_keys",
    "offset",
    "causal",
    "window",
    "first_page",
    "first_new_key",
    "input_shift",
    "mask_start",
    "mask_width",
    "uses_sink_queries",
)
ITEM = _integers(
    "first_query",
    "num_queries",
    "key_begin",
    "key_end",
    "lowest_visible",
    "highest_visible",
    "first_page",
    "first_new_key",
    "input_shift",
    "mask_start",
    "mask_width",
    "uses_sink_queries",
    "readers",
    "head_slice",
    "next",
    "num_parts",
    "first_part",
    "part",
    "segment",
    "tile",
)
QUERY = _integers("token", "part", "first_part", "num_parts")
TensorMap = c_ubyte * 128


class WorkList(Structure):
    """The header of a step's work, with the addresses of its parts."""

    _fields_ = (
        ("items", c_void_p),
        ("queue", c_void_p),
        ("queries", c_void_p),
        ("pages", c_void_p),
        ("parts", c_void_p),
        ("part_lse", c_void_p),
        ("parts_done", c_void_p),
        ("queue_position", c_void_p),
        ("store_counters", c_void_p),
        ("num_chains", c_int32),
        ("slices_per_item", c_int32),
        ("part_heads", c_int32),
        ("stores_first", c_int32),
        ("unused", c_int32 * 2),
    )


class Job(Structure):
    """The one parameter of the scheduler's launch."""

    _fields_ = (
        ("work", WorkList),
        ("home", c_void_p),
        ("segments", c_void_p),
        ("tokens", c_void_p),
        ("sums", c_void_p),
        ("blocks_before", c_void_p),
        ("sort_keys", c_void_p),
        ("earlier_query", c_void_p),
        ("latest_query", c_void_p),
        ("first_parts", c_void_p),
        ("num_segments", c_int32),
        ("num_tokens", c_int32),
        ("processors", c_int32),
        ("slice_heads", c_int32),
        ("sections", c_int32),
        ("block_keys", c_int32),
        ("batch_invariant", c_int32),
        ("memory_cost", c_float),
        ("unused", c_int32 * 2),
    )


class Source(Structure):
    """Keys or values, in a pool of pages or among the call's inputs."""

    _fields_ = (
        ("map", TensorMap),
        ("base", c_void_p),
        ("page_stride", c_int64),
        ("token_stride", c_int64),
        ("head_stride", c_int64),
        ("unit_bytes", c_uint32),
        ("page_units", c_uint32),
        ("token_units", c_uint32),
        ("unused", c_uint32 * 5),
    )


class QuerySource(Structure):
    """A call's queries."""

    _fields_ = (
        ("base", c_void_p),
        ("token_chunks", c_uint32),
        ("head_chunks", c_uint32),
    )


class Arguments(Structure):
    """The one parameter of a layer's launch."""

    _fields_ = (
        ("pool", Source * 2),
        ("inputs", Source * 2),
        ("queries", QuerySource * 2),
        ("work", c_void_p),
        ("out", c_void_p),
        ("lse", c_void_p),
        ("mask", c_void_p),
        ("sink_logits", c_void_p),
        ("out_scale_tensor", c_void_p),
        ("borrowed_parts", c_void_p),
        ("slots", c_void_p),
        ("page_mask", c_void_p),
        ("token_tiles", c_void_p),
        ("page_mask_words", c_int32),
        ("num_keys_to_store", c_int32),
        ("reads_inputs", c_int32),
        ("pool_has_map", c_int32),
        ("page_size", c_int32),
        ("page_multiplier", c_uint32),
        ("page_shift", c_int32),
        ("num_heads", c_int32),
        ("num_kv_heads", c_int32),
        ("slice_heads", c_int32),
        ("slice_reciprocal", c_int32),
        ("slices_per_kv_head", c_int32),
        ("likely_slices_per_item", c_int32),
        ("sink_type", c_int32),
        ("fp8_output", c_int32),
        ("scale", c_float),
        ("value_scale", c_float),
        ("soft_cap", c_float),
        ("out_scale", c_float),
        ("unused", c_int32),
    )
