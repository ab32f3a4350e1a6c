"""What layers allow for their heads: values of another size, scales for each head, and the caller's own angles."""

from importlib import import_module

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, PositionalEmbeddingParams, QuantConfig, RopeParams, UnsupportedError
from attnmux.backends.vanilla import VanillaKernel
from attnmux.ops import write
from attnmux.testing import reference_attention, relative_error
from tests.helpers import BACKENDS, Bench, assert_close, make_cache, make_metadata

K_SCALES = [0.011, 0.3]
V_SCALES = [0.75, 0.013]
NEOX = PositionalEmbeddingParams("rope_gpt_neox", RopeParams(8))


@pytest.fixture(params=["torch", pytest.param("triton", marks=[pytest.mark.gpu] * torch.cuda.is_available())])
def device(request, monkeypatch):
    """Runs a test with each of the two cache writes. Without a GPU, Triton's runs in its interpreter."""
    if request.param == "torch":
        return "cpu"
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(write, "triton_twin", lambda name, *_: import_module(f"attnmux.ops.kernels.{name}"))
    return "cpu"


def cache_of(v_head_dim, device, dtype=torch.float32):
    shape = {"num_layers": 1, "num_kv_heads": 2, "head_dim": 24, "v_head_dim": v_head_dim, "tokens_per_block": 4}
    return attnmux.KVCacheManager(attnmux.KvCacheConfig(max_tokens=32), **shape, dtype=dtype, device=device)


def in_two_steps(layer, cache, q, k, v, fused=False, **options):
    metadata = make_metadata(cache)
    outputs = []
    for tokens in (slice(0, 6), slice(6, 7)):
        qkv = [x[tokens] for x in (q, k, v)]
        with metadata.step([0], [len(qkv[0])]):
            if fused:
                qkv = [torch.cat([x.flatten(1) for x in qkv], 1), None, None]
            outputs.append(layer(*qkv, metadata, **options))
    return torch.cat(outputs)


@pytest.mark.parametrize("v_head_dim", [8, 40])
@pytest.mark.parametrize("fused", [False, True])
def test_values_of_another_size(device, v_head_dim, fused):
    sizes = [(4, 24), (2, 24), (2, v_head_dim)]
    qkv = [torch.randn(7, *size, device=device) for size in sizes]
    biases = [torch.randn(size, device=device) * fused for size in sizes]
    bias = torch.cat([each.flatten() for each in biases]) if fused else None
    layer = attnmux.VanillaAttention(0, 4, 24, 2, v_head_dim=v_head_dim)
    out = in_two_steps(layer, cache_of(v_head_dim, device), *qkv, fused, qkv_bias=bias)
    assert out.shape == (7, 4 * v_head_dim)
    assert_close(out, reference_attention(*map(torch.add, qkv, biases))[0])


def test_a_value_size_must_suit_the_cache_and_the_backend():
    class Released(attnmux.AttentionBackend):
        kernel = VanillaKernel

    with pytest.raises(UnsupportedError, match="no separate value size"):
        Released(0, 4, 24, 2, v_head_dim=8)
    with pytest.raises(InvalidInputError, match="v_head_dim=8, expected 24"):
        in_two_steps(attnmux.VanillaAttention(0, 2, 24), cache_of(8, "cpu"), *torch.randn(3, 7, 2, 24))
    with pytest.raises(InvalidInputError, match="expected 16 in MLA's generation"):
        attnmux.VanillaAttention(0, 2, 24, mla_params=attnmux.MLAParams(None, 16, 8, 8, 8), v_head_dim=8)


def dequantized(x, scales, dtype):
    scales = torch.tensor(scales, device=x.device).view(-1, 1)
    return write.quantize(x.float() / scales, dtype).float() * scales


