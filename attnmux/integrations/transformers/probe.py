"""Learning what a model's attention layers do by watching them on four tokens, and refusing what cannot be packed."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.masks import MaskRule, Visibility
from attnmux.integrations.transformers.passes import Layer, Pass, attention
from attnmux.integrations.transformers.patches import IMPLEMENTATION, Patches
from attnmux.integrations.transformers.syncs import SyncWatch

_WITH_MASKS = "attnmux_probe"
AttentionInterface.register(_WITH_MASKS, attention)
AttentionMaskInterface.register(_WITH_MASKS, MaskRule.record)

# Tensors that reach the attention function and are either honoured or say nothing about attention.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position", "labels", "token_type_ids", "encoder_hidden_states"}


@dataclass
class Site:
    """One call of the attention function. Sites are told apart by their order, as `layer_idx` is not unique."""

    module: Any
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    scale: float
    soft_cap: float | None
    visibility: Visibility


@dataclass
class Layout:
    decoder: list[Site] = field(default_factory=list)
    encoder: list[Site] = field(default_factory=list)
    host_sync: str | None = None  # an operation of the decoder that a CUDA graph cannot hold


def probe(model: Any, patches: Patches) -> Layout:
    layout = Layout()
    positions = torch.arange(4, device=model.device)
    tokens = (positions + 5) % model.get_input_embeddings().weight.shape[0]
    patches.select(_WITH_MASKS)
    logits = Pass(lambda module: partial(_record, layout.decoder, module), positions).decode(model, tokens)
    if not model.config.is_encoder_decoder and not patches.sets_positions:
        by_default = Pass(lambda module: partial(_record, [], module), None).decode(model, tokens)
        if _differ(logits, by_default):
            raise UnsupportedError("its positions do not count from 0")
    if model.config.is_encoder_decoder:
        Pass(lambda module: partial(_record, layout.encoder, module), positions).encode(model, _source(model, tokens))
    patches.select(IMPLEMENTATION)
    if not layout.decoder:
        raise UnsupportedError("its layers do not call Transformers' attention interface")
    layout.host_sync = _check_packing(model, tokens[positions % 3], positions % 3)
    return layout


def _source(model: Any, tokens: Tensor) -> Tensor:
    if model.config.model_type != "whisper":
        return tokens[None]
    return torch.zeros(1, *feature_shape(model.config), dtype=model.dtype, device=model.device)


def feature_shape(config: Any) -> tuple[int, int]:
    """Whisper's input: its convolutions halve the frames."""
    return config.num_mel_bins, 2 * config.max_source_positions


def _record(
    sites: list[Site], module: Any, run: Pass, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any
) -> Tensor:
    if unknown := unknown_tensors(keywords):
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}")
    if isinstance(mask, MaskRule):
        visibility = mask.visibility()
    elif mask is None:
        visibility = Visibility(is_causal(module, keywords), window=keywords.get("sliding_window"))
    else:
        raise UnsupportedError("it builds an attention mask or bias of its own")
    scale = keywords.get("scaling")
    sites.append(
        Site(
            module,
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_dim=query.shape[3],
            value_dim=value.shape[3],
            dtype=value.dtype,
            scale=query.shape[3] ** -0.5 if scale is None else float(scale),
            soft_cap=keywords.get("softcap"),
            visibility=visibility,
        )
    )
    return _own_value(query, value)


def unknown_tensors(keywords: dict[str, Any], *also_known: str) -> list[str]:
    known = _KNOWN_TENSORS.union(also_known)
    return [name for name, item in keywords.items() if isinstance(item, Tensor) and name not in known]


def is_causal(module: nn.Module, keywords: dict[str, Any]) -> bool:
    stated = keywords.get("is_causal")
    return bool(getattr(module, "is_causal", True) if stated is None else stated)


def _own_value(query: Tensor, value: Tensor) -> Tensor:
    """Attention in which a token sees only itself, or in cross attention the encoder's one token."""
    batch, heads, tokens, _ = query.shape
    grouped = value[:, :, None].expand(batch, -1, heads // value.shape[1], tokens, -1)
    return grouped.flatten(1, 2).transpose(1, 2).contiguous()


def _check_packing(model: Any, tokens: Tensor, positions: Tensor) -> str | None:
    """The first and last token are alike, position included, so without attention nothing may tell them apart.

    That exposes recurrent and convolutional layers, layers that attend on their own, and ignored `position_ids`.
    """
    seen: list[Tensor] = []

    def layer(run: Pass, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any) -> Tensor:
        seen.extend(tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return _own_value(query, value)

    def next_layer(module: nn.Module) -> Layer:
        return layer

    watch = SyncWatch()
    with torch.inference_mode(False), watch:
        seen.append(Pass(next_layer, positions).decode(model, tokens))
    if any(_differ(tensor[0], tensor[-1]) for tensor in seen):
        raise UnsupportedError("it mixes tokens outside the attention interface, or ignores position_ids")
    return watch.found


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() > max(1e-4, 4 * torch.finfo(a.dtype).eps) * a.abs().max())
