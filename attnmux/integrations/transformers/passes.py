"""One pass through an attached model.

Its state travels in a context variable, because not every model hands unknown keywords down to its layers.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from attnmux.arrays import Ints
from attnmux.device import upload
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.masks import MaskPattern
from attnmux.integrations.transformers.selections import unwrap_selection

# What stands at an attention site. It is called with the pass, and then with what Transformers gives an attention
# function: the query, key and value as [batch, heads, tokens, size], the mask, and keywords.
SiteLayer: TypeAlias = Callable[..., Tensor]

_CURRENT: ContextVar["Pass"] = ContextVar("attnmux_pass")


class RowLength(NamedTuple):
    """What a rotation that depends on the length must know of a row."""

    new_tokens: int
    whole_length: int


class StepOutput(NamedTuple):
    """What `PagedModel.step` returns if it is asked for hidden states.

    Attributes:
        logits: The logits, as without `hidden_layers`.
        hidden_states: For each of `hidden_layers`, the `[tokens, hidden size]` states of all the step's tokens.
    """

    logits: Tensor
    hidden_states: list[Tensor]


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
        tree_masks: In a step with trees of draft tokens, the custom mask that stands in for each pattern.
        edit_decoder_inputs: Changes the keywords with which a multimodal model calls its text decoder.
        compressed_kv: The latents that the running MLA layer has just expanded.
        mixer_batches: How the recurrent layers cut the rows. The first of them works it out.
    """

    next_layer: Callable[[nn.Module], SiteLayer]
    positions: Tensor | None
    metadata: Any = None
    keep: Tensor | None = None
    row_lengths: Sequence[RowLength] = ()
    num_context_tokens: int = 0
    fills_cross: bool = False
    tree_masks: dict[MaskPattern, Tensor] | None = None
    edit_decoder_inputs: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    compressed_kv: Tensor | None = None
    mixer_batches: Any = None

    def shift_positions(self, shifts: Ints | None) -> None:
        """Adds a number to each token's position. It moves the token for the model, and not in the cache."""
        if shifts is not None and self.positions is not None:
            self.positions = self.positions + upload(shifts, self.positions.device)

    def decode(self, model: Any, tokens: Tensor, encoded: Tensor | None = None, **more_inputs: Any) -> Tensor:
        """Runs the decoder on packed tokens, and gives `[kept tokens, vocabulary]` logits."""
        logits: Tensor = self._run_decoder(model, tokens, encoded, more_inputs).logits
        return logits[0]

    def decode_with_states(self, model: Any, tokens: Tensor, hidden_layers: Sequence[int]) -> StepOutput:
        """The same, with these entries of Transformers' `hidden_states` for all the tokens."""
        if not hidden_layers:
            return StepOutput(self.decode(model, tokens), [])
        output = self._run_decoder(model, tokens, None, {"output_hidden_states": True})
        states = output.decoder_hidden_states if model.config.is_encoder_decoder else output.hidden_states
        if not states:
            raise UnsupportedError(f"hidden_layers: {type(model).__name__} reports no hidden states")
        if not all(-len(states) <= layer < len(states) for layer in hidden_layers):
            raise InvalidInputError(f"hidden_layers must index {len(states)} hidden states, got {list(hidden_layers)}")
        return StepOutput(output.logits[0], [_by_token(states[layer], len(tokens)) for layer in hidden_layers])

    def encode(self, model: Any, inputs: Tensor) -> Tensor:
        """Runs the encoder on packed tokens, `[1, tokens]`, or on a batch of audio features. Its states are packed."""
        states: Tensor = self._call(model.get_encoder(), inputs.device, inputs).last_hidden_state
        return states.flatten(0, 1)

    def _run_decoder(self, model: Any, tokens: Tensor, encoded: Tensor | None, more_inputs: dict[str, Any]) -> Any:
        inputs: dict[str, Any]
        if model.config.is_encoder_decoder:
            if encoded is None:
                # The model skips cross attention without encoder states. This token's keys are thrown away.
                encoded = torch.zeros(1, model.config.d_model, dtype=model.dtype, device=tokens.device)
            inputs = {"decoder_input_ids": tokens[None], "encoder_outputs": (encoded[None],)}
        else:
            position_ids = None if self.positions is None else self.positions[None]
            inputs = {"input_ids": tokens[None], "position_ids": position_ids}
        return self._call(model, tokens.device, use_cache=False, **{**inputs, **more_inputs})

    def _call(self, module: nn.Module, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        previous = _CURRENT.set(self)
        try:
            # Autocast stays off, since the cache has the model's own dtype.
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return module(*args, return_dict=True, **kwargs)
        finally:
            _CURRENT.reset(previous)


def _by_token(states: Tensor, num_tokens: int) -> Tensor:
    """Drops the batch of one. Models with several residual streams put those before it, or after the tokens."""
    if states.shape[:2] == (1, num_tokens):
        return states[0]
    return states[:, 0].transpose(0, 1)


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
    attention_mask = unwrap_selection(attention_mask, keywords)
    output = layer(current, query, key, value, attention_mask, **keywords)
    batch, heads, tokens, _ = query.shape
    return output.view(batch, tokens, heads, -1), None
