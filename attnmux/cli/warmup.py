"""Compile the FlashInfer kernels that a model needs, so that its first request doesn't wait for them."""

import argparse
import importlib.util
import os
import re
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, Literal, NotRequired, Protocol, TypedDict

import torch

from attnmux.backends.flashinfer import FlashInferAttention
from attnmux.backends.flashinfer.installation import compiler_problems
from attnmux.backends.flashinfer.variants import Variant, may_be_hopper, variants_of
from attnmux.cli.terminal import Progress, table
from attnmux.configs.model import AttentionShapes, attention_shapes
from attnmux.configs.observed import with_transformers_defaults
from attnmux.configs.reader import load_config
from attnmux.errors import BackendUnavailableError, InvalidInputError
from attnmux.metadata.params import PlanParams
from attnmux.ops.dispatch import NO_GPU, gpu_capability

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class _Spec(Protocol):
    """FlashInfer's description of a module."""

    name: str
    is_compiled: bool

    def build(self, need_lock: bool) -> None: ...


class _Entry(TypedDict):
    """What the report says about one variant."""

    kernel: str
    variant: str
    module: str | None
    status: Literal["unknown", "cached", "missing", "compiled", "failed"]
    seconds: NotRequired[int]
    error: NotRequired[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to its parser."""
    parser.add_argument("model", metavar="MODEL", help="a config.json, its folder, or a name on the Hugging Face Hub")
    parser.add_argument("--dtype", choices=list(_DTYPES), help="default: the model's if it has 16 bits, else bfloat16")
    parser.add_argument("--fp8-cache", action="store_true", help="for an FP8 KV cache")
    parser.add_argument("--jobs", type=int, default=4, metavar="N", help="kernels to compile at once (default: 4)")
    parser.add_argument("--dry-run", action="store_true", help="only list them; without a GPU, as for an H100")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Compiles the modules that are missing, unless it is a dry run.

    Args:
        args: The parsed arguments.

    Returns:
        The report that `--json` prints.

    Raises:
        InvalidInputError: An argument is wrong, or the model's configuration cannot be read.
        BackendUnavailableError: FLASHINFER cannot run here or cannot compile what is missing, and it is no dry run.
    """
    if args.jobs < 1:
        raise InvalidInputError(f"--jobs must be at least 1, got {args.jobs}")
    missing = [] if args.dry_run else FlashInferAttention.missing()
    if missing:
        raise BackendUnavailableError(f"FLASHINFER cannot run here: {'; '.join(missing)}. --dry-run lists the kernels")

    shapes = _read_shapes(_find_config(args.model))
    variants: list[Variant] = []
    refusals: list[str] = []
    for layer in _layers(shapes, _dtype(args.dtype, shapes), args.fp8_cache):
        reasons = FlashInferAttention.unsupported(layer)
        refusals += reasons
        if not reasons:
            variants += variants_of(layer, hopper=may_be_hopper(gpu_capability()))

    entries = []
    to_build = []
    for variant in dict.fromkeys(variants):
        spec = _spec(variant)
        entry = _entry(variant, spec)
        entries.append(entry)
        if spec is not None and entry["status"] == "missing" and not args.dry_run:
            to_build.append((spec, entry))
    if to_build and compiler_problems():
        raise BackendUnavailableError(f"FLASHINFER cannot compile here: {'; '.join(compiler_problems())}")
    _build_all(to_build, args.jobs)
    return {
        "ok": all(entry["status"] != "failed" for entry in entries),
        "model": args.model,
        "kernels": entries,
        "refused": list(dict.fromkeys(refusals)),
    }


def render(report: dict[str, Any]) -> str:
    """Returns the report of `run` as text."""
    entries: list[_Entry] = report["kernels"]
    cells = [("kernel", "variant", "status")]
    for entry in entries:
        status: str = entry["status"]
        if "seconds" in entry:
            status += f" in {entry['seconds']} s"
        cells.append((entry["kernel"], entry["variant"], status))

    lines = [table(cells) if entries else "There is nothing to compile."]
    for entry in entries:
        if "error" in entry:
            lines.append(f"\n{entry['module']}\n{textwrap.indent(entry['error'], '  ')}")
    if report["refused"]:
        lines.append(f"AUTO gives another backend the layers that FLASHINFER refuses: {'; '.join(report['refused'])}.")
    return "\n".join(lines)


def _find_config(model: str) -> str:
    """Returns a path as it is, and downloads the config.json of a name on the hub."""
    if os.path.exists(model) or model.endswith(".json") or not _HUB_NAME.fullmatch(model):
        return model
    if importlib.util.find_spec("huggingface_hub") is None:
        raise InvalidInputError(f"{model} is no file or folder, and a hub name needs `pip install huggingface_hub`")
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, "config.json")
    except Exception as error:  # Its errors have no common base class.
        raise InvalidInputError(f"{model} is no file or folder, and the hub gave no config.json: {error}") from None


