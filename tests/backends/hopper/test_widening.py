"""Which steps run on a widened copy of an FP8 cache, and their results."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import attnmux
from attnmux.backends.hopper import widening
from attnmux.ops.gather import gather_keys
from attnmux.plugin import Group, Segments
from attnmux.testing import Fill, Layer, Row, Scenario, Step, random_scenario, run_scenario
from attnmux.testing.catalog import FP8
from tests.backends.hopper.test_kernel import WITH_HEADS, widened
from tests.backends.hopper.work import HopperInTorch
from tests.helpers import HOPPER, Bench

ON_BOTH_DEVICES = [(HopperInTorch, "cpu"), pytest.param(attnmux.HopperAttention, "cuda", marks=HOPPER.marks)]
LLAMA = attnmux.PlanParams(
    backend=attnmux.HopperAttention,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    v_head_dim=128,
    scale=1.0,
    kv_dtype=torch.float8_e4m3fn,
)


@pytest.fixture
def copies(monkeypatch):
    """The number of keys in each copy that has been made."""
    sizes = []

    def gather_and_count(k, v, index, scales, dtype):
        sizes.append(len(index))
        return gather_keys(k, v, index, scales, dtype)

    monkeypatch.setattr(widening, "gather_keys", gather_and_count)
    return sizes


@pytest.fixture
def always_widening(monkeypatch):
    monkeypatch.setattr(widening, "_LEAST_READS", 0)


@pytest.mark.parametrize(
    ("rows", "window", "pays"),
    [
        pytest.param([(8192, 8192)], None, True, id="a long prompt"),
        pytest.param([(4096, 20_000)], None, True, id="a long chunk"),
        pytest.param([(4096, 20_000)] + [(1, 1000)] * 8, None, True, id="the same beside a few decode rows"),
        pytest.param([(2048, 20_000)] + [(1, 4000)] * 11, None, False, id="a chunk beside many decode keys"),
        pytest.param([(256, 20_000)], None, False, id="a short chunk"),
        pytest.param([(256, 256)] * 32, None, False, id="short prompts"),
        pytest.param([(8192, 8192)], 128, False, id="a narrow window"),
        pytest.param([(8192, 100_000)], None, False, id="too large a copy"),
    ],
)
def test_a_copy_is_made_of_keys_that_many_tiles_read(rows, window, pays):
    new, totals = np.array(rows).T
    segments = Segments(np.arange(len(new)), new.cumsum() - new, new, np.zeros_like(new), totals, totals - new)
    assert widening.pays_to_widen_first([Group(segments, causal=True, window=window)], LLAMA) == pays


@pytest.mark.parametrize(
    "change",
    [{"graph": True}, {"batch_invariant": True}, {"masks_pages": True}, {"kv_dtype": torch.bfloat16}],
    ids=str,
)
def test_some_layers_never_make_a_copy(change):
    assert widening.may_widen_first(LLAMA)
    assert not widening.may_widen_first(replace(LLAMA, **change))


def random_fp8_scenarios(windowed):
    """The fuzzer's small space has no window on an FP8 cache, so layers with a window are given such a cache here."""
    for seed in range(10_000):
        scenario = random_scenario(seed, "few")
        first = scenario.first_layer
        if first.mla or not scenario.cached:
            continue
        if windowed and first.window:
            yield replace(scenario, layers=tuple(layer and replace(layer, quant=FP8) for layer in scenario.layers))
        if not windowed and first.cache_dtype(scenario.dtype) == torch.float8_e4m3fn:
            yield scenario


@pytest.mark.usefixtures("always_widening")
@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize(("backend", "device"), ON_BOTH_DEVICES)
def test_random_scenarios_on_a_copy_give_the_oracles_result(backend, device, windowed, copies):
    wanted = 8 if device == "cpu" else 100
    with_copies = 0
    for index, scenario in enumerate(random_fp8_scenarios(windowed)):
        copies.clear()
        factory = partial(attnmux.StarAttention, inner_backend=backend) if index % 3 == 0 else backend
        with suppress(attnmux.UnsupportedError):
            run_scenario(factory, scenario, device)
            with_copies += bool(copies)
        if with_copies == wanted:
            break
    assert with_copies == wanted


@pytest.mark.usefixtures("always_widening")
@pytest.mark.parametrize(("backend", "device"), ON_BOTH_DEVICES)
def test_tiny_scenarios_on_a_copy(backend, device, copies):
    for scenario in WITH_HEADS:
        run_scenario(backend, widened(scenario, 128, FP8), device)
    assert copies


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_only_the_step_with_a_long_chunk_is_widened(head_dim, dtype, copies):
    layer = Layer(32, 1, head_dim, quant=FP8, sinks=True)
    long_chunk = Step((Row(0, 400, "query"), Row(1)))
    events = (Fill(0, 1001), Fill(1, 77), long_chunk, Step((Row(0, 9, "query"),)), Step((Row(0), Row(1))))
    run_scenario("HOPPER", Scenario("chunk", (layer,), events, dtype, page_size=48, repeat=False))
    assert copies == [1401 + 78]


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_copy_is_explained():
    bench = Bench("HOPPER", 2**13, dtype=torch.float8_e4m3fn, layer={"quant_config": attnmux.QuantConfig("FP8")})
    with bench.metadata.step([0], [8192]):
        bench.layer(*bench.draw(8192), bench.metadata)
    assert "8192 keys widened into a copy" in bench.metadata.explain()
