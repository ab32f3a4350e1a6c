"""A step tells the cache which layers wrote it, however they ran. Only pages that every layer wrote are reused."""

from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnmux
from attnmux import InvalidInputError
from tests.helpers import make_cache, make_metadata

PROMPT = list(range(9))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Model:
    """Two layers over a prefix cache with pages of 4 tokens."""

    def __init__(self, device="cpu"):
        backend, dtype, size = ("VANILLA", torch.float32, 8) if device == "cpu" else ("TRITON", torch.bfloat16, 128)
        self.cache = make_cache(layers=2, size=size, dtype=dtype, device=device, enable_block_reuse=True)
        self.layers = [attnmux.create_attention(backend, i, 8, size, 2) for i in range(2)]
        self.metadata = make_metadata(self.cache)
        self.qkv = torch.randn(9, 12 * size, dtype=dtype, device=device)
        self.cache.admit(0, PROMPT)

    def run(self, metadata, qkv, layers=(0, 1), **options):
        return sum(self.layers[i](qkv, None, None, metadata, **options) for i in layers)

    def prefill(self, count, **options):
        with self.metadata.step([0], [count]):
            self.run(self.metadata, self.qkv[:count], **options)

    def capture(self, metadata, **options):
        """Returns the replay of a graph of one token."""
        run = partial(self.run, metadata, self.qkv[:1], **options)
        run()
        if not self.qkv.is_cuda:
            with simulated_capture(metadata) as replay:
                run()
            return replay
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay

    def published(self):
        if self.qkv.is_cuda:
            torch.cuda.synchronize()
        return self.cache.match_prefix(PROMPT)


@contextmanager
def simulated_capture(metadata):
    """As in a capture, the ops on the stamps don't run until the replay. The layers' own ops are of no interest."""
    stamps, recorded = metadata.core.resources.log.stamps._stamps.untyped_storage().data_ptr(), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator._schema.is_mutable and args[0].untyped_storage().data_ptr() == stamps:
                recorded.append(partial(operator, *args))
                return args[0]
            return operator(*args, **kwargs or {})

    with mock.patch("attnmux.metadata.stamps.is_capturing", return_value=True), Recorder():
        yield lambda: [operator() for operator in recorded]


@pytest.mark.parametrize(("layers", "expected"), [((), 0), ((0,), 0), ((1,), 0), ((0, 0), 0), ((0, 1), 8)])
def test_only_a_step_of_every_layer_publishes(layers, expected):
    model = Model()
    with model.metadata.step(["warm-up"], [9]):  # Knowing both layers' plans proves nothing about the next step.
        model.run(model.metadata, model.qkv)
    model.prefill(9, layers=layers)
    assert model.cache.num_tokens(0) == 9 and model.published() == expected


def test_a_caught_error_publishes_nothing():
    model = Model()
    with model.metadata.step([0], [9]), suppress(InvalidInputError):
        model.run(model.metadata, model.qkv, [0])
        model.run(model.metadata, model.qkv[:2], [1])
    assert model.cache.num_tokens(0) == 9 and model.published() == 0


@pytest.mark.parametrize(("mask", "expected"), [("causal", 8), ("full", 0)])
def test_a_prepare_inside_a_step_forgets_no_layer(mask, expected):
    model = Model()
    with model.metadata.step([0], [9]):
        model.run(model.metadata, model.qkv, [0], attention_mask=mask)
        model.metadata.prepare()
        model.run(model.metadata, model.qkv, [1])
    assert model.published() == expected


@pytest.mark.parametrize(("layers", "expected"), [((0,), 0), ((0, 1), 8)])
def test_compiled_layers_are_reported(layers, expected):
    model = Model()
    compiled = torch.compile(model.run, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        with model.metadata.step([0], [3]):
            compiled(model.metadata, model.qkv[:3], layers)
    assert model.published() == expected


@pytest.mark.parametrize(("layers", "expected"), [((0,), 4), ((0, 1), 8)])
@pytest.mark.parametrize("device", DEVICES)
def test_decode_graphs_report_the_layers_that_they_run(device, layers, expected):
    model = Model(device)
    graphs = attnmux.DecodeGraphs(model.metadata, partial(model.run, layers=layers), [model.qkv], [2])
    model.prefill(6)
    for _ in range(2):
        graphs.step([0], model.qkv[:1])
    assert model.published() == expected


@pytest.mark.parametrize("draft_window", [None, 2])
@pytest.mark.parametrize(
    ("replays", "expected"),
    [(["full", "full"], 8), (["full", "none"], 4), (["none", "full"], 4), (["full", "draft"], 4)],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_hand_captured_graph_publishes_only_if_it_was_replayed(device, replays, expected, draft_window):
    model = Model(device)
    graph = model.metadata.create_cuda_graph_metadata(1)
    graphs = {
        "full": model.capture(graph),
        "draft": model.capture(graph, layers=[0], attention_window_size=draft_window),
        "none": list,
    }
    model.prefill(6)
    for name in replays:
        with graph.step([0], [1]):
            graphs[name]()
    assert model.cache.num_tokens(0) == 8 and model.published() == expected


@pytest.mark.parametrize(("replayed", "expected"), [(False, 8), (True, 4)])
@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_under_another_rule_spoils_an_eager_step(device, replayed, expected):
    model = Model(device)
    graph = model.metadata.create_cuda_graph_metadata(1)
    replay = model.capture(graph, attention_window_size=2)
    model.prefill(7)
    with graph.step([0], [1]):
        model.run(graph, model.qkv[:1])
        if replayed:
            replay()
    assert model.published() == expected


@pytest.mark.parametrize(("replayed", "expected"), [(False, 4), (True, 8)])
def test_capturing_ordinary_metadata_is_not_running_it(replayed, expected):
    model = Model()
    model.prefill(7)
    with model.metadata.step([0], [1]):
        with simulated_capture(model.metadata) as replay:
            model.run(model.metadata, model.qkv[:1])
        if replayed:
            replay()
    assert model.published() == expected


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_cannot_read_a_prefix_of_another_rule(device, by_hand):
    model = Model(device)
    model.prefill(9, attention_window_size=3)
    assert model.cache.admit(1, PROMPT) == 8
    graph = model.metadata.create_cuda_graph_metadata(1)
    model.capture(graph)
    with pytest.raises(InvalidInputError, match="reused prefix"):
        if by_hand:
            graph.step([1], [1]).__enter__()
        else:
            attnmux.DecodeGraphs(model.metadata, model.run, [model.qkv], [1]).step([1], model.qkv[:1])
    assert model.cache.num_tokens(1) == 8
