"""Which of FlashInfer's compiled modules a layer needs. That is found without importing it."""

from dataclasses import replace
from typing import NamedTuple

from attnmux.metadata.params import PlanParams
from attnmux.ops.dispatch import NO_GPU


class Variant(NamedTuple):
    """One module that FlashInfer compiles."""

    kernel: str  # "fa2" for its FlashAttention-2 kernel, or "fa3" for FlashAttention-3
    params: PlanParams
    window: bool

    def describe(self) -> str:
        """Returns what sets this module apart from others of its kernel."""
        params = self.params
        words = [f"MLA {params.latent}" if params.latent else f"head size {params.head_dim}"]
        words.append(str(params.dtype).removeprefix("torch."))
        if params.quantized:
            words.append("FP8 cache")
        if self.window:
            words.append("window")
        if params.soft_cap:
            words.append("soft cap")
        if params.bias:
            words.append("ALiBi")
        return ", ".join(words)


def variants_of(layer: PlanParams, hopper: bool) -> list[Variant]:
    """Returns every module that FLASHINFER may load for a layer."""
    # A module serves any number of heads, and knows only whether there is a window.
    params = replace(layer, num_heads=1, num_kv_heads=1, window=None)
    if params.latent == "generation":
        return [Variant("fa3" if hopper else "fa2", params, window=False)]
    # A windowed layer needs both kinds, since the router drops a window that hides nothing. A custom mask
    # takes the window in.
    windows = (False, True) if layer.window and layer.mask != "custom" else (False,)
    variants = [Variant("fa2", params, window) for window in windows]
    if hopper and not (params.bias or params.graph or params.mask == "custom"):
        dequantised = replace(params, kv_dtype=params.dtype)  # An FP8 cache reaches fa3 through a copy.
        variants += [Variant("fa3", dequantised, window) for window in windows]
    return variants


def may_be_hopper(capability: tuple[int, int]) -> bool:
    """Returns whether a GPU is a Hopper. Without one, questions are answered as for an H100."""
    major, _ = capability
    return major == 9 or capability == NO_GPU
