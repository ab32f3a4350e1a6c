"""`attn_implementation="attnmux"` under Transformers' own forward and generate."""

import pytest
import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    BertConfig,
    CompileConfig,
    DataCollatorWithFlattening,
    Phi4MultimodalVisionConfig,
    Phi4MultimodalVisionModel,
    SplinterConfig,
    SplinterModel,
)

import attnmux.integrations.transformers  # noqa: F401
from attnmux import UnsupportedError
from attnmux.integrations.transformers.padded import Sequences, rows_of
from tests.integrations.transformers.models import (
    MIXED,
    assert_logits,
    on_gpu,
    random_source,
    random_tokens,
    settings,
    tiny,
)
from tests.integrations.transformers.shrink import tiny_model
from tests.integrations.transformers.test_families import DECODERS, ENCODER_DECODERS, MASK_ONLY

IDS = torch.tensor([random_tokens(13, seed) for seed in range(3)])
RIGHT = (torch.arange(13) < torch.tensor([[13], [4], [9]])).long()
LEFT = RIGHT.flip(1)
GENERATE = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def switched(model):
    """A twin, loaded as a user would."""
    config = type(model.config).from_dict(model.config.to_dict())
    twin = type(model)._from_config(config, attn_implementation="attnmux")
    twin.load_state_dict(model.state_dict())
    return twin.eval()


@pytest.mark.parametrize("family", DECODERS + MASK_ONLY)
def test_decoders(family):
    model = tiny(family)
    ours = switched(model)
    for mask in (None, LEFT, RIGHT):
        real = torch.ones_like(IDS).bool() if mask is None else mask.bool()
        assert_logits(ours(IDS, attention_mask=mask).logits[real], model(IDS, attention_mask=mask).logits[real])
    actual, expected = (each.generate(IDS, attention_mask=LEFT, **GENERATE) for each in (ours, model))
    assert_logits(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_encoder_decoders(family):
    model = tiny(family, num_decoder_layers=2)  # Transformers sizes T5's cache by the encoder's depth
    ours = switched(model)
    whisper = family == "whisper"
    source = torch.stack([random_source(model, seed) for seed in range(3)]) if whisper else IDS
    inputs = {} if whisper else {"attention_mask": RIGHT, "decoder_attention_mask": RIGHT}
    actual, expected = (each(source, decoder_input_ids=IDS, **inputs).logits[RIGHT.bool()] for each in (ours, model))
    assert_logits(actual, expected)
    if not whisper:
        actual, expected = (each.generate(source, attention_mask=RIGHT, **GENERATE) for each in (ours, model))
        assert_logits(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 6}])
def test_other_ways_to_generate(options):
    model = tiny("gemma2")
    actual, expected = (
        each.generate(IDS, attention_mask=LEFT, **GENERATE, **options) for each in (switched(model), model)
    )
    assert_logits(torch.stack(actual.logits), torch.stack(expected.logits))


def test_a_decoder_that_is_causal_only_by_its_mask():
    config = AutoConfig.for_model("bigbird_pegasus", **settings("bart", 16), vocab_size=96)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    assert_logits(switched(model)(IDS, use_cache=False).logits, model(IDS, use_cache=False).logits)


def test_an_encoder():
    config = BertConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    assert_logits(*(each(IDS, attention_mask=RIGHT).last_hidden_state for each in (switched(model), model)))


