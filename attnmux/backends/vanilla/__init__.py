"""VANILLA: attention in plain torch, in float32, on any device."""

from attnmux.backends.vanilla.kernel import VanillaKernel
from attnmux.forward.backend import AttentionBackend

__all__ = ["VanillaAttention", "VanillaKernel"]


class VanillaAttention(AttentionBackend):
    """Runs everywhere. It is the backend for CPUs, and the last resort on GPUs.

    The arguments are those of `AttentionBackend`.
    """

    name = "VANILLA"
    kernel = VanillaKernel
    features = frozenset(
        [
            "window",
            "custom mask",
            "key indices",
            "page mask",
            "soft cap",
            "ALiBi",
            "relative bias",
            "FP8 cache",
            "INT8 cache",
            "MLA",
            "separate value size",
            "batch invariance",
        ]
    )
