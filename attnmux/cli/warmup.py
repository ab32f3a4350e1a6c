"""Compile the FlashInfer kernels that a model needs, so that its first request doesn't wait for them."""

import argparse
import importlib.util
import os
import re
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnmux import BackendUnavailableError, FlashInferAttention, InvalidInputError, PlanParams
from attnmux.cli.terminal import Progress, table
from attnmux.configs.model import AttentionShapes, attention_shapes
from attnmux.ops.dispatch import gpu_capability

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Variant(NamedTuple):
    """The arguments of `jit_spec`."""

    kernel: str
    params: PlanParams
    window: bool

    def describe(self) -> str:
        params = self.params
        size = f"MLA {params.latent}" if params.latent else f"head size {params.head_dim}"
        options = {
            "FP8 cache": params.quantized,
            "window": self.window,
            "soft cap": params.soft_cap,
            "ALiBi": params.bias,
        }
        return ", ".join([size, str(params.dtype).removeprefix("torch."), *filter(options.get, options)])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a config.json, its folder, or a name on the Hugging Face Hub")
    parser.add_argument("--dtype", choices=list(_DTYPES), help="default: the model's if it has 16 bits, else bfloat16")
    parser.add_argument("--fp8-cache", action="store_true", help="for an FP8 KV cache")
    parser.add_argument("--jobs", type=int, default=4, metavar="N", help="kernels to compile at once (default: 4)")
    parser.add_argument("--dry-run", action="store_true", help="only list them; without a GPU, as for an H100")


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.jobs < 1:
        raise InvalidInputError(f"--jobs must be at least 1, got {args.jobs}")
    if not args.dry_run and (missing := FlashInferAttention.missing()):
        raise BackendUnavailableError(f"FLASHINFER cannot run here: {'; '.join(missing)}. --dry-run lists the kernels")
    shapes = attention_shapes(_find_config(args.model))
    own = shapes.dtype if shapes.dtype in (torch.float16, torch.bfloat16) else None
    layers = _layers(shapes, _DTYPES.get(args.dtype) or own or torch.bfloat16, args.fp8_cache)
    refusals = {params: FlashInferAttention.unsupported(params) for params in layers}
    hopper = gpu_capability()[0] in (0, 9)
    variants = dict.fromkeys(each for params in layers if not refusals[params] for each in _variants(params, hopper))
    kernels, pending = [], []
    for variant in variants:
        spec = _spec(variant)
        status = "unknown" if spec is None else "cached" if spec.is_compiled else "missing"
        name = None if spec is None else spec.name
        kernels.append({"kernel": variant.kernel, "variant": variant.describe(), "module": name, "status": status})
        if status == "missing" and not args.dry_run:
            pending.append((spec, kernels[-1]))
    _compile(pending, args.jobs)
    return {
        "ok": all(kernel["status"] != "failed" for kernel in kernels),
        "model": args.model,
        "kernels": kernels,
        "refused": list(dict.fromkeys(reason for reasons in refusals.values() for reason in reasons)),
    }


def render(report: dict[str, Any]) -> str:
    kernels = report["kernels"]
    rows = [
        (each["kernel"], each["variant"], each["status"] + (f" in {each['seconds']} s" if "seconds" in each else ""))
        for each in kernels
    ]
    lines = [table([("kernel", "variant", "status"), *rows]) if rows else "There is nothing to compile."]
    lines += [f"\n{each['module']}\n{textwrap.indent(each['error'], '  ')}" for each in kernels if "error" in each]
    if report["refused"]:
        lines.append(f"AUTO gives another backend the layers that FLASHINFER refuses: {'; '.join(report['refused'])}.")
    return "\n".join(lines)


def _find_config(model: str) -> str:
    if os.path.exists(model) or model.endswith(".json") or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
        return model
    if importlib.util.find_spec("huggingface_hub") is None:
        raise InvalidInputError(f"{model} is no file or folder, and a hub name needs `pip install huggingface_hub`")
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, "config.json")
    except Exception as error:  # its errors share no base
        raise InvalidInputError(f"{model} is no file or folder, and the hub gave no config.json: {error}") from None


def _layers(shapes: AttentionShapes, dtype: torch.dtype, fp8: bool) -> list[PlanParams]:
    layer = PlanParams(
        backend=FlashInferAttention,
        num_heads=shapes.num_heads,
        num_kv_heads=shapes.num_kv_heads,
        head_dim=shapes.head_dim,
        v_head_dim=shapes.head_dim,
        scale=1.0,
        dtype=dtype,
        kv_dtype=torch.float8_e4m3fn if fp8 else dtype,
        soft_cap=shapes.logits_soft_cap,
        bias="alibi" if shapes.alibi else None,
    )
    phases = [layer]
    if shapes.mla:
        rank, rope, value = (shapes.mla[name] or 0 for name in ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim"))
        phases = [
            replace(layer, latent="context", v_head_dim=value, kv_dtype=dtype),
            replace(layer, latent="generation", num_kv_heads=1, head_dim=rank + rope, v_head_dim=rank),
        ]
    return [replace(phase, window=window) for phase in phases for window in shapes.windows]


def _variants(layer: PlanParams, hopper: bool) -> list[Variant]:
    params = replace(layer, window=None)  # a kernel knows only whether there is one
    if params.latent == "generation":
        return [Variant("fa3" if hopper else "fa2", params, False)]
    kernels = {"fa2": params}
    if hopper and not params.bias:
        kernels["fa3"] = replace(params, kv_dtype=params.dtype)  # it reads an FP8 cache through a dequantised copy
    # A windowed layer needs both kinds, since the router drops a window that hides nothing.
    windows = (False, True) if layer.window else (False,)
    return [Variant(kernel, each, window) for kernel, each in kernels.items() for window in windows]


def _spec(variant: Variant) -> Any:
    """None if FlashInfer is not installed, which only a dry run allows."""
    if importlib.util.find_spec("flashinfer") is None:
        return None
    if gpu_capability() == (0, 0):
        os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    from attnmux.backends.flashinfer.private import jit_spec

    return jit_spec(*variant)


def _compile(pending: list[tuple[Any, dict[str, Any]]], jobs: int) -> None:
    pool = ThreadPoolExecutor(jobs)
    try:
        with Progress(len(pending)) as progress:
            futures = [pool.submit(_build, *each) for each in pending]
            if futures:
                progress.show(0, "compiling, which can take minutes")
            for done, _ in enumerate(as_completed(futures), 1):
                progress.show(done, "finished")
    finally:
        pool.shutdown(cancel_futures=True)


def _build(spec: Any, kernel: dict[str, Any]) -> None:
    start = time.perf_counter()
    try:
        spec.build(need_lock=True)  # a server may be compiling the same module
        kernel["status"] = "compiled"
    except Exception as error:
        kernel.update(status="failed", error=f"{type(error).__name__}: {error}")
    kernel["seconds"] = round(time.perf_counter() - start)