ENCODER = {
    "vocab_size": 96,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


# The first three have no is_causal. Splinter supports only eager attention, and without padding it passes no mask.
@pytest.mark.parametrize("family", ["splinter", "layoutlm", "markuplm", "bert", "roberta", "electra", "distilbert"])
def test_an_encoder_sees_every_key_with_or_without_padding(family):
    model = AutoModel.from_config(AutoConfig.for_model(family, **ENCODER), attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.3)
    ours = switched(model)
    for mask in (None, torch.ones_like(IDS), RIGHT):
        assert_logits(*(each(IDS, attention_mask=mask).last_hidden_state for each in (ours, model)))


def test_an_encoder_whose_layers_claim_to_be_causal():
    config = Phi4MultimodalVisionConfig(**ENCODER, image_size=8, patch_size=2, crop_size=8)
    model = Phi4MultimodalVisionModel._from_config(config, attn_implementation="eager").eval()
    pixels = torch.randn(2, 3, 8, 8)
    assert_logits(*(each(pixels).last_hidden_state for each in (switched(model), model)))


def test_a_configuration_of_the_callers_own_counts_as_its_base():
    class OwnConfig(SplinterConfig):
        pass

    model = SplinterModel._from_config(OwnConfig(**ENCODER), attn_implementation="eager").eval()
    assert_logits(*(each(IDS).last_hidden_state for each in (switched(model), model)))


def test_an_unknown_layer_without_a_mask_must_say_whether_it_is_causal():
    layer, x = torch.nn.Identity(), torch.randn(1, 2, 5, 8)
    attend = AttentionInterface()["attnmux"]
    with pytest.raises(UnsupportedError, match="no is_causal"):
        attend(layer, x, x, x, None)
    for causal in (False, True):
        layer.is_causal = causal
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=causal)
        assert_logits(attend(layer, x, x, x, None)[0], expected.transpose(1, 2))


