"""Which of FlashInfer's kernel variants the scenarios use. Each takes minutes to compile, so they keep to a few."""

import torch

from attnmux.testing.spec import Layer

_FLASHINFER_HEAD_DIMS = (64, 128, 256)
_FLASHINFER_LATENT_RANK = 512

# The variants in use, as pairs of a dtype and a head size. None has more than one feature.
_PLAIN = {(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 64), (torch.float16, 128)}
_WITH_FEATURE = {
    "fp8": {(torch.bfloat16, 128), (torch.float16, 128)},
    "window": {(torch.bfloat16, 128), (torch.bfloat16, 64)},
    "soft_cap": {(torch.bfloat16, 128)},
    "alibi": {(torch.bfloat16, 128)},
}


def needs_rare_kernel(layer: Layer, dtype: torch.dtype) -> bool:
    """Whether FlashInfer could take the layer, but only with a variant outside the few."""
    if not _flashinfer_takes(layer, dtype):
        return False
    features = _compiled_features(layer, dtype)
    if layer.mla:
        return dtype != torch.bfloat16 or features not in ([], ["fp8"])
    if len(features) > 1:
        return True
    in_use = _WITH_FEATURE[features[0]] if features else _PLAIN
    return (dtype, layer.head_dim) not in in_use


def _flashinfer_takes(layer: Layer, dtype: torch.dtype) -> bool:
    if dtype == torch.float32 or layer.cache_dtype(dtype) == torch.int8 or layer.batch_invariant:
        return False
    if layer.position is not None and layer.position.type == "relative":
        return False
    if layer.mla:
        return layer.mla.kv_lora_rank == _FLASHINFER_LATENT_RANK
    return layer.head_dim in _FLASHINFER_HEAD_DIMS and layer.v_head_dim is None


def _compiled_features(layer: Layer, dtype: torch.dtype) -> list[str]:
    """The layer's features that FlashInfer compiles into its kernel."""
    features = []
    if layer.cache_dtype(dtype) == torch.float8_e4m3fn:
        features.append("fp8")
    if layer.window is not None:
        features.append("window")
    if layer.soft_cap is not None:
        features.append("soft_cap")
    if layer.position is not None and layer.position.type == "alibi":
        features.append("alibi")
    return features
