"""Running a model's passes over its caches. A step that `graphs.py` cannot replay runs eagerly here."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux.arrays import Ints, indptr, ranges
from attnmux.device import upload
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import TokenBatch, Wanted
from attnmux.integrations.transformers.caches import build_cache, build_cross_cache, cache_dtype
from attnmux.integrations.transformers.fingerprint import Fingerprint
from attnmux.integrations.transformers.graphs import MAX_ROWS, Graphs
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.media import Feed, LookAhead, Media
from attnmux.integrations.transformers.media_prompt import media_checksum
from attnmux.integrations.transformers.options import Options
from attnmux.integrations.transformers.passes import Pass, RowLength, StepOutput
from attnmux.integrations.transformers.trees import Bools, TreeStep, chain
from attnmux.integrations.transformers.twins import Twins
from attnmux.kvcache.ids import RequestId

# The kinds of row, in the order in which MLA and Star need them.
_FRESH_PROMPT = 0  # It has several tokens, and nothing cached.
_LATER_CHUNK = 1  # It has several tokens, which follow cached ones.
_ONE_TOKEN = 2

_CONTEXT_CHECKSUM = "checksum"  # The key of a request's note in the cache.

_TREES_AND_MEDIA = "trees: a step that has them cannot also bring the tokens of a picture"


class _Kept(NamedTuple):
    """The indices of the tokens whose results an eager step returns, in the order in which it returns them."""

    logits: Ints
    states: Ints
    hidden_layers: tuple[int, ...] = ()

    @classmethod
    def of(cls, batch: TokenBatch, wanted: Wanted) -> "_Kept":
        everything = np.arange(len(batch.tokens))
        logits = everything if wanted.all_logits else batch.lens.cumsum() - 1
        return cls(logits, everything if wanted.hidden_layers else everything[:0], wanted.hidden_layers)

    def moved(self, places: Ints) -> "_Kept":
        """The same tokens in a batch that has token `i` at `places[i]`."""
        return _Kept(places[self.logits], places[self.states], self.hidden_layers)


_NOTHING = _Kept(np.zeros(0, np.int64), np.zeros(0, np.int64))


class _Rows(NamedTuple):
    """A batch in the order in which its rows run."""

    batch: TokenBatch
    kinds: Ints
    cached: Ints
    places: Ints  # Where each token of the caller's batch went.

    @property
    def num_fresh(self) -> int:
        return int(np.count_nonzero(self.kinds == _FRESH_PROMPT))


class Runner:
    """Owns a `PagedModel`'s caches, layers and graphs. It takes inputs that have been checked.

    Attributes:
        cache: The decoder's cache, which knows the cross cache.
        graphs: The CUDA graphs.
        media: What is known of the requests that came with pictures.
        fingerprint: What a saved request records of the model.
    """

    def __init__(self, model: Any, attachment: Attachment, options: Options) -> None:
        backend = options.backend
        mapping = options.mapping
        self._model = model
        self._attachment = attachment
        self._device: torch.device = model.device
        self._is_star = options.is_star
        self._spans_ranks = options.spans_ranks
        # Only a sparse layer asks where a prompt ends. On STAR, `ingest` has told it.
        self._tells_prompt_lens = options.is_sparse and not options.is_star
        max_draft_tokens = options.cache_config.max_rewind_tokens

        sites = attachment.sites
        self._decoder = Stack(
            backend, sites.decoder, options.layer_options, is_decoder=True, max_draft_tokens=max_draft_tokens
        )
        # The encoder has no cache to quantise.
        self._encoder = Stack(backend, sites.encoder, {**options.layer_options, "quant_config": None}, is_decoder=False)
        self._mask_patterns = {site.mask for site in self._decoder.self_sites}

        storage = {
            "tokens_per_block": options.tokens_per_block,
            "dtype": cache_dtype(model, sites.decoder, options.layer_options),
            "device": self._device,
        }
        # These size the buffers of graphs. An eager step may exceed them.
        limits: dict[str, Any] = {
            "max_num_requests": MAX_ROWS,
            "max_num_tokens": max(options.max_graph_tokens, MAX_ROWS * (1 + max_draft_tokens)),
        }
        self.cache = build_cache(model, attachment, self._decoder.self_sites, options.cache_config, mapping, storage)
        cross_metadata = None
        if self._decoder.cross_sites:
            self.cache.cross_cache = build_cross_cache(self._decoder.cross_sites, options.max_encoder_tokens, storage)
            cross_metadata = backend.Metadata(kv_cache_manager=self.cache.cross_cache, **limits)
            self._encoder_metadata = backend.Metadata(kv_cache_manager=None, **limits)
        self._metadata = backend.Metadata(kv_cache_manager=self.cache, mapping=mapping, cross=cross_metadata, **limits)

        self.graphs = Graphs(
            model,
            attachment,
            self._decoder,
            self._metadata,
            max_draft_tokens=max_draft_tokens,
            max_tokens=options.max_graph_tokens,
            cache_tokens=max(self.cache.core.pool_sizes, default=0) * options.tokens_per_block,
            eager_reason=self._why_eager(options),
        )
        self.media = Media(model, attachment, self.cache)
        self.fingerprint = Fingerprint(model, attachment.weights, options.layer_options)
        self._weight_moves = attachment.weight_moves

    def check_model(self) -> None:
        """Drops the graphs and the prefixes that belong to earlier weights. Call it before any pass.

        Raises:
            InvalidInputError: The model has changed in a way that needs a new `PagedModel`.
        """
        self._attachment.check_unchanged()
        if self._weight_moves != self._attachment.weight_moves:
            self.graphs.clear()
            self._weight_moves = self._attachment.weight_moves
        self.cache.follow_weights(self._attachment.weights.count_changes_in_place())

    def step(self, batch: TokenBatch, wanted: Wanted, trees: dict[RequestId, Bools]) -> StepOutput:
        """Runs one step, and gives its results in the caller's order."""
        if batch.sampled is not None and self._spans_ranks:  # The ranks compare their tokens on the host.
            batch = batch.with_sampled(batch.sampled.cpu())
        self.cache.check_no_branches(batch.ids)
        ahead = self.media.look_ahead(batch)
        if trees and ahead is not None:
            raise UnsupportedError(_TREES_AND_MEDIA)
        running = batch if ahead is None else ahead.batch._replace(sampled=batch.sampled)
        names = self.cache.check_names(running)
        if trees:
            output = self._step_with_trees(batch, wanted, trees)
        elif ahead is not None:
            output = self._eager_step(running, _Kept.of(batch, wanted).moved(ahead.places), ahead=ahead)
        elif twins := Twins.find(self.cache, batch):
            output = self._step_with_twins(twins, wanted)
        else:
            output = self._replay_or_run(batch, wanted)
        if names is not None:
            self.cache.name(names)
        return output

    def ingest(self, batch: TokenBatch, context_lens: dict[RequestId, int]) -> None:
        """Runs one step of context rows, which are chunks of contexts with these lengths. It wants no logits."""
        if not self._is_star:
            if self._replay(batch, Wanted()) is None:
                self._eager_step(batch, _NOTHING)
            return
        whole_lengths = [context_lens[request_id] for request_id in batch.ids]
        self.graphs.with_room(partial(self._ingest_blocks, batch, whole_lengths))

    def encode(self, ids: list[RequestId], inputs: Tensor, lens: list[int]) -> None:
        """Runs the encoder on `inputs`, and caches the keys and values of its `lens` states for each request."""
        with self._metadata.step(ids, [0] * len(ids), seq_lens_kv=lens):
            with self._encoder_metadata.step(None, lens):
                positions = upload(ranges(0, np.array(lens)), self._device)
                states = Pass(self._encoder.walk(), positions, self._encoder_metadata).encode(self._model, inputs)
            # The key and value projections sit inside the decoder's layers, so one dummy token drives them.
            zero = torch.zeros(1, dtype=torch.int64, device=self._device)
            filling = Pass(self._decoder.walk(), zero, self._metadata, keep=zero[:0], fills_cross=True)
            filling.decode(self._model, zero, states)

    def note_context(self, request_id: RequestId, context: Ints) -> None:
        """Remembers an ingested context's length. If ranks share it, later steps check that they had the same one."""
        self.cache.note_prompt(request_id, len(context))
        if self._spans_ranks:
            self.cache.core.notes(request_id)[_CONTEXT_CHECKSUM] = zlib.crc32(context.tobytes())

    def note_media(self, request_id: RequestId, media: object) -> None:
        """If ranks share a request, has each of its steps check that they were given the same media."""
        if self._spans_ranks:
            # The inputs are compared, since the encoders' results may round differently on each device.
            self.cache.core.notes(request_id)[_CONTEXT_CHECKSUM] = media_checksum(media)

    def _why_eager(self, options: Options) -> str | None:
        if not options.cuda_graphs:
            return "cuda_graphs=False"
        if self._spans_ranks:
            return "the ranks exchange results in every layer"
        return None

    def _ingest_blocks(self, batch: TokenBatch, whole_lengths: list[int]) -> None:
        with self._metadata.step(batch.ids, batch.lens, num_contexts=len(batch.ids), prompt_lens=whole_lengths):
            if len(batch.tokens):  # A rank may have no share of a short context.
                row_lengths = list(map(RowLength, batch.lens.tolist(), whole_lengths))
                running = Pass(self._decoder.walk(), self._metadata.positions, self._metadata, row_lengths=row_lengths)
                self._decode(running, batch, _NOTHING)

    def _step_with_twins(self, twins: Twins, wanted: Wanted) -> StepOutput:
        try:
            output = self._replay_or_run(twins.distinct, wanted)
        finally:  # If the step has not happened, the twins take on a history that equals their own.
            twins.follow(self.cache)
        return twins.spread(output, wanted, self._device)

    def _step_with_trees(self, batch: TokenBatch, wanted: Wanted, trees: dict[RequestId, Bools]) -> StepOutput:
        lens = dict(zip(batch.ids, batch.lens.tolist(), strict=True))
        ancestries = [trees[request_id] if request_id in trees else chain(lens[request_id]) for request_id in batch.ids]
        tree_step = TreeStep.of(ancestries, self._cached_lengths(batch), self._mask_patterns)
        output = self._replay_or_run(batch, wanted, tree_step)
        self.cache.note_trees(trees)
        if self.cache.config.enable_block_reuse and not self._attachment.sites.has_local_layers:
            # The other rows ran under a custom mask too, so the cache must be told that each was one path.
            for request_id in lens.keys() - trees.keys():
                self.cache.keep_path(request_id, lens[request_id], np.arange(lens[request_id]))
        return output

    def _replay_or_run(self, batch: TokenBatch, wanted: Wanted, trees: TreeStep | None = None) -> StepOutput:
        feed = self.media.feed(batch)
        output = None
        if feed is None or feed.edit_decoder_inputs is None:
            shifts = None if feed is None else feed.shifts
            output = self._replay(batch, wanted, shifts, trees)
        elif trees is not None:
            raise UnsupportedError(_TREES_AND_MEDIA)
        if output is None:
            return self._eager_step(batch, _Kept.of(batch, wanted), trees=trees)
        return output

    def _replay(
        self, batch: TokenBatch, wanted: Wanted, shifts: Ints | None = None, trees: TreeStep | None = None
    ) -> StepOutput | None:
        """Gives None for a step that must run eagerly."""
        # A mixer takes a request's first token by another path than the one that a graph holds.
        if self._attachment.mixers and not self._cached_lengths(batch).all():
            return None
        return self.graphs.replay(batch, wanted, shifts, trees, self._unfinished_prompts(batch))

    def _eager_step(
        self, batch: TokenBatch, kept: _Kept, *, trees: TreeStep | None = None, ahead: LookAhead | None = None
    ) -> StepOutput:
        return self.graphs.with_room(partial(self._run_eagerly, batch, kept, trees, ahead))

    def _run_eagerly(
        self, batch: TokenBatch, kept: _Kept, trees: TreeStep | None, ahead: LookAhead | None
    ) -> StepOutput:
        cached = self._cached_lengths(batch)
        kinds = np.full(len(cached), _LATER_CHUNK)
        if trees is None:  # The masks of trees cover all the rows, in the caller's order.
            if self._is_star or not self._spans_ranks:  # Under exact parallelism, even a new prompt reads pages.
                kinds[cached == 0] = _FRESH_PROMPT
            kinds[batch.lens == 1] = _ONE_TOKEN
        rows = _sort(batch, kinds, cached)
        feed = self.media.feed(rows.batch)
        if self._spans_ranks:
            self._metadata.core.token_checksum = self._checksum(rows.batch)

        with self._metadata.step(rows.batch.ids, rows.batch.lens, **self._describe(rows, feed)):
            if ahead is not None:
                ahead.hold_back()
            running = self._start_pass(rows)
            if self._attachment.rope_follows_length:
                running.row_lengths = self._row_lengths(rows)
            if trees is not None:
                running.tree_masks = {pattern: upload(mask, self._device) for pattern, mask in trees.masks.items()}
                running.shift_positions(trees.shifts)
            if feed is not None:
                running.edit_decoder_inputs = feed.edit_decoder_inputs
                running.shift_positions(feed.shifts)
            output = self._decode(running, rows.batch, kept.moved(rows.places))
        if self._spans_ranks and not self._is_star:
            self._add_to_checksums(rows.batch)
        if feed is not None:
            feed.finish()
        if ahead is not None:
            ahead.finish()
        return output

    def _describe(self, rows: _Rows, feed: Feed | None) -> dict[str, Any]:
        """The keywords of `AttentionMetadata.step`. On STAR, a prompt that `step` brings is a question."""
        keywords: dict[str, Any] = {"num_contexts": rows.num_fresh}
        if self._is_star:
            keywords = {"num_contexts": 0, "num_queries": int(np.count_nonzero(rows.kinds != _ONE_TOKEN))}
        if self._tells_prompt_lens:
            keywords["prompt_lens"] = self._prompt_ends(rows.batch)
        if feed is not None and feed.spans is not None:
            keywords["bidirectional_spans"] = feed.spans
        return keywords

    def _start_pass(self, rows: _Rows) -> Pass:
        num_context_tokens = int(rows.batch.lens[: rows.num_fresh].sum())
        return Pass(
            self._decoder.walk(), self._metadata.positions, self._metadata, num_context_tokens=num_context_tokens
        )

    def _decode(self, running: Pass, batch: TokenBatch, kept: _Kept) -> StepOutput:
        tokens, running.keep, state_indices = batch.upload(self._device, kept.logits, kept.states)
        output = running.decode_with_states(self._model, tokens, kept.hidden_layers)
        return StepOutput(output.logits, [states[state_indices] for states in output.hidden_states])

    def _cached_lengths(self, batch: TokenBatch) -> Ints:
        return self.cache.core.lengths(self.cache.core.find(batch.ids, known=False))

    def _prompt_ends(self, batch: TokenBatch) -> Ints:
        """Where each row's announced prompt ends for sparse layers, or 0."""
        return np.array([self.cache.prompt_end(request_id) for request_id in batch.ids])

    def _unfinished_prompts(self, batch: TokenBatch) -> Ints | None:
        """The same, or None if the layers need not know because no row is within its prompt."""
        if not self._tells_prompt_lens:
            return None
        prompt_lens = self._prompt_ends(batch)
        if (self._cached_lengths(batch) < prompt_lens).any():
            return prompt_lens
        return None

    def _row_lengths(self, rows: _Rows) -> list[RowLength]:
        """A row is rotated by its request's length after the step, or by that of its prompt if that is longer."""
        prompt_lens = [self.cache.prompt_len(request_id) for request_id in rows.batch.ids]
        whole_lengths = np.maximum(rows.cached + rows.batch.lens, prompt_lens)
        return list(map(RowLength, rows.batch.lens.tolist(), whole_lengths.tolist()))

    def _checksum(self, batch: TokenBatch) -> int:
        """Covers the step's tokens and its requests' contexts and media, on which all ranks must agree."""
        contexts = [self.cache.core.notes(request_id).get(_CONTEXT_CHECKSUM, 0) for request_id in batch.ids]
        return zlib.crc32(np.concatenate([batch.tokens, contexts]).tobytes())

    def _add_to_checksums(self, batch: TokenBatch) -> None:
        """Under exact parallelism every token is spread over the ranks, so all that a request was given is context."""
        for request_id, tokens in batch.by_request().items():
            notes = self.cache.core.notes(request_id)
            notes[_CONTEXT_CHECKSUM] = zlib.crc32(tokens.tobytes(), notes.get(_CONTEXT_CHECKSUM, 0))


def _sort(batch: TokenBatch, kinds: Ints, cached: Ints) -> _Rows:
    order = kinds.argsort(kind="stable")
    sources = ranges(indptr(batch.lens)[order], batch.lens[order])
    places = np.empty_like(sources)
    places[sources] = np.arange(len(sources))
    return _Rows(batch.take(order), kinds[order], cached[order], places)
