"""What code that was written for TensorRT-LLM may do unchanged, and what docs/porting.md says is refused."""

import enum
from functools import partial

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError
from tests.helpers import Bench, make_cache, make_metadata


def counts(metadata):
    names = "num_seqs", "num_tokens", "num_ctx_tokens", "num_generations"
    return [getattr(metadata, name) for name in names] + [metadata.context_lens.tolist()]


def test_the_counts_follow_the_fields_and_the_step():
    metadata = make_metadata(make_cache())
    assert counts(metadata) == [0, 0, 0, 0, []]
    metadata.seq_lens, metadata.num_contexts = torch.tensor([32, 7, 1]), 2
    assert counts(metadata) == [3, 40, 39, 1, [32, 7]]
    with metadata.step([0, 1, 2, 3], [5, 3, 1, 1], num_contexts=1, num_queries=1):
        assert counts(metadata) == [4, 10, 5, 2, [5]]
    metadata.num_contexts = 4
    with pytest.raises(InvalidInputError, match="num_contexts"):
        counts(metadata)


def test_an_engine_may_keep_its_own_values_under_the_counts_names():
    metadata = make_metadata(make_cache())
    metadata.context_lens, metadata.num_seqs = torch.tensor([40]), 9
    with metadata.step([0, 1], [5, 1], num_contexts=1):
        assert counts(metadata) == [9, 6, 5, 1, [40]]


def test_cross_attention_counts_its_keys():
    assert make_metadata(make_cache(cache_type=CacheType.CROSS), seq_lens=[1, 1], seq_lens_kv=[9, 0]).num_tokens == 9


def test_the_same_cache_may_be_assigned_again():
    cache = make_cache()
    metadata = make_metadata(cache)
    with metadata.step([0], [2]):
        metadata.kv_cache_manager = cache
        assert metadata.positions.tolist() == [0, 1]
    with pytest.raises(InvalidInputError, match="fixed"):
        metadata.kv_cache_manager = make_cache()


@pytest.mark.parametrize(
    "spelling",
    [
        "STAR",
        enum.IntEnum("CpType", ["ULYSSES", "STAR"]).STAR,
        enum.StrEnum("Kind", {"BLOCKS": "star_attention"}).BLOCKS,
    ],
)
def test_star_has_its_other_spellings(spelling):
    mapping = attnmux.Mapping(cp_config={"cp_type": spelling, "block_size": 4})
    assert mapping == attnmux.Mapping(cp_config={"cp_type": "star_attention", "block_size": 4})


@pytest.mark.parametrize("name", ["beam_width", "cache_indirection"])
def test_fields_that_would_change_the_result_are_not_silently_ignored(name):
    with pytest.raises(TypeError, match=name):
        make_metadata(**{name: 2})
    metadata = make_metadata()
    with pytest.warns(UserWarning, match="reorder"):
        setattr(metadata, name, 2)
    assert getattr(metadata, name) == 2


def test_a_q_scaling_that_comes_too_late_is_not_silently_ignored(recwarn):
    layer = attnmux.VanillaAttention(0, 2, 8, q_scaling=2.0)
    layer.q_scaling = 2.0  # A subclass may keep its argument.
    assert not recwarn
    with pytest.warns(UserWarning, match="give it to the constructor"):
        attnmux.VanillaAttention(0, 2, 8).q_scaling = 2.0


def test_tensorrt_llms_other_arguments_are_refused():
    config = attnmux.KvCacheConfig(max_tokens=64)
    shape = {"num_layers": 1, "num_kv_heads": 2, "head_dim": 8, "tokens_per_block": 4, "dtype": torch.float32}
    with pytest.raises(TypeError, match="positional"):
        attnmux.KVCacheManager(config, CacheType.SELF, *shape.values())

    bench = Bench("VANILLA")
    forward = partial(bench.layer, *bench.draw(2), bench.metadata)
    takers = {
        "num_heads": partial(attnmux.KVCacheManager, config, **shape),
        "pp_size": attnmux.Mapping,
        "enable_flash_mla": make_metadata,
        "is_mla_enable": partial(attnmux.create_attention, "AUTO", 0, 2, 8),
        "quant_algo": attnmux.QuantConfig,
        "out_dtype": forward,
        "mrope_config": forward,
    }
    with bench.metadata.step([0], [2]):
        for name, taker in takers.items():
            with pytest.raises((TypeError, InvalidInputError), match=name):
                taker(**{name: 1})
        packed = torch.tensor([[0b01], [0b11]], dtype=torch.int32)
        with pytest.raises(InvalidInputError, match=r"must be torch\.bool"):
            forward(attention_mask=attnmux.CustomAttentionMask.CUSTOM, attention_mask_data=packed)


@pytest.mark.parametrize("name", ["AUTO", "VANILLA", "STAR"])
def test_a_backend_says_that_it_applies_rope(name):
    assert attnmux.get_attention_backend(name).support_fused_rope() is True


def test_the_scales_are_read_once():
    scale = torch.tensor([0.5, 2.0])
    config = attnmux.QuantConfig("FP8", scale, scale[:1])
    scale.fill_(9)
    assert (config.k_scale, config.v_scale) == ((0.5, 2.0), 0.5)


def test_neighbouring_ranks_divide_the_heads():
    mappings = [attnmux.Mapping(6, rank, tp_size=2, cp_size=3, cp_config={"block_size": 4}) for rank in range(6)]
    assert [(each.cp_rank, each.tp_rank) for each in mappings] == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
