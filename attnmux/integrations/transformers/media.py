"""Requests with media: starting them, and giving each step the part of their prompts that it covers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux import KVCacheManager
from attnmux.arrays import Ints, IntsLike, as_int, as_ints, indptr, ranges
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import TokenBatch
from attnmux.integrations.transformers.media_prompt import MediaPrompt, read_media_prompt
from attnmux.integrations.transformers.media_spans import Span
from attnmux.kvcache.ids import RequestId

# The keys of a request's notes in the cache. The first two are integers, which an exported request takes along.
_END = "media_end"  # where its media end
_SHIFT = "media_shift"  # what is added to a later token's index to give its position
_PROMPT = "media_prompt"  # its `MediaPrompt`, until the cache holds all of that
_GIVEN = "media_given"  # how many tokens the caller has given, if its last step held a span back


class _Piece(NamedTuple):
    """The tokens of one row that lie within its `MediaPrompt`."""

    request_id: RequestId
    prompt: MediaPrompt
    span: Span  # where they are in the request
    offset: int  # where the first of them is in the step


class _CutSpan(NamedTuple):
    """A chunk that ends inside a bidirectional span."""

    request_id: RequestId
    span: Span
    given: int


class LookAhead:
    """Stands in for a batch with a chunk that begins or ends inside a bidirectional span.

    A span's tokens see its end, so it can only be computed whole. The admitted prompt supplies the rest of it. A span
    that the caller has not finished is not kept in the cache, and the next step computes it again.

    Attributes:
        batch: What to run.
        places: Where each of the caller's tokens is in it.
    """

    def __init__(self, cache: KVCacheManager, batch: TokenBatch, places: Ints, cut_spans: list[_CutSpan]) -> None:
        self.batch = batch
        self.places = places
        self._cache = cache
        self._cut_spans = cut_spans

    def hold_back(self) -> None:
        """Call it inside the step, which then commits no span that the caller has not finished."""
        for cut in self._cut_spans:
            self._cache.core.keep_only(cut.request_id, cut.span.start)

    def finish(self) -> None:
        """Call it when the step has succeeded."""
        for cut in self._cut_spans:
            self._cache.core.notes(cut.request_id)[_GIVEN] = cut.given


class Feed:
    """What one step needs because of its requests' media.

    Attributes:
        shifts: What to add to each token's position, or None.
        spans: Each row's bidirectional spans, or None.
        edit_decoder_inputs: Puts the media into the text decoder's keywords. None if all the tokens are plain text.
    """

    def __init__(self, cache: KVCacheManager, rows: TokenBatch, shifts: Ints, pieces: list[_Piece]) -> None:
        self._cache = cache
        self._pieces = pieces
        self._num_tokens = len(rows.tokens)
        self.shifts = shifts.repeat(rows.lens) if shifts.any() else None
        self.spans: list[list[Span]] | None = None
        self.edit_decoder_inputs: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        if pieces:
            self.edit_decoder_inputs = self._edit
        for piece in pieces:
            # This includes a span that the cache was rewound into, so that the step refuses to go on from there.
            spans = [span for span in piece.prompt.spans if span.start < piece.span.end and piece.span.start < span.end]
            if spans:
                self.spans = self.spans or [[] for _ in rows.ids]
                self.spans[rows.ids.index(piece.request_id)] = spans

    def finish(self) -> None:
        """Call it when the step has succeeded. It lets go of the media that the cache now holds."""
        for piece in self._pieces:
            self._cache.core.notes(piece.request_id).pop(_GIVEN, None)  # `LookAhead.finish` then notes a new cut.
            _drop_if_cached(self._cache, piece.request_id)

    def _edit(self, keywords: dict[str, Any]) -> dict[str, Any]:
        keywords = dict(keywords)
        lists: dict[str, list[list[Tensor]]] = {}
        for piece in self._pieces:
            prompt = piece.prompt
            if prompt.positions is not None:
                keywords["position_ids"] = _with_positions(keywords["position_ids"], prompt.positions, piece)
            entries = prompt.media_between(*piece.span)
            places = prompt.media_tokens[entries] + (piece.offset - piece.span.start)
            for name, tensor in prompt.by_token.items():
                keywords[name] = self._with_entries(keywords.get(name), places, tensor[entries])
            for name, tensors in prompt.by_media_token.items():
                lists.setdefault(name, []).append([tensor[entries] for tensor in tensors])
        for name, by_piece in lists.items():
            keywords[name] = [torch.cat(parts) for parts in zip(*by_piece, strict=True)]
        return keywords

    def _with_entries(self, tensor: Tensor | None, places: Ints, entries: Tensor) -> Tensor:
        if tensor is None:
            tensor = entries.new_zeros(1, self._num_tokens, *entries.shape[1:])
        return tensor.index_copy(1, upload(places, entries.device), entries[None])


class Media:
    """Keeps track of the requests of one cache that were admitted with media."""

    def __init__(self, model: Any, attachment: Attachment, cache: KVCacheManager) -> None:
        self._model = model
        self._attachment = attachment
        self._cache = cache
        self._has_spans = False  # Until a prompt has one, a step need not look for cut spans.

    def admit(self, request_id: RequestId, token_ids: IntsLike, media: object, namespace: Any) -> int:
        """Does `PagedModel.admit`. The model's encoders run here, once."""
        if not self._attachment.has_text_decoder:
            raise InvalidInputError(f"media needs a multimodal model, and {type(self._model).__name__} reads only text")
        vocab_size = self._model.get_input_embeddings().weight.shape[0]
        tokens = as_ints(token_ids, "token_ids", high=vocab_size - 1)
        if not len(tokens):
            raise InvalidInputError("token_ids is empty")
        prompt = read_media_prompt(self._model, self._attachment, tokens, media)
        if prompt is None:
            return self._cache.admit(request_id, tokens, namespace=namespace)

        self._has_spans |= bool(prompt.spans)
        existed = request_id in self._cache
        try:
            num_cached = self._cache.admit(
                request_id, tokens, namespace=namespace, contents=prompt.contents(), bidirectional_spans=prompt.spans
            )
            notes = self._cache.core.notes(request_id)
            notes.update({_PROMPT: prompt, _END: len(prompt.token_ids), _SHIFT: prompt.shift})
            _drop_if_cached(self._cache, request_id)
        except BaseException:  # Without its notes, the request would cache placeholders under the media's identity.
            if not existed and request_id in self._cache:
                self._cache.free(request_id)
            raise
        return num_cached

    def num_given(self, request_id: RequestId) -> int:
        """How many tokens the caller has given a request. The cache lacks those of a span that is not finished."""
        return _num_given(self._cache, request_id)

    def prepare_export(self, request_id: RequestId) -> None:
        """Raises `InvalidInputError` unless the cache holds all of a request's media, which an export needs."""
        if holds_features(self._cache, request_id) and not _drop_if_cached(self._cache, request_id):
            end = self._cache.core.notes(request_id)[_END]
            raise InvalidInputError(f"request {request_id!r} must first step past its media, to token {end}")

    def check_rewind(self, request_id: RequestId, num_tokens: int) -> None:
        """Raises `InvalidInputError` if a rewind would end before the request's media do."""
        end = self._cache.core.notes(request_id).get(_END)
        if end is not None and self.num_given(request_id) - as_int(num_tokens, "num_tokens") < end:
            raise InvalidInputError(
                f"request {request_id!r} cannot rewind to before the end of its media, at token {end}: "
                "free it, and admit it again"
            )

    def look_ahead(self, batch: TokenBatch) -> LookAhead | None:
        """The batch to run in place of this one, or None if it cuts no bidirectional span."""
        if not self._has_spans:
            return None
        repeated = np.zeros_like(batch.lens)  # Each row's tokens that the caller gave in earlier steps.
        rows = None
        cut_spans = []
        for row, request_id in enumerate(batch.ids):
            prompt = self._cache.core.notes(request_id).get(_PROMPT)
            if prompt is None:
                continue
            cached = self._cache.num_tokens(request_id)
            start = self.num_given(request_id)
            end = start + int(batch.lens[row])
            run_end = end
            span = prompt.span_cut_at(end)
            if span is not None:
                cut_spans.append(_CutSpan(request_id, span, end))
                run_end = span.end
            if cached < start or end < run_end:
                rows = rows or batch.by_request()
                prompt_ids = prompt.token_ids
                rows[request_id] = np.concatenate([prompt_ids[cached:start], rows[request_id], prompt_ids[end:run_end]])
                repeated[row] = start - cached
        if rows is None:
            return None
        lens = np.array([len(row) for row in rows.values()])
        longer = TokenBatch(batch.ids, np.concatenate(list(rows.values())), lens)
        return LookAhead(self._cache, longer, ranges(indptr(lens)[:-1] + repeated, batch.lens), cut_spans)

    def feed(self, rows: TokenBatch) -> Feed | None:
        """What a step of these rows needs, or None if the model reads only text. Call it before the step begins.

        Raises:
            InvalidInputError: A row's tokens are not those of its admitted prompt.
        """
        if not self._attachment.has_text_decoder:
            return None
        shifts = np.zeros_like(rows.lens)
        offsets = indptr(rows.lens).tolist()
        pieces = []
        for row, request_id in enumerate(rows.ids):
            notes = self._cache.core.notes(request_id)
            if _END not in notes:
                continue
            shifts[row] = notes[_SHIFT]
            if _drop_if_cached(self._cache, request_id):
                continue
            cached = self._cache.num_tokens(request_id)
            tokens = rows.tokens[offsets[row] : offsets[row + 1]][: notes[_END] - cached]
            span = Span(cached, cached + len(tokens))
            prompt = notes.get(_PROMPT)
            if prompt is None or not np.array_equal(tokens, prompt.token_ids[span.start : span.end]):
                raise InvalidInputError(f"request {request_id!r} must go on with the prompt that came with its media")
            pieces.append(_Piece(request_id, prompt, span, offsets[row]))
        return Feed(self._cache, rows, shifts, pieces)


