"""Which backend AUTO picks, and what it does when a library's private names have changed. No GPU is needed."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import attnmux
from attnmux import AutoAttention, FlashInferAttention, TritonAttention, VanillaAttention
from attnmux.backends import auto, flashinfer, triton
from attnmux.ops.dispatch import private_name_problems
from tests.pages import ROOT
from tests.support_table import as_on_an_h100

PLAIN = attnmux.PlanParams(backend=AutoAttention, num_heads=32, num_kv_heads=8, head_dim=128, v_head_dim=128, scale=1.0)
HEADS_OF_96 = replace(PLAIN, head_dim=96, v_head_dim=96)


@pytest.fixture
def a100(monkeypatch):
    """An A100 with both libraries, whose private names have yet to be checked."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    pytest.importorskip("flashinfer", reason="FlashInfer is not installed")
    for module in (flashinfer, triton):
        monkeypatch.setattr(module, "gpu_capability", lambda: (8, 0))
    monkeypatch.setattr(flashinfer, "missing_software", tuple)
    monkeypatch.setattr(auto, "_GPU_ORDER", auto._GPU_ORDER[auto._GPU_ORDER.index(FlashInferAttention) :])
    private_name_problems.cache_clear()
    yield
    private_name_problems.cache_clear()


def test_each_layer_gets_the_first_backend_that_can_run_it(a100):
    assert AutoAttention.delegate(PLAIN) is FlashInferAttention
    assert AutoAttention.delegate(HEADS_OF_96) is TritonAttention
    assert AutoAttention.delegate(replace(PLAIN, head_dim=512, v_head_dim=512)) is TritonAttention
    assert AutoAttention.delegate(replace(PLAIN, v_head_dim=64)) is TritonAttention
    assert AutoAttention.delegate(replace(PLAIN, graph=True, any_batch=True)) is TritonAttention
    on_cpu = replace(PLAIN, device_type="cpu", dtype=torch.float32, kv_dtype=torch.float32)
    assert AutoAttention.delegate(on_cpu) is VanillaAttention


def test_hopper_comes_first_where_it_can_run():
    generation = replace(PLAIN, latent="generation", num_kv_heads=1, head_dim=576, v_head_dim=512)
    with as_on_an_h100():
        assert AutoAttention.delegate(PLAIN) is attnmux.HopperAttention
        assert AutoAttention.delegate(replace(PLAIN, graph=True, batch_invariant=True)) is attnmux.HopperAttention
        assert AutoAttention.delegate(replace(PLAIN, bias="alibi")) is FlashInferAttention
        assert AutoAttention.delegate(generation) is FlashInferAttention
        assert AutoAttention.delegate(HEADS_OF_96) is TritonAttention


def test_a_refusal_has_each_backends_reasons_in_order(a100):
    reasons = AutoAttention.unsupported(replace(PLAIN, kv_dtype=torch.float8_e4m3fn, graph=True, any_batch=True))
    assert [reason.split(":")[0] for reason in reasons] == ["FLASHINFER", "TRITON", "VANILLA"]


def drop_a_planners_option(monkeypatch):
    from attnmux.backends.flashinfer import private

    monkeypatch.setattr(private, "_FA2_OPTIONS", (*private._FA2_OPTIONS, "_renamed"))
    return "_renamed"


def drop_a_function(monkeypatch):
    monkeypatch.delitem(sys.modules, "attnmux.backends.flashinfer.private", raising=False)
    monkeypatch.delattr("flashinfer.jit.attention.modules._gen_batch_prefill_primary_module")
    return "_gen_batch_prefill_primary_module"


def change_tritons_launch(monkeypatch):
    def getitem(kernel, grid):
        return lambda *arguments, stream: kernel.run(*grid, stream, kernel.function, *arguments)

    monkeypatch.setattr("triton.compiler.CompiledKernel.__getitem__", getitem)
    return "CompiledKernel.run"


@pytest.mark.parametrize(
    ("change", "name", "layer", "fallback"),
    [
        (drop_a_planners_option, "FLASHINFER", PLAIN, TritonAttention),
        (drop_a_function, "FLASHINFER", PLAIN, TritonAttention),
        (change_tritons_launch, "TRITON", HEADS_OF_96, VanillaAttention),
    ],
)
def test_a_library_that_has_changed_is_passed_over(a100, monkeypatch, caplog, change, name, layer, fallback):
    gone = change(monkeypatch)
    with caplog.at_level(logging.WARNING, "attnmux"):
        assert [AutoAttention.delegate(layer) for _ in range(3)] == [fallback] * 3
    (warning,) = caplog.messages
    assert gone in warning
    with pytest.raises(attnmux.BackendUnavailableError, match=gone):
        attnmux.get_attention_backend(name)


SERVED_BY_AN_EARLIER_BACKEND = """
import sys
import attnmux
from attnmux.backends import auto, flashinfer

class Earlier(attnmux.VanillaAttention):
    pass

flashinfer.gpu_capability = lambda: (9, 0)
flashinfer.missing_software = tuple
auto._GPU_ORDER = (Earlier, *auto._GPU_ORDER)
layer = attnmux.create_attention("AUTO", 0, 32, 128, 8)
params = attnmux.PlanParams(backend=type(layer), num_heads=32, num_kv_heads=8, head_dim=128, v_head_dim=128, scale=1.0)
assert not layer.missing() and not layer.unsupported(params) and layer.delegate(params) is Earlier
assert "flashinfer" not in sys.modules and "triton" not in sys.modules
"""


def test_a_backend_that_is_not_needed_is_not_imported():
    command = [sys.executable, "-c", SERVED_BY_AN_EARLIER_BACKEND]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
