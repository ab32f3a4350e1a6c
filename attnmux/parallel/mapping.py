"""Where this process stands among the ranks, and how they split a context."""

from collections import abc
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from attnmux.configs.base import Config, PositiveSize, Size
from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION

# A size may exceed every request, as `sys.maxsize` does. It is cut to the longest one, so that no sum overflows.
_Tokens = Annotated[int, Field(lt=2**63), AfterValidator(lambda size: min(size, MAX_POSITION))]


class StarConfig(Config):
    """The sizes of Star attention. A `Mapping` builds it from the dict that is given as `cp_config`.

    Args:
        block_size: The tokens in a block of the context.
        cp_anchor_size: The leading tokens that every block also sees. It is at most a block, which is the default.
        cp_type: The kind of context parallelism.
    """

    block_size: Annotated[_Tokens, Field(gt=0)]
    cp_anchor_size: Annotated[_Tokens, Field(ge=0)]
    cp_type: Literal["star_attention"] = "star_attention"

    @model_validator(mode="before")
    @classmethod
    def _anchor_defaults_to_a_block(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("cp_anchor_size") is None and "block_size" in fields:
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


class ExactConfig(Config):
    """Exact context parallelism, which gives dense attention's result. A `Mapping` builds it from `cp_config`.

    Args:
        block_size: So many consecutive tokens go to one rank, and the next block goes to the next rank.
        cp_type: The kind of context parallelism.
    """

    block_size: Annotated[_Tokens, Field(gt=0)] = 256
    cp_type: Literal["exact"] = "exact"

    def __getitem__(self, name: str) -> Any:
        """Reads like the dict that it came from."""
        return self.model_dump()[name]


class Mapping(Config):
    """This process's place among the ranks. The default is a single rank with dense attention.

    Args:
        world_size: The number of ranks, which is `tp_size * cp_size`.
        rank: This process's rank. Neighbouring ranks form a tensor-parallel group.
        tp_size: The number of ranks that divide the heads among them.
        cp_size: The number of ranks that divide a context among them.
        cp_config: How they divide it: `{"cp_type": "exact"}`, or Star attention's sizes, as
            `{"cp_type": "star_attention", "block_size": ..., "cp_anchor_size": ...}`. That type may be spelled "STAR".
        cp_group: The `torch.distributed` group of the `cp_size` ranks that share a context. None means the world.

    Raises:
        InvalidInputError: A size is out of range, or the sizes don't agree.
    """

    world_size: PositiveSize = 1
    rank: Size = 0
    tp_size: PositiveSize = 1
    cp_size: PositiveSize = 1
    cp_config: StarConfig | ExactConfig | None = None
    cp_group: Any = Field(default=None, repr=False)

    @field_validator("cp_config", mode="before")
    @classmethod
    def _choose_kind(cls, value: Any) -> StarConfig | ExactConfig | None:
        """Settling the kind first keeps the other kind's complaints out of an error."""
        if not value:
            return None
        if isinstance(value, StarConfig | ExactConfig):
            return value
        if not isinstance(value, abc.Mapping):
            raise ValueError(f"must be a dict, got {value!r:.80}")
        fields = {str(name): field for name, field in value.items()}
        kind = fields.get("cp_type", "star_attention")
        if isinstance(kind, Enum) and not isinstance(kind, str):  # TensorRT-LLM's `CpType.STAR` counts by its name.
            kind = kind.name
        if kind == "exact":
            return ExactConfig(**{**fields, "cp_type": "exact"})
        if kind in ("star_attention", "STAR"):
            return StarConfig(**{**fields, "cp_type": "star_attention"})
        raise ValueError('cp_type must be "exact" or "star_attention"')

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
    def star(self) -> StarConfig | None:
        """Star attention's sizes, if `cp_config` has them."""
        return self.cp_config if isinstance(self.cp_config, StarConfig) else None

    @property
    def is_exact(self) -> bool:
        """Whether `cp_config` asks for exact context parallelism."""
        return isinstance(self.cp_config, ExactConfig)

    @property
    def cp_rank(self) -> int:
        """This process's index among the ranks that share its context."""
        return self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        """This process's index among the ranks that divide the heads."""
        return self.rank % self.tp_size


def star_config(mapping: Mapping | None) -> StarConfig:
    """The mapping's Star sizes. Raises InvalidInputError if it has none."""
    if not isinstance(mapping, Mapping) or mapping.star is None:
        raise InvalidInputError(
            'Star attention needs mapping=Mapping(cp_config={"cp_type": "star_attention", "block_size": ...}), '
            f"got {mapping!r}"
        )
    return mapping.star
