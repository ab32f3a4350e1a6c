"""Models that PEFT has wrapped."""

import copy

import pytest
import torch

from attnmux import CacheType, InvalidInputError, UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, random_tokens, tiny

peft = pytest.importorskip("peft")

PROMPT = random_tokens(13)


def lora(**options):
    """Its random weights change the logits, which the default zeros would not."""
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options})


@pytest.mark.parametrize(
    "config",
    [
        lora(task_type="CAUSAL_LM"),
        lora(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]),
        lora(use_dora=True),
        peft.IA3Config(init_ia3_weights=False),
    ],
    ids=["lora", "embedding and head", "dora", "ia3"],
)
def test_a_wrapped_model_attaches(config, graphs_on_cpu):
    model = peft.get_peft_model(tiny("llama"), config).eval()
    assert (eager_logits(model, PROMPT) - eager_logits(tiny("llama"), PROMPT)).abs().max() > 0.1
    check_life_cycle(model)


def test_an_adapted_expansion_still_caches_only_the_latent():
    model = peft.get_peft_model(tiny("deepseek_v3", first_k_dense_replace=2), lora(target_modules=["kv_b_proj"])).eval()
    check_life_cycle(model)
    with PagedModel(model, max_tokens=64) as paged:
        assert paged.cache.cache_type == CacheType.SELFKONLY


@pytest.mark.parametrize(
    "switch",
    [
        lambda model: model.set_adapter("second"),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.get_base_model().model.layers[0].self_attn.k_proj.scale_layer(3),
    ],
    ids=["select", "disable", "scale"],
)
def test_no_prefix_outlives_a_switch_of_adapters(switch):
    model = peft.get_peft_model(tiny("llama"), lora())
    model.add_adapter("second", lora())
    reference = copy.deepcopy(model.eval())
    switch(reference)
    with PagedModel(model, max_tokens=64, tokens_per_block=4, enable_block_reuse=True) as paged:
        paged.ingest({0: PROMPT})
        assert paged.cache.match_prefix(PROMPT) == 12
        switch(model)
        assert paged.admit(1, PROMPT) == 0
        assert_logits(paged.step({1: PROMPT}), eager_logits(reference, PROMPT)[-1:])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "virtual tokens"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[3, 4]), "invocation tokens"),
    ],
)
def test_an_adapter_that_needs_its_wrapper_is_refused(config, reason):
    with pytest.raises(UnsupportedError, match=reason):
        PagedModel(peft.get_peft_model(tiny("llama"), config))


def test_an_adapter_that_comes_after_attaching_drops_nothing_out():
    model = tiny("llama")
    with PagedModel(model, max_tokens=64) as paged:
        model.add_adapter(lora(lora_dropout=0.5))
        logits = paged.step({0: PROMPT})
        model.model.layers[0].self_attn.q_proj.lora_dropout.train()
        with pytest.raises(InvalidInputError, match="training mode"):
            paged.step({1: PROMPT})
    assert_logits(logits, eager_logits(model.eval(), PROMPT)[-1:])


@pytest.mark.parametrize("target", ["kv_b_proj", "lm_head"])
def test_a_module_that_the_integration_relies_on_cannot_be_wrapped_after_attaching(target):
    model = tiny("deepseek_v3", first_k_dense_replace=2)
    with PagedModel(model, max_tokens=64) as paged:
        peft.get_peft_model(model, lora(target_modules=[target]))
        with pytest.raises(InvalidInputError, match="Linear module changed"):
            paged.step({0: PROMPT})


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({"lora_bias": True}, InvalidInputError, "expansion of its latent"),
        ({"alora_invocation_tokens": [3, 4]}, UnsupportedError, "invocation tokens"),
    ],
)
def test_a_later_adapter_is_checked_as_the_first_was(options, error, reason):
    common = {"task_type": "CAUSAL_LM", "target_modules": ["kv_b_proj"]}
    model = peft.get_peft_model(tiny("deepseek_v3", first_k_dense_replace=2), lora(**common))
    with PagedModel(model, max_tokens=64) as paged:
        model.add_adapter("harmless", lora(**common))
        model.set_adapter("harmless")
        paged.step({0: PROMPT})
        model.add_adapter("other", lora(**common, **options))
        model.set_adapter("other")
        with pytest.raises(error, match=reason):
            paged.step({0: [1]})


def test_an_adapter_on_the_table_of_t5s_bias_counts():
    def adapted(attn_implementation):
        model = tiny("t5")
        for part in (model, model.encoder, model.decoder):
            part.set_attn_implementation(attn_implementation)
        torch.manual_seed(0)
        return peft.get_peft_model(model, lora(target_modules=["relative_attention_bias"])).eval()

    expected = eager_logits(adapted("eager"), PROMPT, source=PROMPT)
    assert (expected - eager_logits(tiny("t5"), PROMPT, source=PROMPT)).abs().max() > 0.1
    assert_logits(eager_logits(adapted("attnmux"), PROMPT, source=PROMPT), expected)
    with PagedModel(adapted("eager"), max_tokens=64) as paged:
        paged.encode({0: PROMPT})
        assert_logits(paged.step({0: PROMPT}, all_logits=True), expected)
