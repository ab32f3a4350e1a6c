"""Every use of FlashInfer's private names. The tests check each against the installed version."""

import logging
from typing import Any

import torch
from flashinfer.jit.attention import modules
from flashinfer.mla._batch_mla._backends._fa_common import get_batch_mla_module

from attnmux.metadata.params import PlanParams

logger = logging.getLogger(__name__)
_announced: set[tuple[Any, ...]] = set()


def point_at_pages(wrapper: Any, indptr: torch.Tensor, pages: torch.Tensor, last_page_len: torch.Tensor) -> None:
    """Gives a planned fa2 wrapper new page lists. Its schedule depends only on the queries and the pieces per row."""
    wrapper._paged_kv_indptr_buf = indptr
    wrapper._paged_kv_indices_buf = pages
    wrapper._paged_kv_last_page_len_buf = last_page_len


def point_at_mask(wrapper: Any, packed: torch.Tensor, byte_starts: torch.Tensor) -> None:
    """`plan` packs a boolean mask with a device sync, and gets a packed mask's offsets wrong."""
    wrapper._custom_mask_buf = packed
    wrapper._mask_indptr_buf = byte_starts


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
