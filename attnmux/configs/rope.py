"""The description of a rotary position embedding (RoPE). docs/concepts.md gives the formulas."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self, TypeAlias, overload

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from attnmux.arrays import as_int
from attnmux.configs.base import Config, PositiveSize, Size
from attnmux.configs.model_rope import model_rope

# A model's length is only compared with a request's, so it may exceed the longest request as long as it fits in int64.
_ModelLength: TypeAlias = Annotated[int, Field(gt=0, lt=2**63)]


class RotaryScalingType(StrEnum):
    """How RoPE's frequencies are stretched for contexts that are longer than those the model was trained on."""

    none = "none"
    linear = "linear"
    dynamic = "dynamic"
    llama3 = "llama3"
    yarn = "yarn"
    longrope = "longrope"


_REQUIRED_FIELDS = {
    RotaryScalingType.dynamic: ("max_positions",),
    RotaryScalingType.llama3: ("original_max_positions",),
    RotaryScalingType.yarn: ("original_max_positions",),
    RotaryScalingType.longrope: ("max_positions", "original_max_positions", "short_factor", "long_factor"),
}


class RopeParams(Config):
    """The frequencies of a rotary embedding.

    Args:
        dim: How many values of each head are rotated. It must be even.
        theta: The base of the frequencies.
        scale_type: The kind of scaling.
        scale: The scaling's factor.
        max_positions: The model's longest context. Dynamic scaling and LongRoPE need it.
        original_max_positions: The longest context before scaling. Llama 3, YaRN and LongRoPE need it.
        mscale: With `mscale_all_dim`, it sets YaRN's factor on the cosines and sines.
        mscale_all_dim: The like for that factor's denominator.
        beta_fast: YaRN keeps the frequencies that make more turns than this over the original context.
        beta_slow: YaRN divides those that make fewer turns than this by `scale`.
        truncate: Whether YaRN rounds the ends of its ramp to whole frequencies.
        attention_factor: Replaces the factor that YaRN or LongRoPE would put on the cosines and sines.
        low_freq_factor: Llama 3 divides the frequencies that make fewer turns than this by `scale`.
        high_freq_factor: Llama 3 keeps those that make more turns than this.
        short_factor: LongRoPE's divisor for each frequency, in requests of up to `original_max_positions` tokens.
        long_factor: LongRoPE's divisors in longer requests.
        mrope_section: How many frequencies follow time, height and width in multimodal RoPE.
        mrope_interleaved: Whether those three take turns, as in Qwen3-VL, and do not each have one run of frequencies.
        rotated_pairs: If given, only so many leading pairs turn, as in Gemma 4's proportional RoPE. A smaller `dim`
            would also change the frequencies, and which values pair up.
        short_mscale: LongRoPE's factor on the cosines and sines in short requests, in place of `attention_factor`.
        long_mscale: That factor in long requests. The two are given together.

    Raises:
        InvalidInputError: A field is out of range, or the scaling lacks a field that it needs.
    """

    dim: PositiveSize
    theta: PositiveFloat = 10000.0
    scale_type: RotaryScalingType = RotaryScalingType.none
    scale: PositiveFloat = 1.0
    max_positions: _ModelLength | None = None
    original_max_positions: _ModelLength | None = None
    mscale: NonNegativeFloat = 1.0
    mscale_all_dim: NonNegativeFloat = 0.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None
    mrope_section: tuple[Size, Size, Size] | None = None
    mrope_interleaved: bool = False
    rotated_pairs: Size | None = None
    short_mscale: PositiveFloat | None = None
    long_mscale: PositiveFloat | None = None

    @property
    def follows_length(self) -> bool:
        """Whether the frequencies depend on the request's length, so that equal prefixes may have different keys."""
        return self.scale_type in (RotaryScalingType.dynamic, RotaryScalingType.longrope)

    @overload
    @classmethod
    def from_config(
        cls,
        config: Any,
        layer_type: str | None = None,
        *,
        layer_idx: int | None = None,
        optional: Literal[False] = False,
    ) -> Self: ...

    @overload
    @classmethod
    def from_config(
        cls, config: Any, layer_type: str | None = None, *, layer_idx: int | None = None, optional: bool
    ) -> Self | None: ...

    @classmethod
    def from_config(
        cls, config: Any, layer_type: str | None = None, *, layer_idx: int | None = None, optional: bool = False
    ) -> Self | None:
        """Reads the rotary embedding from a model's configuration.

        For all but the common families, the result is checked against what the model does in Transformers, if that is
        installed. The check needs no weights, and takes a few seconds the first time.

        Args:
            config: A Transformers configuration, a dict, or the path of a config.json or of its folder.
            layer_type: The kind of layer, such as "sliding_attention". A model whose RoPE differs by layer needs it,
                as Gemma 3 does.
            layer_idx: One layer, in place of a kind. SmolLM3 needs it, since only some of its like layers rotate.
            optional: Whether layers without RoPE give None, and not an error.

        Returns:
            The embedding that those layers apply, or None if they have none and `optional` is set.

        Raises:
            InvalidInputError: The configuration cannot be read or lacks a field, or the layers differ or have no RoPE.
            UnsupportedError: The model's RoPE has a feature that attnmux would ignore, or cannot be told for certain.
        """
        if layer_idx is not None:
            layer_idx = as_int(layer_idx, "layer_idx")
        return model_rope(cls, config, layer_type, layer_idx, optional)

    @model_validator(mode="after")
    def _sizes_fit_the_dim(self) -> Self:
        if self.dim % 2:
            raise ValueError(f"dim must be even, got {self.dim}")
        num_frequencies = self.dim // 2
        for name in ("short_factor", "long_factor"):
            factors = getattr(self, name)
            if factors is not None and len(factors) != num_frequencies:
                raise ValueError(f"{name} has {len(factors)} values, expected dim / 2 = {num_frequencies}")
        if self.mrope_section is not None and sum(self.mrope_section) != num_frequencies:
            total = sum(self.mrope_section)
            raise ValueError(f"mrope_section adds up to {total}, expected dim / 2 = {num_frequencies}")
        if self.rotated_pairs is not None and self.rotated_pairs > num_frequencies:
            raise ValueError(f"rotated_pairs is {self.rotated_pairs}, expected up to dim / 2 = {num_frequencies}")
        return self

    @model_validator(mode="after")
    def _axes_can_take_turns(self) -> Self:
        if not self.mrope_interleaved:
            return self
        if self.mrope_section is None:
            raise ValueError("mrope_interleaved needs mrope_section")
        _, height, width = self.mrope_section
        if max(3 * height - 1, 3 * width) > self.dim // 2:
            raise ValueError(
                f"mrope_section={self.mrope_section} gives height or width more than every third frequency"
            )
        return self

    @model_validator(mode="after")
    def _fields_fit_the_scaling(self) -> Self:
        required = _REQUIRED_FIELDS.get(self.scale_type, ())
        missing = [name for name in required if getattr(self, name) is None]
        if missing:
            raise ValueError(f"scale_type={self.scale_type} needs {' and '.join(missing)}")
        if self.scale_type == RotaryScalingType.none and self.scale != 1:
            raise ValueError(f"scale={self.scale} needs a scale_type")
        if self.scale_type == RotaryScalingType.llama3 and self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor, or equal it")
        if self.rotated_pairs is not None and (self.scale_type not in ("none", "linear") or self.attention_factor):
            raise ValueError("rotated_pairs goes with no attention_factor, and no scaling but the linear one")
        return self

    @model_validator(mode="after")
    def _mscales_fit_longrope(self) -> Self:
        if self.short_mscale is None and self.long_mscale is None:
            return self
        if self.short_mscale is None or self.long_mscale is None:
            raise ValueError("short_mscale and long_mscale go together")
        if self.scale_type != RotaryScalingType.longrope or self.attention_factor is not None:
            raise ValueError("short_mscale and long_mscale need scale_type=longrope, and replace attention_factor")
        return self
