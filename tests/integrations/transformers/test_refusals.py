"""Models and inputs that PagedModel turns down, and what it leaves behind."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, BartForCausalLM

from attnmux import InvalidInputError, Mapping, OutOfPagesError, QuantConfig, UnknownBackendError, UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.models import (
    VOCAB,
    assert_logits,
    eager_logits,
    random_source,
    random_tokens,
    tiny,
)

TOKENS = random_tokens(12)
STAR = Mapping(cp_config={"block_size": 8})


def fingerprint(model):
    return [
        (sorted(vars(module)), module.training, len(module._forward_pre_hooks), id(vars(module).get("config")))
        for module in model.modules()
    ]


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("bloom", {}, "BloomForCausalLM.*attention interface"),
        ("mpt", {}, "MptForCausalLM.*attention interface"),
        ("falcon", {"alibi": True}, "FalconForCausalLM"),
        ("roberta", {"is_decoder": True}, "RobertaForCausalLM.*count from 0"),
        ("doge", {"num_key_value_heads": 2}, "DogeForCausalLM.*compute with the attention mask themselves"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "Gemma3ForCausalLM.*not causal"),
        ("umt5", {"num_layers": 1, "vocab_size": 32}, "UMT5ForConditionalGeneration.*takes position_bias"),
        ("longt5", {"num_layers": 1, "vocab_size": 32}, "LongT5ForConditionalGeneration.*position bias themselves"),
        ("m2m_100", {"decoder_layers": 1}, "M2M100ForConditionalGeneration.*ignores position_ids"),
    ],
)
def test_refused_by_name_and_left_untouched(family, overrides, reason):
    model = tiny(family, **overrides)
    before = fingerprint(model)
    with pytest.raises(UnsupportedError, match=reason):
        PagedModel(model, max_tokens=64)
    assert fingerprint(model) == before


def test_mixing_outside_attention_is_noticed():
    model = tiny("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    with pytest.raises(UnsupportedError, match="mixes tokens"):
        PagedModel(model, max_tokens=64)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(UnsupportedError, match=r"LlamaModel.*head"):
        PagedModel(tiny("llama").model)
    with pytest.raises(InvalidInputError, match="model must be"):
        PagedModel("gpt2")


def test_a_decoder_that_ignores_position_ids_is_given_them():
    model = BartForCausalLM(tiny("bart").config).eval()
    expected = eager_logits(model, TOKENS)
    with PagedModel(model, max_tokens=64) as paged:
        assert_logits(paged.step({0: TOKENS[:5], 1: TOKENS}), expected[[4, 11]])


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3", "bart", "t5", "whisper"])
def test_detach_restores_the_model(family):
    model = tiny(family)
    source = random_source(model, 1) if model.config.is_encoder_decoder else None
    expected = eager_logits(model, TOKENS, source)
    before = fingerprint(model.train())
    first, second = PagedModel(model, max_tokens=64), PagedModel(model, "VANILLA", max_tokens=64)
    first.detach()
    first.detach()
    with pytest.raises(InvalidInputError, match="detached"):
        first.step({0: TOKENS})
    with pytest.raises(InvalidInputError, match="detach"):
        eager_logits(model, TOKENS, source)
    if source is not None:
        second.encode({0: source})
    assert_logits(second.step({0: TOKENS}), expected[-1:])
    second.detach()
    assert fingerprint(model) == before
    assert torch.equal(eager_logits(model.eval(), TOKENS, source), expected)


def test_a_model_that_shares_the_configuration_is_not_switched():
    model = tiny("llama")
    twin = AutoModelForCausalLM.from_config(model.config)
    expected = eager_logits(twin, TOKENS)
    with PagedModel(model, max_tokens=64):
        assert torch.equal(eager_logits(twin, TOKENS), expected)


@pytest.mark.parametrize(
    ("family", "options", "error", "message"),
    [
        ("llama", {"backend": "FLASH"}, UnknownBackendError, "FLASH"),
        ("llama", {"backend": "STAR"}, InvalidInputError, "cp_config"),
        ("llama", {"mapping": STAR}, InvalidInputError, "STAR"),
        ("llama", {"mapping": Mapping(world_size=2, tp_size=2)}, UnsupportedError, "tp_size"),
        ("llama", {"max_tokens": 0}, InvalidInputError, "max_tokens"),
        ("llama", {"quant_config": "FP8"}, InvalidInputError, "quant_config must be"),
        ("llama", {"quant_config": [QuantConfig("FP8")]}, InvalidInputError, "2 configurations"),
        ("llama", {"quant_config": [QuantConfig("FP8"), QuantConfig("INT8")]}, InvalidInputError, "one algorithm"),
        ("llama", {"max_graph_tokens": 0}, InvalidInputError, "max_graph_tokens"),
        ("llama", {"tokens_per_block": 0}, InvalidInputError, "tokens_per_block"),
        ("llama", {"max_window_tokens": 64}, InvalidInputError, "max_window_tokens"),
        ("llama", {"softmax_scale": 1.0}, TypeError, "softmax_scale"),
        ("t5", {"enable_block_reuse": True}, UnsupportedError, "enable_block_reuse"),
    ],
)
def test_bad_options(family, options, error, message):
    model = tiny(family)
    before = fingerprint(model)
    with pytest.raises(error, match=message):
        PagedModel(model, **options)
    assert fingerprint(model) == before


def test_bad_steps_change_nothing():
    model = tiny("gpt2")
    expected = eager_logits(model, TOKENS)
    with PagedModel(model, max_tokens=256) as paged:
        paged.step({0: TOKENS[:6]})
        before = paged.cache.stats().used_pages
        for tokens in ({}, [1], {0: []}, {0: 3}, {0: "text"}, {0: [VOCAB]}, {0: [-1]}, {0: [1.5]}, {0: [[1, 2]]}):
            with pytest.raises(InvalidInputError, match="tokens"):
                paged.step(tokens)
        with pytest.raises(InvalidInputError, match="max_seq_len=128"):
            paged.step({0: [1] * 123})
        with pytest.raises(OutOfPagesError):
            paged.step({0: [1], 1: [1] * 128, 2: [1] * 128})
        with pytest.raises(OutOfPagesError):
            paged.ingest({1: [1] * 128, 2: [1] * 128}, chunk_size=100)
        with pytest.raises(InvalidInputError, match="exists"):
            paged.ingest({0: TOKENS})
        with pytest.raises(InvalidInputError, match="encoder-decoder"):
            paged.encode({1: TOKENS})
        assert (paged.cache.stats().used_pages, paged.cache.stats().num_requests) == (before, 1)
        assert_logits(paged.step({0: torch.tensor(TOKENS[6:])}), expected[-1:])


def test_pages_are_reused_only_under_the_tokens_that_filled_them():
    model, prompt, answer = tiny("llama"), random_tokens(40), random_tokens(30, 1)
    expected = eager_logits(model, prompt + answer)[-1:]
    with PagedModel(model, max_tokens=512, enable_block_reuse=True) as paged:
        paged.ingest({0: prompt[:17]})
        assert paged.admit(1, prompt) == 16
        for wrong, place in (prompt, 16), ([*prompt[16:30], (prompt[30] + 1) % VOCAB], 30):
            with pytest.raises(InvalidInputError, match=f"token {place} of request 1 was announced as {prompt[place]}"):
                paged.step({1: wrong})
        paged.step({1: prompt[16:] + answer[:3]})
        paged.step({1: [1, 2, 3]})
        paged.rewind(1, 3)
        paged.step({1: answer[3:]})
        assert paged.admit(2, prompt + answer) == 64
        assert_logits(paged.step({2: answer[24:]}), expected)


def test_star_admits_no_prompt():
    with PagedModel(tiny("llama"), "STAR", 64, Mapping(cp_config={"block_size": 16})) as paged:
        with pytest.raises(InvalidInputError, match=r"ingest\(\), not admit"):
            paged.admit(0, [1, 2, 3])
        assert 0 not in paged.cache


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model.model.layers[1].train(),
        lambda model: model.set_attn_implementation("sdpa"),
        lambda model: model.resize_token_embeddings(VOCAB + 4, mean_resizing=False),
        lambda model: model.half(),
    ],
)
def test_a_model_that_changes_while_attached_is_refused(change):
    with PagedModel(model := tiny("llama"), max_tokens=64) as paged:
        change(model)
        for call in paged.step, paged.ingest:
            with pytest.raises(InvalidInputError, match="changed while it was attached"):
                call({0: [1, 2]})
        assert 0 not in paged.cache


def test_a_model_never_stays_attached_with_nothing_to_detach():
    model = tiny("llama")
    before, paged = fingerprint(model), PagedModel(model, max_tokens=64)
    with pytest.raises(InvalidInputError, match="cannot be copied"):
        copy.deepcopy(model)
    del paged
    assert fingerprint(model) == before


def test_a_model_that_owns_its_paged_model_can_be_collected():
    model = tiny("llama")
    model.paged, reference = PagedModel(model, max_tokens=64), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_steps_ignore_autocast():
    expected = eager_logits(model := tiny("llama"), [1, 2, 3])[-1:]
    with torch.autocast("cpu"), PagedModel(model, max_tokens=64) as paged:
        logits = paged.step({0: [1, 2, 3]})
    assert_logits(logits, expected)


def test_bad_sources_change_nothing():
    with PagedModel(tiny("bart"), max_tokens=64) as paged:
        with pytest.raises(InvalidInputError, match="encode"):
            paged.step({0: TOKENS})
        with pytest.raises(InvalidInputError, match="at most 128"):
            paged.encode({0: [1] * 129})
        with pytest.raises(OutOfPagesError):
            paged.encode({0: [1] * 65})
        assert paged.cache.stats().num_requests == paged.cross_cache.stats().num_requests == 0
    with PagedModel(tiny("whisper"), max_tokens=64) as paged, pytest.raises(InvalidInputError, match=r"\(8, 40\)"):
        paged.encode({0: torch.zeros(8, 39)})


def test_an_8_bit_cache():
    model = tiny("llama")
    expected = eager_logits(model, TOKENS)[-1]
    with PagedModel(model, max_tokens=64, quant_config=QuantConfig("INT8", 0.04, 0.04)) as paged:
        assert paged.cache.dtype == torch.int8
        assert (paged.step({0: TOKENS})[0] - expected).norm() < 0.05 * expected.norm()


def test_each_layer_may_have_its_own_scales():
    model = tiny("gemma4_text", num_kv_shared_layers=2)
    model.model.layers[1].self_attn.k_norm.weight.data.fill_(8.0)
    model.model.layers[1].self_attn.q_norm.weight.data.div_(8.0)
    model.model.layers[3].self_attn.q_norm.weight.data.div_(8.0)
    expected = eager_logits(model, TOKENS)[-1]

    def error(*k_scales):
        configs = [QuantConfig("INT8", k_scale, 0.03) for k_scale in k_scales]
        with PagedModel(model, max_tokens=64, quant_config=configs) as paged:
            return (paged.step({0: TOKENS})[0] - expected).norm() / expected.norm()

    # The last two layers read the pages of the first two, and so they take those layers' scales.
    assert error(0.03, (0.24, 0.2), 1.0, 1.0) < 0.05 < error(0.03, 0.03, 1.0, 1.0)
