"""Replaying a model's steps as CUDA graphs: which steps can be, and the graphs of each kind and size."""

import gc
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from attnmux import AttentionMetadata, DecodeGraphs, StepGraphs
from attnmux.arrays import Ints
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import TokenBatch, Wanted
from attnmux.integrations.transformers.graphed_pass import GraphedPass
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.passes import StepOutput
from attnmux.integrations.transformers.trees import TreeStep

logger = logging.getLogger(__name__)

MAX_ROWS = 256
_MAX_MIXED_LOGITS = 512
_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, MAX_ROWS)
_NO_ROOM = "the device ran out of memory while such graphs held some; a lower max_graph_tokens needs less"

_Result = TypeVar("_Result")


class _Kind(NamedTuple):
    """The steps that one family of graphs takes. Without `tokens_per_row`, its graphs are sized by tokens."""

    wanted: Wanted
    tokens_per_row: int | None = None
    has_trees: bool = False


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
        cache_tokens: The size of the cache. Trees are replayed if their rows have no more keys together.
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
        cache_tokens: int,
        eager_reason: str | None,
    ) -> None:
        self._model = model
        self._decoder = decoder
        self._metadata = metadata
        self._takes_shifts = attachment.has_text_decoder
        # A recurrent layer cuts a row of drafts at checkpoints, which only the host knows.
        self._max_decode_tokens = 1 if attachment.mixers else 1 + max_draft_tokens
        self._max_tokens = max_tokens
        self._cache_tokens = cache_tokens
        self._passes: dict[_Kind, GraphedPass] = {}  # Kinds that differ only in their rows' lengths share one.
        self._graphs: dict[_Kind, DecodeGraphs | StepGraphs] = {}
        self._replays_trees = True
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
        self._graphs.clear()

    def capture(self) -> None:
        """Captures every size for steps that want each row's last logits, and for chains of drafts that want all."""
        plain = _Kind(Wanted())
        kinds = [plain._replace(tokens_per_row=1), plain]
        if self._max_decode_tokens > 1:
            kinds.append(_Kind(Wanted(all_logits=True), self._max_decode_tokens))
        for kind in kinds:
            self.with_room(partial(self._capture, kind))

    def with_room(self, attempt: Callable[[], _Result]) -> _Result:
        """Calls a function that changes nothing if it raises. If memory runs out, it frees some and calls it again.

        The graphs for any batch keep the activations of their largest size, so they are given up for good.
        """
        try:
            return attempt()
        except torch.OutOfMemoryError:
            if not self._has_mixed_graphs():
                raise
        # The traceback holds the failed pass's tensors until its handler has ended.
        logger.warning("steps with prompts run without CUDA graphs from here on: %s", _NO_ROOM)
        self._why_not_mixed = _NO_ROOM
        self._graphs = {kind: graphs for kind, graphs in self._graphs.items() if kind.tokens_per_row is not None}
        gc.collect()
        torch.cuda.empty_cache()
        return attempt()

    def replay(
        self,
        batch: TokenBatch,
        wanted: Wanted,
        shifts: Ints | None = None,
        trees: TreeStep | None = None,
        prompt_lens: Ints | None = None,
    ) -> StepOutput | None:
        """Runs a step, with `shifts` added to its tokens' positions. None means that it must run eagerly.

        `prompt_lens` is given if the layers must know of it, which only graphs for any batch can tell them.
        """
        if self.eager_reason is not None:
            return None
        kind = self._kind_of(batch, wanted, has_trees=trees is not None, has_prompts=prompt_lens is not None)
        if kind is None or not self._may_replay(kind):
            return None
        graphed = self._pass_of(kind)
        if trees is not None:
            if not graphed.load_masks(trees.masks):
                return None
            shifts = trees.shifts if shifts is None else shifts + trees.shifts

        logits = self.with_room(partial(self._step, kind, batch, shifts, prompt_lens))
        if logits is None:
            return None
        if not kind.wanted.all_logits:
            logits = logits[: len(batch.ids)]  # DecodeGraphs takes every output for one by token.
        return StepOutput(logits, graphed.read_hidden_states(len(batch.tokens)))

    def _capture(self, kind: _Kind) -> None:
        if self._may_replay(kind):
            try:
                self._graphs_of(kind).capture()
            except UnsupportedError as refusal:
                self._note_refusal(kind, refusal)

    def _step(self, kind: _Kind, batch: TokenBatch, shifts: Ints | None, prompt_lens: Ints | None) -> Tensor | None:
        """Gives the logits, or None if such graphs turn out to be impossible."""
        if not self._may_replay(kind):
            return None
        graphs = self._graphs_of(kind)
        inputs = self._inputs(kind, batch, shifts)
        logits: Tensor
        try:
            if isinstance(graphs, StepGraphs):
                logits = graphs.step(batch.ids, batch.lens, *inputs, num_contexts=0, prompt_lens=prompt_lens)
            else:
                logits = graphs.step(batch.ids, *inputs)
        except UnsupportedError as refusal:  # It comes from the warm-up, so nothing was captured or cached.
            self._note_refusal(kind, refusal)
            return None
        return logits

    def _has_mixed_graphs(self) -> bool:
        return any(kind.tokens_per_row is None for kind in self._graphs)

    def _kind_of(self, batch: TokenBatch, wanted: Wanted, has_trees: bool, has_prompts: bool) -> _Kind | None:
        """Gives None for a step that is too large for any graph."""
        num_rows = len(batch.ids)
        num_tokens = len(batch.tokens)
        if num_rows > MAX_ROWS:
            return None
        if num_tokens == num_rows:  # Its last logits are all of them.
            wanted = wanted._replace(all_logits=False)
        longest = int(batch.lens.max())
        if longest <= self._max_decode_tokens and num_tokens == longest * num_rows and not has_prompts:
            return _Kind(wanted, longest, has_trees)
        if has_trees or num_tokens > self._most_mixed_tokens(wanted):
            return None
        return _Kind(wanted)

    def _may_replay(self, kind: _Kind) -> bool:
        if kind.tokens_per_row is None:
            return self.prefill_eager_reason is None
        return self.eager_reason is None and (self._replays_trees or not kind.has_trees)

    def _note_refusal(self, kind: _Kind, refusal: UnsupportedError) -> None:
        logger.info("running without CUDA graphs: %s", refusal)
        del self._graphs[kind]
        if kind.has_trees:
            self._replays_trees = False
        elif kind.tokens_per_row is None:
            self._why_not_mixed = str(refusal)
        else:
            self.eager_reason = str(refusal)

    def _inputs(self, kind: _Kind, batch: TokenBatch, shifts: Ints | None) -> list[Tensor]:
        if not self._takes_shifts and not kind.has_trees:
            return batch.upload(self._model.device)
        return batch.upload(self._model.device, np.zeros_like(batch.tokens) if shifts is None else shifts)

    def _most_mixed_tokens(self, wanted: Wanted) -> int:
        """Logits for all tokens take much memory, and the largest size is always captured."""
        if wanted.all_logits:
            return min(self._max_tokens, _MAX_MIXED_LOGITS)
        return self._max_tokens

    def _pass_of(self, kind: _Kind) -> GraphedPass:
        key = kind._replace(tokens_per_row=None)
        if key not in self._passes:
            max_tokens = max(self._most_mixed_tokens(kind.wanted), MAX_ROWS * self._max_decode_tokens)
            graphed = GraphedPass(self._model, self._decoder, kind.wanted, max_tokens)
            if kind.has_trees:
                graphed.allocate_masks(self._max_decode_tokens * self._cache_tokens)
            self._passes[key] = graphed
        return self._passes[key]

    def _graphs_of(self, kind: _Kind) -> DecodeGraphs | StepGraphs:
        if kind in self._graphs:
            return self._graphs[kind]
        one = np.ones(1, np.int64)
        examples = self._inputs(kind, TokenBatch([0], one, one), None)
        graphed = self._pass_of(kind)
        if kind.tokens_per_row is None:
            sizes = token_sizes(self._most_mixed_tokens(kind.wanted))
            self._graphs[kind] = StepGraphs(
                self._metadata, graphed, examples, sizes, max_batch_size=MAX_ROWS, per_row=not kind.wanted.all_logits
            )
        else:
            num_drafts = kind.tokens_per_row - 1
            self._graphs[kind] = DecodeGraphs(self._metadata, graphed, examples, _BATCH_SIZES, num_drafts)
        return self._graphs[kind]


def token_sizes(largest: int) -> list[int]:
    """The sizes of graphs for any batch. From 256 tokens on, each is at most an eighth larger than the one before."""
    sizes = [8, 16, 32]
    while sizes[-1] < largest:
        power_of_two = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + max(32, power_of_two // 8))
    return [size for size in sizes if size < largest] + [largest]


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
