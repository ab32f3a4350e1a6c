"""One pass through an attached model.

Its state travels in a context variable, because not every model hands unknown keywords down to its layers.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from attnmux.errors import InvalidInputError

# What stands at an attention site. It is called with the pass, and then with what Transformers gives an attention
# function: the query, key and value as [batch, heads, tokens, size], the mask, and keywords.
SiteLayer: TypeAlias = Callable[..., Tensor]

_CURRENT: ContextVar["Pass"] = ContextVar("attnmux_pass")


class RowLength(NamedTuple):
    """What a rotation that depends on the length must know of a row."""

    new_tokens: int
    whole_length: int


@dataclass
class Pass:
    """What the patched modules need to know while the model runs.

    Attributes:
        next_layer: Gives the layer for the attention module that is calling.
        positions: Each token's position. None lets the model number the tokens.
        metadata: The prepared metadata. The probe has none.
        keep: The indices of the tokens that go through the LM head. None stands for all of them.
        row_lengths: The rows' lengths, if the model's rotation depends on them.
        num_context_tokens: How many of the leading tokens belong to rows with nothing cached.
        fills_cross: Whether the pass only stores the encoder's keys and values.
    """

    next_layer: Callable[[nn.Module], SiteLayer]
    positions: Tensor | None
    metadata: Any = None
    keep: Tensor | None = None
    row_lengths: Sequence[RowLength] = ()
    num_context_tokens: int = 0
    fills_cross: bool = False

    def decode(self, model: Any, tokens: Tensor, encoded: Tensor | None = None) -> Tensor:
        """Runs the decoder on packed tokens, and gives `[kept tokens, vocabulary]` logits."""
        inputs: dict[str, Any]
        if model.config.is_encoder_decoder:
            if encoded is None:
                # The model skips cross attention without encoder states. This token's keys are thrown away.
                encoded = torch.zeros(1, model.config.d_model, dtype=model.dtype, device=tokens.device)
            inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": (encoded[None],)}
        else:
            position_ids = None if self.positions is None else self.positions[None]
            inputs = {"input_ids": tokens[None], "position_ids": position_ids}
        logits: Tensor = self._call(model, tokens.device, use_cache=False, **inputs).logits
        return logits[0]

    def encode(self, model: Any, inputs: Tensor) -> Tensor:
        """Runs the encoder on packed tokens, `[1, tokens]`, or on a batch of audio features. Its states are packed."""
        states: Tensor = self._call(model.get_encoder(), inputs.device, inputs).last_hidden_state
        return states.flatten(0, 1)

    def _call(self, module: nn.Module, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        previous = _CURRENT.set(self)
        try:
            # Autocast stays off, since the cache has the model's own dtype.
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return module(*args, return_dict=True, **kwargs)
        finally:
            _CURRENT.reset(previous)


def current_pass() -> Pass:
    """The pass in progress. Raises `InvalidInputError` if there is none, as when a user calls an attached model."""
    try:
        return _CURRENT.get()
    except LookupError:
        raise InvalidInputError("model is attached to a PagedModel: use its step(), or detach() it first") from None


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    """What an attached model calls in place of its own attention. It gives the output, and no attention weights."""
    current = current_pass()
    layer = current.next_layer(module)
    output = layer(current, query, key, value, attention_mask, **keywords)
    batch, heads, tokens, _ = query.shape
    return output.view(batch, tokens, heads, -1), None
