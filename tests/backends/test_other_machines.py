"""Machines that lack a tool, or have another GPU. They are simulated, but for the tests that hide tools from a GPU."""

import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnmux
from attnmux import AutoAttention, BackendUnavailableError, FlashInferAttention, TritonAttention, VanillaAttention
from attnmux import device as device_module
from attnmux.backends import auto, hopper
from attnmux.backends.flashinfer import installation
from attnmux.cli import info
from attnmux.forward.choice import choose_backend
from attnmux.ops import dispatch
from attnmux.ops.rope import Rotation
from attnmux.ops.selection import update_summaries
from attnmux.ops.write import Part, write
from tests.pages import ROOT

PLAIN = attnmux.PlanParams(backend=AutoAttention, num_heads=32, num_kv_heads=8, head_dim=128, v_head_dim=128, scale=1.0)
GPU = torch.device("cuda", 0)
REMEMBERED = (
    dispatch.capability,
    dispatch.triton_problems,
    dispatch.triton_twin,
    dispatch._warn_of_torch_operations,
    installation.missing_software,
    installation.compiler_problems,
    installation.has_prebuilt_kernels,
    auto._log_once,
    device_module.warn_of_unusable_gpu,
)


@pytest.fixture
def nothing_remembered():
    for function in REMEMBERED:
        function.cache_clear()
    yield
    for function in REMEMBERED:
        function.cache_clear()


