"""Which of FlashInfer's kernel variants the scenarios use. Each takes minutes to compile, so they keep to a few."""

import torch

from attnmux.testing.spec import Layer

_PLAIN = {(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 64), (torch.float16, 128)}
_WITH_FEATURE = {
    "fp8": {(torch.bfloat16, 128), (torch.float16, 128)},
    "window": {(torch.bfloat16, 128), (torch.bfloat16, 64)},
    "soft_cap": {(torch.bfloat16, 128)},
    "alibi": {(torch.bfloat16, 128)},
}


def needs_rare_kernel(layer: Layer, dtype: torch.dtype) -> bool:
    """Whether FlashInfer could take the layer, but only with a variant outside the few."""
    position = layer.position.type if layer.position else None
    cache = layer.cache_dtype(dtype)
    if dtype == torch.float32 or cache == torch.int8 or position == "relative" or layer.batch_invariant:
        return False
    used = {
        "fp8": cache == torch.float8_e4m3fn,
        "window": layer.window is not None,
        "soft_cap": layer.soft_cap is not None,
        "alibi": position == "alibi",
    }
    features = [name for name, is_used in used.items() if is_used]
    if layer.mla:
        return dtype != torch.bfloat16 or features not in ([], ["fp8"])
    if layer.head_dim not in (64, 128, 256):
        return False
    return len(features) > 1 or (dtype, layer.head_dim) not in (_WITH_FEATURE[features[0]] if features else _PLAIN)