def holds_features(cache: KVCacheManager, request_id: RequestId) -> bool:
    """Whether a request has results of the model's encoders that are yet to become keys."""
    return _PROMPT in cache.core.notes(request_id)


def num_to_compute(cache: KVCacheManager, request_id: RequestId, num_tokens: int) -> int:
    """How many tokens a step computes for a request that brings so many; see `LookAhead`."""
    prompt: MediaPrompt | None = cache.core.notes(request_id).get(_PROMPT)
    if prompt is None or not num_tokens:
        return num_tokens
    end = _num_given(cache, request_id) + num_tokens
    span = prompt.span_cut_at(end)
    if span is not None:
        end = span.end
    return end - cache.num_tokens(request_id)


def _num_given(cache: KVCacheManager, request_id: RequestId) -> int:
    given: int = cache.core.notes(request_id).get(_GIVEN, 0)
    return max(cache.num_tokens(request_id), given)


def _drop_if_cached(cache: KVCacheManager, request_id: RequestId) -> bool:
    """Says whether the cache holds all of a request's media, and if so lets go of their features."""
    notes = cache.core.notes(request_id)
    if cache.num_tokens(request_id) < notes[_END]:
        return False
    notes.pop(_PROMPT, None)
    return True


def _with_positions(position_ids: Tensor, own: Tensor, piece: _Piece) -> Tensor:
    """Gives the step's position ids as many axes as the prompt's own have, and puts those in for the piece."""
    position_ids = position_ids.expand(*own.shape[:-1], -1).clone()
    length = piece.span.end - piece.span.start
    position_ids[..., piece.offset : piece.offset + length] = own[..., piece.span.start : piece.span.end]
    return position_ids
