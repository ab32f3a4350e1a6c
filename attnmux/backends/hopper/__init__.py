"""HOPPER: our own CUDA kernel for compute capability 9.0, which runs a whole step in one launch.

docs/hopper.md explains it. NVRTC and CUDA's driver are imported by the first plan.
"""

from functools import cache

import torch

from attnmux.backends.hopper.variant import HEAD_SIZES, TILE_PAIRS
from attnmux.backends.hopper.widening import WideningKernel, may_widen_first
from attnmux.errors import BackendUnavailableError
from attnmux.forward.backend import AttentionBackend
from attnmux.forward.kernel import BatchKernel
from attnmux.metadata.params import PlanParams
from attnmux.ops.dispatch import gpu_capability, gpu_needed, triton_twin

_OLDEST_NVRTC = (12, 6)


class HopperAttention(AttentionBackend):
    """Runs any batch in one launch of one persistent kernel, on an H100 or H200.

    A variant of the kernel compiles at its first use, in a few seconds, and is kept on disk. The arguments are those
    of `AttentionBackend`.
    """

    name = "HOPPER"
    features = frozenset(
        [
            "window",
            "custom mask",
            "soft cap",
            "FP8 cache",
            "MLA",
            "separate value size",
            "CUDA graphs",
            "graphs of any batch",
            "batch invariance",
            "page mask",
        ]
    )

    @classmethod
    def missing(cls) -> list[str]:
        """Returns what this machine lacks, and how to get it."""
        if gpu_capability() != (9, 0):
            return [gpu_needed("9.0, such as an H100 or H200")]
        return list(_missing_software())

    @classmethod
    def limits(cls, params: PlanParams) -> list[str]:
        """Returns the reasons to refuse a layer, beyond a feature that is not listed.

        Args:
            params: The static facts of the layer.
        """
        reasons = []
        sizes = (params.head_dim, params.v_head_dim)
        if params.device_type != "cuda":
            reasons.append("it needs tensors on a GPU")
        if params.dtype == torch.float32:
            reasons.append("it has no float32 kernels")
        if params.latent == "generation":
            reasons.append("it has no kernel for MLA's generation phase")
        elif sizes not in HEAD_SIZES:
            reasons.append(f"it takes heads of 64, 128 or 256, or keys of 192 with values of 128; got {sizes}")
        elif params.quantized and params.head_dim != params.v_head_dim and not params.latent:
            reasons.append("it has no kernel for an 8-bit cache whose values are narrower than its keys")
        if params.masks_pages and params.group_size > TILE_PAIRS:
            reasons.append(f"its sparse prefill takes up to {TILE_PAIRS} query heads for each KV head")
        return reasons

    @classmethod
    def make_batch_kernel(cls, params: PlanParams, device: torch.device) -> BatchKernel:
        """Compiles or loads the variant for such layers, and returns the kernel that plans and launches it.

        Args:
            params: The static facts of the layers.
            device: The device of their tensors.

        Raises:
            BackendUnavailableError: NVRTC could not compile the variant.
        """
        from attnmux.backends.hopper.kernel import HopperKernel

        # A copy by torch's operations would cost more than it saves.
        if may_widen_first(params) and triton_twin("gather", device, params.kv_dtype) is not None:
            return WideningKernel(params, device, HopperKernel)
        return HopperKernel(params, device)


@cache
def _missing_software() -> tuple[str, ...]:
    try:
        from cuda.bindings import driver, nvrtc

        from attnmux.backends.hopper.compiler import check_compiler

        nvrtc_version = tuple(nvrtc.nvrtcVersion()[1:])
        driver_major = driver.cuDriverGetVersion()[1] // 1000
    except (ImportError, OSError, RuntimeError) as error:  # The bindings load their libraries at the first call.
        return (f"it needs cuda-bindings and NVRTC, which torch's CUDA builds install: {error}",)
    found = ".".join(map(str, nvrtc_version))
    if nvrtc_version < _OLDEST_NVRTC:
        return (f"it needs NVRTC {'.'.join(map(str, _OLDEST_NVRTC))} or later, found {found}",)
    if nvrtc_version[0] > driver_major:
        return (f"NVRTC {found} is too new for a CUDA {driver_major} driver; install torch's build for it",)
    try:
        check_compiler()
    except BackendUnavailableError as error:
        return (str(error),)
    return ()
