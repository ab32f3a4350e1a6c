"""What a caller says about a layer: masks, positions, quantisation and latent attention."""

from enum import StrEnum
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from attnmux.configs.base import Config
from attnmux.configs.rope import RopeParams


class PredefinedAttentionMask(StrEnum):
    CAUSAL = "causal"
    FULL = "full"


class CustomAttentionMask(StrEnum):
    CUSTOM = "custom"


class AttentionInputType(StrEnum):
    """Which of the step's rows a call to `forward` brings."""

    mixed = "mixed"
    context_only = "context_only"
    generation_only = "generation_only"


class PositionEmbeddingType(StrEnum):
    learned_absolute = "learned_absolute"
    rope_gpt_neox = "rope_gpt_neox"
    rope_gptj = "rope_gptj"
    yarn = "yarn"
    long_rope = "long_rope"
    mrope = "mrope"
    alibi = "alibi"
    relative = "relative"


class QuantAlgo(StrEnum):
    FP8 = "FP8"
    INT8 = "INT8"


class QuantConfig(Config):
    """An 8-bit cache stores `k / k_scale` and `v / v_scale`. A latent cache has `k_scale` alone."""

    kv_cache_quant_algo: QuantAlgo | None = None
    k_scale: PositiveFloat = 1.0
    v_scale: PositiveFloat = 1.0

    @field_validator("kv_cache_quant_algo", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().upper() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _scales_need_an_algorithm(self) -> Self:
        if self.kv_cache_quant_algo is None and (self.k_scale, self.v_scale) != (1, 1):
            raise ValueError("k_scale and v_scale need a kv_cache_quant_algo")
        return self


class PositionalEmbeddingParams(Config):
    """How a layer encodes positions.

    `is_neox` pairs value `i` with `i + dim / 2`; otherwise neighbours pair. `rope_gpt_neox` and `rope_gptj` name
    their pairing themselves. `max_distance` and `bidirectional` shape T5's buckets; by default they are
    bidirectional unless the mask is causal.
    """

    type: PositionEmbeddingType
    rope: RopeParams | None = None
    is_neox: bool = True
    max_distance: PositiveInt = 128
    bidirectional: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _pairing_follows_the_type(cls, fields: Any) -> Any:
        named = {"rope_gpt_neox": True, "rope_gptj": False}.get(str(fields.get("type")))
        if named is None:
            return fields
        if fields.get("is_neox", named) != named:
            raise ValueError(f"is_neox={fields['is_neox']} contradicts type={fields['type']}")
        return {**fields, "is_neox": named}

    @model_validator(mode="after")
    def _fields_fit_the_type(self) -> Self:
        rotary = self.type not in ("learned_absolute", "alibi", "relative")
        if rotary != (self.rope is not None):
            raise ValueError(f"type={self.type} {'needs' if rotary else 'takes no'} rope")
        if self.type != "relative" and (self.max_distance, self.bidirectional) != (128, None):
            raise ValueError("max_distance and bidirectional belong to type=relative")
        if self.rope is not None:
            needed = {"yarn": "yarn", "long_rope": "longrope"}.get(self.type)
            if needed and self.rope.scale_type != needed:
                raise ValueError(f"type={self.type} needs rope.scale_type={needed}, got {self.rope.scale_type}")
            if self.type == "mrope" and self.rope.mrope_section is None:
                raise ValueError("type=mrope needs rope.mrope_section")
        return self


class MLAParams(Config):
    """The sizes of multi-head latent attention."""

    q_lora_rank: NonNegativeInt | None
    kv_lora_rank: PositiveInt
    qk_rope_head_dim: PositiveInt
    qk_nope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    predicted_tokens_per_seq: PositiveInt = 1
