"""FLASHINFER: FlashInfer's kernels, chosen for each batch. The library is imported only once it is asked for.

Throughout this package, fa2 and fa3 are FlashInfer's names for its FlashAttention-2 and FlashAttention-3 kernels.
"""

import torch

from attnmux.backends.flashinfer.installation import compiler_problems, has_prebuilt_kernels, missing_software
from attnmux.backends.flashinfer.routes import route_step
from attnmux.backends.flashinfer.variants import may_be_hopper, variants_of
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import Kernel
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.dispatch import gpu_capability, gpu_needed, private_name_problems

_HEAD_SIZES = (64, 128, 256)
_MLA_SIZES = {"context": (192, 128), "generation": (576, 512)}  # of a key and a value


class FlashInferAttention(AttentionBackend):
    """Runs a layer on FlashInfer, with its kernels and splits chosen by a cost model of each step's lengths.

    The arguments are those of `AttentionBackend`.
    """

    name = "FLASHINFER"
    log2_lse = True
    keeps_route = True
    features = frozenset(
        {"window", "custom mask", "soft cap", "ALiBi", "FP8 cache", "MLA", "CUDA graphs", "key indices"}
    )

    @classmethod
    def missing(cls) -> list[str]:
        """Returns what this machine lacks. If all else is there, it imports FlashInfer to check its private names."""
        problems = []
        if gpu_capability() < (8, 0):
            problems.append(gpu_needed("8.0 or later"))
        problems += missing_software()
        return problems or list(private_name_problems("FlashInfer", "attnmux.backends.flashinfer.private"))

    @classmethod
    def missing_for(cls, params: PlanParams) -> list[str]:
        """Returns what this machine lacks for one layer. Without a compiler, all its kernels must be prebuilt.

        Args:
            params: The static facts of the layer.
        """
        problems = cls.missing()
        if problems or not (has_prebuilt_kernels() and compiler_problems()):
            return problems
        from attnmux.backends.flashinfer.private import jit_spec

        variants = variants_of(params, may_be_hopper(gpu_capability()))
        absent = [f"{each.kernel} for {each.describe()}" for each in variants if not jit_spec(*each).is_aot]
        if not absent:
            return []
        return [f"its prebuilt kernels lack {' and '.join(absent)}", *compiler_problems()]

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        """Returns the reasons to refuse a layer, beyond a feature that is not listed.

        Args:
            params: The static facts of the layer.
        """
        reasons = []
        if params.device_type != "cuda":
            reasons.append("it needs tensors on a GPU")
        if params.dtype == torch.float32:
            reasons.append("it has no float32 kernels")

        sizes = (params.head_dim, params.v_head_dim)
        if not params.latent and params.head_dim not in _HEAD_SIZES:
            reasons.append(f"it takes head sizes {_HEAD_SIZES}, got {params.head_dim}")
        if params.latent and sizes != _MLA_SIZES[params.latent]:
            reasons.append(f"its MLA takes key and value sizes 192/128 and 576/512, got {sizes}")

        if params.bias == "alibi" and params.soft_cap:
            reasons.append("its ALiBi scales the logits twice with a soft cap")
        if params.bias == "alibi" and params.window and params.mask == "full":
            reasons.append("its ALiBi has no two-sided window")
        if params.star and params.window and params.mask != "custom":
            reasons.append("its windows end at the query, which Star's anchor and other ranks' keys don't")
        if params.key_block and (params.latent != "generation" or params.key_block > 1):
            reasons.append("it takes key_indices only in MLA's generation phase, with a key_block of 1")
        if params.latent == "generation":
            reasons += _mla_generation_limits(params)
        return reasons

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        """Returns the launches for a group of a step, each with the kernel that is estimated to be the fastest.

        Args:
            group: Segments that the queries see.
            step: The step that is being planned.
            params: The static facts of the layer.
        """
        return route_step(group, step, params)

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        """Returns a kernel for one kind of launch.

        Args:
            group: One of the groups that `route` returned.
            params: The static facts of the layer.
            device: The device of its tensors.
        """
        from attnmux.backends.flashinfer.kernels import PagedKernel, RaggedKernel
        from attnmux.backends.flashinfer.mla import IndexedLatentKernel, LatentKernel

        if group.kernel == "mla" and params.key_block:
            return IndexedLatentKernel(params, device)
        if group.kernel == "mla":
            return LatentKernel(params, device)
        if group.source == "pages":
            return PagedKernel(params, device, group.kernel)
        return RaggedKernel(params, device, group.kernel)


def _mla_generation_limits(params: PlanParams) -> list[str]:
    reasons = []
    if params.window or params.soft_cap or params.bias or params.mask == "custom":
        reasons.append("its MLA generation has no window, soft cap, bias or custom mask")
    if params.quantized and (params.dtype != torch.bfloat16 or not may_be_hopper(gpu_capability())):
        reasons.append("its FP8 latent cache needs bfloat16 queries and a Hopper GPU")
    return reasons
