"""Watching a multimodal model up to the point at which it calls its text decoder."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnmux.errors import AttnmuxError, InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.media_spans import spans_by_site
from attnmux.integrations.transformers.passes import Pass
from attnmux.integrations.transformers.sites import Site

_SAMPLE_TOKEN_TYPES = [0, 1, 1, 0]  # A picture of two tokens lies between text.


class _DecoderReachedError(Exception):
    """Ends a pass at the text decoder, and carries the keywords that it was about to get."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords = keywords


def decoder_keywords(model: Any, tokens: Tensor, positions: Tensor | None, inputs: dict[str, Any]) -> dict[str, Any]:
    """Runs a model on one prompt until it calls its text decoder, and gives that call's keywords."""

    def stop(keywords: dict[str, Any]) -> NoReturn:
        raise _DecoderReachedError(keywords)

    def no_layer(module: object) -> NoReturn:
        raise UnsupportedError("media: the model attends before it calls its text decoder")

    try:
        Pass(no_layer, positions, edit_decoder_inputs=stop).decode(model, tokens, **inputs)
    except _DecoderReachedError as reached:
        return reached.keywords
    except (AttnmuxError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InvalidInputError(f"media do not fit the model or the prompt: {error}") from error
    raise UnsupportedError("media: the model does not call its text decoder")


def mark_causal_sites(model: Any, sites: list[Site]) -> None:
    """Sets `ignores_spans` where a layer stays causal within a picture although others do not, as in Gemma 4.

    A layer must say so in every step, also before the first picture. So this shows the model the token types of one.
    The model's masks must be recorded meanwhile.
    """
    token_types = torch.tensor([_SAMPLE_TOKEN_TYPES], device=model.device)
    names = [name for name in inspect.signature(model.forward).parameters if name.endswith("token_type_ids")]
    if not names:
        return
    positions = torch.arange(len(_SAMPLE_TOKEN_TYPES), device=model.device)
    try:
        keywords = decoder_keywords(model, torch.ones_like(positions), positions, dict.fromkeys(names, token_types))
        spans = spans_by_site(model, sites, keywords.get("attention_mask"), len(positions))
    except (InvalidInputError, UnsupportedError):
        return  # The model still reads text. A real prompt's masks are checked when it is admitted.
    if any(spans):
        for site, own_spans in zip(sites, spans, strict=True):
            site.ignores_spans = not own_spans
