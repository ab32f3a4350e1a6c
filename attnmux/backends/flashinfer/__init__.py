"""FlashInfer's kernels, chosen for each batch. The library itself is imported by the first plan."""

import importlib.util
import os
import shutil
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from attnmux.backends.flashinfer.routes import route_step
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import Kernel
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import gpu_capability, has_triton

_HEAD_SIZES = (64, 128, 256)


class FlashInferAttention(AttentionBackend):
    name = "FLASHINFER"
    log2_lse = True
    keeps_route = True
    features = frozenset(["window", "custom mask", "soft cap", "ALiBi", "FP8 cache", "MLA", "CUDA graphs"])

    @classmethod
    def missing(cls) -> list[str]:
        gpu = [] if gpu_capability() >= (8, 0) else ["it needs an NVIDIA GPU of compute capability 8.0 or later"]
        return gpu + list(_missing_software())

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        sizes, alibi = (params.head_dim, params.v_head_dim), params.bias == "alibi"
        checks = {
            "it needs tensors on a GPU": params.device_type != "cuda",
            "it has no float32 kernels": params.dtype == torch.float32,
            f"it takes head sizes {_HEAD_SIZES}, got {params.head_dim}": not params.latent
            and params.head_dim not in _HEAD_SIZES,
            f"its MLA takes key and value sizes 192/128 and 576/512, got {sizes}": params.latent
            and sizes != ((192, 128) if params.latent == "context" else (576, 512)),
            "its ALiBi scales the logits twice with a soft cap": alibi and params.soft_cap,
            "its ALiBi has no two-sided window": alibi and params.window and params.mask == "full",
            "its windows end at the query, which Star's anchor and other ranks' keys don't": params.star
            and params.window
            and params.mask != "custom",
        }
        if params.latent == "generation":
            checks["its MLA generation has no window, soft cap, bias or custom mask"] = bool(
                params.window or params.soft_cap or params.bias or params.mask == "custom"
            )
            checks["its FP8 latent cache needs bfloat16 queries and a Hopper GPU"] = params.quantized and (
                params.dtype != torch.bfloat16 or gpu_capability()[0] not in (0, 9)
            )
        return [reason for reason, found in checks.items() if found]

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        return route_step(group, step, params)

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        from attnmux.backends.flashinfer.mla import LatentKernel
        from attnmux.backends.flashinfer.wrappers import PagedKernel, RaggedKernel

        if group.kernel == "mla":
            return LatentKernel(params, device)
        return (PagedKernel if group.source == "pages" else RaggedKernel)(params, device, group.kernel)


@cache
def _missing_software() -> tuple[str, ...]:
    """Found without importing FlashInfer, which takes seconds."""
    spec = importlib.util.find_spec("flashinfer")
    if spec is None or spec.origin is None:
        return (
            'FlashInfer is not installed (pip install "flashinfer-python>=0.7.6.post1,<0.8", our flashinfer extra)',
        )
    try:
        version = metadata.version("flashinfer-python")
    except metadata.PackageNotFoundError:
        version = "0.7.6"  # a source tree: nothing to go by
    patch = version.split("+")[0].split(".")[2:3]
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    nvcc = shutil.which(os.environ.get("FLASHINFER_NVCC", "nvcc")) or (toolkit / "bin" / "nvcc").exists()
    prebuilt = importlib.util.find_spec("flashinfer_jit_cache") or any(Path(spec.origin).parent.glob("data/aot/*/*.so"))
    checks = {
        f"it needs flashinfer-python from 0.7.6.post1 and below 0.8, found {version}": not version.startswith("0.7.")
        or patch in [[str(older)] for older in range(6)],
        "it needs nvcc (install the CUDA toolkit, or set CUDA_HOME) or prebuilt kernels (flashinfer-jit-cache)": not (
            nvcc or prebuilt
        ),
        "it needs Triton (pip install triton; CUDA builds of torch bring it)": not has_triton(),
    }
    return tuple(problem for problem, found in checks.items() if found)
