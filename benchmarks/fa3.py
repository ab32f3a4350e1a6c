"""FlashAttention-3 as vLLM builds it, called as engines call it: the peer that attnmux must beat."""

import ctypes
import importlib.util
import os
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
_SPLITS = (32, 0)
_MOST_TOKENS_TO_SPLIT = 512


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
    settings = _SPLITS if len(case.q) <= _MOST_TOKENS_TO_SPLIT else (0,)
    return {f"FA3/{splits}": _run(case, splits) for splits in settings}


def with_best_fa3(times: dict[str, float]) -> dict[str, float]:
    """Replaces the times of `fa3_runs` by the best of them."""
    merged: dict[str, float] = {}
    for name, time in times.items():
        column = name.partition("/")[0] if name.startswith("FA3/") else name
        merged[column] = min(time, merged.get(column, time))
    return merged


def _run(case: Case, splits: int) -> Run:
    """The schedule is made once, as an engine makes it once for all layers. The cache write is attnmux's own kernel."""
    w = case.workload
    q = case.q
    descale = None
    if w.kv_dtype == torch.float8_e4m3fn:  # It multiplies in FP8, and gets its queries converted for free.
        q = q.to(w.kv_dtype)
        descale = torch.ones(len(case.new), w.kv_heads, device="cuda")
    batch = {
        "cu_seqlens_q": _on_device(indptr(case.new)),
        "seqused_k": _on_device(case.totals),
        "max_seqlen_q": int(case.new.max()),
        "max_seqlen_k": int(case.totals.max()),
        "is_causal": True,
        "window_size_left": w.window - 1 if w.window else -1,
        "window_size_right": 0 if w.window else -1,
        "num_splits": splits,
        "sm_margin": 0,
    }
    schedule = _call(
        library().get_scheduler_metadata,
        **batch,
        batch_size=len(case.new),
        num_heads=w.heads,
        num_heads_k=w.kv_heads,
        headdim=w.head_dim,
        headdim_v=w.head_dim,
        qkv_dtype=q.dtype,
        page_size=w.page_size,
        max_seqlen_k_new=0,
        has_softcap=False,
    )
    options = {
        "page_table": case.device_table(),
        "scheduler_metadata": schedule,
        "softmax_scale": w.head_dim**-0.5,
        "softcap": 0.0,
        "is_rotary_interleaved": False,
        "s_aux": case.sinks,
        "cp_world_size": 1,
        "cp_rank": 0,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"], descale),
    }
    slots = torch.from_numpy(case.slots()).cuda()
    pools = list(zip(case.k_pools, case.v_pools, strict=True))
    writers = [appender(k_pool, v_pool, 1.0, 1.0) for k_pool, v_pool in pools]

    def layer(i: int) -> torch.Tensor:
        writers[i](case.k, case.v, slots)
        out = torch.empty_like(case.q)
        _call(library().fwd, q=q, k=pools[i][0], v=pools[i][1], out=out, **batch, **options)
        return out

    return lambda: [layer(i) for i in range(case.num_layers)]


def _call(operator: Any, **given: Any) -> Any:
    """Calls an operator with None for each argument that is not given."""
    return operator(*(given.get(argument.name) for argument in operator.default._schema.arguments))


def _on_device(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32)).cuda()
