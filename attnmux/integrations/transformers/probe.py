"""Learning what a model's attention layers do by watching them on four tokens, and refusing what cannot be packed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.masks import MaskPattern, RecordedMask
from attnmux.integrations.transformers.passes import Pass, SiteLayer, attention
from attnmux.integrations.transformers.patches import IMPLEMENTATION, Patches
from attnmux.integrations.transformers.syncs import SyncWatch

_WITH_MASKS = "attnmux_probe"
AttentionInterface.register(_WITH_MASKS, attention)
AttentionMaskInterface.register(_WITH_MASKS, RecordedMask)

# These tensors may reach the attention function. Each is either honoured or says nothing about attention.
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
    mask: MaskPattern


@dataclass
class Sites:
    """What the probe found.

    Attributes:
        decoder: The decoder's calls of the attention function, in order.
        encoder: The encoder's, if there is one.
        host_sync: An operation of the decoder that a CUDA graph cannot hold, or None.
    """

    decoder: list[Site] = field(default_factory=list)
    encoder: list[Site] = field(default_factory=list)
    host_sync: str | None = None


def probe(model: Any, patches: Patches) -> Sites:
    """Runs a patched model a few times, without a cache.

    Raises:
        UnsupportedError: The model would give wrong results on a packed batch.
    """
    sites = Sites()
    positions = torch.arange(4, device=model.device)
    vocab_size = model.get_input_embeddings().weight.shape[0]
    tokens = (positions + 5) % vocab_size  # The lowest ids are often special tokens.

    patches.select(_WITH_MASKS)
    logits = Pass(_recording_into(sites.decoder), positions).decode(model, tokens)
    if model.config.is_encoder_decoder:
        Pass(_recording_into(sites.encoder), positions).encode(model, _sample_source(model, tokens))
    elif not patches.sets_positions:
        with_own_positions = Pass(_recording_into([]), positions=None).decode(model, tokens)
        if _differ(logits, with_own_positions):
            raise UnsupportedError("its positions do not count from 0")
    patches.select(IMPLEMENTATION)

    if not sites.decoder:
        raise UnsupportedError("its layers do not call Transformers' attention interface")
    first_one_again = positions % 3
    sites.host_sync = _check_packing(model, tokens[first_one_again], first_one_again)
    return sites


def feature_shape(config: Any) -> tuple[int, int]:
    """The mel bins and the frames of Whisper's input. Its convolutions halve the frames."""
    return config.num_mel_bins, 2 * config.max_source_positions


def unknown_tensors(keywords: dict[str, Any]) -> list[str]:
    """The names of the tensors among an attention function's keywords that attnmux would ignore."""
    return [name for name, item in keywords.items() if isinstance(item, Tensor) and name not in _KNOWN_TENSORS]


def stated_causality(module: nn.Module, keywords: dict[str, Any]) -> bool | None:
    """Whether a call, or else its module, says that it is causal. None if neither says."""
    stated = keywords.get("is_causal")
    if stated is None:
        stated = getattr(module, "is_causal", None)
    return None if stated is None else bool(stated)


def _sample_source(model: Any, tokens: Tensor) -> Tensor:
    if model.config.model_type == "whisper":
        return torch.zeros(1, *feature_shape(model.config), dtype=model.dtype, device=model.device)
    return tokens[None]


def _recording_into(sites: list[Site]) -> Callable[[nn.Module], SiteLayer]:
    return lambda module: partial(_record, sites, module)


def _record(
    sites: list[Site], module: Any, current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any
) -> Tensor:
    unknown = unknown_tensors(keywords)
    if unknown:
        raise UnsupportedError(f"its attention takes {', '.join(unknown)}")
    _, num_heads, _, head_dim = query.shape
    _, num_kv_heads, _, value_dim = value.shape
    scale = keywords.get("scaling")
    site = Site(
        module,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        dtype=value.dtype,
        scale=head_dim**-0.5 if scale is None else float(scale),
        soft_cap=keywords.get("softcap"),
        mask=_mask_pattern(module, mask, keywords),
    )
    sites.append(site)
    return _own_value(query, value)


def _mask_pattern(module: nn.Module, mask: object, keywords: dict[str, Any]) -> MaskPattern:
    if isinstance(mask, RecordedMask):
        return mask.pattern()
    if mask is not None:
        raise UnsupportedError("it builds an attention mask or bias of its own")
    # Transformers' own attention functions take a layer for causal unless it says otherwise.
    causal = stated_causality(module, keywords) is not False
    return MaskPattern(causal, window=keywords.get("sliding_window"))


def _own_value(query: Tensor, value: Tensor) -> Tensor:
    """Attention in which a token sees only itself, or in cross attention the encoder's one token."""
    batch, heads, tokens, _ = query.shape
    kv_heads = value.shape[1]
    grouped = value[:, :, None].expand(batch, kv_heads, heads // kv_heads, tokens, -1)
    return grouped.flatten(1, 2).transpose(1, 2).contiguous()


def _check_packing(model: Any, tokens: Tensor, positions: Tensor) -> str | None:
    """Checks that tokens meet only in attention, and gives the first operation that waits for the device, if any.

    The first and the last token are alike, position included, so without attention nothing may tell them apart. That
    exposes recurrent and convolutional layers, layers that attend on their own, and ignored `position_ids`.
    """
    by_token: list[Tensor] = []

    def layer(current: Pass, query: Tensor, key: Tensor, value: Tensor, mask: object, **keywords: object) -> Tensor:
        by_token.extend(tensor[0].transpose(0, 1) for tensor in (query, key, value))
        return _own_value(query, value)

    watch = SyncWatch()
    with torch.inference_mode(False), watch:
        logits = Pass(lambda module: layer, positions).decode(model, tokens)
    by_token.append(logits)
    if any(_differ(tensor[0], tensor[-1]) for tensor in by_token):
        raise UnsupportedError("it mixes tokens outside the attention interface, or ignores position_ids")
    return watch.found


def _differ(a: Tensor, b: Tensor) -> bool:
    """Whether two results differ by more than rounding."""
    tolerance = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    return bool((a - b).abs().max() > tolerance * a.abs().max())
