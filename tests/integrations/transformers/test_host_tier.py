"""A real model goes on from pages that have been to the host and back."""

import pytest

from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.models import greedy

NEW_TOKENS = 6


@pytest.mark.slow
def test_a_hit_in_the_host_tier_gives_the_same_greedy_tokens(smollm):
    model, tokenizer = smollm
    prompt = tokenizer("The cat is called Biscuit. " + "Rain falls on the roof. " * 4 + "The cat is called").input_ids
    expected = greedy(model, prompt, NEW_TOKENS)
    with PagedModel(model, max_tokens=64, enable_block_reuse=True, host_cache_size=2**23) as paged:
        for request_id, context in enumerate([prompt, list(range(64))]):  # The second overwrites every page.
            paged.ingest({request_id: context})
            paged.free(request_id)
        cached = paged.admit("again", prompt)
        assert cached == 32 and paged.cache.stats().restored_pages == 2
        tokens = paged.step({"again": prompt[cached:]}).argmax(-1).tolist()
        while len(tokens) < NEW_TOKENS:
            tokens += paged.step({"again": tokens[-1:]}).argmax(-1).tolist()
    assert tokens == expected
