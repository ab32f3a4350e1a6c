"""Every use of FlashInfer's private names. Importing this module imports FlashInfer.

Its wrappers spend several times as long on checks in Python as their compiled modules take to plan and launch, so those
are called directly. `missing_names` checks the installed version, and the tests check each call against its binding.
"""

import inspect
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from flashinfer.jit.attention.modules import (
    _gen_batch_prefill_primary_module,
    gen_batch_mla_module,
    gen_batch_prefill_module,
)
from flashinfer.jit.env import FLASHINFER_CSRC_DIR, FLASHINFER_INCLUDE_DIR
from flashinfer.mla._batch_mla._backends._fa_common import get_batch_mla_module
from flashinfer.prefill import get_batch_prefill_module
from flashinfer.utils import MaskMode, PosEncodingMode, TensorLayout

from attnmux.errors import BackendUnavailableError
from attnmux.metadata.params import PlanParams

logger = logging.getLogger(__name__)

# FlashInfer's own objects have no type annotations that could be checked.
CompiledModule: TypeAlias = Any
JitSpec: TypeAlias = Any

_CUSTOM_MASK = MaskMode.CUSTOM.value
_NHD = TensorLayout.NHD.value
_UNUSED_ROPE = (1.0, 1e4)  # its scale and its theta

# Versions differ in their planners' parameters, so those are read from these files and given by name.
_BINDINGS = {"fa2": "batch_prefill_jit_binding.cu", "fa3": "batch_prefill_sm90_jit_binding.cu"}
_PLAN_ARGUMENTS = frozenset(
    {
        "float_workspace_buffer",
        "int_workspace_buffer",
        "page_locked_int_workspace_buffer",
        "qo_indptr",
        "kv_indptr",
        "kv_len_arr",
        "total_num_rows",
        "batch_size",
        "num_qo_heads",
        "num_kv_heads",
        "page_size",
        "head_dim_qk",
        "head_dim_vo",
        "causal",
        "window_left",
    }
)
_PLAN_DEFAULTS = {
    "enable_cuda_graph": False,
    "fixed_split_size": -1,
    "disable_split_kv": False,
    "num_colocated_ctas": 0,
    "uniform_q_len": 0,
    "fixed_uniform_q_len": False,
}
_FA2_OPTIONS = ("enable_cuda_graph", "fixed_split_size", "num_colocated_ctas", "uniform_q_len")  # that attnmux sets

# `run` gives its arguments by position, and these are the last of each function.
_LAST_RUN_ARGUMENTS = {"ragged_run": ("token_pos_in_items_len", 24), "paged_run": ("workspace_size", 30)}

_announced: set[tuple[str, PlanParams, bool]] = set()


class Schedule(NamedTuple):
    """A planned launch."""

    module: CompiledModule
    workspace: torch.Tensor
    work_list: torch.Tensor
    plan_info: object  # what the planner returned
    causal: bool
    window_left: int


class PagedLayout(NamedTuple):
    """Where a launch's segments have their queries and their pages, on the device."""

    query_bounds: torch.Tensor  # where each segment's queries begin, and the total
    page_bounds: torch.Tensor
    pages: torch.Tensor
    last_page_len: torch.Tensor


class RaggedLayout(NamedTuple):
    """The same for keys that lie row after row in one tensor."""

    query_bounds: torch.Tensor
    key_bounds: torch.Tensor


class PackedMask(NamedTuple):
    """A custom mask, with eight entries to a byte."""

    bits: torch.Tensor
    byte_bounds: torch.Tensor  # where each segment's part begins, and the total


class Logits(NamedTuple):
    """What turns the products of queries and keys into logits."""

    mask: PackedMask | None  # in place of the planned one
    slopes: torch.Tensor | None  # of ALiBi
    soft_cap: float  # or 0
    scale: float


class LatentLayout(NamedTuple):
    """Where the MLA planner's int32 arrays begin in its schedule. Each has an entry for each work item."""

    q_indptr: int  # its segment's first query
    kv_indptr: int  # its segment's first page
    kv_len: int  # its segment's keys
    kv_start: int  # the piece of them that it takes
    kv_end: int
    num_items: int  # This is a single entry.


def missing_names() -> list[str]:
    """Returns the parameters that FlashInfer has dropped, moved or added. The imports check the rest."""
    missing = [name for name in _FA2_OPTIONS if name not in _planner_parameters("fa2")]
    for kernel in _BINDINGS:
        required = set(_planner_parameters(kernel)) - set(_PLAN_DEFAULTS)
        missing += sorted(required ^ _PLAN_ARGUMENTS)

    latent_fields = ["num_blks_y", "work_indptr_offset", *(f"{name}_offset" for name in LatentLayout._fields[:-1])]
    missing += [f"MLAPlanInfo.{name}" for name in latent_fields if name not in _latent_plan_fields()]

    # Getting a module compiles it, so this looks at the functions that the getter defines.
    constants = inspect.unwrap(get_batch_prefill_module).__code__.co_consts
    parameters = {code.co_name: code.co_varnames[: code.co_argcount] for code in filter(inspect.iscode, constants)}
    for function, (name, place) in _LAST_RUN_ARGUMENTS.items():
        if parameters.get(function, ())[place : place + 1] != (name,):
            missing.append(f"the arguments of {function}")
    return missing


@cache
def _planner_parameters(kernel: str) -> tuple[str, ...]:
    source = (FLASHINFER_CSRC_DIR / _BINDINGS[kernel]).read_text()
    (declared,) = re.findall(r"\w+Plan\((.*?)\);", source, re.DOTALL)
    return tuple(parameter.split("=")[0].split()[-1] for parameter in declared.split(","))


