"""The pass that CUDA graphs capture, and the buffers through which its masks come in and its results go out."""

from typing import Any

import torch
from torch import Tensor

from attnmux import AttentionMetadata
from attnmux.device import allocate, upload
from attnmux.integrations.transformers.batches import Wanted
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.masks import MaskPattern
from attnmux.integrations.transformers.passes import Pass, StepOutput
from attnmux.integrations.transformers.trees import Bools


class GraphedPass:
    """The `run` of the graph helpers. Graphs of all sizes share its buffers, so none keeps logits of its own.

    It knows nothing of its graphs, because in a reference cycle old ones could be collected during a later capture.
    """

    def __init__(self, model: Any, decoder: Stack, wanted: Wanted, max_rows: int, max_tokens: int) -> None:
        self._model = model
        self._decoder = decoder
        self._wanted = wanted
        self._max_rows = max_rows
        self._max_tokens = max_tokens
        self._results: list[Tensor] = []  # The logits come first, and then the hidden states.
        self._tree_masks: dict[MaskPattern, Tensor] | None = None

    def __call__(self, metadata: AttentionMetadata, tokens: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Fills the buffers. The graph helpers want a tensor for each token, and get an empty one."""
        positions = metadata.positions
        if shifts is not None:
            # Padding keeps the shifts of earlier steps, and a negative position could leave a table.
            positions = (positions + shifts).clamp(min=0)
        keep = None if self._wanted.all_logits else metadata.last_token_indices
        running = Pass(self._decoder.walk(), positions, metadata, keep, tree_masks=self._tree_masks)
        output = running.decode_with_states(self._model, tokens, self._wanted.hidden_layers)

        if not self._results:  # This is the first warm-up, so the memory belongs to no graph.
            num_logits = self._max_tokens if self._wanted.all_logits else self._max_rows
            states = [_buffer_like(each, self._max_tokens) for each in output.hidden_states]
            self._results = [_buffer_like(output.logits, num_logits), *states]
        for buffer, result in zip(self._results, [output.logits, *output.hidden_states], strict=True):
            buffer[: len(result)].copy_(result)
        return tokens.new_empty(len(tokens), 0)

    def read(self, num_rows: int, num_tokens: int) -> StepOutput:
        """Copies the latest step's results out, without its padding."""
        num_logits = num_tokens if self._wanted.all_logits else num_rows
        logits, *states = self._results
        return StepOutput(logits[:num_logits].clone(), [buffer[:num_tokens].clone() for buffer in states])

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
