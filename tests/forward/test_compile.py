"""A model whose layers call `forward` compiles whole, once."""

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, PositionalEmbeddingParams, RopeParams, UnsupportedError
from attnmux.forward import tracing
from attnmux.testing import TOLERANCES, relative_error
from tests.helpers import make_cache, make_metadata

STEPS = [([0, 1], [9, 5]), ([2, 0, 1], [20, 1, 1]), ([0, 1, 2], [1, 1, 1]), ([3, 2], [70, 2]), ([0, 3], [1, 1])]
STEPS += [([4, 5, 6, 7], [2] * 4), (list(range(8)), [1] * 8), ([8, 9], [16, 16])]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Block(torch.nn.Module):
    def __init__(self, backend, index, size):
        super().__init__()
        rope = PositionalEmbeddingParams("rope_gpt_neox", RopeParams(size))
        self.attention = attnmux.create_attention(backend, index, 4, size, 2, pos_embd_params=rope)
        self.qkv = torch.nn.Linear(4 * size, 8 * size, bias=False)

    def forward(self, x, metadata):
        return x + self.attention(self.qkv(x), None, None, metadata)


class Model(torch.nn.Module):
    def __init__(self, backend="VANILLA", size=8):
        super().__init__()
        self.positions = torch.nn.Embedding(128, 4 * size)
        self.blocks = torch.nn.ModuleList(Block(backend, index, size) for index in range(2))

    def forward(self, x, metadata):
        x = x + self.positions(metadata.positions)
        for block in self.blocks:
            x = block(x, metadata)
        return x[metadata.last_token_indices]


def compare(model, compiled, compiling_steps, size=8, dtype=torch.float32, device="cpu"):
    """Runs the steps eagerly and compiled, each on a cache of its own, with new metadata at every other step."""
    caches = [make_cache(512, page=16, layers=2, size=size, dtype=dtype, device=device) for _ in range(2)]
    for number, (ids, lens) in enumerate(STEPS):
        if number % 2 == 0:
            metadatas = [make_metadata(cache) for cache in caches]
        x, outputs = torch.randn(sum(lens), 4 * size, dtype=dtype, device=device), []
        for run, metadata in zip((compiled, model), metadatas, strict=True):
            stance = "default" if number < compiling_steps else "fail_on_recompile"
            with metadata.step(ids, lens), torch.compiler.set_stance(stance):
                outputs.append(run(x, metadata))
        assert relative_error(*outputs) < TOLERANCES[dtype]
    for layer in range(2):
        assert relative_error(*(cache.get_buffers(layer).flatten(0, 2) for cache in caches)) < TOLERANCES[dtype]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("dynamic", "compilations"), [(True, 1), (None, 2)])
def test_no_recompilation_as_batches_and_metadata_change(dynamic, compilations, mode):
    """By default torch compiles for the first sizes that it sees, then once more for any size."""
    model = Model()
    with mode():
        compare(model, torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic), compilations)


@torch.no_grad()
def test_blocks_that_are_compiled_one_by_one_share_their_code():
    metadata, x = make_metadata(make_cache(layers=3)), torch.randn(5, 32)
    with metadata.step([0], [5]):
        for index in range(3):
            compiled = torch.compile(block := Block("VANILLA", index, 8), backend="aot_eager", fullgraph=True)
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                out = compiled(x, metadata)
            assert metadata.kv_cache_manager.get_buffers(index).any()
            torch.testing.assert_close(out, block(x, metadata))


@torch.no_grad()
def test_inductor_keeps_a_call_whose_output_is_unused():
    layer, cache = attnmux.VanillaAttention(0, 4, 8, 2), make_cache()
    metadata, (q, k, v) = make_metadata(cache), torch.randn(4, 8, 8).split([4, 2, 2], 1)

    @torch.compile(fullgraph=True)
    def write_only(q, k, v, metadata):
        layer(q, k, v, metadata)
        return q

    with metadata.step([0], [4]):
        write_only(q, k, v, metadata)
    assert torch.equal(cache.get_buffers(0)[0], torch.stack([k, v]))


def test_the_op_passes_opcheck(monkeypatch):
    layer, metadata, op, calls = (
        attnmux.VanillaAttention(0, 4, 8, 2),
        make_metadata(make_cache()),
        tracing.attention,
        [],
    )
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(tracing, "attention", lambda *args: calls.append(args) or op(*args))
    with metadata.step([0, 1], [3, 2]):
        qkv, masks = torch.randn(5, 64), [torch.ones(n, n, dtype=torch.bool) for n in (3, 2)]
        layer(qkv, None, None, metadata)
        layer(qkv, None, None, metadata, attention_mask="custom", attention_mask_data=masks, return_lse=True)
        monkeypatch.undo()
        assert len(calls) == 2
        for args in calls:
            torch.library.opcheck(op, args)


