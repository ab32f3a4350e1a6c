"""The pass that CUDA graphs capture, and the buffers through which its masks come in and its results go out."""

from typing import Any

import torch
from torch import Tensor

from attnmux import AttentionMetadata
from attnmux.device import allocate, upload
from attnmux.integrations.transformers.batches import Wanted
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.masks import MaskPattern
from attnmux.integrations.transformers.passes import Pass
from attnmux.integrations.transformers.trees import Bools


class GraphedPass:
    """The `run` of the graph helpers. Graphs of all sizes share its buffers, so none keeps logits of its own.

    It knows nothing of its graphs, because in a reference cycle old ones could be collected during a later capture.
    """

    def __init__(self, model: Any, decoder: Stack, wanted: Wanted, max_tokens: int) -> None:
        self._model = model
        self._decoder = decoder
        self._wanted = wanted
        self._max_tokens = max_tokens
        self._logits: Tensor | None = None
        self._hidden_states: list[Tensor] = []
        self._tree_masks: dict[MaskPattern, Tensor] | None = None

    def __call__(self, metadata: AttentionMetadata, tokens: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Gives the logits, and leaves the hidden states for `read_hidden_states`."""
        positions = metadata.positions
        if shifts is not None:
            # Padding keeps the shifts of earlier steps, and a negative position could leave a table.
            positions = (positions + shifts).clamp(min=0)
        keep = None if self._wanted.all_logits else metadata.last_token_indices
        running = Pass(self._decoder.walk(), positions, metadata, keep, tree_masks=self._tree_masks)
        logits, hidden_states = running.decode_with_states(self._model, tokens, self._wanted.hidden_layers)

        # Only a warm-up comes to allocate these, so they belong to no graph's memory.
        if self._logits is None or len(self._logits) < len(logits):
            # Smaller graphs keep the old buffer alive through their outputs. Doubling bounds the sum.
            self._logits = _buffer_like(logits, 1 << (len(logits) - 1).bit_length())
        if not self._hidden_states:
            self._hidden_states = [_buffer_like(states, self._max_tokens) for states in hidden_states]

        for buffer, states in zip(self._hidden_states, hidden_states, strict=True):
            buffer[: len(states)].copy_(states)
        return self._logits[: len(logits)].copy_(logits)

    def read_hidden_states(self, num_tokens: int) -> list[Tensor]:
        """Copies the latest step's states out, without its padding."""
        return [buffer[:num_tokens].clone() for buffer in self._hidden_states]

    def allocate_masks(self, size: int) -> None:
        """Makes this a pass for trees, whose masks have up to `size` entries. Call it before any capture."""
        patterns = {site.mask for site in self._decoder.self_sites}
        self._tree_masks = {pattern: allocate(size, torch.bool, self._model.device) for pattern in patterns}

    def load_masks(self, masks: dict[MaskPattern, Bools]) -> bool:
        """Sends the next step's masks, and says whether they fit."""
        for pattern, buffer in (self._tree_masks or {}).items():
            mask = masks[pattern]
            if len(mask) > len(buffer):
                return False
            buffer[: len(mask)].copy_(upload(mask, buffer.device))
        return True


def _buffer_like(result: Tensor, length: int) -> Tensor:
    return allocate((length, *result.shape[1:]), result.dtype, result.device)
