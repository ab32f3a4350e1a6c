"""The examples' loops on SmolLM2 against Transformers, and the same cache operations under graphs."""

import pytest
import torch

from attnmux import Mapping
from attnmux.integrations.transformers import PagedModel
from examples.beam_search import beam_search
from examples.generate import generate, tokenize
from examples.speculative import PROMPT, speculate
from tests.integrations.transformers.models import assert_logits, eager_logits, greedy, on_gpu, random_tokens, tiny

QUESTIONS = [
    "Why is the sky blue?",
    "Hi",
    "List three large rivers of Europe, and say where each of them meets the sea.",
]
NEW_TOKENS = 8


@pytest.fixture(scope="module")
def chats(smollm):
    model, tokenizer = smollm
    prompts = [tokenize(tokenizer, question) for question in QUESTIONS]
    return model, prompts, [greedy(model, prompt, NEW_TOKENS) for prompt in prompts], [tokenizer.eos_token_id]


@pytest.mark.parametrize("reuse", [False, True])
def test_greedy_output_is_transformers(chats, reuse):
    model, prompts, expected, stop = chats
    with PagedModel(model, max_tokens=512, enable_block_reuse=reuse) as paged:
        assert generate(paged, prompts, NEW_TOKENS, stop, budget=32) == expected
        assert (paged.cache.stats().reused_tokens > 0) == reuse
        assert paged.cache.stats().used_pages == 0


def test_preemption_keeps_the_output(chats, monkeypatch):
    model, prompts, expected, stop = chats
    with PagedModel(model, max_tokens=len(prompts[0]) + len(prompts[1]) + 8, tokens_per_block=4) as paged:
        swapped, swap_out = [], paged.swap_out
        monkeypatch.setattr(paged, "swap_out", lambda i: (swapped.append(paged.cache.num_tokens(i)), swap_out(i)))
        assert generate(paged, prompts, NEW_TOKENS, stop) == expected
        assert max(swapped) > len(prompts[1])


def test_speculation_keeps_the_output(smollm):
    model, tokenizer = smollm
    prompt = tokenizer.encode(PROMPT)
    expected = greedy(model, prompt, 16)
    with PagedModel(model, max_tokens=256, max_draft_tokens=3) as paged:
        tokens, steps = speculate(paged, prompt, 16, 3)
    assert tokens == expected
    assert 5 < steps < 16  # some guesses were accepted, and some rewound


def test_beams_are_transformers(smollm):
    model, tokenizer = smollm
    prompt = tokenizer.encode("The three largest planets are")
    options = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "max_new_tokens": 8,
        "length_penalty": 0.0,
        "do_sample": False,
    }
    expected = model.generate(torch.tensor([prompt]), **options, output_scores=True, return_dict_in_generate=True)
    with PagedModel(model, max_tokens=256, tokens_per_block=4) as paged:
        beams, scores = zip(*beam_search(paged, prompt, 3, 8), strict=True)
    assert list(beams) == expected.sequences[:, len(prompt) :].tolist()
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


@pytest.mark.parametrize("star", [False, True])
def test_the_loop_does_not_depend_on_the_pool(star):
    model, prompts = tiny("llama"), [random_tokens(40) + random_tokens(count, count) for count in (30, 1, 17, 9, 25)]
    backend, mapping = ("STAR", Mapping(cp_config={"block_size": 16})) if star else ("AUTO", None)
    outputs = []
    for max_tokens, reuse, budget in [(1024, False, 512), (160, True, 24), (96, True, 512), (128, False, 3)]:
        with PagedModel(model, backend, max_tokens, mapping, enable_block_reuse=reuse) as paged:
            outputs.append(generate(paged, prompts, 20, budget=budget))
            paged.cache.check_integrity()
    assert all(output == outputs[0] for output in outputs)


def serve(model, reference, backend):
    """Reuse, preemption, beams and speculation, checked after every step against a pass over the whole history."""
    history = {}

    def step(tokens, **options):
        logits = paged.step(tokens, **options)
        expected = []
        for request, new in tokens.items():
            history[request] = history.get(request, []) + new
            expected.append(eager_logits(reference, history[request])[-len(new) if options else -1 :])
        assert_logits(logits, torch.cat(expected))

    def decode(*requests):
        step({request: random_tokens(1, 7 * request + len(history[request])) for request in requests})

    with PagedModel(model, backend, 512, enable_block_reuse=True, max_draft_tokens=3) as paged:
        first, second = random_tokens(45), random_tokens(45)[:35] + random_tokens(11, 1)
        assert paged.admit(0, first) == 0
        step({0: first})
        history[1] = second[: paged.admit(1, second)]
        assert len(history[1]) == 32
        step({1: second[32:]})
        decode(0, 1)

        paged.swap_out(0)
        step({9: random_tokens(70, 9)})  # overwrites the pages that request 0 gave up
        decode(1, 9)
        paged.swap_in(0)
        decode(0, 1, 9)

        for beam in (2, 3):
            paged.fork(0, beam)
            history[beam] = history[0]
        for parents in ([0, 1, 2], [2, 0, 0], [1, 1, 2]):
            paged.reorder([0, 2, 3], parents)
            history.update(zip([0, 2, 3], [history[[0, 2, 3][parent]] for parent in parents], strict=True))
            decode(0, 2, 3)

        for rejected in (3, 1):
            step({request: random_tokens(4, request + rejected) for request in (1, 2, 3)}, all_logits=True)
            for request in (1, 2):
                paged.rewind(request, rejected)
                history[request] = history[request][:-rejected]
        step({request: random_tokens(4, request) for request in (3, 1, 0)})
        decode(3, 2, 1)
        assert paged.eager_reason is None
        paged.cache.check_integrity()


def test_cache_operations_with_padded_steps(graphs_on_cpu):
    serve(tiny("llama"), tiny("llama"), "VANILLA")


@pytest.mark.gpu
def test_cache_operations_under_cuda_graphs():
    serve(*on_gpu(tiny("llama", head_dim=64)), "FLASHINFER")


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_decode_step_does_not_wait_for_the_gpu(cuda_graphs):
    model, _ = on_gpu(tiny("llama", head_dim=64))
    with PagedModel(model, "FLASHINFER", 512, cuda_graphs=cuda_graphs) as paged:
        paged.step({0: random_tokens(30), 1: random_tokens(5)})
        paged.step({0: [1], 1: [2]})
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                paged.step({0: [1], 1: [2]})
        finally:
            torch.cuda.set_sync_debug_mode("default")
