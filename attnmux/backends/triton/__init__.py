"""Our own paged attention kernel, for what FlashInfer cannot do, and for the batches where it is faster."""

import torch

from attnmux.backends.triton.routes import route_step
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import Kernel
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import gpu_capability, has_triton, interpreting


class TritonAttention(AttentionBackend):
    name = "TRITON"
    log2_lse = True
    keeps_route = True
    features = frozenset(
        [
            *("window", "custom mask", "soft cap", "ALiBi", "relative bias"),
            *("FP8 cache", "INT8 cache", "CUDA graphs", "batch invariance"),
        ]
    )

    @classmethod
    def missing(cls) -> list[str]:
        checks = {
            "Triton is not installed (pip install triton; CUDA builds of torch bring it)": not has_triton(),
            "it needs an NVIDIA GPU of compute capability 8.0 or later": gpu_capability() < (8, 0)
            and not interpreting(),
        }
        return [problem for problem, found in checks.items() if found]

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        fp8, on_gpu = params.kv_dtype == torch.float8_e4m3fn, params.device_type == "cuda"
        checks = {
            f"it takes head sizes up to 256, got {params.head_dim}": params.head_dim > 256 and not params.latent,
            "it needs tensors on a GPU": not on_gpu and not interpreting(),
            "Triton's interpreter has neither bfloat16 nor FP8": not on_gpu
            and interpreting()
            and (fp8 or params.dtype == torch.bfloat16),
            "an FP8 cache needs compute capability 8.9": fp8 and (0, 0) < gpu_capability() < (8, 9),
        }
        return [reason for reason, found in checks.items() if found]

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        return route_step(group, step, params)

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        from attnmux.backends.triton.launcher import TritonKernel

        return TritonKernel(params, device)
