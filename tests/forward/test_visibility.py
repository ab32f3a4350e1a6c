"""Shortcuts are opted into, and Star refuses a step whose contexts it cannot tell from its queries."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import attnmux
from attnmux import InvalidInputError, PlanParams
from attnmux.forward.rules import visible_groups
from attnmux.forward.visibility import Visibility, visibility_of
from attnmux.metadata.rows import Rows
from attnmux.testing import reference_attention
from tests.helpers import assert_close, make_cache, make_metadata
from tests.pages import ROOT

SHAPE = {"backend": attnmux.VanillaAttention, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8, "v_head_dim": 8}
STAR = attnmux.Mapping(cp_config={"block_size": 4, "cp_anchor_size": 2})
SHORTCUTS = {"keeps_route", "shares_prefixes", "publishes", "publishes_paths"}


def shortcuts(visibility):
    return {name for name in SHORTCUTS if getattr(visibility, name)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"keeps_route", "shares_prefixes", "publishes"}),
        ({"mask": "full"}, {"keeps_route", "shares_prefixes"}),
        ({"mask": "custom"}, {"publishes_paths"}),
        ({"mask": "custom", "window": 9}, set()),
        ({"mask": "custom", "bias": "alibi"}, set()),
        ({"window": 9}, {"shares_prefixes", "publishes"}),
        ({"chunk": 9}, {"shares_prefixes", "publishes"}),
        ({"bias": "alibi"}, {"keeps_route", "publishes"}),
        ({"graph": True}, {"keeps_route", "shares_prefixes", "publishes"}),
        ({"graph": True, "any_batch": True}, {"keeps_route", "shares_prefixes", "publishes"}),
        ({"batch_invariant": True}, {"publishes"}),
        ({"star": STAR.cp_config}, {"keeps_route", "shares_prefixes", "publishes"}),
        ({"star": STAR.cp_config, "input_type": "context_only"}, {"shares_prefixes", "publishes"}),
        ({"cross": True, "mask": "full"}, {"shares_prefixes"}),
    ],
)
def test_the_shortcuts_of_each_rule(changes, expected):
    assert shortcuts(visibility_of(PlanParams(**SHAPE, scale=1.0, **changes))) == expected


def test_a_field_that_is_added_later_gets_no_shortcut():
    @dataclass(frozen=True, kw_only=True)
    class Later(PlanParams):
        top_k: int | None = None

    assert shortcuts(Visibility()) == set()
    assert shortcuts(visibility_of(Later(**SHAPE, scale=1.0, top_k=8))) == set()
    assert shortcuts(visibility_of(Later(**SHAPE, scale=1.0))) == {"keeps_route", "shares_prefixes", "publishes"}


class StarContext:
    """A context of 13 tokens, which is fed in chunks."""

    def __init__(self):
        self.cache = make_cache(mapping=STAR)
        self.metadata = make_metadata(self.cache)
        self.layer = attnmux.StarAttention(0, 4, 8, 2)
        self.qkv = torch.randn(14, 8, 8).split([4, 2, 2], 1)

    def feed(self, start, stop, metadata=None, input_type="mixed", **fields):
        metadata = metadata or self.metadata
        with metadata.step([0], [stop - start], **fields):
            return self.layer(*(x[start:stop] for x in self.qkv), metadata, attention_input_type=input_type)


@pytest.mark.parametrize("way", ["eager", "generation_only", "steady", "graph"])
def test_star_refuses_an_unmarked_last_chunk_of_one_token(way):
    context = StarContext()
    context.feed(0, 10, num_contexts=1, prompt_lens=[13])
    metadata = context.metadata
    if way == "graph":
        metadata = metadata.create_cuda_graph_metadata(1)
    for position in (10, 11):  # Only the last layer's keys matter here, and they do not depend on the rule.
        if way in ("steady", "graph"):
            context.feed(position, position + 1, metadata)
        else:
            context.feed(position, position + 1, num_contexts=1, prompt_lens=[13])

    with pytest.raises(InvalidInputError, match="takes neither context rows" if way == "graph" else "prompt_lens"):
        context.feed(12, 13, metadata, way if way == "generation_only" else "mixed", prompt_lens=[13])
    assert context.cache.num_tokens(0) == 12

    q, k, v = context.qkv
    last_chunk = context.feed(12, 13, num_contexts=1, prompt_lens=[13])
    assert_close(last_chunk, reference_attention(q[12:13], k[:13], v[:13], star=(4, 2))[0])
    assert_close(context.feed(13, 14, metadata, prompt_lens=[13]), reference_attention(q[13:], k, v)[0])


@pytest.mark.parametrize("block_size", [2**31, 2**63 - 1])
def test_a_star_block_beyond_every_request_is_dense_attention(block_size):
    metadata = make_metadata(mapping=attnmux.Mapping(cp_config={"block_size": block_size}))
    q, k, v = torch.randn(3, 9, 2, 8)
    with metadata.step(None, [9], num_contexts=1):
        assert_close(attnmux.StarAttention(0, 2, 8)(q, k, v, metadata), reference_attention(q, k, v)[0])


def test_the_architecture_page_draws_the_real_segments():
    rows = Rows([10, 2, 1], None, 1, None)
    rows.place(np.array([0, 5, 8]))
    groups = visible_groups(rows, 0, 3, PlanParams(**SHAPE, scale=1.0, star=STAR.cp_config))
    page = (ROOT / "docs" / "architecture.md").read_text()
    letters = iter("abcdef")
    for number, group in enumerate(groups, 1):
        for segment in zip(*group.segments, strict=True):
            cells = [f"{number}, {'causal' if group.causal else 'no mask'}", next(letters), *map(str, segment)]
            assert f"| {' | '.join(cells)} |" in page
    assert not list(letters)


@pytest.mark.parametrize("size", [11, 12])
def test_a_window_or_a_chunk_that_hides_nothing_does_not_change_the_backend(size):
    class WithoutWindows(attnmux.VanillaAttention):
        features = frozenset()

    metadata = make_metadata(make_cache(max_seq_len=12))
    layer = WithoutWindows(0, 2, 8, attention_chunk_size=12)
    q, k, v = torch.randn(3, 12, 2, 8)
    with metadata.step([0], [12]):
        if size < 12:
            with pytest.raises(attnmux.UnsupportedError, match="no window"):
                layer(q, k, v, metadata, attention_window_size=size)
        else:
            assert_close(layer(q, k, v, metadata, attention_window_size=size), reference_attention(q, k, v)[0])
            assert "chunk" not in metadata.explain()


def test_a_graph_that_is_sized_by_tokens_needs_the_feature_and_all_the_rows():
    params = PlanParams(**SHAPE, scale=1.0, graph=True, any_batch=True)
    assert params.features == ["CUDA graphs", "graphs of any batch"]
    metadata = make_metadata(make_cache()).create_cuda_graph_metadata(4, max_num_tokens=16)
    layer = attnmux.VanillaAttention(0, 2, 8, attention_chunk_size=4)
    q, k, v = torch.randn(3, 16, 2, 8)
    with metadata.step([0], [11], num_contexts=1):
        out = layer(q, k, v, metadata)
        with pytest.raises(attnmux.UnsupportedError, match="sized by tokens"):
            layer(q, k, v, metadata, attention_input_type="context_only")
    assert_close(out[:11], reference_attention(q[:11], k[:11], v[:11], chunk=4)[0])
    assert not out[11:].any()
