"""Each family against Transformers' eager logits, over packed prefill, chunks and decode."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from attnmux import CacheType
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import (
    VOCAB,
    assert_logits,
    eager_logits,
    on_gpu,
    random_source,
    random_tokens,
    settings,
    tiny,
)

DECODERS = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_oss"),
    *("gpt2", "gpt_neox", "gpt_bigcode", "deepseek_v3"),
]
MASK_ONLY = ["phimoe", "qwen2_moe", "llama4_text"]
GEMMA4_SHARING = {"num_kv_shared_layers": 2}
GEMMA4_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# These have head sizes that differ by layer, narrow values, shared keys, or latents of other sizes.
OTHER_SHAPES = [
    pytest.param("gemma4_text", {}, id="gemma4"),
    pytest.param("gemma4_text", GEMMA4_SHARING, id="gemma4 with shared KV"),
    pytest.param("gemma4_text", GEMMA4_KEYS_AS_VALUES, id="gemma4 with keys as values"),
    *(pytest.param(family, {}, id=family) for family in ("gemma3n_text", "mimo_v2_flash", "llama4_text")),
    *(pytest.param(family, {}, id=family) for family in ("deepseek_v2", "glm4_moe_lite", "sarvam_mla")),
]
ENCODER_DECODERS = ["bart", "t5", "whisper"]
EXPERTS = {"gpt_oss", "deepseek_v3"}

# New tokens by request. The third step has a decode row, a chunk and a new prompt, in the slowest order.
STEPS = [{0: 19, 1: 3}, {0: 1, 1: 1}, {0: 1, 1: 14, 2: 7}, {2: 1, 0: 1, 1: 1}, {1: 1, 2: 1, 0: 1}, {2: 1}]


def tiny_if_installed(family, **options):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this version of Transformers has no {family}")
    return tiny(family, **options)


def check(model, reference, steps=STEPS, **options):
    tokens = {request: random_tokens(24, request) for request in range(3)}
    sources = {request: random_source(model, request) for request in tokens} if model.config.is_encoder_decoder else {}
    expected = {request: eager_logits(reference, tokens[request], sources.get(request)) for request in tokens}
    done = dict.fromkeys(tokens, 0)
    with PagedModel(model, max_tokens=512, **options) as paged:
        if sources:
            paged.encode({0: sources[0]})
            paged.encode({2: sources[2], 1: sources[1]})
        for number, step in enumerate(steps):
            spans = {request: slice(done[request], done[request] + count) for request, count in step.items()}
            everything = number == 0
            logits = paged.step({i: tokens[i][span] for i, span in spans.items()}, all_logits=everything)
            assert_logits(
                logits, torch.cat([expected[i][span][0 if everything else -1 :] for i, span in spans.items()])
            )
            done |= {request: span.stop for request, span in spans.items()}
        paged.cache.check_integrity()
        return paged.eager_reason


@pytest.mark.parametrize("family", DECODERS + MASK_ONLY + ENCODER_DECODERS)
def test_float32(family):
    model = tiny(family)
    check(model, model, tokens_per_block=4)


@pytest.mark.parametrize("family", DECODERS + MASK_ONLY)
def test_a_requests_whole_life(family):
    check_life_cycle(tiny(family))


@pytest.mark.parametrize("padded", [False, True], ids=["eager", "padded"])
@pytest.mark.parametrize(("family", "overrides"), OTHER_SHAPES)
def test_other_shapes(family, overrides, padded, graphs_on_cpu):
    reason = check_life_cycle(tiny_if_installed(family, **overrides), cuda_graphs=padded)
    if padded and family == "gemma4_text":
        assert reason is None


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "overrides"), OTHER_SHAPES)
def test_other_shapes_in_bfloat16(family, overrides):
    reason = check_life_cycle(*on_gpu(tiny_if_installed(family, head_dim=64, **overrides)))
    if family == "gemma4_text":
        assert reason is None


def test_layers_that_share_keys_store_none():
    with PagedModel(tiny("gemma4_text", **GEMMA4_SHARING), max_tokens=64) as paged:
        buffers = [paged.cache.get_buffers(layer) for layer in range(4)]
        assert [None if each is None else each.shape[-1] for each in buffers] == [16, 32, None, None]


def test_a_window_keeps_the_pages_that_another_layer_reads():
    check_life_cycle(tiny("gemma4_text", **GEMMA4_SHARING), max_window_tokens=256)


@pytest.mark.parametrize("family", ["deepseek_v3", "bart", "whisper"])
def test_a_model_is_recognised_under_any_name(family):
    model = tiny(family)
    model.config.model_type = "renamed"
    check(model, model)


@pytest.mark.parametrize("family", ["mbart", "marian", "pegasus"])
def test_relatives_of_bart(family):
    model = tiny(family, **settings("bart", 16), decoder_vocab_size=VOCAB)
    check(model, model)


@pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
def test_padded_decode_and_the_choice_of_graphs(family, graphs_on_cpu):
    model = tiny(family)
    reason = check(model, model)
    assert "waits for the device" in reason if family in EXPERTS else reason is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", DECODERS + ENCODER_DECODERS)
def test_bfloat16_through_auto(family):
    reason = check(*on_gpu(tiny(family, head_dim=32 if family in ("gemma2", "t5") else 64)))
    assert (reason is not None) == (family in EXPERTS), reason


@pytest.mark.gpu
def test_vanilla_on_a_gpu_stays_eager():
    assert "VANILLA" in check(*on_gpu(tiny("llama", head_dim=64)), backend="VANILLA")


@pytest.mark.parametrize("overrides", [{"q_lora_rank": None, "rope_interleave": False}, {"first_k_dense_replace": 2}])
def test_deepseek_variants(overrides, graphs_on_cpu):
    model = tiny("deepseek_v3", **overrides)
    check(model, model)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v2", "glm4_moe_lite", "sarvam_mla"])
def test_only_the_latent_is_cached(family):
    with PagedModel(tiny_if_installed(family), max_tokens=64) as paged:
        assert paged.cache.cache_type == CacheType.SELFKONLY
        assert paged.cache.get_buffers(1).shape == (4, 1, 16, 1, 24 + 8)


def test_an_expansion_with_a_bias_is_cached_expanded():
    model = tiny("deepseek_v3")
    expander = model.model.layers[1].self_attn.kv_b_proj
    expander.bias = torch.nn.Parameter(torch.randn(expander.out_features))
    check(model, model)
    with PagedModel(model, max_tokens=64) as paged:
        assert paged.cache.cache_type == CacheType.SELF


def test_windowed_layers_release_their_pages():
    model, tokens = tiny("gemma2"), random_tokens(100)
    expected = eager_logits(model, tokens)
    with PagedModel(model, max_tokens=128, max_window_tokens=24, tokens_per_block=4) as paged:
        paged.ingest({0: tokens[:99]}, chunk_size=8)
        assert_logits(paged.step({0: tokens[99:]}), expected[-1:])


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_ingest_packs_contexts_into_chunks(family):
    model, prompts = tiny(family), [random_tokens(count, count) for count in (21, 2, 13, 6)]
    expected = torch.stack([eager_logits(model, prompt)[-1] for prompt in prompts])
    seen = []
    with PagedModel(model, max_tokens=256) as paged:
        contexts = {i: prompt[:-1] for i, prompt in enumerate(prompts)}
        paged.ingest(contexts, chunk_size=16, progress=lambda *counts: seen.append(counts))
        assert_logits(paged.step({i: prompt[-1:] for i, prompt in enumerate(prompts)}), expected)
    assert seen == [(16, 38), (32, 38), (38, 38)]


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE}),
        ("deepseek_v2", {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    ],
)
def test_a_long_request_does_not_change_the_rotation_of_others(family, overrides, graphs_on_cpu):
    prompts = [random_tokens(count, count) for count in (40, 9, 25)]
    expected = torch.stack([eager_logits(tiny(family, **overrides), prompt)[-1] for prompt in prompts])
    with PagedModel(tiny(family, **overrides), max_tokens=256) as paged:
        assert "rotary" in paged.eager_reason
        assert_logits(paged.step(dict(enumerate(prompts))), expected)
        paged.admit(3, prompts[0])  # its first chunk is short, but rotates as the whole prompt does
        paged.step({3: prompts[0][:10]})
        paged.fork(3, 5)
        paged.step({5: prompts[0][10:12]})  # and so does a fork's
        assert_logits(paged.step({3: prompts[0][10:], 4: prompts[1], 5: prompts[0][12:]}), expected[[0, 1, 0]])


@pytest.mark.parametrize("start", ["ingest", "admit"])
def test_a_prompts_length_lasts_as_long_as_its_tokens(start):
    model, prompt = tiny("phi3", original_max_position_embeddings=16, rope_parameters=LONGROPE), random_tokens(30)
    as_long, as_short = eager_logits(model, prompt)[11], eager_logits(model, prompt[:8])[-1]
    with PagedModel(model, max_tokens=256) as paged:
        if start == "ingest":
            paged.ingest({0: prompt})
        else:
            paged.admit(0, prompt)
            paged.step({0: prompt})
        paged.rewind(0, 20)
        paged.step({1: [5]})
        paged.reorder(torch.tensor([0, 1]), [0, 0])
        assert_logits(paged.step({0: prompt[10:12], 1: prompt[10:12]}), as_long.expand(2, -1))
        paged.rewind(0, 12)
        paged.cache.free(1)
        assert_logits(paged.step({0: prompt[:8], 1: prompt[:8]}), as_short.expand(2, -1))


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_beams_share_the_cross_cache(family):
    model, tokens = tiny(family), random_tokens(4)
    sources = [random_source(model, seed) for seed in (1, 2)]
    expected = [eager_logits(model, tokens, source)[-1] for source in sources]
    with PagedModel(model, max_tokens=256) as paged:
        paged.encode(dict(enumerate(sources)))
        free, stored = paged.cross_cache.get_num_free_blocks(), paged.cross_cache.get_buffers(2).clone()
        paged.fork(1, 2)
        paged.step(dict.fromkeys(range(3), tokens[:3]))
        paged.reorder([0, 1, 2], [2, 0, 1])
        assert_logits(paged.step(dict.fromkeys(range(3), tokens[3:])), torch.stack([expected[i] for i in (1, 0, 1)]))
        assert paged.cross_cache.get_num_free_blocks() == free
        assert torch.equal(paged.cross_cache.get_buffers(2), stored)
        for request in range(3):
            paged.free(request)
        assert paged.cross_cache.stats().used_pages == 0
