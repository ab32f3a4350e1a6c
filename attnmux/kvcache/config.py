"""What a caller says about a KV cache."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from attnmux.configs.base import Config
from attnmux.limits import MAX_POSITION

_PoolSize = Annotated[int, Field(gt=0, le=MAX_POSITION)]


class CacheType(StrEnum):
    SELF = "self"
    CROSS = "cross"
    SELFKONLY = "selfkonly"


class KvCacheConfig(Config):
    """The size of a cache, and what it may reuse and release.

    With both `max_tokens` and `free_gpu_memory_fraction`, the smaller pool wins. `max_attention_window` has one
    entry per layer, or a shorter pattern that repeats; None is a layer that sees everything. Windowed layers keep
    the first `sink_token_length` tokens, and `max_rewind_tokens` more than their window, so that so many can be
    rewound. `max_window_tokens` gives their pools a size of their own.
    """

    max_tokens: _PoolSize | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    enable_block_reuse: bool = False
    max_attention_window: Annotated[tuple[PositiveInt | None, ...], Field(min_length=1)] | None = None
    sink_token_length: NonNegativeInt | None = None
    max_rewind_tokens: NonNegativeInt = 0
    max_window_tokens: _PoolSize | None = None

    @field_validator("max_attention_window", mode="before")
    @classmethod
    def _one_window_for_all(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int) else value
