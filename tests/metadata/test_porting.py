"""What code that was written for TensorRT-LLM may do unchanged, and what docs/porting.md says is refused."""

import enum

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError
from tests.helpers import make_cache, make_metadata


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