def _read_shapes(path: str) -> AttentionShapes:
    """A multimodal model's file often leaves its language model's sizes to the defaults in Transformers."""
    config = load_config(path)
    try:
        return attention_shapes(config)
    except InvalidInputError:
        completed = with_transformers_defaults(config)
        if completed is None:
            raise
    return attention_shapes(completed)


def _dtype(asked: str | None, shapes: AttentionShapes) -> torch.dtype:
    if asked is not None:
        return _DTYPES[asked]
    if shapes.dtype == torch.float16:
        return torch.float16
    return torch.bfloat16


def _layers(shapes: AttentionShapes, dtype: torch.dtype, fp8_cache: bool) -> list[PlanParams]:
    """Returns the model's kinds of layer. With MLA each has two, one for each phase."""
    layers = []
    for shape in shapes.layers:
        layer = PlanParams(
            backend=FlashInferAttention,
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            v_head_dim=shape.v_head_dim,
            window=shape.window,
            scale=1.0,
            dtype=dtype,
            kv_dtype=torch.float8_e4m3fn if fp8_cache else dtype,
            soft_cap=shapes.logits_soft_cap,
            bias="alibi" if shapes.alibi else None,
        )
        if not shapes.mla:
            layers.append(layer)
            continue
        latent_dim = shapes.mla["kv_lora_rank"] or 0
        entry_dim = latent_dim + (shapes.mla["qk_rope_head_dim"] or 0)
        layers.append(replace(layer, latent="context", kv_dtype=dtype))
        layers.append(replace(layer, latent="generation", num_kv_heads=1, head_dim=entry_dim, v_head_dim=latent_dim))
    return layers


def _spec(variant: Variant) -> _Spec | None:
    """Returns None if FlashInfer is not installed, which only a dry run allows."""
    if importlib.util.find_spec("flashinfer") is None:
        return None
    if gpu_capability() == NO_GPU:
        os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    from attnmux.backends.flashinfer.private import jit_spec

    spec: _Spec = jit_spec(variant.kernel, variant.params, variant.window)
    return spec


def _entry(variant: Variant, spec: _Spec | None) -> _Entry:
    entry = _Entry(kernel=variant.kernel, variant=variant.describe(), module=None, status="unknown")
    if spec is not None:
        entry["module"] = spec.name
        entry["status"] = "cached" if spec.is_compiled else "missing"
    return entry


def _build_all(to_build: list[tuple[_Spec, _Entry]], jobs: int) -> None:
    threads = ThreadPoolExecutor(jobs)
    try:
        with Progress(len(to_build)) as progress:
            builds = [threads.submit(_build, spec, entry) for spec, entry in to_build]
            if builds:
                progress.show(0, "compiling, which can take minutes")
            for done, _ in enumerate(as_completed(builds), 1):
                progress.show(done, "finished")
    finally:
        threads.shutdown(cancel_futures=True)


def _build(spec: _Spec, entry: _Entry) -> None:
    """Compiles a module, and notes the outcome in its entry."""
    start = time.perf_counter()
    try:
        spec.build(need_lock=True)  # A server may be compiling the same module.
        entry["status"] = "compiled"
    except Exception as error:
        entry["status"] = "failed"
        entry["error"] = f"{type(error).__name__}: {error}"
    entry["seconds"] = round(time.perf_counter() - start)
