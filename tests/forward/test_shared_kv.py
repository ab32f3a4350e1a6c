"""Layers with a `kv_source_layer` attend to that layer's keys and values, and write nothing."""

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, PositionalEmbeddingParams, QuantConfig, RopeParams, UnsupportedError
from attnmux.backends.vanilla import VanillaKernel
from tests.helpers import BACKENDS, GPU_BACKENDS, assert_close, make_cache, make_metadata

STEPS = [([0, 1], [150, 9]), ([2, 0, 1], [70, 1, 3]), ([0, 1, 2], [1, 1, 1]), ([0, 1, 2], [1, 1, 1])]


class InputKernel(VanillaKernel):
    """Reads the step's own keys from the inputs wherever it can, as the kernels for prompts do."""

    def plan(self, group, step):
        super().plan(group, step)
        plan_keys = self._keys.plan
        self._keys.plan = lambda segments, step: plan_keys(segments, step, from_inputs=True)
        super().plan(group, step)
        self._keys.plan = plan_keys


class ReadsInputs(attnmux.VanillaAttention):
    kernel = InputKernel

    @classmethod
    def route(cls, group, step, params):
        return [group._replace(source="inputs")]


class Twins:
    """A layer that reads layer 0's keys, beside one that is given the same keys and stores them again as layer 1."""

    def __init__(self, backend, cache=None, **layer):
        on_cpu = backend in ("VANILLA", ReadsInputs)
        self.like = {"dtype": torch.float32 if on_cpu else torch.bfloat16, "device": "cpu" if on_cpu else "cuda"}
        self.size = 16 if on_cpu else 128
        shape = {"page": 16, "layers": 3, "kv_heads": [2, 2, None], "size": self.size}
        self.cache = make_cache(1024, **shape, **self.like | (cache or {}))
        self.metadata = make_metadata(self.cache)
        cls = backend if backend is ReadsInputs else attnmux.get_attention_backend(backend)
        layer["pos_embd_params"] = PositionalEmbeddingParams("rope_gpt_neox", RopeParams(self.size))
        self.source, self.writer = (cls(index, 8, self.size, 2, **layer) for index in (0, 1))
        self.reader = cls(2, 8, self.size, 2, kv_source_layer=0, **layer)

    def draw(self, tokens):
        return [torch.randn(tokens, heads, self.size, **self.like) for heads in (8, 8, 2, 2)]

    def run(self, source_q, q, k, v, metadata, **options):
        self.source(source_q, k, v, metadata, **options)
        return self.reader(q, None, None, metadata, **options), self.writer(q, k, v, metadata, **options)

    def compare(self, run=None, **options):
        for ids, lens in STEPS:
            with self.metadata.step(ids, lens):
                assert_close(*(run or self.run)(*self.draw(sum(lens)), self.metadata, **options))


@pytest.mark.parametrize("backend", [*BACKENDS, ReadsInputs])
@pytest.mark.parametrize("window", [None, 40])
def test_a_reader_gets_what_a_layer_with_the_same_keys_gets(backend, window):
    twins = Twins(backend, {"max_attention_window": window and [window]})
    twins.compare(attention_window_size=window)
    assert len(twins.metadata.core.plans.counts()) == 1


def test_with_sink_tokens_and_scales_for_each_head():
    quant = QuantConfig("FP8", [0.02, 0.3], [0.7, 0.01])
    twins = Twins("VANILLA", {"dtype": torch.float8_e4m3fn}, quant_config=quant, sink_token_length=3)
    twins.compare(attention_window_size=40)


def test_the_bias_is_that_of_the_queries():
    twins = Twins("VANILLA")
    source_q, q, k, v = twins.draw(9)
    bias = torch.randn(8, 16)
    with twins.metadata.step([0], [9]):
        _, expected = twins.run(source_q, q + bias, k, v, twins.metadata)
        assert_close(twins.reader(q, None, None, twins.metadata, qkv_bias=bias.flatten()), expected)


@torch.no_grad()
def test_compiled():
    twins = Twins("VANILLA")
    twins.compare(torch.compile(twins.run, backend="aot_eager", fullgraph=True, dynamic=True))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_in_a_graph(backend):
    twins = Twins(backend)
    twins.compare()
    metadata = twins.metadata.create_cuda_graph_metadata(4)
    inputs = twins.draw(4)
    graph = torch.cuda.CUDAGraph()
    with metadata.step([0, 1, 2], [1, 1, 1]):
        twins.run(*inputs, metadata)
        with torch.cuda.graph(graph):
            out, expected = twins.run(*inputs, metadata)
    for tensor in inputs:
        tensor.normal_()
    with metadata.step([2, 0], [1, 1]):
        graph.replay()
    assert_close(out[:2], expected[:2])


@pytest.mark.parametrize("reader_idx", [1, 2])
def test_a_reused_prefix_depends_on_a_reader_only_if_a_stored_layer_follows_it(reader_idx):
    kv_heads = [None if index == reader_idx else 2 for index in range(3)]
    cache = make_cache(layers=3, kv_heads=kv_heads, enable_block_reuse=True)
    metadata = make_metadata(cache)
    layers = [attnmux.VanillaAttention(i, 2, 8, kv_source_layer=None if kv_heads[i] else 0) for i in range(3)]
    inputs = torch.randn(13, 2, 8)

    def prefill(request, readers_window=None):
        cached = cache.admit(request, list(range(13)))
        x = inputs[cached:]
        with metadata.step([request], [len(x)]):
            for layer in layers:
                if layer.kv_source_layer is None:
                    x = layer(x, x, x, metadata).view_as(x)
                else:
                    x = layer(x, None, None, metadata, attention_window_size=readers_window).view_as(x)
        return x

    whole = prefill(0)
    rest = prefill(1)
    assert len(rest) == 1
    assert_close(rest, whole[12:])
    if reader_idx == 2:
        assert len(prefill(2, readers_window=3)) == 1
    else:
        with pytest.raises(InvalidInputError, match="reused prefix"):
            prefill(2, readers_window=3)