def prefill_module(kernel: str, params: PlanParams, kv_dtype: torch.dtype, window: bool) -> CompiledModule:
    """Returns the module of "fa2" or "fa3" for such a layer, and compiles it if need be."""
    with _compiling(kernel, params):
        return get_batch_prefill_module(kernel, *_prefill_arguments(params, kv_dtype, window))


@contextmanager
def _compiling(kernel: str, params: PlanParams) -> Iterator[None]:
    """A toolkit may pass every check that is made beforehand, and still fail."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            f"FlashInfer could not build its {kernel} for {params.describe()}. Check the CUDA toolkit and the C++ "
            f"compiler, or use the TRITON backend. {type(error).__name__}: {error}"
        ) from error


def _prefill_arguments(params: PlanParams, kv_dtype: torch.dtype, window: bool) -> tuple[object, ...]:
    positions = PosEncodingMode.ALIBI if params.bias == "alibi" else PosEncodingMode.NONE
    dtypes = (params.dtype, kv_dtype, params.dtype, torch.int32)  # of the queries, keys, output and indices
    use_fp16_qk_reduction = False
    options = (positions.value, window, bool(params.soft_cap), use_fp16_qk_reduction)
    return *dtypes, params.head_dim, params.v_head_dim, *options


def plan(kernel: str, module: CompiledModule, staging: torch.Tensor, arguments: dict[str, object]) -> object:
    """Calls the planner of "fa2" or "fa3", with arguments that are named as in its binding."""
    arguments = {**_PLAN_DEFAULTS, **arguments, "page_locked_int_workspace_buffer": staging}
    return module.plan(*[arguments[name] for name in _planner_parameters(kernel)])


def run(
    schedule: Schedule,
    layout: PagedLayout | RaggedLayout,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    logits: Logits,
    overlap: bool,
) -> None:
    """Launches a planned kernel.

    Args:
        schedule: The plan.
        layout: The segments. They may be newer than the plan, if fa2's schedule still holds for them.
        q: The queries.
        k: The keys, as a pool or as tokens.
        v: The values, likewise.
        out: Takes the result.
        lse: Takes the log-sum-exp in base 2, if given.
        logits: The mask, the bias, the cap and the scale.
        overlap: Whether the kernel may start while the one before it finishes.
    """
    if logits.mask is None:
        mask_mode = int(schedule.causal)
        mask_tensors: tuple[torch.Tensor | None, ...] = (None, None)
    else:
        mask_mode = _CUSTOM_MASK
        mask_tensors = logits.mask
    arguments = (
        schedule.workspace,
        schedule.work_list,
        schedule.plan_info,
        q,
        k,
        v,
        *layout,
        out,
        lse,
        mask_mode,
        _NHD,
        schedule.window_left,
        overlap,
        *mask_tensors,
        logits.slopes,
        None,  # These three are for scoring several items against one prefix.
        None,
        None,
        logits.soft_cap,
        logits.scale,
    )
    if isinstance(layout, RaggedLayout):
        schedule.module.ragged_run(*arguments, *_UNUSED_ROPE, 0)
    else:
        fp8_scales = (None, None, None)  # of the queries, keys and values, for FP8 queries
        schedule.module.paged_run(*arguments, *fp8_scales, *_UNUSED_ROPE, 0, 0)


def latent_module(kernel: str, params: PlanParams) -> CompiledModule:
    """Returns what the MLA wrapper calls. That wrapper reads page lists back, and checks each tile in Python."""
    with _compiling(kernel, params):
        return get_batch_mla_module(kernel, *_latent_arguments(params))


def latent_layout(plan_info: Sequence[int]) -> LatentLayout:
    """Reads what the MLA planner has returned."""
    info = dict(zip(_latent_plan_fields(), plan_info, strict=True))
    entry_bytes = torch.int32.itemsize
    starts = [info[f"{name}_offset"] // entry_bytes for name in LatentLayout._fields[:-1]]
    # The items are listed cluster after cluster, and the last of the clusters' bounds is their total.
    return LatentLayout._make([*starts, info["work_indptr_offset"] // entry_bytes + info["num_blks_y"]])


@cache
def _latent_plan_fields() -> tuple[str, ...]:
    source = (FLASHINFER_INCLUDE_DIR / "flashinfer" / "attention" / "scheduler.cuh").read_text()
    (listed,) = re.findall(r"struct MLAPlanInfo \{.*?ToVector\(\) const \{\s*return \{(.*?)\};", source, re.DOTALL)
    return tuple(re.findall(r"\w+", listed))


def _latent_arguments(params: PlanParams) -> tuple[object, ...]:
    rope_dim = params.head_dim - params.v_head_dim
    use_profiler = False
    return params.dtype, params.kv_dtype, params.dtype, torch.int32, params.v_head_dim, rope_dim, use_profiler


def jit_spec(kernel: str, params: PlanParams, window: bool) -> JitSpec:
    """Names the module that FlashInfer loads for "fa2" or "fa3" on such a layer. Its `build` compiles it."""
    if params.latent == "generation":
        return gen_batch_mla_module(kernel, *_latent_arguments(params))
    if kernel == "fa2":
        return _gen_batch_prefill_primary_module(kernel, *_prefill_arguments(params, params.kv_dtype, window))
    return gen_batch_prefill_module(kernel, *_prefill_arguments(params, params.dtype, window))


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
