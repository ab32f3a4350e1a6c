"""The shapes of a model's attention, as its configuration states them."""

from typing import Any, NamedTuple

import torch

from attnmux.configs.families import head_dim_of, read_with_defaults
from attnmux.configs.layer_fields import FULL, SLIDING, ListedLayer, fields_of_layer, list_layers
from attnmux.configs.reader import Fields, positive_number
from attnmux.errors import InvalidInputError

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class LayerShape(NamedTuple):
    """One kind of attention layer.

    Attributes:
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads.
        head_dim: The size of a query or key head. Under MLA it is that of the context phase, like the next.
        v_head_dim: The size of a value head.
        window: The sliding window, or None if the layer sees everything.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    window: int | None


class AttentionShapes(NamedTuple):
    """What decides the kernels that a model needs.

    Attributes:
        layers: The kinds of attention layer, each once.
        dtype: The model's dtype, or None if the configuration does not say.
        logits_soft_cap: The cap on the logits, or None.
        alibi: Whether the model has ALiBi's bias.
        mla: The keywords of `MLAParams`, or None.
    """

    layers: tuple[LayerShape, ...]
    dtype: torch.dtype | None
    logits_soft_cap: float | None
    alibi: bool
    mla: dict[str, int | None] | None


def attention_shapes(source: Any) -> AttentionShapes:
    """Reads the shapes from a config.json, its folder, a dict or an object.

    Raises:
        InvalidInputError: The configuration cannot be read, or a size is missing or makes no sense.
    """
    fields = read_with_defaults(source)
    soft_cap = None
    if fields.get("attn_logit_softcapping"):
        soft_cap = positive_number(fields, "attn_logit_softcapping")
    return AttentionShapes(
        layers=_layer_shapes(fields),
        dtype=_dtype(fields),
        logits_soft_cap=soft_cap,
        alibi=fields.get("alibi", False),
        mla=_mla_sizes(fields),
    )


def _mla_sizes(fields: Fields) -> dict[str, int | None] | None:
    if "kv_lora_rank" not in fields:
        return None
    sizes = {name: positive_number(fields, name) for name in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")}
    return sizes | {"qk_rope_head_dim": _rope_head_dim(fields), "q_lora_rank": fields.get("q_lora_rank")}


def _layer_shapes(fields: Fields) -> tuple[LayerShape, ...]:
    shapes = []
    for layer in list_layers(fields):
        for layer_type in [layer.layer_type] if layer.layer_type else _implied_types(fields):
            own = fields_of_layer(fields, ListedLayer(layer.layer_idx, layer_type))
            shapes.append(_layer_shape(own, layer_type))
    return tuple(dict.fromkeys(shapes))


def _layer_shape(fields: Fields, layer_type: str) -> LayerShape:
    num_heads = positive_number(fields, "num_attention_heads")
    if "kv_lora_rank" in fields:
        head_dim = positive_number(fields, "qk_nope_head_dim") + _rope_head_dim(fields)
    else:
        head_dim = head_dim_of(fields)
    window = None
    if layer_type == SLIDING and _has_window(fields):
        window = positive_number(fields, "sliding_window")
    return LayerShape(
        num_heads=num_heads,
        num_kv_heads=_num_kv_heads(fields, num_heads),
        head_dim=head_dim,
        v_head_dim=positive_number(fields, "v_head_dim", head_dim),
        window=window,
    )


def _rope_head_dim(fields: Fields) -> int:
    """It is the one size that may be 0, in a model whose latent attention has no positions."""
    if fields.get("qk_rope_head_dim") == 0:
        return 0
    return int(positive_number(fields, "qk_rope_head_dim"))


def _num_kv_heads(fields: Fields, num_heads: int) -> int:
    # Falcon's later models keep the flag, but state their number of KV heads.
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        return 1
    num_kv_heads: int = positive_number(fields, "num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise InvalidInputError(f"num_attention_heads={num_heads} is no multiple of num_key_value_heads={num_kv_heads}")
    return num_kv_heads


def _dtype(fields: Fields) -> torch.dtype | None:
    name = fields.get("dtype", "auto")
    if name == "auto":
        return None
    if name not in _DTYPES:
        raise InvalidInputError(f"dtype in the configuration must be one of {', '.join(_DTYPES)}, got {name!r}")
    return _DTYPES[name]


def _has_window(fields: Fields) -> bool:
    return bool(fields.get("sliding_window") and fields.get("use_sliding_window", True))


def _implied_types(fields: Fields) -> list[str]:
    """The types of layer in a model whose configuration does not list them."""
    if not _has_window(fields):
        return [FULL]
    if "max_window_layers" in fields:
        # Despite its name, this counts the leading layers that see everything.
        if not fields["max_window_layers"]:
            return [SLIDING]
        if positive_number(fields, "max_window_layers") >= positive_number(fields, "num_hidden_layers"):
            return [FULL]
        return [FULL, SLIDING]
    if "sliding_window_pattern" in fields:
        return [FULL, SLIDING]
    return [SLIDING]
