"""The description of a rotary embedding."""

from enum import StrEnum
from typing import Any, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from attnmux.configs.base import Config
from attnmux.configs.model import rope_fields


class RotaryScalingType(StrEnum):
    none = "none"
    linear = "linear"
    dynamic = "dynamic"
    llama3 = "llama3"
    yarn = "yarn"
    longrope = "longrope"


class RopeParams(Config):
    """Rotates `dim` values of each head. `scale` is the scaling's factor; docs/concepts.md gives the formulas."""

    dim: PositiveInt
    theta: PositiveFloat = 10000.0
    scale_type: RotaryScalingType = RotaryScalingType.none
    scale: PositiveFloat = 1.0
    max_positions: PositiveInt | None = None
    original_max_positions: PositiveInt | None = None
    # yarn; attention_factor serves longrope too
    mscale: NonNegativeFloat = 1.0
    mscale_all_dim: NonNegativeFloat = 0.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # longrope
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None
    # mrope: how many frequencies follow time, height and width
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None

    @model_validator(mode="after")
    def _fields_fit_the_scaling(self) -> Self:
        if self.dim % 2:
            raise ValueError(f"dim must be even, got {self.dim}")
        needed = {
            "dynamic": ["max_positions"],
            "llama3": ["original_max_positions"],
            "yarn": ["original_max_positions"],
            "longrope": ["max_positions", "original_max_positions", "short_factor", "long_factor"],
        }
        if missing := [name for name in needed.get(self.scale_type, []) if getattr(self, name) is None]:
            raise ValueError(f"scale_type={self.scale_type} needs {' and '.join(missing)}")
        if self.scale_type == "none" and self.scale != 1:
            raise ValueError(f"scale={self.scale} needs a scale_type")
        if self.scale_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        for name in ("short_factor", "long_factor"):
            if (factors := getattr(self, name)) is not None and len(factors) != self.dim // 2:
                raise ValueError(f"{name} has {len(factors)} values, expected dim / 2 = {self.dim // 2}")
        if self.mrope_section is not None and sum(self.mrope_section) != self.dim // 2:
            raise ValueError(f"mrope_section adds up to {sum(self.mrope_section)}, expected dim / 2 = {self.dim // 2}")
        return self

    @classmethod
    def from_config(cls, config: Any, layer_type: str | None = None) -> Self:
        """Reads a model's configuration: an object, a dict, or the path of a config.json or its folder.

        A model whose RoPE differs by layer, as Gemma 3's does, needs `layer_type`, such as "sliding_attention".
        """
        return cls(**rope_fields(config, layer_type))