class ReaderInTheMiddle:
    """Layer 1 reads layer 0's keys. Layer 2 stores keys, or is recurrent."""

    prompt = tuple(range(13))

    def __init__(self, is_recurrent):
        config = attnmux.KvCacheConfig(max_tokens=256, enable_block_reuse=True)
        shape = {"num_layers": 3, "head_dim": 8, "tokens_per_block": 4, "dtype": torch.float32, "device": "cpu"}
        states = [None, None, {"total": ((), torch.float32)}] if is_recurrent else None
        kv_heads = [1, None, None if is_recurrent else 1]
        self.cache = attnmux.KVCacheManager(config, **shape, num_kv_heads=kv_heads, state_shapes=states)
        self.is_recurrent = is_recurrent

    def prefill(self, request, skips_reader=False, **readers_options):
        """Returns how many tokens were reused."""
        cached = self.cache.admit(request, self.prompt)
        x = torch.ones(len(self.prompt) - cached, 8)
        metadata = make_metadata(self.cache)
        with metadata.step([request], [len(x)]):
            attnmux.VanillaAttention(0, 1, 8)(x, x, x, metadata)
            if not skips_reader:
                attnmux.VanillaAttention(1, 1, 8, kv_source_layer=0)(x, None, None, metadata, **readers_options)
            if self.is_recurrent:
                metadata.state_slots.checkpoints()
            else:
                attnmux.VanillaAttention(2, 1, 8)(x, x, x, metadata)
        return cached


@pytest.mark.parametrize("first", [{"attention_window_size": 2}, {"skips_reader": True}])
def test_a_snapshot_of_recurrent_state_depends_on_the_readers_before_it(first):
    model = ReaderInTheMiddle(is_recurrent=True)
    model.prefill(0, **first)
    with pytest.raises(InvalidInputError, match="reused prefix"):
        model.prefill(1)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_step_that_skips_a_known_reader_publishes_nothing(is_recurrent):
    model = ReaderInTheMiddle(is_recurrent)
    model.prefill("warm-up")
    model.cache.reset_prefix_cache()
    assert [model.prefill(0, skips_reader=True), model.prefill(1), model.prefill(2)] == [0, 0, 12]


def test_mistakes_are_refused():
    twins = Twins("VANILLA")
    metadata = twins.metadata
    _, q, k, v = twins.draw(5)
    with metadata.step([0], [5]):
        with pytest.raises(InvalidInputError, match="has not written"):
            twins.reader(q, None, None, metadata)
        twins.source(q, k, v, metadata)
        with pytest.raises(InvalidInputError, match="takes no k and no v"):
            twins.reader(q, k, v, metadata)
        for index, source, message in [(1, 0, "must be None"), (2, 7, "not a layer that the cache stores")]:
            with pytest.raises(InvalidInputError, match=message):
                attnmux.VanillaAttention(index, 8, 16, 2, kv_source_layer=source)(q, None, None, metadata)
        with pytest.raises(InvalidInputError, match="layer 0 of the cache has num_kv_heads"):
            attnmux.VanillaAttention(2, 8, 16, 4, kv_source_layer=0)(q, None, None, metadata)
    uncached = make_metadata()
    with uncached.step(None, [5]), pytest.raises(InvalidInputError, match="call that one first"):
        twins.reader(q, None, None, uncached)
    with pytest.raises(InvalidInputError, match="another layer"):
        attnmux.VanillaAttention(2, 8, 16, kv_source_layer=2)
    with pytest.raises(UnsupportedError, match="mla_params"):
        attnmux.VanillaAttention(2, 8, 24, mla_params=attnmux.MLAParams(None, 16, 8, 8, 8), kv_source_layer=0)


def test_a_reader_needs_the_scales_of_its_source():
    twins = Twins("VANILLA", {"dtype": torch.float8_e4m3fn}, quant_config=QuantConfig("FP8", 0.5, 0.25))
    reader = attnmux.VanillaAttention(2, 8, 16, 2, kv_source_layer=0, quant_config=QuantConfig("FP8"))
    _, q, k, v = twins.draw(5)
    with twins.metadata.step([0], [5]):
        twins.source(q, k, v, twins.metadata)
        with pytest.raises(InvalidInputError, match=r"k_scale is 0\.5"):
            reader(q, None, None, twins.metadata)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_warm_up_needs_no_cache(backend):
    """An 8-bit layer stores nothing then, and so gives what a plain one does."""
    twins = Twins(backend, quant_config=QuantConfig("FP8", [0.02, 0.3], [0.7, 0.01]))
    plain = Twins(backend).writer
    metadata = make_metadata()
    for lens in [150, 9], [150, 9], [3]:
        source_q, q, k, v = twins.draw(sum(lens))
        metadata.prepare(lens)
        with pytest.raises(InvalidInputError, match="call that one first"):
            twins.reader(q, None, None, metadata)
        twins.source(source_q, k, v, metadata)
        expected = plain(q, k, v, metadata)
        v.zero_()
        assert_close(twins.reader(q, None, None, metadata), expected)
    narrow = attnmux.create_attention(backend, 2, 8, twins.size, 1, kv_source_layer=0)
    with pytest.raises(InvalidInputError, match="has num_kv_heads, head_dim"):
        narrow(q, None, None, metadata)
