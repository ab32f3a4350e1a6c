"""Reading from a prompt's masks which of its tokens see each other in both directions, and in which layers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.masks import MaskPattern, RecordedMask
from attnmux.integrations.transformers.sites import Site

_QUERIES_AT_A_TIME = 1024  # The whole mask of a long prompt would take gigabytes.


class Span(NamedTuple):
    """A request's tokens from `start` up to `end`, which is not one of them."""

    start: int
    end: int


def runs(flags: NDArray[np.bool_]) -> list[Span]:
    """The stretches of consecutive true values."""
    edges = np.diff(flags, prepend=False, append=False).nonzero()[0]
    return [Span(start, end) for start, end in edges.reshape(-1, 2).tolist()]


def read_spans(model: Any, sites: list[Site], masks: object, num_tokens: int) -> list[Span]:
    """A prompt's bidirectional spans. The arguments are those of `spans_by_site`.

    Raises:
        UnsupportedError: The masks are not those of text with such spans, in just the sites that honour spans.
    """
    found = spans_by_site(model, sites, masks, num_tokens)
    spans = max(found, key=len, default=[])
    for site, own_spans in zip(sites, found, strict=True):
        if own_spans != ([] if site.ignores_spans else spans):
            raise UnsupportedError("media: the layers let different spans of tokens see each other")
    return spans


def spans_by_site(model: Any, sites: list[Site], masks: object, num_tokens: int) -> list[list[Span]]:
    """Finds each site's spans in what a model hands its text decoder as `attention_mask`.

    Args:
        model: The model.
        sites: The decoder's calls of the attention function.
        masks: One mask, a mask for each type of layer, or None if the decoder makes its usual ones.
        num_tokens: The prompt's length.

    Raises:
        UnsupportedError: A mask differs from that of text in some other way than by such spans.
    """
    config = model.config.get_text_config(decoder=True)
    known: dict[tuple[int, MaskPattern], list[Span]] = {}  # Many layers have the same mask.
    found = []
    for site in sites:
        mask = _mask_of(site, masks, config)
        key = (id(mask), site.mask)
        if key not in known:
            known[key] = [] if mask is None else _spans_in(mask, site.mask, num_tokens)
        found.append(known[key])
    return found


def _mask_of(site: Site, masks: object, config: Any) -> RecordedMask | None:
    if isinstance(masks, Mapping):
        masks = masks[config.layer_types[site.module.layer_idx]]
    if masks is not None and not isinstance(masks, RecordedMask):
        raise UnsupportedError("media: the model builds a dense attention mask of its own for them")
    return masks


def _spans_in(mask: RecordedMask, pattern: MaskPattern, num_tokens: int) -> list[Span]:
    """A token that sees the next one is in a span with it. The whole mask is then compared with those spans'."""
    sees_next = torch.cat([block.diagonal(first + 1).cpu() for first, block in _blocks(mask, num_tokens)]).numpy()
    spans = [Span(run.start, run.end + 1) for run in runs(sees_next)]
    last_visible = np.arange(num_tokens)
    for span in spans:
        last_visible[span.start : span.end] = span.end - 1

    for first, block in _blocks(mask, num_tokens):
        keys = torch.arange(num_tokens, device=block.device)
        queries = keys[first : first + len(block), None]
        expected = keys <= torch.as_tensor(last_visible[first : first + len(block), None], device=block.device)
        if pattern.window is not None:
            expected &= keys > queries - pattern.window
        if pattern.chunk is not None:
            expected &= keys // pattern.chunk == queries // pattern.chunk
        if not torch.equal(block, expected):
            raise UnsupportedError("media: their mask is not that of text with spans of tokens that see each other")
    return spans


def _blocks(mask: RecordedMask, num_tokens: int) -> Iterator[tuple[int, Tensor]]:
    """The mask in blocks of queries, each with its first query's index."""
    for first in range(0, num_tokens, _QUERIES_AT_A_TIME):
        yield first, mask.rows(first, min(_QUERIES_AT_A_TIME, num_tokens - first), num_tokens)
