"""`PagedModel.save` and `load`. Damaged files are tested with the file format."""

import pytest
import torch

from attnmux import InvalidInputError, Mapping, OutOfPagesError, QuantConfig, SparseParams
from attnmux.integrations.transformers import PagedModel, Sampled
from attnmux.integrations.transformers.fingerprint import digest_weights
from attnmux.saving import StateFileError, save_states
from tests.integrations.transformers.models import (
    assert_logits,
    eager_logits,
    on_gpu,
    random_source,
    random_tokens,
    tiny,
)
from tests.integrations.transformers.shrink import tiny_model
from tests.integrations.transformers.vision_models import three_prompts, tiny_vision_model

TOKENS = random_tokens(30)
SMALL = {"max_tokens": 256, "tokens_per_block": 4}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "request.safetensors"


def save(model, path, source=None, **options):
    with PagedModel(model, **{**SMALL, **options}) as paged:
        if source is None:
            paged.ingest({"saved": TOKENS[:25]})
        else:
            paged.encode({"saved": source})
            paged.step({"saved": TOKENS[:25]})
        paged.save("saved", path)
        return paged.step({"saved": TOKENS[25:]})


@pytest.mark.parametrize(
    ("build", "options"),
    [
        pytest.param(lambda: tiny("llama"), {}, id="plain"),
        pytest.param(lambda: tiny("gemma4_text", num_kv_shared_layers=2), {"max_window_tokens": 64}, id="windows"),
        pytest.param(lambda: tiny("deepseek_v3"), {}, id="latent"),
        pytest.param(lambda: tiny_model("qwen3_5_text"), {}, id="recurrent"),
        pytest.param(lambda: tiny("t5"), {}, id="cross"),
        pytest.param(lambda: tiny("llama"), {"quant_config": QuantConfig("INT8", 0.04, 0.04)}, id="8 bits"),
        pytest.param(
            lambda: tiny("llama"), {"backend": "STAR", "mapping": Mapping(cp_config={"block_size": 8})}, id="star"
        ),
    ],
)
def test_another_model_object_goes_on_with_another_page_size(build, options, path):
    model = build()
    source = random_source(model, 1) if model.config.is_encoder_decoder else None
    expected = save(model, path, source, **options)
    with PagedModel(build(), max_tokens=256, tokens_per_block=8, **options) as paged:
        assert paged.load(7, path) == 25
        assert_logits(paged.step({7: TOKENS[25:]}), expected)
        paged.cache.check_integrity()


def test_loaded_pages_join_the_prefix_cache_with_the_sampled_tokens(path):
    model = tiny("llama")
    expected = eager_logits(model, TOKENS)[-1:]
    with PagedModel(model, enable_block_reuse=True, **SMALL) as paged:
        paged.ingest({0: TOKENS[:23]})
        paged.step({0: Sampled(0)}, sampled=torch.tensor(TOKENS[23:24]))
        paged.save(0, path)
    with PagedModel(model, enable_block_reuse=True, **SMALL) as paged:
        paged.load(0, path)
        paged.step({0: [1]})
        assert paged.admit(1, TOKENS) == 24
        assert_logits(paged.step({1: TOKENS[24:]}), expected)


def with_one_weight_changed():
    model = tiny("llama")
    weight = model.model.layers[0].mlp.up_proj.weight.data
    weight[3, 5] = weight[3, 5].nextafter(torch.tensor(9.0))
    return model


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (with_one_weight_changed, {}, "other weights"),
        (lambda: tiny("llama", rms_norm_eps=1e-3), {}, "config.rms_norm_eps=1e-06, and here it is 0.001"),
        (lambda: tiny("llama").bfloat16(), {}, "dtype=torch.float32"),
        (lambda: tiny("llama"), {"quant_config": QuantConfig("INT8", 0.04, 0.04)}, "quant_config=null"),
        (lambda: tiny("llama"), {"sparse": SparseParams(decode_tokens=8)}, "sparse=null"),
    ],
)
def test_a_foreign_file_is_refused_with_its_cause(build, options, cause, path):
    save(tiny("llama"), path)
    with PagedModel(build(), **SMALL, **options) as paged:
        with pytest.raises(StateFileError, match=cause):
            paged.load(0, path)
        assert (paged.cache.stats().num_requests, paged.cache.stats().used_pages) == (0, 0)


