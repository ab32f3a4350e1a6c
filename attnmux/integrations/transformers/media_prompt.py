"""Learning what a prompt's pictures or sounds mean to the text decoder, by watching the model hand them over.

The model runs on the whole prompt twice, with its media and without, and is stopped each time as it calls its text
decoder. Whatever differs between the two calls is what the media bring. So nothing here knows a model by its name.
"""

import hashlib
import inspect
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnmux.arrays import Ints
from attnmux.device import upload
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.media_probe import decoder_keywords
from attnmux.integrations.transformers.media_spans import Span, read_spans, runs
from attnmux.saving.manifest import raw_bytes

_SET_BY_STEPS = ("position_ids", "inputs_embeds", "use_cache", "cache", "past_key_values", "labels", "return_dict")
_READ_APART = ("position_ids", "attention_mask")


@dataclass(frozen=True)
class MediaPrompt:
    """What the text decoder needs, beyond token ids, for a prompt's tokens up to the end of its media.

    Attributes:
        token_ids: Those tokens. What follows them is plain text.
        media_tokens: The rising indices of the tokens that stand for media.
        by_token: The decoder's keywords that have an entry for every token, such as `inputs_embeds`. Only the entries
            of the media tokens are kept.
        by_media_token: Its keywords that are lists of tensors with an entry for each media token, as the features
            that Qwen3-VL adds in its first layers.
        positions: The tokens' position ids as `[..., 1, tokens]`, or None if they are the tokens' indices.
        shift: What must be added to the index of a later token to give its position.
        spans: The spans whose tokens see each other.
    """

    token_ids: Ints
    media_tokens: Ints
    by_token: dict[str, Tensor]
    by_media_token: dict[str, list[Tensor]]
    positions: Tensor | None
    shift: int
    spans: list[Span]

    def media_between(self, start: int, end: int) -> slice:
        """Which of the media tokens are among the request's tokens from `start` up to `end`."""
        return slice(*self.media_tokens.searchsorted([start, end]).tolist())

    def span_cut_at(self, position: int) -> Span | None:
        """The span that has tokens on both sides of this position, if there is one."""
        for span in self.spans:
            if span.start < position < span.end:
                return span
        return None

    def contents(self) -> list[tuple[int, int, bytes]]:
        """For each run of media tokens, its start, its end and a digest of all that the decoder gets for it."""
        is_media = np.zeros(len(self.token_ids), bool)
        is_media[self.media_tokens] = True
        return [(run.start, run.end, self._digest(run)) for run in runs(is_media)]

    def _digest(self, run: Span) -> bytes:
        entries = self.media_between(run.start, run.end)
        tensors = [tensor[entries] for tensor in self.by_token.values()]
        tensors += [tensor[entries] for listed in self.by_media_token.values() for tensor in listed]
        if self.positions is not None:
            tensors.append(self.positions[..., run.start : run.end])
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(_as_bytes(tensor))
        return digest.digest()


def read_media_prompt(model: Any, attachment: Attachment, token_ids: Ints, media: object) -> MediaPrompt | None:
    """Runs the model's encoders on a prompt's media. Gives None if the prompt turns out to be plain text.

    Raises:
        InvalidInputError: The model rejects the media, or they belong to no token.
        UnsupportedError: The decoder takes them in a way that steps cannot repeat.
    """
    inputs = _read_inputs(media, token_ids, model)
    tokens = upload(token_ids, model.device)
    num_tokens = len(token_ids)
    with attachment.recording_masks():
        plain = decoder_keywords(model, tokens, torch.arange(num_tokens, device=model.device), {})
        with_media = decoder_keywords(model, tokens, None, inputs)
    changed = _changed_keywords(model, with_media, plain, inputs)
    by_token = {name: value for name, value in changed.items() if _is_by_token(value, num_tokens)}
    media_tokens = _changed_tokens(by_token, plain, num_tokens)
    by_media_token = {name: value for name, value in changed.items() if name not in by_token}
    for name, value in by_media_token.items():
        if not _is_by_media_token(value, len(media_tokens)):
            raise UnsupportedError(f"media: the text decoder takes {name}, which has no entry for each token")

    spans = read_spans(model, attachment.sites.decoder, with_media.get("attention_mask"), num_tokens)
    if not len(media_tokens):
        _check_unused(inputs)
        if not spans:
            return None
    end = max([*(media_tokens[-1:] + 1).tolist(), *(span.end for span in spans)])
    positions = _own_positions(with_media.get("position_ids"), attachment)
    entries = upload(media_tokens, model.device)
    return MediaPrompt(
        token_ids=token_ids[:end],
        media_tokens=media_tokens,
        by_token={name: value[0, entries] for name, value in by_token.items()},
        by_media_token={name: list(value) for name, value in by_media_token.items()},
        positions=None if positions is None else positions[..., :end],
        shift=0 if positions is None else _shift(positions, end),
        spans=spans,
    )


