"""Replaying a model's steps as CUDA graphs: which steps can be, and the graphs of each kind and size."""

import logging
from typing import Any

import numpy as np
from torch import Tensor

from attnmux import AttentionMetadata, DecodeGraphs
from attnmux.arrays import Ints
from attnmux.device import allocate
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import TokenBatch, Wanted
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.passes import Pass, StepOutput
from attnmux.metadata.graphs import StepGraphs

logger = logging.getLogger(__name__)

MAX_ROWS = 256
_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, MAX_ROWS)


class Graphs:
    """A model's graphs. Each is captured by the first step that needs it.

    Steps whose rows all have the same few tokens get graphs of that shape, which every GPU backend takes and for which
    it picks its decode kernels. Any other step gets a graph that is sized by its tokens.

    Args:
        model: The attached model.
        attachment: What is known of it.
        decoder: Its layers.
        metadata: The metadata of its eager steps.
        max_draft_tokens: Rows of up to one more token count as decode rows.
        max_tokens: The most tokens of any other step that is replayed.
        eager_reason: Why the caller rules all graphs out, or None.

    Attributes:
        eager_reason: Why no step is replayed, or None.
    """

    devices: tuple[str, ...] = ("cuda",)

    def __init__(
        self,
        model: Any,
        attachment: Attachment,
        decoder: Stack,
        metadata: AttentionMetadata,
        *,
        max_draft_tokens: int,
        max_tokens: int,
        eager_reason: str | None,
    ) -> None:
        self._model = model
        self._decoder = decoder
        self._metadata = metadata
        self._takes_shifts = attachment.has_text_decoder
        # A recurrent layer cuts a row of drafts at checkpoints, which only the host knows.
        self._max_decode_tokens = 1 if attachment.mixers else 1 + max_draft_tokens
        self._max_tokens = max_tokens
        self._passes: dict[Wanted, _GraphedPass] = {}
        self._decode_graphs: dict[tuple[Wanted, int], DecodeGraphs] = {}  # The number is each row's tokens.
        self._mixed_graphs: dict[Wanted, StepGraphs] = {}
        self.eager_reason = eager_reason or _why_no_graphs(attachment)
        if self.eager_reason is None and model.device.type not in self.devices:
            self.eager_reason = "the model is not on a CUDA device"
        self._why_not_mixed = _why_no_mixed_graphs(model, attachment)

    @property
    def prefill_eager_reason(self) -> str | None:
        """Why steps with longer or unequal rows are not replayed, or None."""
        return self.eager_reason or self._why_not_mixed

    def clear(self) -> None:
        """Drops all graphs, as when they point at weights that were replaced."""
        self._decode_graphs.clear()
        self._mixed_graphs.clear()

    def capture(self) -> None:
        """Captures every size for steps that want each row's last logits, and for drafts that want all."""
        wanted = Wanted()
        if self.eager_reason is None:
            try:
                self._for_decode(wanted, 1).capture()
                if self._max_decode_tokens > 1:
                    self._for_decode(Wanted(all_logits=True), self._max_decode_tokens).capture()
            except UnsupportedError as refusal:
                self._stop_all(refusal)
        if self.prefill_eager_reason is None:
            try:
                self._for_mixed(wanted).capture()
            except UnsupportedError as refusal:
                self._stop_mixed(refusal)

    def replay(self, batch: TokenBatch, wanted: Wanted, shifts: Ints | None = None) -> StepOutput | None:
        """Runs a step, with `shifts` added to its tokens' positions. None means that it must run eagerly."""
        num_rows = len(batch.ids)
        num_tokens = len(batch.tokens)
        if self.eager_reason is not None or num_rows > MAX_ROWS:
            return None
        if num_tokens == num_rows:
            wanted = wanted._replace(all_logits=False)  # Both kinds are the same here, so they share their graphs.
        longest = int(batch.lens.max())

        # A refusal comes from the warm-up, so nothing was captured or cached.
        if longest <= self._max_decode_tokens and num_tokens == longest * num_rows:
            try:
                self._for_decode(wanted, longest).step(batch.ids, *self._inputs(batch, shifts))
            except UnsupportedError as refusal:
                self._stop_all(refusal)
                return None
        elif self._why_not_mixed is None and num_tokens <= self._most_mixed_tokens(wanted):
            try:
                self._for_mixed(wanted).step(batch.ids, batch.lens, *self._inputs(batch, shifts), num_contexts=0)
            except UnsupportedError as refusal:
                self._stop_mixed(refusal)
                return None
        else:
            return None
        return self._passes[wanted].read(num_rows, num_tokens)

    def _inputs(self, batch: TokenBatch, shifts: Ints | None) -> list[Tensor]:
        if not self._takes_shifts:
            return batch.upload(self._model.device)
        return batch.upload(self._model.device, np.zeros_like(batch.tokens) if shifts is None else shifts)

    def _example_inputs(self) -> list[Tensor]:
        one = np.ones(1, np.int64)
        return self._inputs(TokenBatch([0], one, one), None)

    def _most_mixed_tokens(self, wanted: Wanted) -> int:
        """Logits for all tokens take so much memory that only steps of drafts get a buffer for them."""
        if wanted.all_logits:
            return min(self._max_tokens, MAX_ROWS * self._max_decode_tokens)
        return self._max_tokens

    def _pass(self, wanted: Wanted) -> "_GraphedPass":
        if wanted not in self._passes:
            max_tokens = max(self._most_mixed_tokens(wanted), MAX_ROWS * self._max_decode_tokens)
            self._passes[wanted] = _GraphedPass(self._model, self._decoder, wanted, max_tokens)
        return self._passes[wanted]

    def _for_decode(self, wanted: Wanted, tokens_per_row: int) -> DecodeGraphs:
        key = (wanted, tokens_per_row)
        if key not in self._decode_graphs:
            self._decode_graphs[key] = DecodeGraphs(
                self._metadata,
                self._pass(wanted),
                self._example_inputs(),
                batch_sizes=_BATCH_SIZES,
                max_draft_tokens=tokens_per_row - 1,
            )
        return self._decode_graphs[key]

    def _for_mixed(self, wanted: Wanted) -> StepGraphs:
        if wanted not in self._mixed_graphs:
            self._mixed_graphs[wanted] = StepGraphs(
                self._metadata,
                self._pass(wanted),
                self._example_inputs(),
                token_sizes=token_sizes(self._most_mixed_tokens(wanted)),
                max_batch_size=MAX_ROWS,
            )
        return self._mixed_graphs[wanted]

    def _stop_all(self, refusal: UnsupportedError) -> None:
        self.eager_reason = str(refusal)
        logger.info("decoding without CUDA graphs: %s", refusal)

    def _stop_mixed(self, refusal: UnsupportedError) -> None:
        self._why_not_mixed = str(refusal)
        logger.info("running prompts without CUDA graphs: %s", refusal)