OPTIONS = {
    "lse, window and sinks": {"return_lse": True, "attention_window_size": 2, "attention_sinks": torch.ones(4)},
    "full mask and bias": {"attention_mask": attnmux.PredefinedAttentionMask.FULL, "qkv_bias": torch.ones(64)},
    "flat mask": {"attention_mask": attnmux.CustomAttentionMask.CUSTOM, "attention_mask_data": torch.arange(13) != 1},
    "FP8 output": {"out_scale": 0.5, "attention_input_type": attnmux.AttentionInputType.context_only},
    "own output": {"output": torch.zeros(5, 4, 8)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_give_the_eager_result(name):
    layer, metadata, qkv = attnmux.VanillaAttention(0, 4, 8, 2), make_metadata(make_cache()), torch.randn(5, 64)

    def run(qkv):
        result = layer(qkv, None, None, metadata, **OPTIONS[name])
        return [x.clone() for x in (result if isinstance(result, tuple) else [OPTIONS[name].get("output", result)])]

    with metadata.step([0, 1], [3, 2]):
        got = torch.compile(run, backend="aot_eager", fullgraph=True)(qkv)
        torch.testing.assert_close(got, run(qkv), rtol=0, atol=0)


def test_with_gradients_on_it_compiles_and_a_backward_pass_raises():
    model, metadata, x = Model(), make_metadata(make_cache(layers=2)), torch.randn(5, 32)
    with metadata.step([0, 1], [3, 2]):
        out = torch.compile(model, backend="aot_eager", fullgraph=True)(x, metadata)
        torch.testing.assert_close(out, model(x, metadata))
    with pytest.raises(UnsupportedError, match="no backward pass"):
        out.sum().backward()


@torch.no_grad()
def test_compiled_code_still_checks_the_step():
    block, metadata, x = Block("VANILLA", 0, 8), make_metadata(make_cache()), torch.randn(5, 32)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    with metadata.step([0], [5]):
        compiled(x, metadata)
    with pytest.raises(InvalidInputError, match="its step has ended"):
        compiled(x, metadata)


@pytest.mark.gpu
@torch.no_grad()
def test_inductor_on_the_gpu_through_auto():
    torch.manual_seed(0)
    model = Model("AUTO", 128).to("cuda", torch.bfloat16)
    options = {"emulate_precision_casts": True}  # so that the code around attention rounds as eager code does
    compare(model, torch.compile(model, fullgraph=True, dynamic=True, options=options), 1, 128, torch.bfloat16, "cuda")


@pytest.mark.parametrize(
    "options",
    [
        {"output": torch.zeros(4, 16, dtype=torch.int32)},
        {"output": torch.zeros(16, 4)},
        {"output": torch.zeros(4, 16), "out_scale": 2.0},
    ],
)
def test_compiled_calls_check_their_output(options):
    layer, metadata = attnmux.VanillaAttention(0, 2, 8), make_metadata()
    compiled = torch.compile(lambda qkv: layer(qkv, None, None, metadata, **options), fullgraph=True)
    with metadata.step(None, [4]), pytest.raises(InvalidInputError, match="output must be"):
        compiled(torch.randn(4, 48))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_window_size", 2**70),
        ("attention_window_size", -(2**70)),
        ("attention_window_size", 2**40),
        ("attention_window_size", 2.0),
        ("attention_window_size", True),
        ("attention_sinks", [0.0] * 2),
        ("attention_mask", "acausal"),
        ("out_scale", "large"),
    ],
)
def test_compiled_calls_check_their_other_arguments(name, value, dynamic):
    layer, metadata = attnmux.VanillaAttention(0, 2, 8), make_metadata()

    def run(qkv, value):
        return layer(qkv, None, None, metadata, **{name: value})

    for each in (run, torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=dynamic)):
        with metadata.step(None, [4]), pytest.raises(InvalidInputError, match=f"{name} must be"):
            each(torch.randn(4, 48), value)


@pytest.mark.parametrize("name", ["attention_chunk_size", "sink_token_length", "softmax_scale", "logits_soft_cap"])
def test_a_layer_refuses_a_huge_size(name):
    with pytest.raises(InvalidInputError, match=f"{name} must be"):
        attnmux.VanillaAttention(0, 2, 8, **{name: 2**70 if name.endswith(("size", "length")) else 10**400})


@torch.no_grad()
def test_a_window_can_change_without_recompilation():
    layer, metadata, qkv = attnmux.VanillaAttention(0, 2, 8), make_metadata(), torch.randn(9, 48)

    def run(window, scale):
        return layer(qkv, None, None, metadata, attention_window_size=window, out_scale=scale).float()

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    with metadata.step(None, [9]):
        for window in (3, 5, 7):
            with torch.compiler.set_stance("default" if window == 3 else "fail_on_recompile"):
                assert torch.equal(compiled(window, 2.0), run(window, 2.0))
