"""A small request whose keys and values follow from a formula, so that a stored file can be checked against them."""

import torch

import attnmux
from attnmux.testing import reference_attention
from tests.helpers import assert_close, make_cache, make_metadata

LENGTH = 11
PROMPT = list(range(100, 100 + LENGTH))
WINDOWS = [None, 5]  # by layer


def new_cache(page=4, **options):
    windows = {"max_attention_window": WINDOWS, "max_window_tokens": 64}
    return make_cache(64, **{"page": page, "layers": 2, "size": 4, "enable_block_reuse": True, **windows, **options})


def projections(layer_idx, start, end):
    values = torch.arange((LENGTH + 1) * 3 * 2 * 4).view(-1, 3, 2, 4) * (7 + 4 * layer_idx) % 23
    return ((values[start:end] - 11) / 8).unbind(1)


def run(cache, request_id, start, end):
    """Steps the request through both layers, and compares each with the oracle."""
    metadata = make_metadata(cache)
    with metadata.step([request_id], [end - start]):
        for layer_idx, window in enumerate(WINDOWS):
            q, k, v = projections(layer_idx, start, end)
            out = attnmux.VanillaAttention(layer_idx, 2, 4, 2).forward(q, k, v, metadata, attention_window_size=window)
            assert_close(out, reference_attention(q, *projections(layer_idx, 0, end)[1:], window=window)[0])


def computed_cache():
    """Request 0 has its whole prompt."""
    cache = new_cache()
    cache.admit(0, PROMPT)
    run(cache, 0, 0, LENGTH)
    return cache


def check_continues(state):
    """Loads the request on pages of another size, and decodes a token."""
    cache = new_cache(page=2)
    cache.load("loaded", state)
    assert cache.match_prefix(PROMPT) == LENGTH - 1
    run(cache, "loaded", LENGTH, LENGTH + 1)
    cache.check_integrity()
