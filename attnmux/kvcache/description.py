"""All that an exported request says about itself, apart from its tensors' data.

State files store this as JSON, and docs/saving.md defines each field. Every later release must accept it, so a new
field needs a default. Earlier releases refuse a field that they don't know, so a file that has one needs a new format
version. A file may be damaged, so each number has bounds. Nothing here depends on the page size.
"""

from itertools import pairwise
from typing import Annotated, Self, TypeAlias

import torch
from pydantic import AfterValidator, Field, JsonValue, model_validator

from attnmux.configs.base import Config, PositiveSize, Size
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.saved_rules import LayerRule


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype's name within torch."""
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    """The dtype of this name. Raises ValueError if there is none."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError("torch has no such dtype")
    return dtype


_Dtype: TypeAlias = Annotated[str, AfterValidator(lambda name: dtype_name(named_dtype(name)))]
_Digest: TypeAlias = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class LayerFormat(Config):
    """How one layer stores a token. `group` numbers the distinct windows, in the order of their first layers."""

    num_kv_heads: PositiveSize
    head_dim: PositiveSize
    v_head_dim: PositiveSize | None
    dtype: _Dtype
    index_head_dim: PositiveSize | None
    index_dtype: _Dtype | None
    window: PositiveSize | None
    sink_tokens: Size
    group: Size


class StateFormat(Config):
    """One tensor of a layer's recurrent state."""

    layer_idx: Size
    name: str
    shape: tuple[PositiveSize, ...]
    dtype: _Dtype


class CacheFormat(Config):
    """What two caches must have in common for a request to move between them."""

    cache_type: CacheType
    layers: tuple[LayerFormat | None, ...]
    states: tuple[StateFormat, ...]
    tp_size: PositiveSize
    tp_rank: Size
    cp_size: PositiveSize
    cp_rank: Size
    cp_config: dict[str, str | int] | None


class Range(Config):
    """The tokens `[start, end)`."""

    start: Size
    end: Size


class Mark(Config):
    """The digest of a content or a bidirectional span, and the position at which that begins."""

    position: Size
    digest: _Digest


class PromptDescription(Config):
    """What lets a request's pages join a prefix index. See `Prompt` and `Trail` for the fields."""

    num_token_ids: Size
    length: PositiveSize
    root: _Digest
    marks: tuple[Mark, ...]
    spans: tuple[Range, ...]
    marked_end: Size
    open: bool
    publishes: bool


class StateDescription(Config):
    """An exported request.

    Args:
        format: The cache that it came from.
        num_tokens: Its length, across all ranks.
        num_stored: The tokens that this rank has been given to store.
        context_len: The whole length of its context if Star attention splits that across ranks, and otherwise 0.
        holes: For each layer group, the range of the stored tokens that it has let go of. The tensors leave those out.
        state_ages: For each recurrent state that is kept, how many tokens ago it was.
        rules: By layer, how its keys were computed, as far as the cache knows.
        trusted: Whether every layer is known to have written every token under those rules.
        prompt: Its prompt, if it was admitted to a cache with prefix reuse.
        notes: What an integration knows about it.
        fingerprint: The text that `RequestState.with_fingerprint` was given, if any.
    """

    format: CacheFormat
    num_tokens: Size
    num_stored: Size
    context_len: Size
    holes: tuple[Range, ...]
    state_ages: tuple[Size, ...]
    rules: dict[Size, LayerRule]
    trusted: bool
    prompt: PromptDescription | None
    notes: dict[str, JsonValue]
    fingerprint: str | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        layers = {index: layer for index, layer in enumerate(self.format.layers) if layer is not None}
        if len(self.holes) != max((layer.group for layer in layers.values()), default=0) + 1:
            raise ValueError(f"holes has {len(self.holes)} entries, expected one for each layer group")
        if not all(hole.start <= hole.end <= self.num_stored for hole in self.holes):
            raise ValueError(f"holes must lie within num_stored={self.num_stored}")
        if any((layer.index_head_dim is None) != (layer.index_dtype is None) for layer in layers.values()):
            raise ValueError("a layer has only one of index_head_dim and index_dtype")
        if self.format.states and self.num_tokens:
            rising = all(earlier < later for earlier, later in pairwise([*self.state_ages, self.num_tokens]))
            if not rising or 0 not in self.state_ages:
                raise ValueError("state_ages must rise from 0 to less than num_tokens")
        elif self.state_ages:
            raise ValueError("state_ages must be empty for a request without recurrent state or without tokens")
        if self.trusted and not self.rules.keys() >= layers.keys():
            raise ValueError("a trusted request needs the rule of every layer")
        return self
