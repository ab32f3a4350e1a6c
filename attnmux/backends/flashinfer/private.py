"""Every use of FlashInfer's private names. The tests check each against the installed version."""

import logging
from typing import Any

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper
from flashinfer.jit.attention import modules
from flashinfer.mla._batch_mla._backends._fa_common import get_batch_mla_module
from flashinfer.utils import MaskMode, TensorLayout

from attnmux.metadata.params import PlanParams

logger = logging.getLogger(__name__)
_CUSTOM_MASK, _NHD, _NO_ROPE = MaskMode.CUSTOM.value, TensorLayout.NHD.value, (1.0, 1e4)
_announced: set[tuple[Any, ...]] = set()
_kept: list[Any] = []


class _Collectable:
    """A wrapper's destructor waits for its uploads, which would ruin any graph capture that collects the garbage."""

    _pin_memory_int_workspace_buffers: Any

    def __del__(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            _kept.append(self._pin_memory_int_workspace_buffers)
        else:
            super().__del__()  # type: ignore[misc]


class PagedWrapper(_Collectable, BatchPrefillWithPagedKVCacheWrapper):  # type: ignore[misc]
    pass


class RaggedWrapper(_Collectable, BatchPrefillWithRaggedKVCacheWrapper):  # type: ignore[misc]
    pass


def run(
    wrapper: Any,
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    page_lists: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    mask: tuple[torch.Tensor, torch.Tensor] | None,
    slopes: torch.Tensor | None,
    scale: float,
    overlap: bool,
) -> None:
    """What a planned prefill wrapper's `run` ends in, without the checks that take most of its time.

    It also takes what the wrapper would only accept from `plan`, or not at all: new page lists (offsets, pages, last
    pages' lengths) for an fa2 schedule that still holds, a packed mask with its byte offsets, and ALiBi's slopes.
    """
    module, mode = wrapper._cached_module, _CUSTOM_MASK if mask else int(wrapper._causal)
    plan = wrapper._float_workspace_buffer, wrapper._int_workspace_buffer, wrapper._plan_info
    first = *plan, *qkv, wrapper._qo_indptr_buf
    rest = out, lse, mode, _NHD, wrapper._window_left, overlap, *(mask or (None, None)), slopes, None, None, None
    scalars = wrapper._logits_soft_cap or 0.0, scale
    if page_lists is None:
        module.ragged_run(*first, wrapper._kv_indptr_buf, *rest, *scalars, *_NO_ROPE, 0)
    else:
        module.paged_run(*first, *page_lists, *rest, *scalars, None, None, None, *_NO_ROPE, 0, 0)


def latent_module(kernel: str, params: PlanParams) -> Any:
    """What the MLA wrapper calls. The wrapper itself reads device page lists back, and checks each tile in Python."""
    return get_batch_mla_module(kernel, *_latent_arguments(params))


def _latent_arguments(params: PlanParams) -> tuple[Any, ...]:
    sizes = params.v_head_dim, params.head_dim - params.v_head_dim
    return params.dtype, params.kv_dtype, params.dtype, torch.int32, *sizes, False


def jit_spec(kernel: str, params: PlanParams, window: bool) -> Any:
    """The module that FlashInfer loads for this kernel; `build` compiles it."""
    if params.latent == "generation":
        return modules.gen_batch_mla_module(kernel, *_latent_arguments(params))
    kv_dtype = params.kv_dtype if kernel == "fa2" else params.dtype
    types = params.dtype, kv_dtype, params.dtype, torch.int32
    options = 2 * (params.bias == "alibi"), window, bool(params.soft_cap), False
    generate = modules._gen_batch_prefill_primary_module if kernel == "fa2" else modules.gen_batch_prefill_module
    return generate(kernel, *types, params.head_dim, params.v_head_dim, *options)


def announce_compilation(kernel: str, params: PlanParams, window: bool) -> None:
    if (key := (kernel, params, window)) not in _announced:
        _announced.add(key)
        if not jit_spec(kernel, params, window).is_compiled:
            logger.warning(
                "compiling FlashInfer's %s for %s, which can take minutes; `attnmux warmup` does it ahead of time",
                kernel,
                params.describe(),
            )