@pytest.mark.parametrize(("k_scale", "v_scale"), [(K_SCALES, V_SCALES), (K_SCALES, 0.02), (0.02, V_SCALES)])
def test_scales_for_each_head(device, k_scale, v_scale):
    q, k, v = torch.randn(7, 8, 24, device=device).split([4, 2, 2], 1)
    sinks = torch.randn(4, device=device)
    layer = attnmux.VanillaAttention(0, 4, 24, 2, quant_config=QuantConfig("INT8", k_scale, v_scale))
    out = in_two_steps(layer, cache_of(24, device, torch.int8), q, k, v, attention_sinks=sinks)
    k = dequantized(k, k_scale, torch.int8)
    v = dequantized(v, v_scale, torch.int8)
    assert_close(out, reference_attention(q, k, v, sinks=sinks)[0])


@pytest.mark.parametrize("backend", [each for each in BACKENDS if "FLASHINFER" not in repr(each)])
def test_fp8_scales_as_a_checkpoint_stores_them(backend):
    fp8 = torch.float8_e4m3fn
    quant = QuantConfig("FP8", torch.nn.Parameter(torch.tensor(K_SCALES).view(2, 1, 1)), torch.tensor(V_SCALES))
    bench = Bench(backend, dtype=fp8, layer={"quant_config": quant})
    for lens in ([70, 3], [1, 1]):
        q, k, v = bench.draw(sum(lens))
        with bench.metadata.step([0, 1], lens):
            out = bench.layer(q, k, v, bench.metadata)
            scaled = bench.layer(q, k, v, bench.metadata, out_scale=50.0)
        assert_close(out, bench.expect([0, 1], lens, q, dequantized(k, K_SCALES, fp8), dequantized(v, V_SCALES, fp8)))
        assert relative_error(scaled.float() / 50, out) < 2**-4


def test_the_number_of_scales_is_that_of_the_kv_heads():
    assert attnmux.VanillaAttention(0, 4, 8, 2, quant_config=QuantConfig("FP8", [0.5, 0.5])).k_scale == 0.5
    with pytest.raises(InvalidInputError, match="v_scale has 4 entries"):
        attnmux.VanillaAttention(0, 4, 8, 2, quant_config=QuantConfig("FP8", 1, [1, 2, 3, 4]))


def test_a_callers_own_cosines_and_sines(device):
    angles = torch.rand(7, 4, device=device) * 6
    table = torch.cat([angles.cos(), angles.sin()], 1)
    layer = attnmux.VanillaAttention(0, 2, 24, pos_embd_params=NEOX)
    q, k, v = torch.randn(3, 7, 2, 24, device=device)
    metadata = make_metadata(cache_of(24, device))
    outputs = []
    for tokens in (slice(0, 6), slice(6, 7)):
        with metadata.step([0], [len(q[tokens])]):
            outputs.append(layer(q[tokens], k[tokens], v[tokens], metadata, rotary_cos_sin=table[metadata.positions]))

    def rotated(x):
        turned = torch.complex(x[..., :4], x[..., 4:8]) * torch.exp(1j * angles)[:, None]
        return torch.cat([turned.real, turned.imag, x[..., 8:]], 2)

    assert_close(torch.cat(outputs), reference_attention(rotated(q), rotated(k), v)[0])


@pytest.mark.parametrize(
    ("layer", "width", "error", "message"),
    [
        ({}, 8, InvalidInputError, "needs a layer whose pos_embd_params"),
        ({"pos_embd_params": NEOX}, 16, InvalidInputError, r"floating-point \[5, 8\]"),
        ({"pos_embd_params": NEOX, "sink_token_length": 1}, 8, UnsupportedError, "sink_token_length"),
    ],
)
def test_own_angles_that_do_not_fit_are_refused(layer, width, error, message):
    cache = make_cache()
    metadata = make_metadata(cache)
    options = {"rotary_cos_sin": torch.ones(5, width), "attention_window_size": 3}
    with metadata.step([0], [5]), pytest.raises(error, match=message):
        attnmux.VanillaAttention(0, 2, 8, **layer)(*torch.randn(3, 5, 2, 8), metadata, **options)
    assert not cache.get_buffers(0).any()
