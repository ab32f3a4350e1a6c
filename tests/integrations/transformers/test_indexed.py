"""Models whose indexer picks each token's keys, against Transformers' eager logits."""

import pytest
import torch

from attnmux import CacheType, Mapping, SparseParams, UnsupportedError
from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.life_cycle import check_life_cycle
from tests.integrations.transformers.models import assert_logits, eager_logits, greedy, on_gpu, random_tokens
from tests.integrations.transformers.shrink import tiny_model

SHARING = {"indexer_types": ["full", "shared", "full", "shared"]}
CASES = [("deepseek_v32", {}), ("glm_moe_dsa", {}), ("glm_moe_dsa", SHARING)]
DENSE_MLPS = {"mlp_layer_types": ["dense"] * 4, "first_k_dense_replace": 4}
each_case = pytest.mark.parametrize(("family", "overrides"), CASES, ids=["deepseek", "glm", "glm-sharing"])


@each_case
def test_float32(family, overrides):
    check_life_cycle(tiny_model(family, **overrides))


@each_case
def test_the_top_k_is_small_enough_to_matter(family, overrides):
    tokens = random_tokens(24)
    dense = eager_logits(tiny_model(family, index_topk=24, **overrides), tokens)
    assert (eager_logits(tiny_model(family, **overrides), tokens) - dense)[-1].abs().max() > 0.1


def test_decode_steps_fit_a_graph(graphs_on_cpu):
    assert check_life_cycle(tiny_model("glm_moe_dsa", **DENSE_MLPS, **SHARING)) is None


@pytest.mark.gpu
def test_bfloat16_through_auto():
    """Rounding may change which key comes last, so the top k covers the rows. `select_keys` has exact tests."""
    assert check_life_cycle(*on_gpu(tiny_model("deepseek_v32", head_dim=64, index_topk=64, **DENSE_MLPS))) is None


def test_the_cache_holds_the_latent_and_the_keys_of_each_indexer():
    with PagedModel(tiny_model("glm_moe_dsa", **SHARING), max_tokens=64) as paged:
        assert paged.cache.cache_type == CacheType.SELFKONLY
        assert paged.cache.get_index_buffers(2).shape == (4, 16, 1, 16)
        assert paged.cache.get_index_buffers(3) is None


def test_the_model_gets_no_indices_to_build_a_dense_mask_from():
    model = tiny_model("deepseek_v32")
    shapes = []

    def note_indices(module, args, result):
        shapes.append(result.shape)

    with PagedModel(model, max_tokens=64) as paged:
        model.model.layers[0].self_attn.indexer.register_forward_hook(note_indices)
        paged.step({0: random_tokens(40)})
    assert shapes == [(1, 0, 0)]


@each_case
def test_attn_implementation(family, overrides):
    eager, ours = (tiny_model(family, attn_implementation=name, **overrides) for name in ("eager", "attnmux"))
    tokens = random_tokens(24)
    assert_logits(eager_logits(ours, tokens), eager_logits(eager, tokens))
    for model in (eager, ours):
        model.generation_config.eos_token_id = None
    assert greedy(ours, tokens, 5) == greedy(eager, tokens, 5)


def test_an_indexer_that_scores_otherwise_is_refused(monkeypatch):
    model = tiny_model("deepseek_v32")
    monkeypatch.setattr(torch.nn.functional, "relu", torch.abs)
    with pytest.raises(UnsupportedError, match="its indexer does not score"):
        PagedModel(model, max_tokens=64)


def test_star_sparse_and_trees_are_refused():
    model = tiny_model("deepseek_v32")
    with pytest.raises(UnsupportedError, match="its indexer scores every key"):
        PagedModel(model, "STAR", 64, Mapping(cp_config={"cp_type": "star_attention", "block_size": 8}))
    with pytest.raises(UnsupportedError, match="picks its keys already"):
        PagedModel(model, max_tokens=64, sparse=SparseParams(decode_tokens=128))
    with PagedModel(model, max_tokens=64) as paged, pytest.raises(UnsupportedError, match="other branches"):
        paged.step({0: [1, 2, 3]}, trees={0: [-1, 0, 0]})
