"""The fastest backend that can run each layer."""

import torch

from attnmux.backends.flashinfer import FlashInferAttention
from attnmux.backends.flashinfer import routes as flashinfer_routes
from attnmux.backends.triton import TritonAttention
from attnmux.backends.triton import routes as triton_routes
from attnmux.backends.vanilla import VanillaAttention
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import Kernel
from attnmux.forward.segments import Group
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step


class _FlashInferAndTriton(AttentionBackend):
    """For layers that both can run: each group of rows gets whichever kernel the cost model finds faster."""

    name = "FLASHINFER+TRITON"
    log2_lse = True
    keeps_route = True

    @classmethod
    def missing(cls) -> list[str]:
        return FlashInferAttention.missing() + TritonAttention.missing()

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        return FlashInferAttention.unsupported(params) + TritonAttention.unsupported(params)

    @classmethod
    def route(cls, group: Group, step: Step, params: PlanParams) -> list[Group]:
        if params.graph and triton_routes.suits_graph(group, params):
            return TritonAttention.route(group, step, params)
        return flashinfer_routes.route_step(group, step, params, rival=triton_routes.offer)

    @classmethod
    def make_kernel(cls, group: Group, params: PlanParams, device: torch.device) -> Kernel:
        owner = TritonAttention if group.kernel.startswith("triton") else FlashInferAttention
        return owner.make_kernel(group, params, device)


class AutoAttention(AttentionBackend):
    """`metadata.explain()` shows what it chose."""

    name = "AUTO"

    @classmethod
    def _candidates(cls, params: PlanParams) -> list[type[AttentionBackend]]:
        fast = [_FlashInferAndTriton, FlashInferAttention, TritonAttention] if params.device_type == "cuda" else []
        return [*(backend for backend in fast if not backend.missing()), VanillaAttention]

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        reasons = {backend.name: backend.unsupported(params) for backend in cls._candidates(params)}
        reasons.pop(_FlashInferAndTriton.name, None)
        return [f"{name}: {', '.join(each)}" for name, each in reasons.items()] if all(reasons.values()) else []

    @classmethod
    def delegate(cls, params: PlanParams) -> type[AttentionBackend]:
        return next(backend for backend in cls._candidates(params) if not backend.unsupported(params))
