"""Weights that change under a PagedModel: neither a cached prefix nor a graph may outlive them."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from attnmux import DecodeGraphs, InvalidInputError
from attnmux.integrations.transformers import PagedModel, graphs
from tests.integrations.transformers.models import (
    assert_logits,
    eager_logits,
    on_gpu,
    random_source,
    random_tokens,
    tiny,
)

PROMPT = random_tokens(13)
REUSE = {"max_tokens": 128, "tokens_per_block": 4, "enable_block_reuse": True}


def key_projection(model):
    return model.model.layers[0].self_attn.k_proj


def scaled_state(model):
    return {name: tensor * 1.25 for name, tensor in model.state_dict().items()}


def load(model):
    model.load_state_dict(scaled_state(model))


def load_by_assignment(model):
    model.load_state_dict(scaled_state(model), assign=True)


def optimize(model, **options):
    weight = key_projection(model).weight
    weight.grad = weight.detach().clone()
    torch.optim.AdamW([weight], lr=0.05, **options).step()


def optimize_fused(model):
    optimize(model, fused=True)  # It raises no version.


@torch.no_grad()
def edit(model):
    key_projection(model).weight[:8].neg_()


def edit_a_buffer(model):
    model.model.rotary_emb.inv_freq.mul_(0.5)


def replace_a_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 0.5


def replace_a_parameter(model):
    key_projection(model).weight = nn.Parameter(-key_projection(model).weight)


def replace_data(model):
    key_projection(model).weight.data = -key_projection(model).weight.data


def add_a_bias(model):
    projection = key_projection(model)
    projection.bias = nn.Parameter(projection.weight.new_ones(projection.out_features))


def replace_a_module(model):
    model.model.layers[0].mlp = copy.deepcopy(model.model.layers[1].mlp)


IN_PLACE = [load, optimize, optimize_fused, edit, edit_a_buffer]
REPLACING = [load_by_assignment, replace_a_buffer, replace_a_parameter, replace_data, add_a_bias, replace_a_module]


def serve(paged, request=0):
    """Runs the prompt as a request of its own, and gives the number of reused tokens and the logits."""
    cached = paged.admit(request, PROMPT)
    logits = paged.step({request: PROMPT[cached:]})
    paged.free(request)
    return cached, logits


def expected_after(change):
    reference = tiny("llama")
    change(reference)
    return eager_logits(reference, PROMPT)[-1:]


@pytest.fixture
def captures(graphs_on_cpu, monkeypatch):
    """Gains an entry whenever graphs are built."""
    built = []
    monkeypatch.setattr(graphs, "DecodeGraphs", lambda *args, **kw: built.append(1) or DecodeGraphs(*args, **kw))
    return built


@pytest.mark.parametrize("change", IN_PLACE + REPLACING)
def test_a_change_drops_the_prefixes_and_only_a_replacement_the_graphs(change, captures):
    with PagedModel(model := tiny("llama"), **REUSE) as paged:
        serve(paged)
        assert (serve(paged)[0], len(captures)) == (12, 1)
        change(model)
        for hits in (0, 12):
            cached, logits = serve(paged)
            assert cached == hits
            assert_logits(logits, expected_after(change))
        assert len(captures) == (2 if change in REPLACING else 1)
        paged.cache.check_integrity()


def test_every_way_to_a_hit_looks_at_the_weights():
    with PagedModel(model := tiny("llama"), **REUSE) as paged:
        cache = paged.cache
        for look_up in (lambda: cache.match_prefix(PROMPT), lambda: cache.admit("direct", PROMPT)):
            serve(paged)
            edit(model)
            assert look_up() == 0
        serve(paged)
        edit(model)
        paged.ingest({1: PROMPT[:-1]})
        assert_logits(paged.step({1: PROMPT[-1:]}), expected_after(edit))


@pytest.mark.parametrize("new_tokens", [1, 3], ids=["replayed", "eager"])
@pytest.mark.parametrize("explicit", [False, True])
def test_requests_in_flight_go_on_and_publish_nothing(explicit, new_tokens, graphs_on_cpu):
    with PagedModel(model := tiny("llama"), **REUSE) as paged:
        paged.admit(0, PROMPT)
        paged.step({0: PROMPT[:9]})
        if explicit:
            paged.reset_prefix_cache()
        else:
            model.load_state_dict(model.state_dict())
        paged.step({0: PROMPT[9 : 9 + new_tokens]})
        paged.fork(0, 1)
        assert_logits(paged.step({1: PROMPT[9 + new_tokens :]}), eager_logits(tiny("llama"), PROMPT)[-1:])
        paged.free(0)
        paged.free(1)
        assert paged.cache.stats().idle_pages == 0
        assert paged.cache.match_prefix(PROMPT) == 0


def edit_through_data(model):
    key_projection(model).weight.data.neg_()


@pytest.mark.parametrize("change", [edit, replace_a_parameter, edit_through_data])
def test_all_paged_models_on_a_model_learn_of_a_change(change):
    model = tiny("llama")
    with PagedModel(model, **REUSE) as first, PagedModel(model, **REUSE) as second:
        serve(first)
        serve(second)
        change(model)
        if change is edit_through_data:
            first.reset_prefix_cache()
        for paged in (first, second):
            cached, logits = serve(paged)
            assert cached == 0
            assert_logits(logits, expected_after(change))
        assert serve(first)[0] == serve(second)[0] == 12


@pytest.mark.parametrize("change", [load, load_by_assignment, replace_a_parameter])
def test_weights_that_were_made_in_inference_mode(change):
    with torch.inference_mode():
        model = tiny("llama")
        with PagedModel(model, **REUSE) as paged:
            serve(paged)
            assert serve(paged)[0] == 12
            change(model)
            cached, logits = serve(paged)
            assert cached == 0
    assert_logits(logits, expected_after(change))
    assert not any(module._load_state_dict_post_hooks for module in model.modules())


def test_a_new_tensor_at_the_old_address_is_noticed_and_the_old_one_not_kept():
    projection = key_projection(model := tiny("llama"))
    memory = projection.weight.detach().numpy().copy()
    projection.weight = nn.Parameter(torch.from_numpy(memory))
    with PagedModel(model, **REUSE) as paged:
        serve(paged)
        old = weakref.ref(projection.weight)
        memory *= -1
        projection.weight = nn.Parameter(torch.from_numpy(memory))
        gc.collect()
        assert old() is None
        assert serve(paged)[0] == 0


def test_what_leaves_the_weights_alone_keeps_the_prefixes():
    def count_passes(module, inputs):
        module.passes += 1
        module.passes_again = module.passes.clone()

    model = tiny("llama")
    model.model.norm.register_buffer("passes", torch.zeros(()))
    model.model.norm.register_buffer("passes_again", torch.zeros(()))
    model.model.norm.register_forward_pre_hook(count_passes)
    with PagedModel(model, **REUSE) as paged:
        serve(paged)
        optimize_fused(tiny("llama"))
        model.state_dict()
        model.train().eval()
        assert serve(paged)[0] == 12


def test_dynamic_frequencies_are_no_change_of_weights():
    model = tiny("llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    with PagedModel(model, max_tokens=64) as paged:
        paged.step({0: PROMPT})
        assert paged._attachment.weights.count_changes() == 0


@pytest.mark.parametrize("change", [load, load_by_assignment])
@pytest.mark.parametrize("family", ["t5", "bart", "deepseek_v3"])
def test_nothing_that_was_read_from_the_old_weights_stays(family, change):
    model, reference = tiny(family), tiny(family)
    source = random_source(model, 1) if model.config.is_encoder_decoder else None
    with PagedModel(model, max_tokens=128) as paged:
        for request in range(2):
            if source is not None:
                paged.encode({request: source})
            paged.step({request: PROMPT[:-1]})
            assert_logits(paged.step({request: PROMPT[-1:]}), eager_logits(reference, PROMPT, source)[-1:])
            change(model)
            change(reference)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("llama", "lm_head"),
        ("llama", "model.layers.0.self_attn"),
        ("bart", "model.decoder.embed_positions"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj"),
    ],
)
def test_a_module_that_the_integration_relies_on_cannot_be_replaced(family, path):
    model = tiny(family)
    original = model.get_submodule(path)
    with PagedModel(model, max_tokens=64) as paged:
        if model.config.is_encoder_decoder:
            paged.encode({0: PROMPT})
        model.set_submodule(path, tiny(family).get_submodule(path))
        for _ in range(2):
            with pytest.raises(InvalidInputError, match=f"{type(original).__name__} module changed"):
                paged.step({0: PROMPT})
        model.set_submodule(path, original)
        assert paged.step({0: PROMPT}).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("change", [edit, replace_a_parameter, replace_a_module])
def test_a_cuda_graph_runs_the_new_weights(change):
    model, reference = on_gpu(tiny("llama", head_dim=64))
    with PagedModel(model, **REUSE) as paged:
        for _ in range(2):
            for hits in (0, 12):  # After a hit, the one token that is left is replayed.
                cached, logits = serve(paged)
                assert cached == hits
                assert_logits(logits, eager_logits(reference, PROMPT)[-1:])
            change(model)
            change(reference)
        assert paged.eager_reason is None