def install(folder, name, prints=""):
    (folder / name).write_text(f"#!/bin/sh\necho '{prints}'\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def tools(monkeypatch, tmp_path, nothing_remembered):
    """An A100 that has everything. The result is its only folder of programs."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    pytest.importorskip("attnmux.backends.flashinfer.private", reason="FlashInfer is not installed")
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in "gcc", "c++", "ninja":
        install(folder, name)
    install(folder, "nvcc", "Cuda compilation tools, release 12.10, V12.10.41")
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for name in "CC", "CXX", "FLASHINFER_NVCC", "FLASHINFER_DISABLE_JIT", "TRITON_INTERPRET":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(dispatch, "_has_python_headers", lambda: True)
    monkeypatch.setattr(installation, "has_prebuilt_kernels", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    monkeypatch.setattr(info, "_gpu", lambda index: {"name": "A100", "capability": "8.0", "memory_gib": 80})
    return folder


def check_passed_over(caplog, name, remedy, chosen, params=PLAIN):
    """AUTO logs the reason once, and the backend itself raises it."""
    with caplog.at_level(logging.INFO, "attnmux"):
        assert [choose_backend(AutoAttention, params).backend for _ in range(2)] == [chosen] * 2
    (logged,) = [message for message in caplog.messages if f"passes over {name}" in message]
    assert remedy in logged
    backend = {"FLASHINFER": FlashInferAttention, "TRITON": TritonAttention}[name]
    with pytest.raises(BackendUnavailableError, match=remedy):
        choose_backend(backend, params)


def printed_info():
    return info.render(info.run(None))


def test_a_complete_machine_uses_flashinfer(tools):
    assert choose_backend(AutoAttention, PLAIN).backend is FlashInferAttention
    assert "can run it: FLASHINFER, TRITON, VANILLA.\nIt passes over HOPPER," in printed_info()


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (lambda tools, _: (tools / "ninja").unlink(), "activate the virtual environment"),
        (lambda tools, _: (tools / "c++").unlink(), "set CXX"),
        (lambda tools, _: (tools / "nvcc").unlink(), "nvcc 12.3 or later, and found none"),
        (lambda tools, _: install(tools, "nvcc", "release 11.8, V11.8.89"), "nvcc 12.3 or later, and found 11.8"),
        (lambda tools, patch: patch.setenv("CUDA_HOME", str(tools / "nowhere")), "set CUDA_HOME"),
        (lambda _, patch: patch.setenv("FLASHINFER_DISABLE_JIT", "1"), "FLASHINFER_DISABLE_JIT"),
        (lambda _, patch: patch.setattr(installation, "_installed_version", lambda: "0.7.6"), "another version"),
    ],
)
def test_flashinfer_without_what_it_needs_is_passed_over(tools, monkeypatch, caplog, change, remedy):
    change(tools, monkeypatch)
    check_passed_over(caplog, "FLASHINFER", remedy, TritonAttention)
    assert remedy in printed_info() and "It passes over HOPPER, FLASHINFER," in printed_info()
    with pytest.raises(BackendUnavailableError, match=remedy):
        attnmux.get_attention_backend("FLASHINFER")


def test_a_newer_gpu_needs_a_newer_nvcc(tools, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (10, 0))
    install(tools, "nvcc", "release 12.6, V12.6.85")
    assert "nvcc 12.8 or later" in installation.compiler_problems()[0]


def test_versions_are_compared_as_pip_compares_them():
    pytest.importorskip("packaging")
    assert all(map(installation._is_supported, ["0.7.6.post1", "0.7.8+cu129", "0.7.10", "0.7.9rc1"]))
    assert not any(map(installation._is_supported, ["0.7.6", "0.7.6rc1", "0.6.18", "0.8.0rc1", "0.70.1", "unknown"]))


def test_prebuilt_kernels_serve_only_the_layers_that_they_have(tools, monkeypatch, caplog):
    from attnmux.backends import flashinfer

    (tools / "ninja").unlink()
    for module in installation, flashinfer:
        monkeypatch.setattr(module, "has_prebuilt_kernels", lambda: True)
    monkeypatch.setattr(
        flashinfer.private, "jit_spec", lambda kernel, params, window: SimpleNamespace(is_aot=not window)
    )
    assert choose_backend(AutoAttention, PLAIN).backend is FlashInferAttention
    remedy = "lack fa2 for head size 128, bfloat16, window; to compile, it needs ninja"
    check_passed_over(caplog, "FLASHINFER", remedy, TritonAttention, replace(PLAIN, window=64))
    assert "only the layers whose kernels are prebuilt" in printed_info()


def test_a_build_that_fails_says_what_to_do(tools, monkeypatch):
    from attnmux.backends.flashinfer import private

    def fail(*arguments):
        raise RuntimeError("unsupported GNU version")

    monkeypatch.setattr(private, "get_batch_prefill_module", fail)
    with pytest.raises(BackendUnavailableError, match=r"use the TRITON backend.*unsupported GNU version"):
        private.prefill_module("fa2", PLAIN, torch.bfloat16, window=False)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (lambda tools, _: (tools / "gcc").unlink(), "install gcc"),
        (lambda _, patch: patch.setenv("CC", "nonesuch"), "found no nonesuch"),
        (lambda _, patch: patch.setattr(dispatch, "_has_python_headers", lambda: False), "python3-dev"),
    ],
)
def test_without_a_c_compiler_everything_runs_in_torch(tools, monkeypatch, caplog, change, remedy):
    change(tools, monkeypatch)
    check_passed_over(caplog, "TRITON", remedy, VanillaAttention)
    assert dispatch.triton_twin("write", GPU) is dispatch.triton_twin("merge", GPU) is None
    assert sum("run in torch" in message for message in caplog.messages) == 1
    assert "merges run in torch" in printed_info()
    with pytest.raises(attnmux.UnsupportedError, match=f"TRITON could, but not here: .*{remedy}"):
        choose_backend(AutoAttention, replace(PLAIN, graph=True))


def test_a_rocm_build_does_not_pass_for_hopper(tools, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))  # as an MI200 reports
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(hopper, "_missing_software", tuple)
    check_passed_over(caplog, "TRITON", "ROCm build", VanillaAttention)
    assert dispatch.triton_twin("write", GPU) is None


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "install a CUDA build"), ("13.0", "update the driver")])
def test_a_gpu_that_torch_cannot_use_gets_a_message(nothing_remembered, monkeypatch, caplog, tmp_path, cuda, remedy):
    monkeypatch.setattr(device_module, "_NVIDIA_DEVICE", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for device in None, "cpu":
        assert device_module.resolve_device(device).type == "cpu"
    (warning,) = caplog.messages
    assert remedy in warning and remedy in printed_info()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # which hides it on purpose
    assert device_module.unusable_gpu() is None


def test_torchs_cache_write_reads_nothing_back():
    """It writes an A100's FP8 cache, also in a graph. Tensors on the meta device have no values that could be read."""
    with torch.device("meta"):
        k = torch.empty(3, 2, 8, dtype=torch.bfloat16)
        pool = torch.empty(4, 4, 2, 8, dtype=torch.float8_e4m3fn)
        rotation = Rotation(torch.empty(3, 8), True, False)
        slots = torch.empty(3, dtype=torch.int64)
    write(Part(k, out=k), Part(k, pool=pool, scale=0.5), Part(k, pool=pool), rotation, slots)


def test_torchs_page_summaries_read_nothing_back():
    with torch.device("meta"):
        pool = torch.empty(4, 4, 2, 8, dtype=torch.float8_e4m3fn)
        update_summaries(pool, torch.empty(4, 2, 8, dtype=torch.bfloat16), torch.empty(3, dtype=torch.int64))


def test_torchs_page_summaries_are_right_on_a_gpu_too(monkeypatch):
    """Page 0 was full already, page 2 is filled now, and page 3 is left alone."""
    pool = torch.randn(4, 4, 2, 8)
    expected = pool.mean(1)
    expected[3] = 9
    summaries = expected.clone()
    summaries[2] = 0
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    update_summaries(pool, summaries, torch.tensor([10, 11, -1, 4]))
    torch.testing.assert_close(summaries, expected)


@pytest.mark.parametrize("slots", [[-1, 5, -1, 0], [-1, -1, -1, -1], [7, -1, -1, 2]])
def test_torchs_cache_write_skips_negative_slots(slots):
    k = torch.arange(1.0, 5.0)[:, None, None]
    pool = torch.full((2, 4, 1, 1), 9.0)
    write(None, Part(k, pool=pool), None, None, torch.tensor(slots))
    assert pool.flatten().tolist() == [slots.index(slot) + 1 if slot in slots else 9 for slot in range(8)]


WITHOUT_TOOLS = """
import torch, attnmux
from tests.helpers import Bench, assert_close

assert "TRITON" not in attnmux.available_backends() and "FLASHINFER" not in attnmux.available_backends()
rope = attnmux.PositionalEmbeddingParams("rope_gpt_neox", attnmux.RopeParams(128))
bench = Bench("AUTO", layer={"pos_embd_params": attnmux.PositionalEmbeddingParams("alibi")})
with bench.metadata.step([0], [9]):
    assert bench.layer(*bench.draw(9), bench.metadata).isfinite().all()
    assert "VANILLA" in bench.metadata.explain()
if "HOPPER" in attnmux.available_backends():
    bench = Bench("AUTO", layer={"pos_embd_params": rope})
    q, k, v = bench.draw(1)
    graphs = attnmux.DecodeGraphs(bench.metadata, lambda m, *qkv: bench.layer(*qkv, m), (q, k, v), [2])
    assert_close(graphs.step([0], q, k, v), bench.expect([0], [1], q, k, v))  # RoPE leaves position 0 as it is.
"""
WITHOUT_NINJA = """
import attnmux
from tests.helpers import Bench

bench = Bench("AUTO", layer={"pos_embd_params": attnmux.PositionalEmbeddingParams("alibi")})
with bench.metadata.step([0], [3]):
    assert bench.layer(*bench.draw(3), bench.metadata).isfinite().all()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("script", [WITHOUT_TOOLS, WITHOUT_NINJA], ids=["nothing", "only a C compiler"])
def test_a_real_gpu_runs_without_the_tools(script, tmp_path):
    if script is WITHOUT_NINJA:
        for name in "gcc", "as", "ld":
            (tmp_path / name).symlink_to(Path(shutil.which(name)))
    env = {name: value for name, value in os.environ.items() if name != "CC"} | {"PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
