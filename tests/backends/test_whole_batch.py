"""A kernel that takes the whole batch, and an ordinary kernel that applies the learned sinks."""

from functools import partial

import numpy as np
import pytest
import torch

import attnmux
from attnmux.backends.vanilla import VanillaKernel
from attnmux.forward.rules import visible_groups
from attnmux.testing import run_scenario, scenarios
from tests.backends.whole_batch import Fused, FusedKernel, Whole
from tests.forward.test_options import BASE, LATENT, with_options
from tests.helpers import Bench, make_cache, make_metadata


def is_taken(layer):
    """The two plug-ins claim no biases, no separate value size and no key indices."""
    has_bias = layer.position and not layer.rotates
    return not (has_bias or layer.v_head_dim or layer.key_indices)


TAKEN = [each for each in scenarios("tiny") if is_taken(each.first_layer)]
OPTIONS = [
    ("neox", "streaming"),
    ("qkv_bias", "no_cache"),
    ("fp8", "sinks"),
    ("int8", "graph"),
    ("out_scale", "sinks", "output"),
    ("out_scale", "by_phase"),
    ("custom", "sinks"),
    ("full", "window"),
    ("chunk", "device_tables"),
    ("gptj", "qkv_bias", "fused"),
]


@pytest.mark.parametrize("backend", [Whole, Fused])
@pytest.mark.parametrize("scenario", TAKEN, ids=lambda scenario: scenario.name)
def test_scenarios(backend, scenario):
    run_scenario(backend, scenario, "cpu")


@pytest.mark.parametrize("backend", [Whole, Fused, partial(attnmux.StarAttention, inner_backend=Fused)])
@pytest.mark.parametrize("names", OPTIONS, ids="+".join)
def test_options(backend, names):
    run_scenario(backend, with_options(BASE, names), "cpu")


@pytest.mark.parametrize("name", ["streaming", "sinks"])
def test_latent_attention(name):
    run_scenario(Fused, with_options(LATENT, [name]), "cpu")


def test_cross_attention():
    run_scenario(Fused, next(each for each in scenarios("small") if each.cross), "cpu")


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call to the kernel's `plan` and `run`."""
    seen = {"plan": [], "run": []}

    def record(name):
        original = getattr(FusedKernel, name)
        monkeypatch.setattr(FusedKernel, name, lambda self, *args: seen[name].append(args) or original(self, *args))

    record("plan")
    record("run")
    return seen


@pytest.mark.parametrize(("window", "expected"), [(None, [False, False, True, True, False, True]), (6, [False] * 6)])
def test_it_is_told_of_a_steady_step_and_gets_the_advanced_groups(calls, window, expected):
    bench = Bench("VANILLA")
    bench.layer = Fused(0, bench.heads, bench.size, bench.kv_heads)
    for ids, lens in [([0, 1], [9, 4]), *[([0, 1], [1, 1])] * 3, *[([1, 0], [1, 1])] * 2]:
        bench.step(ids, lens, window)
    assert [steady for *_, steady in calls["plan"]] == expected
    (params,) = bench.metadata.plan_counts
    for groups, step, num_tokens, _ in calls["plan"]:
        (fresh,) = visible_groups(step.rows, 0, 2, params)
        assert np.array_equal(groups[0].segments, fresh.segments) and num_tokens == step.rows.num_tokens
    assert "fused on pages: 2 segments" in bench.metadata.explain()


def test_it_writes_the_cache_and_the_callers_fp8_output_itself(calls):
    metadata, qkv, sinks = make_metadata(make_cache()), torch.randn(5, 64), torch.randn(4)
    output = torch.zeros(5, 32, dtype=torch.float8_e4m3fn)
    with metadata.step([0], [5]):
        result = Fused(0, 4, 8, 2)(qkv, None, None, metadata, attention_sinks=sinks, out_scale=3, output=output)
    ((operands,),) = calls["run"]
    assert result is output and operands.out.data_ptr() == output.data_ptr()
    assert operands.inputs.attention_sinks is sinks and operands.out_scale == 3.0
    assert operands.lse is None and len(operands.slots) == 5


def test_keys_with_a_bias_are_already_stored(calls):
    metadata = make_metadata(make_cache())
    with metadata.step([0], [5]):
        Fused(0, 4, 8, 2)(torch.randn(5, 64), None, None, metadata, qkv_bias=torch.ones(64))
    ((operands,),) = calls["run"]
    assert operands.slots is None


def test_the_shared_epilogue_follows_an_exchange_across_ranks(calls, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        results, qkv, sinks = [], torch.randn(3, 64), torch.randn(4)
        for group in (torch.distributed.group.WORLD, None):
            metadata = make_metadata(make_cache(mapping=attnmux.Mapping(cp_config={"block_size": 4}, cp_group=group)))
            layer = attnmux.StarAttention(0, 4, 8, 2, inner_backend=Fused)
            with metadata.step([0], [3], num_contexts=0):
                out, lse = layer(qkv, None, None, metadata, attention_sinks=sinks, out_scale=2.0, return_lse=True)
            results.append((out.float(), lse))
    finally:
        torch.distributed.destroy_process_group()
    (exchanged,), (alone,) = calls["run"]
    assert exchanged.inputs.attention_sinks is None and exchanged.out_scale is None and alone.out_scale == 2.0
    torch.testing.assert_close(*results)


class SinkKernel(VanillaKernel):
    applies_sinks = True
    times_given = 0

    def run(self, q, inputs, out, lse):
        if inputs.attention_sinks is None:
            return super().run(q, inputs, out, lse)
        SinkKernel.times_given += 1
        own = torch.empty(out.shape[:2])
        super().run(q, inputs, out, own)
        total = torch.logaddexp(own, inputs.attention_sinks.float())
        out.mul_((own - total).exp()[..., None])
        if lse is not None:
            lse.copy_(total)


class WithSinks(attnmux.VanillaAttention):
    kernel = SinkKernel


@pytest.mark.parametrize(
    ("other", "given"), [("output", True), ("graph", True), ("streaming", False), ("out_scale", False)]
)
def test_an_ordinary_kernel_gets_the_sinks_only_when_nothing_follows(monkeypatch, other, given):
    monkeypatch.setattr(SinkKernel, "times_given", 0)
    run_scenario(WithSinks, with_options(BASE, ["sinks", other]), "cpu")
    assert bool(SinkKernel.times_given) == given