def test_a_mask_of_the_callers_own():
    model = tiny("llama")
    visible = (torch.rand(3, 1, 13, 13, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(13).bool()
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    assert_logits(switched(model)(IDS, attention_mask=mask).logits, model(IDS, attention_mask=mask).logits)
    with pytest.raises(UnsupportedError, match="bias"):
        switched(model)(IDS, attention_mask=mask + 0.5)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("distinct_heads", [1, 4])
def test_a_mask_for_each_head(family, distinct_heads):
    model = tiny(family)
    random = torch.rand(3, distinct_heads, 13, 13, generator=torch.Generator().manual_seed(0))
    mask = torch.where((random < 0.5) | torch.eye(13).bool(), 0.0, -torch.inf).expand(3, 4, 13, 13)
    assert_logits(switched(model)(IDS, attention_mask=mask).logits, model(IDS, attention_mask=mask).logits)


@pytest.mark.parametrize(("q_batch", "k_batch"), [(1, 3), (3, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_batch_of_one_serves_every_row(q_batch, k_batch, masked):
    query, key = torch.randn(q_batch, 2, 5, 8), torch.randn(k_batch, 2, 13, 8)
    mask = RIGHT.bool()[:, None, None] if masked else None
    expected = torch.nn.functional.scaled_dot_product_attention(query.expand(3, -1, -1, -1), key, key, mask)
    actual, _ = AttentionInterface()["attnmux"](torch.nn.Identity(), query, key, key, mask, is_causal=False)
    assert_logits(actual, expected.transpose(1, 2))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("use_cache", [False, True])  # With a cache, Transformers' mask does not part the sequences.
def test_flattened_sequences_do_not_see_each_other(family, use_cache):
    model = tiny(family)
    sequences = [random_tokens(length, length) for length in (9, 1, 3, 12)]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": sequence} for sequence in sequences])
    expected = torch.cat([model(torch.tensor([sequence])).logits for sequence in sequences], dim=1)
    assert_logits(switched(model)(**batch, use_cache=use_cache).logits, expected)
    with pytest.raises(UnsupportedError, match="must cut one row of 25 queries"):
        switched(model)(**{**batch, "cu_seq_lens_k": batch["cu_seq_lens_k"][:-1]})


def test_the_trainer_evaluates(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    model = tiny("llama")
    examples = [{"input_ids": ids, "labels": ids} for ids in IDS]
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
    actual, expected = (Trainer(each, arguments).evaluate(examples)["eval_loss"] for each in (switched(model), model))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_static_cache_with_the_compilation_that_a_gpu_gets():
    model = tiny("llama")
    compiled = []
    config = CompileConfig(backend=lambda graph, inputs: compiled.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": LEFT, "cache_implementation": "static", **GENERATE}
    actual = switched(model).generate(IDS, compile_config=config, **options)
    assert_logits(torch.stack(actual.logits), torch.stack(model.generate(IDS, **options).logits))
    assert compiled


@pytest.mark.gpu
def test_a_static_cache_on_a_gpu():
    ours, model = on_gpu(tiny("llama", head_dim=64, num_hidden_layers=1))
    ours.set_attn_implementation("attnmux")
    output = ours.generate(IDS.cuda(), attention_mask=LEFT.cuda(), cache_implementation="static", **GENERATE)
    mask = torch.cat([LEFT, torch.ones(3, 3, dtype=torch.long)], dim=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = model(output.sequences[:, :-1].cpu(), attention_mask=mask, position_ids=positions).logits[:, -4:]
    assert_logits(torch.stack(output.logits, dim=1).bfloat16(), expected)


def test_common_masks_need_no_custom_kernel():
    causal = torch.ones(13, 13).tril().bool() & LEFT.bool()[:, None, None, :]
    rows = rows_of(causal, 3, 13, 13, relative=False)
    assert (rows.q_lens, rows.causal, rows.window, rows.custom) == ([13, 4, 9], True, None, None)
    rows = rows_of(causal.triu(-4), 3, 13, 13, relative=False)
    assert (rows.causal, rows.window, rows.custom) == (True, 5, None)
    rows = rows_of(causal[:1].triu(-4), 1, 13, 13, False, Sequences((3, 10), (3, 10)))
    assert (rows.q_lens, rows.causal, rows.window, rows.custom) == ([3, 10], True, 5, None)


def test_a_t5_chunk_on_a_cache_may_end_in_padding():
    ids = torch.tensor([random_tokens(8, 1), random_tokens(8, 2)])
    mask = torch.arange(8) < torch.tensor([[6], [5]])

    def chunk(model):
        cache = model(ids, decoder_input_ids=ids[:, :4]).past_key_values
        return model(ids, decoder_input_ids=ids[:, 4:], decoder_attention_mask=mask, past_key_values=cache).logits

    assert_logits(chunk(switched(tiny("t5")))[mask[:, 4:]], chunk(tiny("t5"))[mask[:, 4:]])


def test_autocast_is_as_close_to_float32_as_eager_attentions():
    ids = torch.tensor([random_tokens(9)])
    exact = tiny("llama")(ids).logits
    with torch.autocast("cpu"):
        ours, eager = ((model(ids).logits - exact).norm() for model in (switched(tiny("llama")), tiny("llama")))
    assert 0 < ours < 2 * eager


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
@torch.no_grad()
def test_layers_that_drop_their_first_queries(family):
    model = tiny_model(family, num_kv_shared_layers=2, layer_types=MIXED * 2)
    ours = switched(model)
    assert_logits(ours(IDS, logits_to_keep=3).logits, model(IDS).logits[:, -3:])
    actual, expected = (each.generate(IDS[:1], cache_implementation="static", **GENERATE) for each in (ours, model))
    assert_logits(torch.cat(actual.logits), torch.cat(expected.logits))


def test_training_is_refused():
    with pytest.raises(UnsupportedError, match="backward"):
        switched(tiny("llama"))(IDS, labels=IDS).loss.backward()
    with pytest.raises(UnsupportedError, match="dropout"):
        switched(tiny("gpt2")).train()(IDS)


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_that_would_never_call_us_is_refused(family):
    model = AutoModelForCausalLM.from_config(tiny(family).config, attn_implementation="attnmux")
    with pytest.raises(UnsupportedError, match=family):
        model(IDS, attention_mask=LEFT)


@pytest.mark.gpu
@torch.no_grad()
def test_padded_prefill_chunk_and_decode_on_a_gpu():
    ours, model = on_gpu(tiny("llama", head_dim=64))
    ours.set_attn_implementation("attnmux")
    expected, cache = model(IDS, attention_mask=LEFT).logits, {}
    for span in (slice(0, 10), slice(10, 12), slice(12, 13)):
        output = ours(IDS[:, span].cuda(), attention_mask=LEFT[:, : span.stop].cuda(), use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name != "logits"}
        real = LEFT[:, span].bool()
        assert_logits(output.logits.cpu()[real], expected[:, span][real])
