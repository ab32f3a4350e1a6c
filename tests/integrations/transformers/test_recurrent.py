"""Models with recurrent layers, whose state lives in the cache's slots, against Transformers' eager logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from attnmux import InvalidInputError, Mapping, OutOfPagesError, UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, greedy, on_gpu, random_tokens
from tests.integrations.transformers.shrink import tiny_model

QWEN = "qwen3_5_text"
FAMILIES = [QWEN, "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"]
# Mamba has no attention, Jamba's scan forgets the state, Kimi has latent attention, and Zaya's mixer gives q, k and v.
RELATIVES = ["mamba", "mamba2", "jamba", "bamba", "zamba2", "qwen3_next", "olmo_hybrid", "kimi_linear", "zaya"]
EXPERTS = {"granitemoehybrid", "nemotron_h"}


def mixers_of(paged):
    return paged._attachment.mixers


@pytest.mark.parametrize("family", FAMILIES + RELATIVES)
def test_float32(family):
    check_life_cycle(tiny_model(family))


@pytest.mark.parametrize("family", [*FAMILIES, "mamba"])
def test_padded_decode_and_the_choice_of_graphs(family, graphs_on_cpu):
    reason = check_life_cycle(tiny_model(family))
    assert "waits for the device" in reason if family in EXPERTS else reason is None


@torch.no_grad()
def for_bfloat16(family):
    """A model on which Transformers' own bfloat16 logits err by under 2%, and a lost state moves them by over 10%."""
    overrides = {}
    if family in EXPERTS:  # Every token goes to every expert, so that rounding cannot reroute it.
        overrides["num_experts_per_tok"] = 4
    if family == "granitemoehybrid":
        overrides["attention_multiplier"] = 0.125
    model = tiny_model(family, head_dim=64, **overrides)
    model.get_input_embeddings().weight.normal_()
    for name, weight in model.named_parameters():
        if name.endswith("out_proj.weight"):
            weight.mul_(0.25)
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_through_auto(family):
    model, reference = on_gpu(for_bfloat16(family))
    # Nemotron-H casts its logits to float32, which would have them judged as if it had computed in float32.
    model.register_forward_hook(lambda module, args, output: setattr(output, "logits", output.logits.bfloat16()))
    reason = check_life_cycle(model, reference)
    assert (reason is not None) == (family in EXPERTS), reason


@pytest.mark.gpu
def test_a_decode_step_is_replayed_without_calling_the_mixers():
    model, reference = on_gpu(for_bfloat16(QWEN))
    tokens = random_tokens(12)
    expected = eager_logits(reference, tokens)
    with PagedModel(model, max_tokens=256) as paged:
        paged.step({0: tokens[:5], 1: tokens[:2], 2: tokens[:1]})
        paged.step({0: tokens[5:6], 1: tokens[2:3], 2: tokens[1:2]})
        shapes = record_inputs(mixers_of(paged)[0].module)
        for done in range(1, 6):
            places = [5 + done, 2 + done, 1 + done]
            assert_logits(paged.step({row: [tokens[place]] for row, place in enumerate(places)}), expected[places])
    assert shapes == []


