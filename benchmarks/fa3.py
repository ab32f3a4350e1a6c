"""FlashAttention-3 as vLLM builds it, called as engines call it: the peer that attnmux must beat."""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attnmux.arrays import indptr
from attnmux.ops.write import appender
from benchmarks.case import Case, Run

PATH_VARIABLE = "ATTNMUX_FA3_LIBRARY"
# vLLM allows 32 splits in a batch that its graphs could hold. SGLang passes 0, which lets the library choose.
SPLITS = (32, 0)
MOST_TOKENS_TO_SPLIT = 512


@cache
def library() -> Any:
    """The operators of the binary at `$ATTNMUX_FA3_LIBRARY`, or of an installed vLLM. None if there is neither."""
    path = os.environ.get(PATH_VARIABLE) or _installed_binary()
    if path is None:
        return None
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # The binary uses the driver without linking to it.
    torch.ops.load_library(path)
    return torch.ops._vllm_fa3_C


def _installed_binary() -> str | None:
    vllm = importlib.util.find_spec("vllm")
    if vllm is None or vllm.origin is None:
        return None
    return next(map(str, Path(vllm.origin).parent.rglob("_vllm_fa3_C*.so")), None)


def fa3_runs(case: Case) -> dict[str, Run]:
    """One run for each setting of the splits that applies, or none if the library is absent."""
    if library() is None:
        return {}
    settings = SPLITS if len(case.q) <= MOST_TOKENS_TO_SPLIT else (0,)
    return {f"FA3/{splits}": _run(case, splits) for splits in settings}


def with_best_fa3(times: dict[str, float]) -> dict[str, float]:
    """Replaces the times of `fa3_runs` by the best of them."""
    merged: dict[str, float] = {}
    for name, time in times.items():
        column = name.partition("/")[0] if name.startswith("FA3/") else name
        merged[column] = min(time, merged.get(column, time))
    return merged


def scheduled(
    q: torch.Tensor,
    *,
    kv_heads: int,
    page_size: int,
    window: int | None = None,
    **given: Any,
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]:
    """Makes a step's schedule, as an engine does once for all layers. `given` goes by the library's own names.

    Returns:
        A function of a layer's key pool, its value pool, and the tensor for its output.
    """
    _, heads, head_dim = q.shape
    given |= {
        "is_causal": True,
        "window_size_left": window - 1 if window else -1,
        "window_size_right": 0 if window else -1,
        "sm_margin": 0,
    }
    shape = {
        "batch_size": len(given["seqused_k"]),
        "num_heads": heads,
        "num_heads_k": kv_heads,
        "headdim": head_dim,
        "headdim_v": head_dim,
        "qkv_dtype": q.dtype,
        "page_size": page_size,
        "max_seqlen_k_new": 0,
        "has_softcap": False,
    }
    make_schedule = library().get_scheduler_metadata
    given |= {
        "scheduler_metadata": make_schedule(*_arguments(make_schedule, given | shape)),
        "softmax_scale": head_dim**-0.5,
        "softcap": 0.0,
        "is_rotary_interleaved": False,
        "cp_world_size": 1,
        "cp_rank": 0,
    }
    forward = library().fwd.default
    after_out = _arguments(library().fwd, given)[7:]
    return lambda k_pool, v_pool, out: forward(q, k_pool, v_pool, None, None, None, out, *after_out)


def _run(case: Case, splits: int) -> Run:
    """The cache write is attnmux's own kernel."""
    w = case.workload
    q = case.q
    descale = None
    if w.kv_dtype == torch.float8_e4m3fn:  # It multiplies in FP8, and gets its queries converted for free.
        q = q.to(w.kv_dtype)
        descale = torch.ones(len(case.new), w.kv_heads, device="cuda")
    batch = {
        "kv_heads": w.kv_heads,
        "page_size": w.page_size,
        "window": w.window,
        "page_table": case.device_table(),
        "cu_seqlens_q": _on_device(indptr(case.new)),
        "seqused_k": _on_device(case.totals),
        "max_seqlen_q": int(case.new.max()),
        "max_seqlen_k": int(case.totals.max()),
        "num_splits": splits,
        "s_aux": case.sinks,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale),
    }
    attend = scheduled(q, **batch)
    slots = torch.from_numpy(case.slots()).cuda()
    pools = list(zip(case.k_pools, case.v_pools, strict=True))
    writers = [appender(k_pool, v_pool, 1.0, 1.0) for k_pool, v_pool in pools]

    def layer(i: int) -> torch.Tensor:
        writers[i](case.k, case.v, slots)
        out = torch.empty_like(case.q)
        attend(*pools[i], out)
        return out

    return lambda: [layer(i) for i in range(case.num_layers)]


def _arguments(operator: Any, given: dict[str, Any]) -> list[Any]:
    """An operator's arguments in order, with None for each that is not given."""
    return [given.get(argument.name) for argument in operator.default._schema.arguments]


def _on_device(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32)).cuda()
