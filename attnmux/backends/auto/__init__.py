"""AUTO: each layer runs on the first backend, in a fixed order, that is available and can run it."""

import logging
from functools import cache

from attnmux.backends.flashinfer import FlashInferAttention
from attnmux.backends.hopper import HopperAttention
from attnmux.backends.triton import TritonAttention
from attnmux.backends.vanilla import VanillaAttention
from attnmux.forward.backend import AttentionBackend
from attnmux.metadata.params import PlanParams

logger = logging.getLogger(__name__)

# The fastest comes first.
_GPU_ORDER: tuple[type[AttentionBackend], ...] = (
    HopperAttention,
    FlashInferAttention,
    TritonAttention,
    VanillaAttention,
)
_CPU_ORDER: tuple[type[AttentionBackend], ...] = (VanillaAttention,)


class AutoAttention(AttentionBackend):
    """Runs a layer on the first of HOPPER, FLASHINFER, TRITON and VANILLA that is available and can run it.

    On a CPU that is always VANILLA. `metadata.explain()` shows the choice, and the `attnmux` logger says at level INFO
    why a faster backend was not available. The arguments are those of `AttentionBackend`.
    """

    name = "AUTO"

    @classmethod
    def unsupported(cls, params: PlanParams) -> list[str]:
        """Says why no available backend can run such a layer.

        Args:
            params: The layer and the call.

        Returns:
            An empty list if one of them can run the layer. Otherwise the reasons of each available backend, and what
            this machine lacks for those that could.
        """
        refusals: list[str] = []
        # Asking whether a backend is available may import its library, so the plainest one is asked first.
        for backend in reversed(_order(params)):
            reasons = backend.unsupported(params)
            if not reasons:
                missing = backend.missing_for(params)
                if not missing:
                    return []
                refusals.insert(0, f"{backend.name} could, but not here: {', '.join(missing)}")
            elif not backend.missing():
                refusals.insert(0, f"{backend.name}: {', '.join(reasons)}")
        return refusals

    @classmethod
    def delegate(cls, params: PlanParams) -> type[AttentionBackend]:
        """Returns the first backend that can run a layer here.

        Args:
            params: The layer and the call, for which `unsupported` must have found no reason.
        """
        for backend in _order(params):
            if backend.unsupported(params):
                continue
            missing = backend.missing_for(params)
            if not missing:
                return backend
            _log_once(f"AUTO passes over {backend.name}: {'; '.join(missing)}")
        raise AssertionError("a layer that no backend can run is refused before one is chosen")


def gpu_candidates() -> dict[str, list[str]]:
    """Returns what this machine lacks for each backend that AUTO would try on a GPU, the fastest first."""
    return {backend.name: backend.missing() for backend in _GPU_ORDER}


def _order(params: PlanParams) -> tuple[type[AttentionBackend], ...]:
    if params.device_type == "cuda":
        return _GPU_ORDER
    return _CPU_ORDER


@cache
def _log_once(message: str) -> None:
    logger.info("%s", message)
