"""Every use of FlashInfer's private names. Importing this module imports FlashInfer.

`missing_names` checks that the installed version has them, and the tests check each call against its C++ binding.
"""

import inspect
import logging
from typing import Any, NamedTuple, TypeAlias

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper
from flashinfer.jit.attention.modules import (
    _gen_batch_prefill_primary_module,
    gen_batch_mla_module,
    gen_batch_prefill_module,
)
from flashinfer.mla._batch_mla._backends._fa_common import get_batch_mla_module
from flashinfer.utils import MaskMode, PosEncodingMode, TensorLayout

from attnmux.metadata.params import PlanParams

logger = logging.getLogger(__name__)

# FlashInfer's own objects have no type annotations that could be checked.
Wrapper: TypeAlias = Any
CompiledModule: TypeAlias = Any
JitSpec: TypeAlias = Any

_CUSTOM_MASK = MaskMode.CUSTOM.value
_NHD = TensorLayout.NHD.value
_UNUSED_ROPE = (1.0, 1e4)  # its scale and its theta
_WRAPPER_ATTRIBUTES = (
    "_cached_module",
    "_causal",
    "_float_workspace_buffer",
    "_int_workspace_buffer",
    "_logits_soft_cap",
    "_pin_memory_int_workspace_buffers",
    "_plan_info",
    "_qo_indptr_buf",
    "_window_left",
)

_announced: set[tuple[str, PlanParams, bool]] = set()
_buffers_kept_alive: list[object] = []


class PagedKeys(NamedTuple):
    """The page lists of a launch, on the device."""

    bounds: torch.Tensor  # where each segment's pages begin, and the total
    pages: torch.Tensor
    last_page_len: torch.Tensor


class PackedMask(NamedTuple):
    """A custom mask, with eight entries to a byte."""

    bits: torch.Tensor
    byte_bounds: torch.Tensor  # where each segment's part begins, and the total


class _SafeToCollect:
    """A wrapper's destructor waits for its uploads, which would ruin any graph capture that collects the garbage."""

    _pin_memory_int_workspace_buffers: object

    def __del__(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            _buffers_kept_alive.append(self._pin_memory_int_workspace_buffers)
        else:
            super().__del__()  # type: ignore[misc]


class PagedWrapper(_SafeToCollect, BatchPrefillWithPagedKVCacheWrapper):  # type: ignore[misc]
    """FlashInfer's wrapper for keys in pages."""


class RaggedWrapper(_SafeToCollect, BatchPrefillWithRaggedKVCacheWrapper):  # type: ignore[misc]
    """FlashInfer's wrapper for keys that lie row after row in one tensor."""


def missing_names() -> list[str]:
    """Returns the wrappers' attributes that this module uses and FlashInfer lacks. The imports check the rest."""
    needed = {
        BatchPrefillWithPagedKVCacheWrapper: _WRAPPER_ATTRIBUTES,
        BatchPrefillWithRaggedKVCacheWrapper: (*_WRAPPER_ATTRIBUTES, "_kv_indptr_buf"),
    }
    missing = []
    for wrapper_class, attributes in needed.items():
        # Making a wrapper takes a GPU, so this looks at the names that its methods mention.
        mentioned: set[str] = set()
        for _, method in inspect.getmembers(wrapper_class, inspect.isfunction):
            mentioned.update(inspect.unwrap(method).__code__.co_names)
        missing += [f"{wrapper_class.__name__}.{name}" for name in attributes if name not in mentioned]
    return missing


def run(
    wrapper: Wrapper,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    paged_keys: PagedKeys | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    mask: PackedMask | None,
    slopes: torch.Tensor | None,
    scale: float,
    overlap: bool,
) -> None:
    """Does what a planned wrapper's `run` ends in, without the checks that take most of its time.

    It also takes what the wrapper would accept only from `plan`, or not at all.

    Args:
        wrapper: A planned `PagedWrapper` or `RaggedWrapper`.
        q: The queries.
        k: The keys, as a pool or as tokens.
        v: The values, likewise.
        paged_keys: For a `PagedWrapper`. They may be newer than the plan, if fa2's schedule still holds for them.
        out: Takes the result.
        lse: Takes the log-sum-exp in base 2, if given.
        mask: A custom mask, in place of the planned one.
        slopes: ALiBi's slopes.
        scale: The factor on the logits.
        overlap: Whether the kernel may start while the one before it finishes.
    """
    if mask is None:
        mask_mode = int(wrapper._causal)
        mask_tensors: tuple[torch.Tensor | None, ...] = (None, None)
    else:
        mask_mode = _CUSTOM_MASK
        mask_tensors = mask
    plan = (wrapper._float_workspace_buffer, wrapper._int_workspace_buffer, wrapper._plan_info)
    inputs = (q, k, v, wrapper._qo_indptr_buf)
    options = (
        out,
        lse,
        mask_mode,
        _NHD,
        wrapper._window_left,
        overlap,
        *mask_tensors,
        slopes,
        None,  # These three are for scoring several items against one prefix.
        None,
        None,
        wrapper._logits_soft_cap or 0.0,
        scale,
    )
    module = wrapper._cached_module
    if paged_keys is None:
        module.ragged_run(*plan, *inputs, wrapper._kv_indptr_buf, *options, *_UNUSED_ROPE, 0)
    else:
        fp8_scales = (None, None, None)  # of the queries, keys and values, for FP8 queries
        module.paged_run(*plan, *inputs, *paged_keys, *options, *fp8_scales, *_UNUSED_ROPE, 0, 0)


def latent_module(kernel: str, params: PlanParams) -> CompiledModule:
    """Returns what the MLA wrapper calls. That wrapper reads page lists back, and checks each tile in Python."""
    return get_batch_mla_module(kernel, *_latent_arguments(params))


def _latent_arguments(params: PlanParams) -> tuple[object, ...]:
    rope_dim = params.head_dim - params.v_head_dim
    use_profiler = False
    return params.dtype, params.kv_dtype, params.dtype, torch.int32, params.v_head_dim, rope_dim, use_profiler


def jit_spec(kernel: str, params: PlanParams, window: bool) -> JitSpec:
    """Names the module that FlashInfer loads for "fa2" or "fa3" on such a layer. Its `build` compiles it."""
    if params.latent == "generation":
        return gen_batch_mla_module(kernel, *_latent_arguments(params))
    if kernel == "fa2":
        generate = _gen_batch_prefill_primary_module
        kv_dtype = params.kv_dtype
    else:
        generate = gen_batch_prefill_module
        kv_dtype = params.dtype
    positions = PosEncodingMode.ALIBI if params.bias == "alibi" else PosEncodingMode.NONE
    dtypes = (params.dtype, kv_dtype, params.dtype, torch.int32)  # of the queries, keys, output and indices
    use_fp16_qk_reduction = False
    options = (positions.value, window, bool(params.soft_cap), use_fp16_qk_reduction)
    return generate(kernel, *dtypes, params.head_dim, params.v_head_dim, *options)


def announce_compilation(kernel: str, params: PlanParams, window: bool) -> None:
    """Warns, once, if the module that `jit_spec` names has yet to be compiled."""
    if (kernel, params, window) in _announced:
        return
    _announced.add((kernel, params, window))
    if not jit_spec(kernel, params, window).is_compiled:
        logger.warning(
            "compiling FlashInfer's %s for %s, which can take minutes; `attnmux warmup` does it ahead of time",
            kernel,
            params.describe(),
        )
