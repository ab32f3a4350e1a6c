"""TRITON: attnmux's own paged attention kernel. Triton is imported only once the backend is asked for."""

import importlib.util

import torch

from attnmux.backends.triton.routes import route_step
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import BatchKernel, Kernel
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import (
    NO_GPU,
    gpu_capability,
    gpu_needed,
    interpreting,
    private_name_problems,
    triton_problems,
)


class TritonAttention(AttentionBackend):
    """Runs a layer on a Triton kernel, which takes heads of any size, MLA, float32, biases and 8-bit caches.

    The arguments are those of `AttentionBackend`.
    """

    name = "TRITON"
    log2_lse = True
    keeps_route = True
    features = frozenset(
        {
            "window",
            "custom mask",
            "soft cap",
            "ALiBi",
            "relative bias",
            "FP8 cache",
            "INT8 cache",
            "MLA",
            "separate value size",
            "CUDA graphs",
            "graphs of any batch",
            "batch invariance",
            "key indices",
            "page mask",
        }
    )

    @classmethod
    def missing(cls) -> list[str]:
        """Returns what this machine lacks. If Triton and a GPU are there, it imports Triton to check its version."""
        problems = list(triton_problems())
        if interpreting() and importlib.util.find_spec("triton") is not None:
            problems = []  # The interpreter needs neither a compiler nor a GPU.
        elif gpu_capability() < (8, 0):
            problems.append(gpu_needed("8.0 or later"))
        return problems or list(private_name_problems("Triton", "attnmux.ops.kernels.private"))

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        """Returns the reasons to refuse a layer, beyond a feature that is not listed.

        Args:
            params: The static facts of the layer.
        """
        reasons = []
        has_fp8_cache = params.kv_dtype == torch.float8_e4m3fn
        if params.any_batch and cls._runs_its_own_way():
            reasons.append("its own route or kernels cannot serve a graph that takes any batch")
        if params.device_type != "cuda":
            if not interpreting():
                reasons.append("it needs tensors on a GPU")
            elif has_fp8_cache or params.dtype == torch.bfloat16:
                reasons.append("Triton's interpreter has neither bfloat16 nor FP8")
        if has_fp8_cache and NO_GPU < gpu_capability() < (8, 9):
            reasons.append("an FP8 cache needs compute capability 8.9")
        return reasons

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        """Returns the launches for a group of a step: one for each size of tile, with long rows split by keys.

        Args:
            group: Segments that the queries see.
            step: The step that is being planned.
            params: The static facts of the layer.
        """
        # A graph that runs group by group cannot gain the launch for a prefix.
        return route_step(group, step, params, may_share=not params.graph)

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        """Returns a kernel for one kind of launch.

        Args:
            group: One of the groups that `route` returned.
            params: The static facts of the layer.
            device: The device of its tensors.
        """
        from attnmux.backends.triton.group_kernel import TritonKernel

        return TritonKernel(params, device)

    @classmethod
    def make_batch_kernel(cls, params: PlanParams, device: torch.device) -> BatchKernel | None:
        """Returns the kernel that runs whole steps under a graph, and otherwise None.

        Args:
            params: The static facts of the layer.
            device: The device of its tensors.
        """
        if not params.graph or cls._runs_its_own_way():
            return super().make_batch_kernel(params, device)
        from attnmux.backends.triton.batch_kernel import TritonBatchKernel

        return TritonBatchKernel(params, device)

    @classmethod
    def _runs_its_own_way(cls) -> bool:
        """Whether a subclass has replaced the route or the kernels, which TRITON's batch kernel would bypass."""
        owner = next(base for base in cls.__mro__ if vars(base).keys() & {"route", "make_kernel", "batch_kernel"})
        return owner is not TritonAttention