def media_checksum(media: object) -> int:
    """A checksum of all the tensors in a processor's output, however they are nested."""
    if isinstance(media, Tensor | np.ndarray):
        return zlib.crc32(_as_bytes(torch.as_tensor(media)))
    if isinstance(media, Mapping):
        return media_checksum([media[name] for name in sorted(media)])
    if isinstance(media, list | tuple):
        checksums = np.array([media_checksum(item) for item in media], np.int64)
        return zlib.crc32(checksums.tobytes())
    return 0


def _as_bytes(tensor: Tensor) -> memoryview:
    dense = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return raw_bytes(dense).numpy().data


def _read_inputs(media: object, token_ids: Ints, model: Any) -> dict[str, Any]:
    """Checks the processor's output for one prompt, and moves it to the model's device."""
    if not isinstance(media, Mapping):
        raise InvalidInputError(f"media must be a dict of the processor's tensors, got {media!r:.80}")
    inputs = {}
    for name, value in media.items():
        if name in _SET_BY_STEPS:
            raise InvalidInputError(f"media must not have {name}, which is for PagedModel to set")
        if name == "input_ids":
            if torch.as_tensor(value).flatten().tolist() != token_ids.tolist():
                raise InvalidInputError("media has input_ids that differ from token_ids: give it one prompt's tensors")
        elif name == "attention_mask":
            if not torch.as_tensor(value).all():
                raise InvalidInputError("media has an attention_mask with padding: give it one prompt's tensors")
        elif isinstance(value, Tensor | np.ndarray):
            inputs[name] = _for_model(torch.as_tensor(value), model)
        else:
            inputs[name] = value
    return inputs


def _for_model(tensor: Tensor, model: Any) -> Tensor:
    """Features get the model's dtype. A flat tensor, such as each video's seconds per frame, must not be rounded."""
    if tensor.is_floating_point() and tensor.ndim > 1:
        return tensor.to(model.device, model.dtype)
    return tensor.to(model.device)


def _changed_keywords(
    model: Any, with_media: dict[str, Any], plain: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    """Models hand their unknown inputs down. Those count only if the decoder has a parameter of that name."""
    parameters = inspect.signature(model.get_decoder().forward).parameters
    changed = {}
    for name, value in with_media.items():
        is_unknown = name in inputs and name not in parameters
        if name not in _READ_APART and not is_unknown and not _equal(value, plain.get(name)):
            changed[name] = value
    return changed


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.equal(a, b)
    return a is b or (isinstance(a, bool | int | float | str) and a == b)


def _is_by_token(value: object, num_tokens: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (1, num_tokens)


def _is_by_media_token(value: object, num_media_tokens: int) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return all(isinstance(item, Tensor) and item.shape[:1] == (num_media_tokens,) for item in value)


def _changed_tokens(by_token: dict[str, Tensor], plain: dict[str, Any], num_tokens: int) -> Ints:
    """The tokens whose entries the media change. A keyword that plain text lacks counts as zeros there."""
    changed = np.zeros(num_tokens, bool)
    for name, value in by_token.items():
        before = plain.get(name)
        differs = value != (0 if before is None else before)
        changed |= differs.reshape(num_tokens, -1).any(1).cpu().numpy()
    return changed.nonzero()[0]


def _check_unused(inputs: dict[str, Any]) -> None:
    """A processor gives token types even for plain text, but features that nothing reads are a mistake."""
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            raise InvalidInputError(f"media[{name!r}] changes no token: is its name right, and has it placeholders?")


def _own_positions(position_ids: Tensor | None, attachment: Attachment) -> Tensor | None:
    """The position ids, unless they are simply the tokens' indices."""
    if position_ids is None:
        return None
    if (position_ids == torch.arange(position_ids.shape[-1], device=position_ids.device)).all():
        return None
    if attachment.rope_follows_length:
        raise UnsupportedError(
            "media: they have positions of their own, and the model's rotation depends on the length"
        )
    return position_ids


def _shift(positions: Tensor, end: int) -> int:
    """Under mRoPE a picture takes fewer positions than tokens, and the text after it goes on from there."""
    num_tokens = positions.shape[-1]
    shift = int(positions[..., -1].max()) + 1 - num_tokens
    if (positions[..., end:] != torch.arange(end, num_tokens, device=positions.device) + shift).any():
        raise UnsupportedError("media: the text after them does not have consecutive positions")
    return shift