class _GraphedPass:
    """The pass that graphs capture. All sizes leave their results in the same buffers, so none keeps its own.

    It knows nothing of `Graphs`, because in a reference cycle old graphs could be collected during a later capture.
    """

    def __init__(self, model: Any, decoder: Stack, wanted: Wanted, max_tokens: int) -> None:
        self._model = model
        self._decoder = decoder
        self._wanted = wanted
        self._max_tokens = max_tokens
        self._buffers: list[Tensor] = []  # The logits come first, and then the hidden states.

    def __call__(self, metadata: AttentionMetadata, tokens: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Fills the buffers. The graph helpers want a tensor for each token, and get an empty one."""
        positions = metadata.positions
        if shifts is not None:
            # Padding keeps the shifts of earlier steps, and a negative position could leave a table.
            positions = (positions + shifts).clamp(min=0)
        keep = None if self._wanted.all_logits else metadata.last_token_indices[:MAX_ROWS]
        running = Pass(self._decoder.walk(), positions, metadata, keep)
        output = running.decode_with_states(self._model, tokens, self._wanted.hidden_layers)

        if not self._buffers:  # This is the first warm-up, so the memory belongs to no graph.
            num_logits = self._max_tokens if self._wanted.all_logits else MAX_ROWS
            states = [_buffer_like(each, self._max_tokens) for each in output.hidden_states]
            self._buffers = [_buffer_like(output.logits, num_logits), *states]
        for buffer, result in zip(self._buffers, [output.logits, *output.hidden_states], strict=True):
            buffer[: len(result)].copy_(result)
        return tokens.new_empty(len(tokens), 0)

    def read(self, num_rows: int, num_tokens: int) -> StepOutput:
        """Copies the latest step's results out, without its padding."""
        num_logits = num_tokens if self._wanted.all_logits else num_rows
        logits, *states = self._buffers
        return StepOutput(logits[:num_logits].clone(), [buffer[:num_tokens].clone() for buffer in states])


def token_sizes(largest: int) -> list[int]:
    """The sizes of graphs for any batch. From 256 tokens on, each is at most an eighth larger than the one before."""
    sizes = [8, 16, 32]
    while sizes[-1] < largest:
        power_of_two = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(32, power_of_two // 8))
    return [size for size in sizes if size < largest] + [largest]


def _buffer_like(result: Tensor, length: int) -> Tensor:
    return allocate((length, *result.shape[1:]), result.dtype, result.device)


def _why_no_graphs(attachment: Attachment) -> str | None:
    if attachment.rope_follows_length:
        return "the model's rotary frequencies depend on each request's length"
    if attachment.sites.host_sync is not None:
        return f"the model waits for the device in {attachment.sites.host_sync}"
    return None


def _why_no_mixed_graphs(model: Any, attachment: Attachment) -> str | None:
    if attachment.mixers:
        return "its recurrent layers take their shapes from the rows' lengths"
    if attachment.sites.is_latent:
        return "latent attention takes other kernels for a new prompt than for the other rows"
    if model.config.is_encoder_decoder:
        return "graphs for any batch take no cross attention"
    return None
