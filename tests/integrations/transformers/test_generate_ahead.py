"""The loop that prepares a step while the last one runs gives the tokens of a loop that waits."""

import sys

import pytest
import torch

from attnmux.integrations.transformers import PagedModel
from examples import generate, generate_ahead
from tests.integrations.transformers.models import greedy, on_gpu, random_tokens, tiny

PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([21, 3, 40, 1, 9])] + [random_tokens(21, 0)]


@pytest.mark.parametrize(("budget", "max_tokens"), [(2048, 512), (7, 512), (1, 512), (16, 64)])
def test_greedy_tokens_with_stops_chunks_and_a_small_cache(budget, max_tokens):
    model = tiny("llama")
    unstopped = [greedy(model, prompt, 6) for prompt in PROMPTS]
    stop = {unstopped[0][2], unstopped[1][0]}
    expected = []
    for tokens in unstopped:
        ends = [index + 1 for index, token in enumerate(tokens) if token in stop]
        expected.append(tokens[: min(ends, default=None)])
    with PagedModel(model, max_tokens=max_tokens, tokens_per_block=4, enable_block_reuse=True) as paged:
        assert generate_ahead.generate(paged, PROMPTS, 6, stop, budget) == expected
        assert paged.cache.stats().used_pages == 0


@pytest.mark.gpu
def test_the_host_runs_ahead_and_gets_the_same_tokens():
    model, _ = on_gpu(tiny("llama", head_dim=128))
    with PagedModel(model, max_tokens=1024) as paged:
        expected = generate.generate(paged, PROMPTS, 12, budget=32)
        torch.cuda._sleep(60_000_000)  # The first steps are queued before any has run.
        assert generate_ahead.generate(paged, PROMPTS, 12, budget=32) == expected


@pytest.mark.slow
def test_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "What is the capital of France?", "Say hello.", "--max-new-tokens", "10"])
    generate_ahead.main()
    assert "Paris" in capsys.readouterr().out
