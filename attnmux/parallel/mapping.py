"""Where this process stands among the ranks, and which part of a Star context is its own."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from attnmux.configs.base import Config
from attnmux.errors import InvalidInputError


class StarConfig(Config):
    block_size: PositiveInt
    cp_anchor_size: NonNegativeInt
    cp_type: Literal["star_attention"] = "star_attention"

    @model_validator(mode="before")
    @classmethod
    def _anchor_defaults_to_a_block(cls, fields: Any) -> Any:
        if fields.get("cp_anchor_size") is None and "block_size" in fields:
            return {**fields, "cp_anchor_size": fields["block_size"]}
        return fields

    @model_validator(mode="after")
    def _anchor_fits(self) -> Self:
        if self.cp_anchor_size > self.block_size:
            raise ValueError(f"cp_anchor_size={self.cp_anchor_size} exceeds block_size={self.block_size}")
        return self

    def __getitem__(self, name: str) -> Any:
        """Reads like the dict that it came from."""
        return self.model_dump()[name]


class Mapping(Config):
    """`cp_group` is the `torch.distributed` group of the `cp_size` ranks that share a context; None is the world."""

    world_size: PositiveInt = 1
    rank: NonNegativeInt = 0
    tp_size: PositiveInt = 1
    cp_size: PositiveInt = 1
    cp_config: StarConfig | None = None
    cp_group: Any = Field(default=None, repr=False)

    @field_validator("cp_config", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        return value or None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.world_size != self.tp_size * self.cp_size:
            raise ValueError(
                f"world_size={self.world_size}, expected tp_size * cp_size = {self.tp_size * self.cp_size}"
            )
        if self.rank >= self.world_size:
            raise ValueError(f"rank={self.rank} is outside world_size={self.world_size}")
        if self.cp_size > 1 and self.cp_config is None:
            raise ValueError("cp_size above 1 needs a cp_config")
        return self

    @property
    def cp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size


def star_config(mapping: Mapping | None) -> StarConfig:
    if not isinstance(mapping, Mapping) or mapping.cp_config is None:
        raise InvalidInputError(
            'Star attention needs mapping=Mapping(cp_config={"cp_type": "star_attention", "block_size": ...}), '
            f"got {mapping!r}"
        )
    return mapping.cp_config
