"""The oracle against torch, Transformers and results worked out by hand. No backend takes part."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnmux import QuantConfig
from attnmux.testing import oracle, reference_attention, relative_error
from attnmux.testing.parts import rotary
from attnmux.testing.positions import alibi_slopes, rotate, t5_buckets
from attnmux.testing.reference import Inputs, ReferenceLayer
from attnmux.testing.spec import Layer, Row


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("logits_at_once", [1, 500, 2**24])
def test_equals_torch_with_grouped_heads_and_a_bottom_right_mask(monkeypatch, logits_at_once):
    monkeypatch.setattr(oracle, "_LOGITS_AT_ONCE", logits_at_once)
    q, k, v = normal(9, 6, 8), normal(20, 2, 8), normal(20, 2, 5)
    visible = torch.ones(9, 20, dtype=torch.bool).tril(11)
    expected = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), visible, enable_gqa=True)
    logits = torch.einsum("thd,shd->ths", q, k.repeat_interleave(3, 1)) / math.sqrt(8)
    out, lse = reference_attention(q, k, v)
    torch.testing.assert_close(out, expected.transpose(0, 1))
    torch.testing.assert_close(lse, logits.masked_fill(~visible[:, None], -math.inf).logsumexp(-1))
    sample = torch.tensor([7, 0])
    torch.testing.assert_close(reference_attention(q[sample], k, v, positions=sample + 11)[0], out[sample])


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, "11111111.."),
        ({"causal": False}, "1111111111"),
        ({"window": 3}, ".....111.."),
        ({"window": 2, "causal": False}, "......111."),
        ({"window": 5, "sink_tokens": 2}, "11...111.."),
        ({"chunk": 3}, "......11.."),
        ({"chunk": 3, "causal": False}, "......111."),
        ({"star": (3, 2)}, "11....11.."),
        ({"star": (3, 2), "window": 7}, ".1....11.."),
        ({"mask": torch.arange(10)[None] % 2 == 1, "window": 3}, ".....1.1.1"),
        ({"spans": [(1, 3), (6, 9)]}, "111111111."),
        ({"spans": [(5, 7), (8, 10)]}, "11111111.."),
        ({"spans": [(3, 10)], "window": 2}, "......1111"),
        ({"spans": [(3, 10)], "chunk": 3}, "......111."),
        ({"key_indices": torch.tensor([[9, 2, -1, 7, 10, 2**30]])}, "..1....1.."),
        ({"key_indices": torch.tensor([[[3, 0]]]), "key_block": 3, "causal": False}, "111......1"),
    ],
)
def test_what_position_7_sees(options, seen):
    q, k, v = torch.zeros(1, 1, 4), torch.zeros(10, 1, 4), torch.eye(10)[:, None]
    out, _ = reference_attention(q, k, v, positions=torch.tensor([7]), **options)
    assert "".join("1" if weight else "." for weight in out.flatten()) == seen


def test_each_kv_head_counts_a_key_as_often_as_it_names_it():
    q, k, v = torch.zeros(1, 4, 4), torch.zeros(3, 2, 4), torch.eye(3)[:, None].expand(3, 2, 3)
    out, lse = reference_attention(q, k, v, key_indices=torch.tensor([[[0, 2, 0, 0], [1, -1, -1, 3]]]))
    torch.testing.assert_close(out[0].float(), torch.tensor([[0.75, 0, 0.25]] * 2 + [[0, 1, 0]] * 2))
    assert lse[0].tolist() == pytest.approx([math.log(4)] * 2 + [0] * 2)


def test_the_cap_comes_before_the_bias_and_the_sink_joins_the_denominator():
    one = torch.ones(1, 1, 1)
    options = {"scale": 0.5, "soft_cap": 2.0, "bias": lambda distance: distance[None] + 3.0, "sinks": torch.ones(1)}
    out, lse = reference_attention(8 * one, one, one, **options)
    weight = math.exp(2 * math.tanh(2) + 3)
    assert (out.item(), lse.item()) == pytest.approx((weight / (weight + math.e), math.log(weight + math.e)))


@pytest.mark.parametrize("keys", [0, 3])
def test_a_query_that_sees_nothing(keys):
    kv = normal(keys, 1, 4)
    out, lse = reference_attention(normal(2, 2, 4), kv, kv, mask=torch.zeros(2, keys, dtype=torch.bool))
    assert not out.any() and lse.isneginf().all()


def test_relative_error_judges_each_token_alone():
    ref = torch.tensor([[300.0, 400.0], [3.0, 4.0], [0.0, 0.0]])

    def error(row, value):
        out = ref.clone()
        out[row, 0] = value
        return relative_error(out, ref)

    assert relative_error(ref, ref) == relative_error(ref[:0], ref[:0]) == 0
    assert error(1, 4) == pytest.approx(0.2)
    assert error(0, math.nan) == error(2, 1e-20) == math.inf


def test_an_empty_log_sum_exp_must_be_exact():
    empty, finite = torch.tensor([[-math.inf, 2.0]]), torch.tensor([[-1e30, 2.0]], dtype=torch.float64)
    assert oracle.lse_error(empty, empty) == 0
    assert oracle.lse_error(finite, empty) == oracle.lse_error(empty, finite) == math.inf


@pytest.mark.parametrize("heads", [1, 8, 12, 40])
def test_alibi_slopes_are_blooms(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(torch.tensor(alibi_slopes(heads)), expected)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_buckets_are_t5s(bidirectional):
    from transformers.models.t5.modeling_t5 import T5Attention

    distance = torch.arange(-300, 300)
    expected = T5Attention._relative_position_bucket(distance, bidirectional, 32, 128)
    assert torch.equal(t5_buckets(distance, 32, 128, bidirectional), expected)


def test_streaming_equals_rotating_what_is_kept_by_its_place_in_the_cache():
    position = rotary(8)
    reference = ReferenceLayer(Layer(2, 2, 8, position=position, window=6, sink_tokens=2), torch.float64)
    q, k, v = normal(3, 15, 2, 8)
    out = reference.forward([Row(0, 15)], Inputs(q, k, v)).out
    for t in (3, 5, 6, 14):
        kept = [s for s in range(t + 1) if s < 2 or s > t - 4]
        places = torch.arange(len(kept)).expand(3, -1)
        queries, keys = (rotate(x[kept], position.rope, True, places, [0] * len(kept)) for x in (q, k))
        torch.testing.assert_close(out[t], reference_attention(queries[-1:], keys, v[kept])[0].flatten())


def test_each_head_has_its_own_scales_and_values_their_own_size():
    layer = Layer(2, 2, 2, v_head_dim=1, quant=QuantConfig("INT8", (1.0, 2.0), (4.0, 8.0)))
    stored = ReferenceLayer(layer, torch.float32).store(torch.full((1, 2, 3), 16.0))
    assert stored.tolist() == [[[16, 16, 4], [8, 8, 2]]]


@pytest.mark.parametrize(
    ("algo", "values", "stored"),
    [("INT8", [0.25, 0.75, 99, -99], [0, 2, 127, -128]), ("FP8", [8.5, 9.5, 1e4, -1e4], [16, 20, 448, -448])],
)
def test_8_bits_round_to_even_and_saturate(algo, values, stored):
    reference = ReferenceLayer(Layer(1, 1, 4, quant=QuantConfig(algo, 0.5, 2.0)), torch.float32)
    keys = torch.tensor(values)
    result = reference.store(torch.cat([keys, 4 * keys]).view(1, 1, 8))
    assert result.float().view(2, 4).tolist() == [stored, stored]
    assert reference.load(result)[0, 0, 1::4].tolist() == [0.5 * stored[1], 2 * stored[1]]
