"""One pass through an attached model.

Its state travels in a context variable, because not every model hands unknown keywords down to its layers.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnmux.errors import InvalidInputError

# Called as layer(run, query, key, value, mask, **keywords) with Transformers' [batch, heads, tokens, size] tensors.
Layer = Callable[..., Tensor]

_CURRENT: ContextVar["Pass"] = ContextVar("attnmux_pass")


@dataclass
class Pass:
    next_layer: Callable[[nn.Module], Layer]
    positions: Any  # a tensor; None lets the model number the tokens
    metadata: Any = None
    keep: Tensor | None = None  # the tokens that go through the LM head; None is all of them
    rows: Sequence[tuple[int, int]] = ()  # new tokens and whole length, where the rotation depends on the length
    num_context_tokens: int = 0  # the leading tokens, of rows with nothing cached
    fills_cross: bool = False  # the pass only stores the encoder's keys and values

    def decode(self, model: Any, tokens: Tensor, encoded: Tensor | None = None) -> Tensor:
        """Logits `[kept tokens, vocabulary]` for packed tokens."""
        if not model.config.is_encoder_decoder:
            positions = None if self.positions is None else self.positions[None]
            inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions}
        else:
            if encoded is None:
                # The model skips cross attention without encoder states. This token's keys are thrown away.
                encoded = torch.zeros(1, model.config.d_model, dtype=model.dtype, device=tokens.device)
            inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": (encoded[None],)}
        logits: Tensor = self._call(model, tokens.device, use_cache=False, **inputs).logits
        return logits[0]

    def encode(self, model: Any, inputs: Tensor) -> Tensor:
        """Packed encoder states, for packed tokens `[1, tokens]` or for a batch of audio features."""
        states: Tensor = self._call(model.get_encoder(), inputs.device, inputs).last_hidden_state
        return states.flatten(0, 1)

    def _call(self, module: nn.Module, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        previous = _CURRENT.set(self)
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):  # the cache has the model's dtype
                return module(*args, return_dict=True, **kwargs)
        finally:
            _CURRENT.reset(previous)


def current() -> Pass:
    try:
        return _CURRENT.get()
    except LookupError:
        raise InvalidInputError("model is attached to a PagedModel: use its step(), or detach() it first") from None


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    """What an attached model calls in place of its own attention."""
    run = current()
    output = run.next_layer(module)(run, query, key, value, attention_mask, **keywords)
    return output.view(query.shape[0], query.shape[2], query.shape[1], -1), None
