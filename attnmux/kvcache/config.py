"""What a caller says about a KV cache."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from attnmux.configs.base import Config
from attnmux.limits import MAX_POSITION

_PoolSize = Annotated[int, Field(gt=0, le=MAX_POSITION)]
# These may exceed every request, as `sys.maxsize` does, but must fit 64 bits.
_Window = Annotated[int, Field(gt=0, lt=2**63)]
_Length = Annotated[int, Field(ge=0, lt=2**63)]


class CacheType(StrEnum):
    """What a cache stores.

    Attributes:
        SELF: A decoder's keys and values.
        CROSS: An encoder's keys and values, for cross attention. It has neither windows nor prefix reuse.
        SELFKONLY: The latents of multi-head latent attention (MLA), which serve as both keys and values.
    """

    SELF = "self"
    CROSS = "cross"
    SELFKONLY = "selfkonly"


class KvCacheConfig(Config):
    """The size of a cache, and what it may reuse and release.

    Args:
        max_tokens: The size of each layer's pool.
        free_gpu_memory_fraction: The share of the GPU's free memory to take; 0.9 if neither size is given. With both,
            the smaller pool wins.
        enable_block_reuse: Whether `admit` may start a request from the pages of earlier ones.
        max_attention_window: The tokens that each layer keeps: one number, one for each layer, or a shorter pattern
            that repeats. None is a layer that keeps everything.
        sink_token_length: The leading tokens that windowed layers keep as well.
        max_rewind_tokens: The tokens that can always be rewound. Windowed layers keep so many beyond their window, and
            recurrent layers keep their state from before each of them.
        max_window_tokens: The size of the windowed layers' pools, in place of `max_tokens`.
        max_state_slots: The copies of the recurrent state that there is room for. A request holds one for each state
            that it keeps, and a step takes as many again. The default is enough for `max_batch_size` requests, or 16.
        page_summaries: Whether to keep the mean key of each full page, by which sparse attention chooses pages.
        host_cache_size: The bytes of pinned host memory to which the prefix cache moves the pages that it evicts.

    Raises:
        InvalidInputError: A field is out of range.
    """

    max_tokens: _PoolSize | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    enable_block_reuse: bool = False
    max_attention_window: Annotated[tuple[_Window | None, ...], Field(min_length=1)] | None = None
    sink_token_length: _Length | None = None
    max_rewind_tokens: _Length = 0
    max_window_tokens: _PoolSize | None = None
    max_state_slots: _PoolSize | None = None
    page_summaries: bool = False
    host_cache_size: _Length | None = None

    @field_validator("max_attention_window", mode="before")
    @classmethod
    def _one_window_for_all(cls, value: object) -> object:
        if isinstance(value, int):
            return (value,)
        return value

    @model_validator(mode="after")
    def _host_cache_needs_reuse(self) -> Self:
        if self.host_cache_size and not self.enable_block_reuse:
            raise ValueError("host_cache_size extends the prefix cache, so it needs enable_block_reuse")
        return self