def record_inputs(mixer):
    """The rows and tokens of each later call of the mixer's own code."""
    shapes = []
    mixer.out_proj.register_forward_pre_hook(lambda module, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_of_the_state_matters_in_these_models(family):
    model, tokens = tiny_model(family), random_tokens(12)
    expected = eager_logits(model, tokens)[-1]
    with PagedModel(model, max_tokens=256) as paged:
        for request, buffer in enumerate(paged.cache.get_state_buffers(0).values()):
            paged.step({request: tokens[:10]})
            buffer.zero_()
            assert (paged.step({request: tokens[10:]}) - expected).abs().max() > 0.01


def test_decode_rows_are_one_batch_wherever_they_stand():
    with PagedModel(tiny_model(QWEN), max_tokens=256) as paged:
        paged.step({0: [1, 2], 1: [3], 2: [4, 5, 6]})
        shapes = record_inputs(mixers_of(paged)[0].module)
        paged.step({0: [7], 3: [1, 2, 3], 1: [8], 4: [4, 5, 6], 5: [9], 2: [1, 2]})
    assert sorted(shapes) == [(1, 1), (1, 2), (2, 1), (2, 3)]  # Request 5's only token is a prompt.


@pytest.mark.parametrize("chunks", [[1, 1, 4], [4]])
def test_a_mixer_that_does_not_start_from_zeros_takes_a_first_token_as_a_prompt(chunks, graphs_on_cpu):
    """Zaya's first delayed value is a bias. Room for three drafts cuts a prompt of four into single tokens."""
    model = tiny_model("zaya", attention_bias=True)
    for name, weight in model.named_parameters():
        if name.endswith("v_proj_delayed.bias"):
            weight.data.normal_(std=0.02)
    tokens = random_tokens(sum(chunks))
    with PagedModel(model, max_tokens=128, max_draft_tokens=3) as paged:
        logits = [paged.step({0: chunk.tolist()}, all_logits=True) for chunk in torch.tensor(tokens).split(chunks)]
    assert_logits(torch.cat(logits), eager_logits(model, tokens))


@pytest.mark.parametrize(("family", "resumes"), [(QWEN, True), ("falcon_h1", True), ("mamba", False), ("jamba", False)])
def test_a_scan_that_forgets_its_state_is_noticed_even_with_small_weights(family, resumes):
    model = AutoModelForCausalLM.from_config(tiny_model(family).config)
    with PagedModel(model, max_tokens=64) as paged:
        assert {mixer.resumes_chunks for mixer in mixers_of(paged)} == {resumes}


@pytest.mark.parametrize("family", [QWEN, "mamba"])
def test_ingest_and_a_prefix_that_ends_inside_a_chunk(family):
    model, tokens = tiny_model(family), random_tokens(40)
    other = tokens[:22] + random_tokens(9, 1)
    expected = eager_logits(model, tokens)
    expected_other = eager_logits(model, other)
    with PagedModel(model, max_tokens=256, tokens_per_block=4, enable_block_reuse=True) as paged:
        paged.ingest({0: tokens[:39], 1: tokens[:6]}, chunk_size=7)
        assert_logits(paged.step({0: tokens[39:], 1: tokens[6:7]}), expected[[39, 6]])
        assert paged.admit(2, other) == 20
        assert_logits(paged.step({2: other[20:]}), expected_other[-1:])


def test_a_shared_system_prompt_is_reused_from_the_third_question_on():
    model = tiny_model(QWEN)
    prompts = [random_tokens(18) + random_tokens(11, seed) for seed in (1, 2, 3)]
    expected = [eager_logits(model, prompt)[-1:] for prompt in prompts]
    with PagedModel(model, max_tokens=256, tokens_per_block=4, enable_block_reuse=True, max_draft_tokens=2) as paged:
        for request, num_cached in enumerate([0, 0, 16]):
            assert paged.admit(request, prompts[request]) == num_cached
            assert_logits(paged.step({request: prompts[request][num_cached:]}), expected[request])


@pytest.mark.parametrize("family", [QWEN, "lfm2", "nemotron_h", "mamba"])
def test_rejected_drafts_are_rewound(family, graphs_on_cpu):
    model, tokens = tiny_model(family), random_tokens(24)
    expected = eager_logits(model, tokens)
    with PagedModel(model, max_tokens=256, max_draft_tokens=3) as paged:
        paged.step({0: tokens[:5]})
        done = 5
        for num_rejected in (3, 0, 1, 2):
            num_kept = 4 - num_rejected
            logits = paged.step({0: tokens[done : done + num_kept] + [1] * num_rejected}, all_logits=True)
            assert_logits(logits[:num_kept], expected[done : done + num_kept])
            paged.rewind(0, num_rejected)
            done += num_kept
        with pytest.raises(InvalidInputError, match="rewind"):
            paged.rewind(0, 4)
        assert_logits(paged.step({0: [tokens[done]]}), expected[done : done + 1])


@pytest.mark.parametrize("family", ["lfm2", "mamba"])
def test_new_weights_drop_the_saved_states(family):
    model, changed, tokens = tiny_model(family), tiny_model(family), random_tokens(11)
    changed.get_input_embeddings().weight.data.neg_()
    expected = eager_logits(changed, tokens)
    with PagedModel(model, max_tokens=256, tokens_per_block=4, enable_block_reuse=True) as paged:
        paged.ingest({0: tokens})
        assert paged.cache.match_prefix(tokens) == 8
        model.load_state_dict(changed.state_dict())
        assert paged.admit(1, tokens) == 0
        assert_logits(paged.step({1: tokens}), expected[-1:])


def test_a_model_attached_in_inference_mode_steps_outside_it():
    model, tokens = tiny_model(QWEN), random_tokens(6)
    expected = eager_logits(model, tokens)
    with torch.inference_mode():
        paged = PagedModel(model, max_tokens=64)
        paged.step({0: tokens[:5]})
    with paged:
        assert_logits(paged.step({0: tokens[5:]}), expected[-1:])


def test_beams_exchange_their_states():
    model, beams = tiny_model("falcon_h1"), [random_tokens(7, seed) for seed in range(3)]
    expected = [eager_logits(model, [*beams[parent], 10 + beam])[-1] for beam, parent in enumerate([2, 0, 0])]
    with PagedModel(model, max_tokens=256) as paged:
        paged.step(dict(enumerate(beams)))
        paged.reorder([0, 1, 2], [2, 0, 0])
        assert_logits(paged.step({beam: [10 + beam] for beam in range(3)}), torch.stack(expected))


def test_a_step_that_fails_after_its_mixers_ran_leaves_the_state():
    model, tokens = tiny_model(QWEN), random_tokens(9)
    expected = eager_logits(model, tokens)

    def interrupt(*args):
        raise KeyboardInterrupt

    with PagedModel(model, max_tokens=256) as paged:
        paged.step({0: tokens[:8]})
        with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            paged.step({0: [1]})
        assert_logits(paged.step({0: tokens[8:]}), expected[-1:])


def test_running_out_of_slots_changes_nothing():
    model, tokens = tiny_model("lfm2"), random_tokens(5)
    expected = eager_logits(model, tokens)
    with PagedModel(model, max_tokens=256, max_state_slots=3) as paged:
        paged.step({0: tokens[:4], 1: tokens[:4]})
        with pytest.raises(OutOfPagesError, match="max_state_slots"):
            paged.step({0: [1], 1: [1]})
        assert_logits(paged.step({0: tokens[4:]}), expected[-1:])


def test_greedy_tokens_are_those_of_generate_also_after_detaching():
    model, prompt = tiny_model(QWEN), random_tokens(9)
    with PagedModel(model, max_tokens=256) as paged:
        tokens = [int(paged.step({0: prompt}).argmax())]
        while len(tokens) < 6:
            tokens.append(int(paged.step({0: tokens[-1:]}).argmax()))
    model.generation_config.eos_token_id = None
    assert greedy(model, prompt, 6) == tokens


def test_the_name_of_the_model_does_not_matter():
    model = tiny_model("lfm2")
    model.config.model_type = LlamaConfig.model_type
    check_life_cycle(model)


def test_star_is_refused():
    mapping = Mapping(cp_config={"cp_type": "star_attention", "block_size": 8})
    with pytest.raises(UnsupportedError, match="recurrent"):
        PagedModel(tiny_model("lfm2"), "STAR", 256, mapping)


def test_a_speculation_tree_is_refused():
    with PagedModel(tiny_model("lfm2"), max_tokens=64) as paged, pytest.raises(UnsupportedError, match="recurrent"):
        paged.step({0: [1, 2, 3]}, trees={0: [-1, 0, 0]})


def test_a_mixer_that_cannot_decode_is_refused():
    model = tiny_model("lfm2")
    mixer = model.model.layers[0].conv
    mixer.out_proj.register_forward_hook(lambda module, args, output: output * output.shape[1])
    with pytest.raises(UnsupportedError, match="Lfm2ShortConv gives other results when it decodes"):
        PagedModel(model, max_tokens=64)
    assert "forward" not in vars(mixer)


def test_a_mixer_that_serves_two_layers_is_refused():
    model = tiny_model("lfm2")
    model.model.layers[2].conv = model.model.layers[0].conv
    with pytest.raises(UnsupportedError, match="serves several layers"):
        PagedModel(model, max_tokens=64)
