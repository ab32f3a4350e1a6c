"""What a caller says about a layer: masks, positions, quantisation and latent attention."""

from enum import StrEnum
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
import torch
from pydantic import Field, PositiveFloat, field_validator, model_validator

from attnmux.configs.base import Config, PositiveSize, Size
from attnmux.configs.rope import RopeParams, RotaryScalingType


class PredefinedAttentionMask(StrEnum):
    """A mask that needs no data: a query sees the keys up to its own, or all the keys of its request."""

    CAUSAL = "causal"
    FULL = "full"


class CustomAttentionMask(StrEnum):
    """A mask that the caller passes to `forward` as `attention_mask_data`."""

    CUSTOM = "custom"


class AttentionInputType(StrEnum):
    """Which of the step's rows a call to `forward` brings: all of them, the contexts, or the rest."""

    mixed = "mixed"
    context_only = "context_only"
    generation_only = "generation_only"


class PositionEmbeddingType(StrEnum):
    """How positions reach attention: not at all (`learned_absolute`), by a rotation, or by a bias on the logits."""

    learned_absolute = "learned_absolute"
    rope_gpt_neox = "rope_gpt_neox"
    rope_gptj = "rope_gptj"
    yarn = "yarn"
    long_rope = "long_rope"
    mrope = "mrope"
    alibi = "alibi"
    relative = "relative"

    def is_rope(self) -> bool:
        """Returns whether this is one of the rotary embeddings."""
        return self not in ("learned_absolute", "alibi", "relative")


class QuantAlgo(StrEnum):
    """The format of an 8-bit KV cache. FP8 is `torch.float8_e4m3fn`."""

    FP8 = "FP8"
    INT8 = "INT8"


_Scale: TypeAlias = PositiveFloat | Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


class QuantConfig(Config):
    """How a layer quantises its KV cache.

    Args:
        kv_cache_quant_algo: The cache's format, or None for a cache in the dtype of the inputs.
        k_scale: The cache stores `k / k_scale`. It is one number, or a sequence or tensor with one for each KV head.
            A latent cache has this scale alone.
        v_scale: The cache stores `v / v_scale`. It takes the same forms.

    Raises:
        InvalidInputError: A scale is not positive, or is given without a format.
    """

    kv_cache_quant_algo: QuantAlgo | None = None
    k_scale: _Scale = 1.0
    v_scale: _Scale = 1.0

    @field_validator("kv_cache_quant_algo", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        if isinstance(value, str):
            return value.strip().upper()
        return value

    @field_validator("k_scale", "v_scale", mode="before")
    @classmethod
    def _as_checkpoints_store_it(cls, value: object) -> object:
        """Takes a tensor or an array of any shape, such as `[]` or `[heads, 1, 1]`. A lone scale becomes a number."""
        if isinstance(value, torch.Tensor | np.ndarray):
            if sum(size > 1 for size in value.shape) > 1:
                raise ValueError(f"it must have one number, or one for each KV head; got the shape {list(value.shape)}")
            value = value.flatten().tolist()
        if isinstance(value, list | tuple) and len(value) == 1:
            return value[0]
        return value

    @model_validator(mode="after")
    def _scales_need_an_algorithm(self) -> Self:
        if self.kv_cache_quant_algo is None and (self.k_scale != 1 or self.v_scale != 1):
            raise ValueError("k_scale and v_scale need a kv_cache_quant_algo")
        return self


_IS_NEOX_BY_TYPE = {"rope_gpt_neox": True, "rope_gptj": False}
_SCALING_BY_TYPE = {
    PositionEmbeddingType.yarn: RotaryScalingType.yarn,
    PositionEmbeddingType.long_rope: RotaryScalingType.longrope,
}
_DEFAULT_MAX_DISTANCE = 128
_LARGEST_MAX_DISTANCE = 2**24  # The table of buckets has an entry for every distance.


class PositionalEmbeddingParams(Config):
    """How a layer encodes positions.

    Args:
        type: The encoding.
        rope: The frequencies. The rotary types need them, and the others take none.
        is_neox: True pairs value `i` with `i + dim / 2`, and False pairs neighbours. The types `rope_gpt_neox` and
            `rope_gptj` set it themselves.
        max_distance: For T5's `relative` bias, the distance from which all keys share the last bucket.
        bidirectional: For that bias, whether later keys have buckets of their own. By default they do, unless the
            mask is causal.

    Raises:
        InvalidInputError: A field does not fit the type.
    """

    type: PositionEmbeddingType
    rope: RopeParams | None = None
    is_neox: bool = True
    max_distance: Annotated[int, Field(gt=0, le=_LARGEST_MAX_DISTANCE)] = _DEFAULT_MAX_DISTANCE
    bidirectional: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _pairing_follows_the_type(cls, fields: dict[str, Any]) -> dict[str, Any]:
        is_neox = _IS_NEOX_BY_TYPE.get(str(fields.get("type")))
        if is_neox is None:
            return fields
        if fields.get("is_neox", is_neox) != is_neox:
            raise ValueError(f"is_neox={fields['is_neox']} contradicts type={fields['type']}")
        return {**fields, "is_neox": is_neox}

    @model_validator(mode="after")
    def _rope_fits_the_type(self) -> Self:
        if not self.type.is_rope():
            if self.rope is not None:
                raise ValueError(f"type={self.type} takes no rope")
            return self
        if self.rope is None:
            raise ValueError(f"type={self.type} needs rope")
        scaling = _SCALING_BY_TYPE.get(self.type)
        if scaling is not None and self.rope.scale_type != scaling:
            raise ValueError(f"type={self.type} needs rope.scale_type={scaling}, got {self.rope.scale_type}")
        if self.type == PositionEmbeddingType.mrope and self.rope.mrope_section is None:
            raise ValueError("type=mrope needs rope.mrope_section")
        return self

    @model_validator(mode="after")
    def _buckets_fit_the_type(self) -> Self:
        shapes_buckets = self.max_distance != _DEFAULT_MAX_DISTANCE or self.bidirectional is not None
        if shapes_buckets and self.type != PositionEmbeddingType.relative:
            raise ValueError("max_distance and bidirectional belong to type=relative")
        return self


class MLAParams(Config):
    """The sizes of multi-head latent attention (MLA), under the names that DeepSeek's configurations give them.

    Args:
        q_lora_rank: The rank of the query's projection, or None. It does not affect attention.
        kv_lora_rank: The size of the compressed key and value that the cache holds for a token.
        qk_rope_head_dim: The part of a query or key head that is rotated. It may be 0.
        qk_nope_head_dim: The part that is not.
        v_head_dim: The size of an expanded value head.
        predicted_tokens_per_seq: The usual number of tokens in a generation row. Rows may have any number.

    Raises:
        InvalidInputError: A size is out of range.
    """

    q_lora_rank: Size | None
    kv_lora_rank: PositiveSize
    qk_rope_head_dim: Size
    qk_nope_head_dim: PositiveSize
    v_head_dim: PositiveSize
    predicted_tokens_per_seq: PositiveSize = 1
