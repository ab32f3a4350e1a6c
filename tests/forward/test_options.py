"""No option is accepted and ignored: each, alone and in pairs, gives the oracle's result or an expected refusal."""

import itertools
import random
from dataclasses import fields, replace
from importlib import import_module

import pytest
import torch

from attnmux import PositionalEmbeddingParams
from attnmux.ops import gather, merge, write
from attnmux.testing import Fill, Layer, Row, Scenario, Step
from attnmux.testing.parts import ALIBI, FP8, INT8, deepseek, rotary
from attnmux.testing.variants import needs_rare_kernel
from tests.backends.test_scenarios import EVERYWHERE, conforms

LENGTHS = {"original_max_positions": 40, "max_positions": 400}
FACTORS = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [1 + i for i in range(8)]}
OPTIONS = {  # fields of the layer or of the scenario
    "q_scaling": {"q_scaling": 1.7, "softmax_scale": None},
    "softmax_scale": {"softmax_scale": 0.13},
    "fp8": {"quant": FP8},
    "int8": {"quant": INT8},
    "learned": {"position": PositionalEmbeddingParams("learned_absolute")},
    "neox": {"position": rotary(16)},
    "gptj": {"position": rotary(16, "rope_gptj")},
    "linear": {"position": rotary(16, scale_type="linear", scale=3)},
    "dynamic": {"position": rotary(16, scale_type="dynamic", scale=2, max_positions=40)},
    "llama3": {"position": rotary(16, scale_type="llama3", scale=8, **LENGTHS)},
    "yarn": {"position": rotary(16, "yarn", scale_type="yarn", scale=10, **LENGTHS)},
    "longrope": {"position": rotary(16, "long_rope", scale_type="longrope", **LENGTHS, **FACTORS)},
    "mrope": {"position": rotary(16, "mrope", mrope_section=(2, 3, 3)), "position_ids": True},
    "position_ids": {"position": rotary(16), "position_ids": True},
    "own_angles": {"position": rotary(16), "own_angles": True},
    "alibi": {"position": ALIBI},
    "alibi_tp": {"position": ALIBI, "tp_size": 3, "tp_rank": 2},
    "relative": {"position": PositionalEmbeddingParams("relative", max_distance=40)},
    "soft_cap": {"soft_cap": 1.5},
    "window": {"window": 11},
    "streaming": {"window": 11, "sink_tokens": 3, "mask": "causal"},
    "chunk": {"chunk": 13},
    "full": {"mask": "full"},
    "custom": {"mask": "custom"},
    "sinks": {"sinks": True},
    "qkv_bias": {"qkv_bias": True},
    "out_scale": {"out_scale": 200.0},
    "output": {"own_output": True},
    "fused": {"layout": "fused"},
    "strided": {"layout": "strided"},
    "heads": {"layout": "heads"},
    "batch_invariant": {"batch_invariant": True},
    "by_phase": {"by_phase": True},
    "float32": {"dtype": torch.float32},
    "head80": {"head_dim": 80},
    "graph": {"graph_batch": 4},
    "no_cache": {"cached": False, "quant": None, "graph_batch": None, "tables": "manager"},
    "device_tables": {"tables": "device"},
}
LAYER_FIELDS = {field.name for field in fields(Layer)}
DECODE = Step((Row(0), Row(1), Row(2)))
MIXED = Step((Row(0, 60, "context"), Row(1, 25, "context"), Row(3, 4, "query"), Row(2)))
BASE = Scenario("", (Layer(),), (Fill(1, 14), Fill(2, 39), Fill(3, 70), MIXED, DECODE), star=(24, 10))
# The interpreter has no bfloat16 arithmetic, and runs each program in Python.
INTERPRETED = replace(
    BASE,
    layers=(Layer(2, 1, 16),),
    events=(Fill(1, 41), Step((Row(0, 15, "context"), Row(1)))),
    dtype=torch.float16,
    repeat=False,
)


def with_options(base, names):
    chosen = {field: value for name in names for field, value in OPTIONS[name].items()}
    layer = replace(base.layers[0], **{field: chosen.pop(field) for field in LAYER_FIELDS & chosen.keys()})
    scenario = replace(base, name="+".join(names), layers=(layer,), **chosen)
    steps = tuple(event for event in base.events if isinstance(event, Step))
    return scenario if scenario.cached else replace(scenario, events=steps)


def is_common(names):
    scenario = with_options(BASE, names)
    return not needs_rare_kernel(scenario.layers[0], scenario.dtype)


PAIRS = [pair for pair in itertools.combinations(OPTIONS, 2) if not OPTIONS[pair[0]].keys() & OPTIONS[pair[1]].keys()]
KNOWN_HAZARDS = [("neox", "streaming"), ("window", "custom"), ("window", "full"), ("alibi", "chunk"), ("fp8", "neox")]
KNOWN_HAZARDS += [
    ("alibi", "full"),
    ("alibi", "sinks"),
    ("relative", "full"),
    ("streaming", "sinks"),
    ("alibi", "custom"),
]
COMBINATIONS = [(name,) for name in OPTIONS] + KNOWN_HAZARDS
COMBINATIONS += random.Random(0).sample([pair for pair in PAIRS if pair not in KNOWN_HAZARDS and is_common(pair)], 30)


def test_every_field_of_a_layer_is_an_option():
    tested_elsewhere = {"heads", "kv_heads", "mla", "v_head_dim", "kv_source", "uses_spans"}
    tested_elsewhere |= {"key_indices", "key_block", "indices_by_head", "sparse"}
    assert LAYER_FIELDS - set().union(*OPTIONS.values()) == tested_elsewhere


@pytest.mark.parametrize(("backend", "device"), EVERYWHERE)
@pytest.mark.parametrize("names", COMBINATIONS, ids="+".join)
def test_options(names, backend, device):
    conforms(backend, with_options(BASE, names), device)


@pytest.mark.parametrize("names", [pair for pair in PAIRS if not is_common(pair)], ids="+".join)
def test_pairs_that_would_need_another_flashinfer_kernel(names):
    conforms("VANILLA", with_options(BASE, names), "cpu")


@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in ("fp8", "out_scale", "graph")])
def test_options_on_tritons_smallest_case(name):
    """The interpreter rounds FP8 wrongly, so those two options are checked on a GPU alone."""
    conforms("TRITON", with_options(INTERPRETED, [name]), "cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, every other test runs these kernels")
@pytest.mark.parametrize("names", [("neox", "qkv_bias"), ("gptj", "int8"), ("streaming", "strided")], ids="+".join)
def test_the_kernels_that_write_merge_and_gather_in_the_interpreter(monkeypatch, names):
    for module in (gather, merge, write):
        monkeypatch.setattr(module, "triton_twin", lambda name, *_: import_module(f"attnmux.ops.kernels.{name}"))
    conforms("VANILLA", with_options(INTERPRETED, names), "cpu")


LATENT = replace(BASE, layers=(deepseek(16),), events=(Fill(1, 39), Step((Row(0, 30, "context"), Row(1, 3))), DECODE))


@pytest.mark.parametrize(("backend", "device"), EVERYWHERE)
@pytest.mark.parametrize("name", ["q_scaling", "sinks", "out_scale", "output", "strided", "heads", "graph", "chunk"])
def test_options_of_mla(name, backend, device):
    conforms(backend, with_options(LATENT, [name]), device)


@pytest.mark.parametrize("name", ["soft_cap", "window", "streaming", "full", "custom", "float32", "batch_invariant"])
def test_options_of_mla_that_only_vanilla_has(name):
    conforms("VANILLA", with_options(LATENT, [name]), "cpu")