def test_what_changes_no_key_is_no_part_of_the_fingerprint(path):
    save(tiny("llama"), path)
    model = tiny("llama", use_cache=False, eos_token_id=3)
    model.config.name_or_path = "another/folder"
    with PagedModel(model, batch_invariant=True, **SMALL) as paged:
        assert paged.load(0, path) == 25


def test_a_state_without_a_fingerprint_is_refused(path):
    with PagedModel(tiny("llama"), **SMALL) as paged:
        paged.step({0: TOKENS})
        save_states(path, {"self": paged.cache.export(0)})
        with pytest.raises(StateFileError, match="no model's fingerprint"):
            paged.load(1, path)


@torch.no_grad()
def test_new_weights_end_what_the_old_ones_computed(path):
    with PagedModel(model := tiny("llama"), **SMALL) as paged:
        paged.step({"old": TOKENS})
        paged.save("old", path)
        model.model.norm.weight.mul_(2)
        paged.step({"new": TOKENS, "old": [1]})
        with pytest.raises(StateFileError, match="other weights"):
            paged.load("loaded", path)
        with pytest.raises(InvalidInputError, match="before the model's weights changed"):
            paged.save("old", path)
        paged.save("new", path)
        assert paged.load("loaded", path) == len(TOKENS)


@torch.no_grad()
def test_an_encoders_keys_belong_to_its_weights_even_before_the_first_step(path):
    with PagedModel(model := tiny("bart"), **SMALL) as paged:
        paged.encode({"old": TOKENS})
        model.model.encoder.layers[0].fc1.weight.mul_(2)
        paged.encode({"new": TOKENS})
        paged.step({"old": [1], "new": [1]})
        paged.save("new", path)
        paged.rewind("old", 1)
        with pytest.raises(InvalidInputError, match="before the model's weights changed"):
            paged.save("old", path)


@torch.no_grad()
def test_a_pictures_features_belong_to_the_weights_that_admitted_it(path):
    prompt = three_prompts("llava")[1]
    with PagedModel(model := tiny_vision_model("llava"), **SMALL) as paged:
        paged.admit("old", prompt.tokens, media=prompt.media)
        model.model.multi_modal_projector.linear_1.weight.mul_(2)
        paged.admit("new", prompt.tokens, media=prompt.media)
        paged.step({"old": prompt.tokens, "new": prompt.tokens})
        paged.save("new", path)
        with pytest.raises(InvalidInputError, match="before the model's weights changed"):
            paged.save("old", path)


def test_a_load_that_fails_leaves_both_caches_as_they_were(path):
    model = tiny("t5")
    save(model, path, random_source(model, 2))
    with PagedModel(model, max_encoder_tokens=8, **SMALL) as paged:
        paged.encode({"there": [1, 2]})
        with pytest.raises(OutOfPagesError):
            paged.load(0, path)
        with pytest.raises(InvalidInputError, match="already in the cache"):
            paged.load("there", path)
        assert paged.cache.stats().num_requests == paged.cross_cache.stats().num_requests == 1


def test_the_digest_never_changes():
    """Saved files hold it."""
    module = torch.nn.Linear(3, 2)
    module.device = "cpu"
    module.weight.data = torch.arange(6.0).view(2, 3)
    module.bias.data = torch.tensor([-1.0, 0.5])
    assert digest_weights(module) == "c380d3ff45d39087944fbd80934a5f3ca0c1ee3b26e1ae246b98100b20d2112a"


@pytest.mark.gpu
def test_a_gpu_gives_the_same_digest_and_loads_the_file(path):
    model, reference = on_gpu(tiny("llama", head_dim=64))
    save(model, path, cuda_graphs=False)
    with PagedModel(model, max_tokens=256, cuda_graphs=False) as paged:
        paged.load(0, path)
        assert_logits(paged.step({0: TOKENS[25:]}), eager_logits(reference, TOKENS)[-1:])
    assert digest_weights(model) == digest_weights(model.cpu())


def test_an_exported_state_does_not_outlive_its_weights():
    model = tiny("llama")
    with PagedModel(model, max_tokens=256, enable_block_reuse=True) as paged:
        paged.ingest({0: random_tokens(40)})
        state = paged.cache.export(0)
        paged.cache.load(1, state)
        with torch.no_grad():
            model.model.layers[0].self_attn.k_proj.weight.mul_(2)
        with pytest.raises(InvalidInputError, match="weights changed"):
            paged.cache.load(2, state)
        assert paged.cache.match_prefix(random_tokens(40)) == 0
